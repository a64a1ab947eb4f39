"""Reads one seed, or one range of seeds, as a person or a spreadsheet wrote it."""

from __future__ import annotations

import re

from seedsched.core.limits import MAX_LEVELS, MAX_START_LEVEL

_RANGE = re.compile(r"([0-9][0-9_]*) ?(?:[-\u2010-\u2015\u2212]|\.\.) ?([0-9][0-9_]*)")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}(?:([ _',.\u2019])[0-9]{3})(?:\1[0-9]{3})*")
_WHOLE = re.compile(r"\+?([0-9]+)(?:[.,]0*)?")
_SCIENTIFIC = re.compile(r"[0-9](?:\.([0-9]+))?[eE]\+?([0-9]{1,2})")


def parse_seeds(text: str, *, comma_groups: bool = False) -> range:
    """Raise ValueError with the cause. `comma_groups` says that "1,234" is known to be 1234."""
    if len(text) > 40:
        raise ValueError(f"{text[:40]!r}... is not a level number")
    if match := _RANGE.fullmatch(text):
        first, last = (int(number.replace("_", "")) for number in match.groups())
        if last < first:
            raise ValueError(f"the range {text!r} runs backwards")
        if last - first >= MAX_LEVELS:
            raise ValueError(f"the range {text!r} is past the limit of {MAX_LEVELS:,} levels")
    else:
        first = last = _number(text, comma_groups)
    if last > MAX_START_LEVEL:
        raise ValueError(f"{text!r} is too large: a start_level is at most {MAX_START_LEVEL}")
    return range(first, last + 1)


def _number(text: str, comma_groups: bool) -> int:
    if match := _GROUPED.fullmatch(text):
        mark = match[1]
        if text.count(mark) == 1 and (mark == "." or (mark == "," and not comma_groups)):
            raise ValueError(
                f"{text!r} is ambiguous: {mark!r} may mark thousands or decimals; write digits only"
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
    line = re.sub(r"(?<=[0-9]) +([-\u2013\u2014]) +(?=[0-9])", r"\1", line)
    return [token for token in re.split(r"[\s,;|\[\]()]+", line) if token]
