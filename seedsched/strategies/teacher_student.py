"""Teacher-student (Matiisen et al., 2017): play the level whose returns change fastest."""

from __future__ import annotations

from typing import Any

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
        window: Int = pydantic.Field(10, ge=2, le=100, description="Returns in the slope.")
        epsilon: Probability = 0.1

    derived = ("steepest",)

    def setup(self) -> None:
        super().setup()
        self.recent = np.zeros((self.context.size, self.options.window))  # a ring for each level
        self.count = np.zeros(self.context.size, np.int64)

    def rebuild(self) -> None:
        super().rebuild()
        slopes = np.zeros(self.context.size)
        slopes[self.seen] = self._slopes(np.flatnonzero(self.seen))
        self.steepest = Ranked(slopes, self.seen, lambda rank: (rank == 1) * 1.0)

    def estimate(self, past: LevelHistory) -> dict[str, Any]:
        recent = np.zeros_like(self.recent)
        recent[:, 0] = np.nan_to_num(past.mean_returns)
        return super().estimate(past) | {"recent": recent, "count": past.episodes.clip(max=1)}

    def inherit(self, past: LevelHistory) -> None:
        fits = past.previous and past.previous.options["window"] == self.options.window
        super().inherit(past if fits else past.alone())

    def _slopes(self, levels: np.ndarray) -> np.ndarray:
        window, count = self.options.window, self.count[levels, None]
        filled = np.minimum(count, window)
        age = (count - 1 - np.arange(window)) % window
        x = np.where(age < filled, (filled - 1) / 2 - age, 0.0)
        # Measuring from one of the returns makes a constant series exactly flat.
        y = self.recent[levels] - self.recent[levels, :1]
        slopes = (x * y).cumsum(axis=1)[:, -1] / np.maximum((x * x).sum(axis=1), 0.5)
        return self.context.common_scale(levels, np.abs(slopes))

    def learn(self, batch: Batch, first_time: np.ndarray) -> None:
        order = np.argsort(batch.groups, kind="stable")
        levels, counts = batch.levels[order], np.repeat(batch.counts, batch.counts)
        nth = np.arange(len(order)) - np.repeat(
            np.cumsum(batch.counts) - batch.counts, batch.counts
        )
        kept = nth >= counts - self.options.window
        slots = (self.count[levels] + nth) % self.options.window
        self.recent[levels[kept], slots[kept]] = batch.returns[order][kept]
        self.count[batch.played] += batch.counts
        self.steepest.set(batch.played, self._slopes(batch.played))

    def among_seen(self) -> Distribution:
        epsilon = self.options.epsilon
        return Mixture([(1 - epsilon, self.steepest), (epsilon, Uniform(self.context.size))])

    def why_uniform(self) -> str | None:
        seen = self.seen
        if not seen.any() or self.count[seen].min() < 2 or self.steepest.scores[seen].any():
            return None
        return "no level's return is changing. Check that the returns you report are the real ones"
