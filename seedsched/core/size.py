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
_LARGE_SAMPLE_BYTES = 192 << 20  # mostly zeros that are never touched, and so take no memory


class Size(NamedTuple):
    saved: int  # bytes of the arrays that go into a snapshot
    held: int  # bytes of all arrays, such as the sum trees that a load computes again


def size_of_run(
    pools: Sequence[Pool], strategy: StrategyConfig, metrics: int, refine_above: int
) -> Size:
    """Estimate the size of the statistics and a built-in strategy. A user's strategy is not built.

    A quick, rough estimate is returned if it is at most `refine_above` bytes.
    """
    levels = sum(pool.size for pool in pools)
    small_levels, small = _measure(pools, strategy, metrics, SMALL_SAMPLE)
    rough = Size(small.saved * levels // small_levels, small.held * levels // small_levels)
    if rough.held <= refine_above:
        return rough

    # The rough estimate scales up the bytes that do not grow with the levels. It also gives tiny
    # pools too large a share, since each pool keeps a level. The growth between two large samples
    # has neither error.
    most_levels = min(levels, _LARGE_SAMPLE_BYTES * small_levels // small.held)
    medium_levels, medium = _measure(pools, strategy, metrics, most_levels // 2)
    large_levels, large = _measure(pools, strategy, metrics, most_levels)
    intervals_left = max(0, levels - large_levels) / max(1, large_levels - medium_levels)
    return Size(
        saved=int(large.saved + (large.saved - medium.saved) * intervals_left),
        held=int(large.held + (large.held - medium.held) * intervals_left),
    )


def _measure(
    pools: Sequence[Pool], strategy: StrategyConfig, metrics: int, sample_levels: int
) -> tuple[int, Size]:
    """Build a run on about `sample_levels` levels. Return its count of levels and its size."""
    share = min(1.0, sample_levels / sum(pool.size for pool in pools))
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
    total = 0
    seen = set()
    waiting = [root]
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
