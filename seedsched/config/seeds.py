"""Reads one seed, or one range of seeds, as a person or a spreadsheet wrote it."""

from __future__ import annotations

import re
import unicodedata

from seedsched.core.limits import MAX_LEVELS, MAX_START_LEVEL

_RANGE = re.compile(r"([0-9][0-9_]*) ?(?:[-\u2010-\u2015\u2212]|\.\.) ?([0-9][0-9_]*)")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}(?:([ _',.\u2019])[0-9]{3})(?:\1[0-9]{3})*")
_WHOLE = re.compile(r"\+?([0-9]+)(?:[.,]0*)?")
_SCIENTIFIC = re.compile(r"[0-9](?:\.([0-9]+))?[eE]\+?([0-9]{1,2})")
# What a spreadsheet saves for a formula that failed. It starts as a comment does.
FORMULA_ERROR = re.compile(r"#(N/A|NAME\?|DIV/0!|[A-ZÄÖÜ]+!|NV)")


def clean(cell: str) -> str:
    """A cell without the quotes, padding and unusual digits that spreadsheets add."""
    cell = cell.strip()
    if cell.isascii() and cell.isalnum():
        return cell
    return unicodedata.normalize("NFKC", _joined(cell)).replace("\u200b", "").strip("=\"'“” ")


def _joined(text: str) -> str:
    """A no-break space between digits marks thousands. A plain one may part two numbers."""
    return re.sub("(?<=[0-9])[\xa0\u2009\u202f](?=[0-9]{3}(?![0-9]))", "_", text)


def is_seed(text: str) -> bool:
    try:
        return bool(parse_seeds(text))
    except ValueError:
        return False


def parse_seeds(text: str) -> range:
    """One seed or one range. Raises ValueError with the cause."""
    if len(text) < 10 and text.isascii() and text.isdecimal():
        return range(int(text), int(text) + 1)
    if len(text) > 40:
        raise ValueError(f"{text[:40]!r}... is not a level number")
    if match := _RANGE.fullmatch(text):
        first, last = (int(number.replace("_", "")) for number in match.groups())
        if last < first:
            raise ValueError(f"the range {text!r} runs backwards")
        if last - first >= MAX_LEVELS:
            raise ValueError(f"the range {text!r} is past the limit of {MAX_LEVELS:,} levels")
    else:
        first = last = _number(text)
    if last > MAX_START_LEVEL:
        raise ValueError(f"{text!r} is too large: a start_level is at most {MAX_START_LEVEL}")
    return range(first, last + 1)


def _number(text: str) -> int:
    if match := _GROUPED.fullmatch(text):
        mark = match[1]
        if mark in " ," or text.count(".") == 1:
            other = "mark decimals" if mark == "." else "part two numbers"
            raise ValueError(
                f"{text!r} is ambiguous: {mark!r} may mark thousands, or {other}; write digits only"
            )
        return int(text.replace(mark, ""))
    if match := _WHOLE.fullmatch(text):
        return int(match[1])
    if match := _SCIENTIFIC.fullmatch(text):
        # NumPy's savetxt writes every digit; a spreadsheet's 1.23E+09 has lost some.
        if len(match[1] or "") < int(match[2]):
            raise ValueError(f"{text!r} has lost digits; export the column as whole numbers")
        if float(text).is_integer():
            return int(float(text))
    if re.fullmatch(r"[-\u2212][0-9.]+", text):
        raise ValueError(f"{text!r} is negative; a start_level is 0 or more")
    if re.fullmatch(r"[0-9]*[.,][0-9eE+-]+", text):
        raise ValueError(f"{text!r} is not a whole number")
    raise ValueError(f"{text!r} is not a level number" if text else "the level is missing")


def split_seeds(line: str) -> list[str]:
    """The seeds and ranges in a row of them."""
    if line.isdecimal():
        return [line]
    if re.search(r"(?<![0-9])[1-9][0-9]{0,2}[, ]0[0-9]{2}\b", line):
        raise ValueError(f"{line[:40]!r} is ambiguous: one number or several?")
    line = re.sub(r"(?<=[0-9]) +([-\u2013\u2014]) +(?=[0-9])", r"\1", _joined(line))
    return [token for token in re.split(r"[\s,;|\[\]()]+", line) if token]
