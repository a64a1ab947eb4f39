"""What a strategy takes over when a run is reconfigured, or starts from another."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from seedsched.core.levels import LevelSet


class Predecessor(NamedTuple):
    """The same strategy as it was before, perhaps with other options and levels."""

    options: dict[str, Any]
    levels: LevelSet
    state: dict[str, Any]
    blank: dict[str, Any]  # its state before it had learned anything
    places: np.ndarray  # for each level of now, its index in `levels`, or -1
    # A blank state for more levels. It tells what is by level when their number stays the same.
    larger: dict[str, Any] | None = None


@dataclass(frozen=True)
class Past:
    """What is known of the levels when a strategy takes over. NaN stands for unknown.

    Attributes:
        episodes, mean_returns, success_rates, scores: One entry for each level.
        round, steps: How far the run has come.
        predecessor: None, unless the strategy before had the same name. Its `state` has that one's
            attributes, and `places` gives each level its index there, or -1 if the level is new.
    """

    episodes: np.ndarray
    mean_returns: np.ndarray
    success_rates: np.ndarray
    scores: np.ndarray
    round: int
    steps: int
    predecessor: Predecessor | None

    def among(self, levels: np.ndarray, predecessor: Predecessor | None) -> Past:
        """The past of a subset of the levels."""
        arrays = {name: x[levels] for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        return dataclasses.replace(self, predecessor=predecessor, **arrays)

    def alone(self) -> Past:
        return dataclasses.replace(self, predecessor=None)


def carried(before: Predecessor, fresh: dict[str, Any], last_axis: bool = False) -> dict[str, Any]:
    """`fresh`, with all that the predecessor had learned, and each level's entries in its place.

    An array or list is by level if `setup` sizes it by the levels, or if it was made later and has
    an entry for each.
    """
    now = np.flatnonzero(before.places >= 0)
    then, sizes = before.places[now], (len(before.levels), len(before.places))

    def moved(old: np.ndarray, new: np.ndarray | None, axis: int) -> np.ndarray:
        old = np.moveaxis(old, axis, 0)
        result = np.zeros((sizes[1], *old.shape[1:]), old.dtype)
        if new is not None and (start := np.moveaxis(new, axis, 0)).shape == result.shape:
            result[:] = start
        result[now] = old[then]
        return np.ascontiguousarray(np.moveaxis(result, 0, axis))

    def array(old: np.ndarray, blank: np.ndarray, new: np.ndarray, larger: object) -> np.ndarray:
        axes = [a for a in range(old.ndim) if (blank.shape[a], new.shape[a]) == sizes]
        if isinstance(larger, np.ndarray):
            axes = [a for a in axes if larger.shape[a] != blank.shape[a]]
        if not axes:
            return old if blank.shape == new.shape else new
        axis = axes[-1 if last_axis else 0]
        alike = np.array_equal(np.delete(blank.shape, axis), np.delete(new.shape, axis))
        return moved(old, new, axis) if alike and old.shape[axis] == sizes[0] else new

    def value(old: Any, blank: Any, new: Any, larger: Any) -> Any:
        if _same(old, blank):  # it came from the options or the levels, and was never learned
            return new
        three = (old, blank, new)
        if all(isinstance(x, dict) for x in three):
            others = (blank, new, larger or {})
            return new | {key: value(old[key], *(x.get(key) for x in others)) for key in old}
        if all(isinstance(x, np.ndarray) and x.ndim == old.ndim for x in three):
            return array(old, blank, new, larger)
        if isinstance(old, np.ndarray) and blank is None and old.shape[:1] == sizes[:1]:
            return moved(old, None, 0)
        lists = all(isinstance(x, list) for x in three) and (*map(len, three),) == (
            sizes[0],
            *sizes,
        )
        if lists and (larger is None or len(larger) != len(blank)):
            return [old[p] if p >= 0 else x for p, x in zip(before.places, new, strict=True)]
        return old

    return value(before.state, before.blank, fresh, before.larger)


def _same(a: object, b: object) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.array_equal(a, b, equal_nan=True)
    return type(a) is type(b) and a == b
