"""The strategies that do not adapt: uniform, fixed weights and round robin."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

import numpy as np
import pydantic

from seedsched.core.distributions import Distribution, Ranked, Uniform
from seedsched.core.levels import Pool
from seedsched.core.registry import register_strategy
from seedsched.core.strategies import Batch, Draws, LevelHistory, StrategyOptions
from seedsched.core.validation import Float
from seedsched.errors import ConfigError
from seedsched.strategies.base import Strategy

# The fractional parts of its multiples are evenly spaced, however many multiples there are.
_GOLDEN_RATIO = (1 + 5**0.5) / 2


@register_strategy("uniform")
class UniformStrategy(Strategy):
    """Every level is equally likely. O(1) an episode."""

    keeps_shapes = True

    def distribution(self) -> Distribution:
        return Uniform(self.context.size)


@register_strategy("fixed_weights")
class FixedWeights(Strategy):
    """Weights that the user sets. O(log levels) an episode."""

    class Options(StrategyOptions):
        weights: tuple[Annotated[Float, pydantic.Field(ge=0)], ...] = pydantic.Field(
            description="One for each pool, shared evenly by its levels; or one for each level."
        )

        def check_pools(self, pools: Sequence[Pool]) -> None:
            level_count = sum(pool.size for pool in pools)
            if len(self.weights) not in (len(pools), level_count):
                raise ConfigError(
                    f"give a weight for each pool ({len(pools)}) or each level ({level_count}), "
                    f"got {len(self.weights)}"
                )
            if not any(self.weights):
                raise ConfigError("at least one weight must be above 0")

    keeps_shapes = True

    def weights(self) -> np.ndarray:
        weights = np.array(self.options.weights)
        if len(weights) == self.context.size:
            return weights
        pool_sizes = np.diff(self.context.levels.offsets)
        return np.repeat(weights / pool_sizes, pool_sizes)

    def invalidate(self) -> None:
        """Do nothing: the distribution never changes."""


@register_strategy("round_robin")
class RoundRobin(Strategy):
    """Deals a queue of the least-played levels out to the lanes, like cards.

    A slow lane leaves some of its share unplayed, and those levels head the next round's queue.
    O(log levels) an episode.
    """

    derived = ("queue",)
    keeps_shapes = True

    def setup(self) -> None:
        self.plays = np.zeros(self.context.size, np.int64)

    def rebuild(self) -> None:
        every_level = np.ones(len(self.plays), bool)
        self.queue = Ranked(-1.0 * self.plays, every_level, np.ones_like)  # fewest plays first

    def inherit(self, past: LevelHistory) -> None:
        """Start an added level at the fewest plays, or it would take every turn to catch up."""
        super().inherit(past)
        if past.previous is None:
            return
        kept = past.previous.places >= 0
        if kept.any():
            self.plays[~kept] = self.plays[kept].min()
            self.rebuild()

    def update(self, batch: Batch) -> None:
        batch = batch.without_probes()
        self.plays[batch.played] += batch.counts
        # A stuck level's abandoned episodes count as plays, or it would head the queue for good.
        stuck = batch.abandoned[np.isin(batch.abandoned, self.context.stuck)]
        np.add.at(self.plays, stuck, 1)
        changed = np.union1d(batch.played, stuck)
        self.queue.set(changed, -1.0 * self.plays[changed])

    def distribution(self) -> Distribution:
        return Uniform(self.context.size)  # the shares in the long run

    def draw(self, draws: Draws) -> np.ndarray:
        size = self.context.size
        # A lane has no rank among the run's lanes until it has reported. Until then, a worker's
        # first lane goes through the queue from the worker's own start, and the others at random.
        worker_start = int(draws.worker * _GOLDEN_RATIO % 1 * size)
        at_random = (draws.u * size).astype(np.int64)
        unranked = np.where(draws.lanes == 0, worker_start + draws.turns, at_random)
        dealt = draws.turns * draws.known_lanes + draws.ranks
        positions = np.where(draws.ranks < 0, unranked, dealt)
        return self.queue.at(positions % size)
