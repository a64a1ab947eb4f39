"""Numbers and lists as messages and tables word them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable


def percent(share: float, decimals: int = 0) -> str:
    """Format a share, but never round it to all or nothing: 199 of 200 is ">99%"."""
    text, least = f"{share:.{decimals}%}", 10 ** -(decimals + 2)
    if 0 < share < 1 and float(text[:-1]) in (0, 100):
        return f"<{least:.{decimals}%}" if share < 0.5 else f">{1 - least:.{decimals}%}"
    return text


def first_few(items: Iterable[object], count: int, most: int, between: str = ", ") -> str:
    """List the first `most` of `count` items, and say how many more there are."""
    more = f" and {count - most:,} more" if count > most else ""
    return between.join(map(str, itertools.islice(items, most))) + more


def format_number(value: float, form: str) -> str:
    """Do as `format`, but round a form such as ".1%" by `percent`."""
    return percent(value, int(form[1])) if form.endswith("%") else format(value, form)
