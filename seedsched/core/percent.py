"""Shares as text."""


def percent(share: float, decimals: int = 0) -> str:
    """Rounded, but never to all or nothing: 199 of 200 is ">99%"."""
    text, least = f"{share:.{decimals}%}", 10 ** -(decimals + 2)
    if 0 < share < 1 and float(text[:-1]) in (0, 100):
        return f"<{least:.{decimals}%}" if share < 0.5 else f">{1 - least:.{decimals}%}"
    return text


def formatted(value: float, form: str) -> str:
    """As `format`, but a form such as ".1%" is rounded by `percent`."""
    return percent(value, int(form[1])) if form.endswith("%") else format(value, form)
