"""Teacher-student (Matiisen et al., 2017): play the level whose returns change fastest."""

from __future__ import annotations

import numpy as np
import pydantic

from seedsched.core.distributions import Distribution, Mixture, Ranked, Uniform
from seedsched.core.registry import register_strategy
from seedsched.core.strategies import Batch, LevelHistory
from seedsched.core.validation import Int, Probability
from seedsched.strategies.adaptive import Adaptive, AdaptiveOptions


@register_strategy("teacher_student")
class TeacherStudent(Adaptive):
    """Epsilon-greedy on the absolute slope of a level's last returns. O(log levels) an episode."""

    class Options(AdaptiveOptions):
        window: Int = pydantic.Field(
            10, ge=2, le=100, description="The number of recent returns to fit a slope to."
        )
        epsilon: Probability = 0.1

    derived = ("steepest",)

    def setup(self) -> None:
        super().setup()
        # Each level has a ring buffer of its last returns, and a count of all its returns.
        self.recent = np.zeros((self.context.size, self.options.window))
        self.count = np.zeros(self.context.size, np.int64)

    def rebuild(self) -> None:
        super().rebuild()
        slopes = np.zeros(self.context.size)
        slopes[self.seen] = self._slopes(np.flatnonzero(self.seen))
        self.steepest = Ranked(slopes, self.seen, lambda ranks: (ranks == 1).astype(float))

    def estimate(self, past: LevelHistory) -> dict[str, np.ndarray]:
        recent = np.zeros_like(self.recent)
        recent[:, 0] = np.nan_to_num(past.mean_returns)
        return super().estimate(past) | {"recent": recent, "count": past.episodes.clip(max=1)}

    def inherit(self, past: LevelHistory) -> None:
        if past.previous is not None and past.previous.options["window"] != self.options.window:
            past = (
                past.without_previous()
            )  # the ring buffers have another length, so start from statistics
        super().inherit(past)

    def _slopes(self, levels: np.ndarray) -> np.ndarray:
        """Return the absolute least-squares slope of each level's recent returns against time."""
        window = self.options.window
        count = self.count[levels, None]
        filled = np.minimum(count, window)
        age = (count - 1 - np.arange(window)) % window  # of each entry; the newest has age 0
        times = np.where(age < filled, (filled - 1) / 2 - age, 0.0)  # centred; 0 for an empty entry
        # Measuring from one of the returns makes a constant series exactly flat.
        returns = self.recent[levels] - self.recent[levels, :1]
        sum_of_products = (times * returns).cumsum(axis=1)[:, -1]  # added strictly in order
        sum_of_squares = np.maximum((times * times).sum(axis=1), 0.5)  # 0 for a single return
        return self.context.common_scale(levels, np.abs(sum_of_products / sum_of_squares))

    def learn(self, batch: Batch, newly_seen: np.ndarray) -> None:
        window = self.options.window
        # With the episodes sorted by level, `nth` counts each level's episodes from 0.
        order = np.argsort(batch.groups, kind="stable")
        levels = batch.levels[order]
        level_starts = np.cumsum(batch.counts) - batch.counts
        nth = np.arange(len(order)) - np.repeat(level_starts, batch.counts)
        # Only a level's last `window` episodes fit in its ring buffer.
        kept = nth >= np.repeat(batch.counts, batch.counts) - window
        positions = (self.count[levels] + nth) % window
        self.recent[levels[kept], positions[kept]] = batch.returns[order][kept]
        self.count[batch.played] += batch.counts
        self.steepest.set(batch.played, self._slopes(batch.played))

    def among_seen(self) -> Distribution:
        epsilon = self.options.epsilon
        return Mixture([(1 - epsilon, self.steepest), (epsilon, Uniform(self.context.size))])

    def why_uniform(self) -> str | None:
        seen = self.seen
        all_have_a_slope = seen.any() and self.count[seen].min() >= 2
        if not all_have_a_slope or self.steepest.scores[seen].any():
            return None
        return "no level's return is changing. Check that the returns you report are the real ones"
