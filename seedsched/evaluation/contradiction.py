"""Warns when an evaluation on training levels contradicts the run's own training return.

That is a sign of wrappers or settings that training had, and that `evaluate` cannot see.
"""

from __future__ import annotations

import math
import warnings

import numpy as np

from seedsched.core.levels import LevelSet
from seedsched.core.statistics import sample_episodes
from seedsched.errors import SeedschedWarning
from seedsched.evaluation.loop import OWN_EVALUATOR
from seedsched.evaluation.results import Evaluation
from seedsched.run.rows import RunStatus

LEVELS_READ = 100  # callers pass this as `top` when they ask for the run's status
_FEWEST_EPISODES = 8
# The differences that are tolerated, as shares of the larger return. The second is wider, because
# a learning agent is often well ahead of its recent episodes.
_MARGIN_IF_WORSE = 0.25
_MARGIN_IF_BETTER = 0.75
# With fewer episodes for each level, `train_return` still reflects the untrained agent.
_SETTLED_VISITS = 10
_STANDARD_ERRORS = 3
_MOST_AVERAGED = 30  # with more episodes, levels' means differ by the levels and not by chance


def warn_of_contradiction(trained: Evaluation, levels: LevelSet, status: RunStatus) -> None:
    """Warn if `trained`, an evaluation on these training levels, is far from `train_return`."""
    train_return = status.train_return
    episodes = min(status.episodes, len(trained.returns))
    covers_all = status.strategy != "stages" and not status.pins and not status.weighted_levels
    if train_return is None or episodes < _FEWEST_EPISODES or not covers_all:
        return
    level_indices = np.array([levels.index_of(level) for level in trained.levels])
    returns = levels.comparable(level_indices, np.array(trained.returns))
    pool_indices = levels.pool_of(level_indices)
    # As in `train_return`, each pool counts by its size.
    weights = np.diff(levels.offsets)[pool_indices] / np.bincount(pool_indices)[pool_indices]
    evaluated = float(np.average(returns, weights=weights))
    if evaluated > train_return and status.episodes < _SETTLED_VISITS * status.levels_seen:
        return

    deviation = returns.std(ddof=1)
    if deviation == 0:  # as when the evaluation never met a rare reward
        deviation = _deviation_in_training(status)
    # Early in a run, `train_return` rests on fewer episodes than the evaluation does.
    sample_size = sample_episodes(status.episodes, len(levels.pools), status.strategy)
    standard_error = deviation * math.sqrt(1 / episodes + 1 / min(episodes, sample_size))
    share = _MARGIN_IF_WORSE if evaluated < train_return else _MARGIN_IF_BETTER
    margin = share * max(abs(evaluated), abs(train_return))
    if abs(evaluated - train_return) > max(margin, _STANDARD_ERRORS * standard_error):
        warnings.warn(
            f"this policy's return on training levels is {evaluated:.3g}, but the run's own "
            f"train_return is {train_return:.3g}. Unless the policy has changed, training had "
            "wrappers or settings that evaluate cannot see, and the held-out return is wrong too. "
            + OWN_EVALUATOR,
            SeedschedWarning,
            stacklevel=3,
        )


def _deviation_in_training(status: RunStatus) -> float:
    """Estimate the standard deviation of an episode's return, from how levels' means differ."""
    rows = [row for row in status.top_levels if row.episodes]
    if len(rows) < 2:
        return 0.0
    episodes_per_mean = min(sum(row.episodes for row in rows) / len(rows), _MOST_AVERAGED)
    return float(np.std([row.mean_return or 0.0 for row in rows]) * math.sqrt(episodes_per_mean))
