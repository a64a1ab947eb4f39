"""Adds our behaviour to whichever RLlib class a config names, the user's own included."""

from __future__ import annotations

import functools


@functools.cache
def extend(base: type, mixin: type) -> type:
    """A subclass of both. It has no code of its own, so its pickle names just those two."""
    if issubclass(base, mixin):
        return base
    metaclass: type = type(base)
    return metaclass(base.__name__, (mixin, base), {"__module__": __name__})
