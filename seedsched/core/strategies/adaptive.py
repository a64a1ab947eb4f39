"""What the strategies that learn from episodes share: unseen levels first, and a cap."""

from __future__ import annotations

from typing import ClassVar

import numpy as np
import pydantic

from seedsched.core.distributions import Distribution, Mixture, Unseen, Weighted, capped
from seedsched.core.model import Real
from seedsched.core.strategies.base import Batch, FixedShape, StrategyOptions


class AdaptiveOptions(StrategyOptions):
    max_probability: Real | None = pydantic.Field(
        None, gt=0, le=1, description="A cap on any level's probability. Costs O(levels) a round."
    )


class Adaptive(FixedShape):
    """Subclasses define `learn`, and `among_seen` for the draws that unseen levels leave."""

    derived: ClassVar[tuple[str, ...]] = ("unseen",)

    def setup(self) -> None:
        self.seen = np.zeros(self.context.size, bool)

    def rebuild(self) -> None:
        self.unseen = Unseen(self.seen, self.context.seed)

    def update(self, batch: Batch) -> None:
        first_time = batch.played[~self.seen[batch.played]]
        self.seen[first_time] = True
        self.unseen.remove(first_time)
        self.learn(batch, first_time)

    def learn(self, batch: Batch, first_time: np.ndarray) -> None:
        raise NotImplementedError

    def among_seen(self) -> Distribution:
        raise NotImplementedError

    def distribution(self) -> Distribution:
        if len(self.unseen) == self.context.size:
            return self.unseen
        # Two draws for each unseen level: an even sample then misses none, and the last few
        # do not take a whole round.
        share = min(1.0, 2 * len(self.unseen) / max(1, self.context.draws_per_round))
        if share == 1:
            return self.cap(self.unseen)
        return self.cap(Mixture([(share, self.unseen), (1 - share, self.among_seen())]))

    def cap(self, distribution: Distribution) -> Distribution:
        if self.options.max_probability is None:
            return distribution
        return Weighted(capped(distribution.probabilities(), self.options.max_probability))
