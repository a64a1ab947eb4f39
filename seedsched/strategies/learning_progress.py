"""Learning progress (Kanitscheider et al., 2021): favour levels whose success rate is moving."""

from __future__ import annotations

import numpy as np
import pydantic

from seedsched.core.distributions import Distribution, Proportional, SumTree, Thinned, Weighted
from seedsched.core.registry import register_strategy
from seedsched.core.strategies import Batch, LevelHistory
from seedsched.core.validation import Float
from seedsched.strategies.adaptive import Adaptive, AdaptiveOptions, why_successes_are_no_guide

_FEW_LEVELS = 10_000  # up to this many, every level's weight is computed after each update


@register_strategy("learning_progress")
class LearningProgress(Adaptive):
    """Weighs each level by the z-score of its progress.

    Progress is the gap between a fast and a slow moving average of the success rate. A change in
    one level's progress moves every z-score. A small run then computes all weights again, which
    spreads its draws evenly. A large run draws seen levels uniformly and keeps each draw with the
    level's weight as its chance, at O(log levels) an episode.
    """

    class Options(AdaptiveOptions):
        alpha: Float = pydantic.Field(0.1, gt=0, lt=1, description="Rate of both moving averages.")
        theta: Float = pydantic.Field(0.1, gt=0, lt=1, description="Below 0.5 stresses rare wins.")

    derived = ("uniform_over_seen", "progress", "squared_progress")
    needs = "success"

    def setup(self) -> None:
        super().setup()
        self.fast = np.zeros(self.context.size)
        self.slow = np.zeros(self.context.size)
        self.judged = np.zeros(self.context.size, bool)  # whether the level has a success rate

    def rebuild(self) -> None:
        super().rebuild()
        progress = self._progress(np.arange(self.context.size))
        self.uniform_over_seen = Proportional(self.seen.astype(np.int32))
        self.progress = SumTree(progress)
        self.squared_progress = SumTree(progress**2)

    def estimate(self, past: LevelHistory) -> dict[str, np.ndarray]:
        rates = np.nan_to_num(past.success_rates)
        judged = np.isfinite(past.success_rates)
        return super().estimate(past) | {"fast": rates, "slow": rates.copy(), "judged": judged}

    def learn(self, batch: Batch, newly_seen: np.ndarray) -> None:
        tries = batch.total(batch.successes >= 0)  # an unknown success is -1
        wins = batch.total(batch.successes > 0)
        tried = tries > 0
        levels = batch.played[tried]
        success_rate = wins[tried] / tries[tried]
        # Both averages start at the first rate: a level solved from the start is no progress.
        alpha = np.where(self.judged[levels], self.options.alpha, 1.0)
        self.fast[levels] = alpha * success_rate + (1 - alpha) * self.fast[levels]
        self.slow[levels] = alpha * self.fast[levels] + (1 - alpha) * self.slow[levels]
        self.judged[levels] = True
        progress = self._progress(levels)
        self.uniform_over_seen.tree.set(newly_seen, 1)
        self.progress.set(levels, progress)
        self.squared_progress.set(levels, progress**2)

    def _progress(self, levels: np.ndarray) -> np.ndarray:
        fast = _reweighted(self.fast[levels], self.options.theta)
        slow = _reweighted(self.slow[levels], self.options.theta)
        return np.abs(fast - slow)

    def among_seen(self) -> Distribution:
        progress = self.progress.leaves
        if self.context.size <= _FEW_LEVELS:
            of_seen = progress[self.seen]
            return Weighted(self.seen * _weights(progress, of_seen.mean(), of_seen.std()))
        seen_count = self.uniform_over_seen.tree.total
        mean = self.progress.total / seen_count
        deviation = max(self.squared_progress.total / seen_count - mean**2, 0.0) ** 0.5
        return Thinned(
            self.uniform_over_seen, lambda levels: _weights(progress[levels], mean, deviation)
        )

    def why_uniform(self) -> str | None:
        return why_successes_are_no_guide(self.slow[self.judged])


def _reweighted(rate: np.ndarray, theta: float) -> np.ndarray:
    """Rescale success rates. A `theta` below 0.5 magnifies the differences between low rates."""
    return (1 - theta) * rate / (rate + theta * (1 - 2 * rate))


def _weights(progress: np.ndarray, mean: float, deviation: float) -> np.ndarray:
    """Return the sigmoid of each z-score."""
    z = (progress - mean) / max(deviation, 1e-12)
    return 1 / (1 + np.exp(-z.clip(-700, 700)))  # exp overflows a little above 700
