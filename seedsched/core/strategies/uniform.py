"""Every level equally often."""

from __future__ import annotations

import numpy as np

from seedsched.core.distributions import Distribution, Uniform, permutation
from seedsched.core.strategies.base import FixedShape
from seedsched.core.strategies.inputs import Draws
from seedsched.core.strategies.registry import register_strategy


@register_strategy("uniform")
class UniformStrategy(FixedShape):
    """O(1) an episode."""

    derived = ("order",)

    def rebuild(self) -> None:
        # Without a permutation, a lane's next level would always be half the list away.
        self.order = permutation(self.context.size, self.context.seed)

    def distribution(self) -> Distribution:
        return Uniform(self.context.size)

    def draw(self, draws: Draws) -> np.ndarray:
        return self.order[super().draw(draws)].astype(np.int64)
