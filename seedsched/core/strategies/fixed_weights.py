"""Weights that the user sets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

import numpy as np
import pydantic

from seedsched.core.levels import Pool
from seedsched.core.model import Real
from seedsched.core.sizes import Size
from seedsched.core.strategies.base import FixedShape
from seedsched.core.strategies.options import StrategyOptions
from seedsched.core.strategies.registry import register_strategy
from seedsched.errors import ConfigError


@register_strategy("fixed_weights")
class FixedWeights(FixedShape):
    """O(log levels) an episode."""

    class Options(StrategyOptions):
        weights: tuple[Annotated[Real, pydantic.Field(ge=0)], ...] = pydantic.Field(
            description="One for each pool, shared evenly by its levels; or one for each level."
        )

        def check_pools(self, pools: Sequence[Pool]) -> None:
            levels = sum(pool.size for pool in pools)
            if len(self.weights) not in (len(pools), levels):
                raise ConfigError(
                    f"give a weight for each pool ({len(pools)}) or each level ({levels}), "
                    f"got {len(self.weights)}"
                )
            if not any(self.weights):
                raise ConfigError("at least one weight must be above 0")

        def state_size(self, pools: Sequence[Pool]) -> Size:
            listed = Size(saved=25, derived=64).times(len(self.weights))  # as JSON, and as objects
            return super().state_size(pools).plus(listed)

    def weights(self) -> np.ndarray:
        weights = np.array(self.options.weights)
        if len(weights) == self.context.size:
            return weights
        sizes = np.diff(self.context.levels.offsets)
        return np.repeat(weights / sizes, sizes)

    def invalidate(self) -> None:
        """The distribution never changes."""
