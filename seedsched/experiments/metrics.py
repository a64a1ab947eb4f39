"""The figures that describe one round of a run, for a trainer's logs."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from seedsched.run.rows import Episode, RunStatus


def round_metrics(status: RunStatus, episodes: Sequence[Episode]) -> dict[str, float]:
    """`episodes` are those that ended in the round. A mean of nothing is NaN."""
    returns = [episode.episode_return for episode in episodes]
    scores = [episode.score for episode in episodes if episode.score is not None]
    return {
        "round": status.round,
        "episodes": len(episodes),
        "episodes_lifetime": status.episodes,
        "distinct_levels": len({episode.level for episode in episodes}),
        "train_return": math.nan if status.train_return is None else status.train_return,
        # Of the episodes that the curriculum chose. Different games have no common raw mean.
        "mean_return": statistics.fmean(returns) if returns and not status.normalized else math.nan,
        "mean_score": statistics.fmean(scores) if scores else math.nan,
        "levels_seen": status.levels_seen,
        "coverage": status.coverage,
        "effective_levels": status.effective_levels,
        "top_probability": status.top_probability,
        "stage": status.stage,
    }
