"""Checks what an evaluation cannot see, by its return on training levels against the run's."""

from __future__ import annotations

import math
import warnings

import numpy as np

from seedsched.core.levels import LevelSet
from seedsched.errors import SeedschedWarning
from seedsched.evaluation.loop import OWN_EVALUATOR
from seedsched.evaluation.results import Evaluation
from seedsched.run.rows import RunStatus

LEVELS_READ = 100  # the `top` of the status to pass
_FEWEST_EPISODES = 8
# As shares of the larger figure. A learning agent is often well ahead of its recent episodes.
_WORSE_BY, _BETTER_BY = 0.25, 0.75
_VISITS = 10  # of each level; before that, `train_return` still holds the first episodes
_STANDARD_ERRORS = 3
_MOST_AVERAGED = 30  # with more episodes, levels' means differ by the levels and not by chance


def warn_of_contradiction(trained: Evaluation, levels: LevelSet, status: RunStatus) -> None:
    """Warn if `trained`, an evaluation on these training levels, is far from `train_return`."""
    own, episodes = status.train_return, min(status.episodes, len(trained.returns))
    covers_all = status.strategy != "stages" and not status.pins and not status.weighted_levels
    if own is None or episodes < _FEWEST_EPISODES or not covers_all:
        return
    indices = np.array([levels.index_of(level) for level in trained.levels])
    returns, pools = levels.comparable(indices, np.array(trained.returns)), levels.pool_of(indices)
    # As in `train_return`, each pool counts by its size.
    weights = np.diff(levels.offsets)[pools] / np.bincount(pools)[pools]
    found = float(np.average(returns, weights=weights))
    if found > own and status.episodes < _VISITS * status.levels_seen:
        return
    noise = (returns.std(ddof=1) or _spread_in_training(status)) * math.sqrt(2 / episodes)
    margin = (_WORSE_BY if found < own else _BETTER_BY) * max(abs(found), abs(own))
    if abs(found - own) > max(margin, _STANDARD_ERRORS * noise):
        warnings.warn(
            f"this policy's return on training levels is {found:.3g}, but the run's own "
            f"train_return is {own:.3g}. Unless the policy has changed, training had wrappers or "
            "settings that evaluate cannot see, and the held-out return is wrong too. "
            + OWN_EVALUATOR,
            SeedschedWarning,
            stacklevel=3,
        )


def _spread_in_training(status: RunStatus) -> float:
    """Estimate an episode's standard deviation. An evaluation that met no rare reward has none."""
    rows = [row for row in status.top_levels if row.episodes]
    if len(rows) < 2:
        return 0.0
    averaged = min(sum(row.episodes for row in rows) / len(rows), _MOST_AVERAGED)
    return float(np.std([row.mean_return or 0.0 for row in rows]) * math.sqrt(averaged))
