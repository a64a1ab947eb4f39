"""Prepares a round's outcomes for the strategy."""

from __future__ import annotations

import numpy as np

from seedsched.core.catalog import Catalog
from seedsched.core.ledger import Settled
from seedsched.core.levels import LevelSet
from seedsched.core.strategies.inputs import Batch


def judge(outcomes: np.ndarray, catalog: Catalog) -> None:
    """Set the successes that a pool's `success_return` decides."""
    places = catalog.places(outcomes["level"])
    bar = _bars(catalog.current, places.clip(0))
    if catalog.renumbered:
        bar = np.where(places < 0, _bars(catalog.ever, outcomes["level"]), bar)
    reached = outcomes["episode_return"] >= bar
    outcomes["success"] = np.where(np.isnan(bar), outcomes["success"], reached)


def _bars(levels: LevelSet, indices: np.ndarray) -> np.ndarray:
    return np.array([pool.success_return for pool in levels.pools], float)[levels.pool_of(indices)]


def strategy_batch(settled: Settled, probes: np.ndarray, catalog: Catalog) -> Batch:
    """By place: with the probes, and without the levels that are retired."""
    outcomes = np.concatenate([probes, settled.outcomes])
    outcomes["level"] = catalog.places(outcomes["level"])
    kept = outcomes["level"] >= 0
    late, abandoned = catalog.places(settled.late_levels), catalog.places(settled.abandoned)
    return Batch.of(
        outcomes[kept],
        late[late >= 0],
        settled.late_scores[late >= 0],
        abandoned[abandoned >= 0],
        catalog.metrics,
        int(kept[: len(probes)].sum()),
    )
