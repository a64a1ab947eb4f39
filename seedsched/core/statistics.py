"""Per-level statistics that every run keeps, whatever its strategy."""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from seedsched.core import snapshot
from seedsched.core.level_ids import Catalog
from seedsched.core.part import Part
from seedsched.core.reports import with_metrics
from seedsched.core.strategies import Batch, no_levels

LEVEL_ROW = np.dtype(
    [
        ("level", "<i4"),
        ("episodes", "<i8"),
        ("score", "<f8"),  # NaN where a column has no value yet
        ("probability", "<f8"),
        ("mean_return", "<f8"),
        ("mean_length", "<f8"),
        ("success_rate", "<f8"),
        ("probes", "<i8"),
    ]
)

# Time is counted in the run's episodes. A level's recent return is a moving average, whose memory
# is a fraction of the run so far. It has a floor, because a shorter memory would flatter a strategy
# that replays a level until it is won.
_RECENT_FRACTION = 0.03
_LEAST_MEMORY_PER_LEVEL = 0.5
_MOST_MEMORY_PER_LEVEL = 4

# The size of `recent_sample`, which also grows as that fraction of the run.
_FEWEST_EPISODES = 30  # for each pool
_MOST_EPISODES = 1000
_MOST_LEVELS = 250
# These strategies play levels in an order, so their last few episodes are no fair sample.
_ORDERED_STRATEGIES = ("round_robin", "stages")

STUCK_AFTER = 8  # abandoned episodes on a level, with no finished episode between
_COUNTED_PER_BATCH = 2  # one reset of a large vector abandons many episodes at once


def sample_episodes(now: int, pools: int, strategy: str) -> int:
    """Return how many of a run's `now` episodes are recent enough for its training return.

    Early on, a large sample would be most of the run, and would describe the untrained agent.
    """
    if strategy in _ORDERED_STRATEGIES:
        return _MOST_EPISODES
    episodes = max(int(_RECENT_FRACTION * now), _FEWEST_EPISODES * pools)
    return min(episodes, _MOST_EPISODES)


class Statistics(Part):
    """What is known of each level that the run has ever had, by level id.

    Every attribute is an array, which a snapshot stores under the attribute's name.
    """

    def __init__(self, size: int, metrics: int = 0) -> None:
        self.episodes = np.zeros(size, np.int64)
        self.steps = np.zeros(size, np.int64)
        self.return_sum = np.zeros(size)
        self.judged = np.zeros(size, np.uint32)  # episodes whose success is known
        self.successes = np.zeros(size, np.uint32)
        self.score = np.zeros(size)  # the last score, where `scored` is true
        self.scored = np.zeros(size, bool)
        self.recent_return = np.zeros(size)
        # Time is counted in the run's episodes.
        self.last_played = np.zeros(size, np.int64)
        self.waited = np.zeros(size, np.float32)  # the time that the last visit stands for
        # These three are empty, and are not saved, in a run that has no use for them.
        self.metric_sums = np.zeros((size, metrics))
        self.metric_counts = np.zeros((size, metrics), np.int64)
        self.probes = np.zeros(0, np.int64)

    def taken(self, levels: np.ndarray, metrics: Sequence[int] | None = None) -> Statistics:
        """Return a copy with these levels and metrics, in this order. -1 gives a blank entry."""
        clone = copy.copy(self)
        for name, array in vars(self).items():
            if len(array):
                setattr(clone, name, _take(array, levels))
        return clone if metrics is None else clone.with_metrics(metrics)

    def with_metrics(self, metrics: Sequence[int]) -> Statistics:
        """Return a shallow copy with these metrics, in this order. -1 gives a blank metric."""
        clone = copy.copy(self)
        chosen = np.array(metrics, np.int64)
        clone.metric_sums = _take(self.metric_sums.T, chosen).T.copy()
        clone.metric_counts = _take(self.metric_counts.T, chosen).T.copy()
        return clone

    def count_probes(self, levels: np.ndarray) -> None:
        if not len(self.probes):
            self.probes = np.zeros(len(self.episodes), np.int64)
        np.add.at(self.probes, levels, 1)

    def update(
        self, batch: Batch, now: int, sample_size: int, probabilities: np.ndarray | None
    ) -> None:
        """Add a batch. `now` counts the run's episodes, these included.

        `sample_size` is what `sample_episodes` returns. `probabilities` are the played levels'
        chances in a draw, where those are known.
        """
        levels = batch.played
        size = len(self.episodes)
        first_visit = self.episodes[levels] == 0
        waited = now - self.last_played[levels]

        # The average decays by time and not by visits, so one visit updates a neglected level.
        least_memory = min(_LEAST_MEMORY_PER_LEVEL * size, sample_size)
        memory = max(_RECENT_FRACTION * now, least_memory)
        memory = min(memory, _MOST_MEMORY_PER_LEVEL * size)
        old_weight = np.where(first_visit, 0.0, np.exp(-waited / memory))
        newest = batch.total(batch.returns) / batch.counts
        self.recent_return[levels] = newest + old_weight * (self.recent_return[levels] - newest)

        # A level that is replayed while still in the sample keeps the unused part of its weight.
        # Otherwise a strategy that replays new winners at once would take them out of the mean.
        batch_size = max(1, len(batch.levels))
        span = math.ceil(sample_size / batch_size) * batch_size  # whole batches
        carried_over = self.waited[levels] * np.maximum(0, 1 - waited / span)
        if probabilities is not None:
            # A level that is seldom drawn would usually wait for longer than the run has lasted,
            # so its actual wait gives it too little weight. Use its expected wait instead.
            seldom = (waited > span) & (probabilities > 0)
            waited = np.where(seldom, span + 1 / np.where(seldom, probabilities, 1), waited)
        # A first visit is a fair sample, and also stands for the levels that are still unplayed.
        self.waited[levels] = waited + carried_over + np.where(first_visit, size, 0)
        self.last_played[levels] = now

        self.episodes[levels] += batch.counts
        self.steps[levels] += batch.total(batch.lengths).astype(np.int64)
        self.return_sum[levels] += batch.total(batch.returns)
        self.judged[levels] += batch.total(batch.successes >= 0).astype(np.uint32)
        self.successes[levels] += batch.total(batch.successes > 0).astype(np.uint32)
        self.score[batch.scored] = batch.scores
        self.scored[batch.scored] = True
        for column, values in enumerate(batch.metrics.values()):
            self.metric_sums[levels, column] += batch.total(np.nan_to_num(values))
            self.metric_counts[levels, column] += batch.total(~np.isnan(values)).astype(np.int64)

    def recent_sample(
        self, levels: np.ndarray, now: int, sample_size: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return positions in `levels`, and weights, for a mean that counts levels equally.

        Most levels were last played by an earlier agent, so the sample has only the levels of the
        last `sample_size` episodes. A level that had waited n times the sample's span also stands
        for n - 1 levels that are still waiting.
        """
        played = np.flatnonzero(self.episodes[levels])
        fewest_levels = min(sample_size, _MOST_LEVELS)
        if len(played) <= fewest_levels:
            return played, np.ones(len(played))
        times = self.last_played[levels[played]]
        start_for_enough_levels = np.partition(times, -fewest_levels)[-fewest_levels]
        start = min(start_for_enough_levels, now - sample_size + 1)
        span = max(1, now - times[times < start].max(initial=0))
        latest = played[times >= start]
        return latest, np.maximum(1.0, self.waited[levels[latest]] / span)

    def rows(self, levels: np.ndarray, scores: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        metrics = self.metric_sums.shape[1]
        rows = np.empty(len(levels), with_metrics(LEVEL_ROW, metrics))
        rows["probes"] = self.probes[levels] if len(self.probes) else 0
        rows["level"] = levels
        rows["episodes"] = self.episodes[levels]
        rows["score"] = np.where(self.scored[levels], scores, np.nan)
        rows["probability"] = probabilities
        with np.errstate(invalid="ignore", divide="ignore"):
            rows["mean_return"] = self.return_sum[levels] / rows["episodes"]
            rows["mean_length"] = self.steps[levels] / rows["episodes"]
            rows["success_rate"] = self.successes[levels] / self.judged[levels]
            if metrics:
                rows["metrics"] = self.metric_sums[levels] / self.metric_counts[levels]
        return rows

    def state_dict(self) -> dict[str, Any]:
        return {name: array for name, array in vars(self).items() if array.size}

    def load_state_dict(self, state: dict[str, Any], catalog: Catalog) -> None:
        if "probes" in state:
            self.probes = np.zeros(len(self.episodes), np.int64)  # so that it is a template below
        for name, template in self.state_dict().items():
            setattr(self, name, snapshot.like(state[name], template, name))


def _take(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return these rows of the array, with zeros for a row of -1."""
    taken = np.zeros((len(rows), *array.shape[1:]), array.dtype)
    taken[rows >= 0] = array[rows[rows >= 0]]
    return taken


class Abandons(Part):
    """For each level, the episodes in a row that were abandoned."""

    def __init__(self) -> None:
        self._streaks: dict[int, int] = {}  # by level id
        self.stuck = no_levels()  # the sorted ids of the levels whose streak is `STUCK_AFTER`

    def update(self, batch: Batch) -> None:
        if not self._streaks and not len(batch.abandoned):
            return
        stuck_changed = False
        finished = set(batch.played.tolist())
        for level in finished:
            ended_streak = self._streaks.pop(level, 0)
            if ended_streak == STUCK_AFTER:
                stuck_changed = True
        for level, count in Counter(batch.abandoned.tolist()).items():
            before = self._streaks.get(level, 0)
            if level not in finished and before < STUCK_AFTER:
                self._streaks[level] = min(before + min(count, _COUNTED_PER_BATCH), STUCK_AFTER)
                if self._streaks[level] == STUCK_AFTER:
                    stuck_changed = True
        if stuck_changed:
            self._find_stuck()

    def _find_stuck(self) -> None:
        stuck = [level for level, streak in self._streaks.items() if streak == STUCK_AFTER]
        self.stuck = np.array(sorted(stuck), np.int64)

    def copy(self) -> Abandons:
        clone = copy.copy(self)
        clone._streaks = self._streaks.copy()
        return clone

    def state_dict(self) -> dict[str, Any]:
        return {"streaks": np.array(sorted(self._streaks.items()), np.int64)}

    def load_state_dict(self, state: dict[str, Any], catalog: Catalog) -> None:
        self._streaks = dict(state["streaks"].astype(np.int64, casting="equiv").tolist())
        if not all(0 <= level < len(catalog.ever) for level in self._streaks):
            raise ValueError("an abandoned level is outside the run")
        self._find_stuck()
