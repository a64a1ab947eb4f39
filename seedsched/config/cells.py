"""Turns a column of text cells into numbers, flags or text, as a spreadsheet meant them."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from seedsched.config.seeds import FORMULA_ERROR, clean

Value = bool | int | float | str | None
_BLANK = re.compile(r"(?i)|[-–—]|n/?a|nan|null|none")
_FLAGS = {"true": True, "false": False, "wahr": True, "falsch": False, "vrai": True, "faux": False}
_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)? ?%?")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")


def typed(name: str, cells: Sequence[str], delimiter: str) -> list[Value]:
    """None for a blank. A column is of one kind, so a whole number among fractions is a float.

    Raises ValueError where a point or comma could mark decimals or thousands.
    """
    plain = [re.sub("(?<=[0-9])_(?=[0-9]{3})", "", clean(x)).replace("\u2212", "-") for x in cells]
    texts = [None if _is_blank(cell) else cell for cell in plain]
    filled = [text for text in texts if text is not None]
    if all(text.lower() in _FLAGS for text in filled):
        return [text and _FLAGS[text.lower()] for text in texts]
    if not all(map(_NUMBER.fullmatch, filled)) or any(re.match("0[0-9]", x) for x in filled):
        return [cell.strip() or None for cell in cells]  # among words, "none" is one too
    if all(text.lstrip("+-").isdecimal() and len(text) < 19 for text in filled):
        return [text and int(text) for text in texts]
    # A table with semicolons is from a place that writes decimal commas.
    mark = "." if delimiter == ";" else ","
    marked = [text for text in filled if mark in text]
    if marked and all(map(_THOUSANDS.fullmatch, marked)):
        raise ValueError(
            f"in column {name!r}, {marked[0]!r} is ambiguous: {mark!r} may mark thousands or "
            "decimals. Leave out a mark for thousands, or add a 0 to the decimals"
        )
    numbers = [None if text is None else _float(text) for text in texts]
    return [*numbers] if all(x is None or math.isfinite(x) for x in numbers) else [*texts]


def check_one_kind(name: str, values: Sequence[Value]) -> None:
    """Raise ValueError if a slip has turned a column of numbers into text."""
    texts = [value for value in values if isinstance(value, str)]
    odd = [text for text in texts if not _NUMBER.fullmatch(text) and not _is_blank(text)]
    if odd and 2 * len(odd) <= sum(not _is_blank(text) for text in texts):
        raise ValueError(f"column {name!r} holds numbers, but also {odd[0]!r:.40}; correct that")


def _is_blank(cell: str) -> bool:
    return bool(_BLANK.fullmatch(cell) or FORMULA_ERROR.fullmatch(cell))


def _float(text: str) -> float:
    number = float(text.rstrip(" %").replace(",", "."))
    return number / 100 if text.endswith("%") else number
