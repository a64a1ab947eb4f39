"""How large a run will be. A sample of it is built, and its arrays are measured."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from seedsched.core.levels import LevelSet, Pool
from seedsched.core.registry import StrategyConfig
from seedsched.core.statistics import Statistics
from seedsched.core.strategies import Context

SMALL_SAMPLE = 1024  # levels
_LARGE_SAMPLE_BYTES = 192 << 20  # most of which are zeros that are never touched


class Size(NamedTuple):
    saved: int  # bytes of the arrays that go into a snapshot
    held: int  # and of all arrays, such as the sum trees that a load computes again


def size_of_run(
    pools: Sequence[Pool], strategy: StrategyConfig, metrics: int, closely_above: int
) -> Size:
    """Return the size of the statistics and a built-in strategy. A user's own is not built.

    Up to `closely_above` bytes, the answer may be too high, and is found more quickly.
    """
    levels = sum(pool.size for pool in pools)
    sample, size = _measure(pools, strategy, metrics, SMALL_SAMPLE)
    in_proportion = Size(*(each * levels // sample for each in size))
    if in_proportion.held <= closely_above:
        return in_proportion
    # A strategy may keep details of only so many levels, so see how a large sample grows.
    most = min(levels, _LARGE_SAMPLE_BYTES * sample // size.held)
    half, smaller = _measure(pools, strategy, metrics, most // 2)
    sample, size = _measure(pools, strategy, metrics, most)
    further = max(0, levels - sample) / max(1, sample - half)
    return Size(*(int(b + (b - a) * further) for a, b in zip(smaller, size, strict=True)))


def _measure(
    pools: Sequence[Pool], strategy: StrategyConfig, metrics: int, most: int
) -> tuple[int, Size]:
    """Build a run on about `most` levels. Return how many it has, and its size."""
    share = min(1.0, most / sum(pool.size for pool in pools))
    levels = LevelSet([_shrunk(pool, share) for pool in pools])
    saved = held = array_bytes(Statistics(len(levels), metrics))
    if not strategy.custom_names():
        built = strategy.build(Context(levels, seed=0, live=False))
        saved += array_bytes(built.state_dict())
        held += array_bytes(built)
    return len(levels), Size(saved, held)


def _shrunk(pool: Pool, share: float) -> Pool:
    kept = {"name", "env_name", "distribution_mode", "return_range", "success_return"}
    return Pool(**pool.model_dump(include=kept), num_levels=max(1, int(share * pool.size)))


def array_bytes(root: object) -> int:
    """Return the bytes of the arrays in these dicts and lists, and in their objects' attributes."""
    total, seen, waiting = 0, set(), [root]
    while waiting:
        item = waiting.pop()
        if id(item) in seen or callable(item):
            continue
        seen.add(id(item))
        if isinstance(item, np.ndarray):
            total += item.nbytes
        elif isinstance(item, dict):
            waiting += item.values()
        elif isinstance(item, list):
            waiting += item
        elif hasattr(item, "__dict__"):
            waiting += vars(item).values()
    return total
