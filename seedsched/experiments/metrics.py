"""The figures that describe one round of a run, for a trainer's logs."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from seedsched.run.rows import Episode, RunStatus


def round_metrics(
    status: RunStatus, episodes: Sequence[Episode], just_ended: bool = True
) -> dict[str, float]:
    """`episodes` are those that ended in the round. A mean of nothing is NaN.

    Unless the round has `just_ended`, `status` is of a later one, and its figures are left out.
    """
    returns = [episode.episode_return for episode in episodes]
    scores = [episode.score for episode in episodes if episode.score is not None]
    played = {
        "episodes": len(episodes),
        "distinct_levels": len({episode.level for episode in episodes}),
        # Of the episodes that the curriculum chose. Different games have no common raw mean.
        "mean_return": statistics.fmean(returns) if returns and not status.normalized else math.nan,
        "mean_score": statistics.fmean(scores) if scores else math.nan,
    }
    if not just_ended:
        return played
    return played | {
        "round": status.round,
        "episodes_lifetime": status.episodes,
        "train_return": math.nan if status.train_return is None else status.train_return,
        "levels_seen": status.levels_seen,
        "coverage": status.coverage,
        "effective_levels": status.effective_levels,
        "top_probability": status.top_probability,
        "stage": status.stage,
    }
