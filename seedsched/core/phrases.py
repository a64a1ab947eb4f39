"""Formats numbers and lists for messages and tables."""

from __future__ import annotations

import itertools
from collections.abc import Iterable


def percent(share: float, decimals: int = 0) -> str:
    """Format a share, but never round it to all or nothing: 199 of 200 is ">99%"."""
    text = f"{share:.{decimals}%}"
    rounds_to_all_or_nothing = 0 < share < 1 and float(text.removesuffix("%")) in (0, 100)
    if not rounds_to_all_or_nothing:
        return text
    smallest_shown = 10 ** -(decimals + 2)
    if share < 0.5:
        return f"<{smallest_shown:.{decimals}%}"
    return f">{1 - smallest_shown:.{decimals}%}"


def first_few(items: Iterable[object], count: int, most: int, between: str = ", ") -> str:
    """List the first `most` of `count` items, and say how many more there are."""
    listed = between.join(map(str, itertools.islice(items, most)))
    if count > most:
        return f"{listed} and {count - most:,} more"
    return listed


def format_number(value: float, form: str) -> str:
    """Return `format(value, form)`, except that a form such as ".1%" is rounded by `percent`."""
    if form.endswith("%"):
        return percent(value, decimals=int(form[1]))
    return format(value, form)
