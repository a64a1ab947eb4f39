"""Learning progress (Kanitscheider et al., 2021): favour levels whose success rate is moving."""

from __future__ import annotations

from typing import Any

import numpy as np
import pydantic

from seedsched.core.distributions import Distribution, Proportional, SumTree, Thinned, Weighted
from seedsched.core.registry import register_strategy
from seedsched.core.strategies import Batch, LevelHistory
from seedsched.core.validation import Float
from seedsched.strategies.adaptive import Adaptive, AdaptiveOptions, why_successes_are_no_guide

_FEW_LEVELS = 10_000


@register_strategy("learning_progress")
class LearningProgress(Adaptive):
    """Weighs each level by the z-score of its progress, which moves when any level does.

    A small run computes all weights anew, which spreads its draws evenly. A large one computes only
    those of the levels that come up, at O(log levels) an episode.
    """

    class Options(AdaptiveOptions):
        alpha: Float = pydantic.Field(0.1, gt=0, lt=1, description="Rate of both moving averages.")
        theta: Float = pydantic.Field(0.1, gt=0, lt=1, description="Below 0.5 stresses rare wins.")

    derived = ("evenly", "progress", "squares")
    needs = "success"

    def setup(self) -> None:
        super().setup()
        self.fast = np.zeros(self.context.size)
        self.slow = np.zeros(self.context.size)
        self.judged = np.zeros(self.context.size, bool)

    def rebuild(self) -> None:
        super().rebuild()
        progress = self._progress(np.arange(self.context.size))
        self.evenly = Proportional(self.seen.astype(np.int32))
        self.progress, self.squares = SumTree(progress), SumTree(progress**2)

    def estimate(self, past: LevelHistory) -> dict[str, Any]:
        rates, judged = np.nan_to_num(past.success_rates), np.isfinite(past.success_rates)
        return super().estimate(past) | {"fast": rates, "slow": rates.copy(), "judged": judged}

    def learn(self, batch: Batch, first_time: np.ndarray) -> None:
        tries = batch.total(batch.successes >= 0)
        levels = batch.played[tries > 0]
        p = batch.total(batch.successes > 0)[tries > 0] / tries[tries > 0]
        # Both averages start at the first rate: a level solved from the start is no progress.
        alpha = np.where(self.judged[levels], self.options.alpha, 1.0)
        self.fast[levels] = alpha * p + (1 - alpha) * self.fast[levels]
        self.slow[levels] = alpha * self.fast[levels] + (1 - alpha) * self.slow[levels]
        self.judged[levels] = True
        progress = self._progress(levels)
        self.evenly.tree.set(first_time, 1)
        self.progress.set(levels, progress)
        self.squares.set(levels, progress**2)

    def _progress(self, levels: np.ndarray) -> np.ndarray:
        theta = self.options.theta
        fast, slow = (
            (1 - theta) * p / (p + theta * (1 - 2 * p))
            for p in (self.fast[levels], self.slow[levels])
        )
        return np.abs(fast - slow)

    def among_seen(self) -> Distribution:
        progress = self.progress.leaves
        if self.context.size <= _FEW_LEVELS:
            mean, deviation = progress[self.seen].mean(), progress[self.seen].std()
            return Weighted(self.seen * _weights(progress, mean, deviation))
        count = self.evenly.tree.total
        mean = self.progress.total / count
        deviation = max(self.squares.total / count - mean**2, 0.0) ** 0.5
        return Thinned(self.evenly, lambda levels: _weights(progress[levels], mean, deviation))

    def why_uniform(self) -> str | None:
        return why_successes_are_no_guide(self.slow[self.judged])


def _weights(progress: np.ndarray, mean: float, deviation: float) -> np.ndarray:
    z = (progress - mean) / max(deviation, 1e-12)
    return 1 / (1 + np.exp(-z.clip(-700, 700)))
