"""Learning progress (Kanitscheider et al., 2021): favour levels whose success rate is moving."""

from __future__ import annotations

from typing import Any

import numpy as np
import pydantic

from seedsched.core.distributions import Distribution, Weighted
from seedsched.core.model import Real
from seedsched.core.sizes import Size
from seedsched.core.strategies.adaptive import Adaptive, AdaptiveOptions, why_successes_are_no_guide
from seedsched.core.strategies.inheritance import Past
from seedsched.core.strategies.inputs import Batch
from seedsched.core.strategies.registry import register_strategy


@register_strategy("learning_progress")
class LearningProgress(Adaptive):
    """O(levels) a round: each weight is a z-score, which moves when any level does."""

    class Options(AdaptiveOptions):
        alpha: Real = pydantic.Field(0.1, gt=0, lt=1, description="Rate of both moving averages.")
        theta: Real = pydantic.Field(0.1, gt=0, lt=1, description="Below 0.5 stresses rare wins.")

        def size_per_level(self) -> Size:
            return Size(saved=18, derived=48)

    needs = "success"

    def setup(self) -> None:
        super().setup()
        self.fast = np.zeros(self.context.size)
        self.slow = np.zeros(self.context.size)
        self.judged = np.zeros(self.context.size, bool)

    def estimate(self, past: Past) -> dict[str, Any]:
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

    def among_seen(self) -> Distribution:
        theta = self.options.theta
        fast, slow = (
            (1 - theta) * p / (p + theta * (1 - 2 * p))
            for p in (self.fast[self.seen], self.slow[self.seen])
        )
        progress = np.abs(fast - slow)
        z = (progress - progress.mean()) / max(progress.std(), 1e-12)
        weights = np.zeros(self.context.size)
        weights[self.seen] = 1 / (1 + np.exp(-z.clip(-700, 700)))
        return Weighted(weights)

    def why_uniform(self) -> str | None:
        return why_successes_are_no_guide(self.slow[self.judged])
