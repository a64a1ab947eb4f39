"""What the strategies that learn from episodes share: how they split the draws, and a cap."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import pydantic

from seedsched.core.distributions import (
    Distribution,
    Excluding,
    Listed,
    Mixture,
    Unseen,
    Weighted,
    capped,
)
from seedsched.core.levels import Pool
from seedsched.core.limits import CAPPED_LEVELS, CAPPED_LEVELS_LIVE
from seedsched.core.strategies import Batch, LevelHistory, StrategyOptions
from seedsched.core.validation import Float
from seedsched.strategies.base import Strategy, carry_over

SMALL_BUDGET = 1000  # levels, which are all played before any is favoured
NEW_SHARE = 0.4  # of the draws go to new levels, in a larger budget


class AdaptiveOptions(StrategyOptions):
    max_probability: Float | None = pydantic.Field(
        None, gt=0, le=1, description="A cap on any level's probability. Costs O(levels) a round."
    )

    def why_slow(self, pools: Sequence[Pool], live: bool) -> str | None:
        size, most = sum(pool.size for pool in pools), CAPPED_LEVELS_LIVE if live else CAPPED_LEVELS
        if self.max_probability is None or size <= most:
            return None
        return (
            f"max_probability recomputes all {size:,} levels' shares after each "
            f"{'report' if live else 'round'}, and its limit is {most:,} levels. Remove it, and "
            "flatten the weights by the strategy's other options; or use fewer levels"
        )


class Adaptive(Strategy):
    """Gives a share of the draws to new levels, and the rest to those that have been played.

    A level is new until an episode on it has ended. A subclass defines `learn`, and `among_seen`
    for its own priorities among the others.
    """

    derived: ClassVar[tuple[str, ...]] = ("unseen",)
    keeps_shapes = True

    def setup(self) -> None:
        self.seen = np.zeros(self.context.size, bool)

    def rebuild(self) -> None:
        self.unseen = Unseen(self.seen, self.context.seed)

    def estimate(self, past: LevelHistory) -> dict[str, Any]:
        """Return the parts of the state that follow from the run's statistics."""
        return {"seen": past.episodes > 0}

    def inherit(self, past: LevelHistory) -> None:
        state = self.state_dict() | self.estimate(past)
        self.load_state_dict(carry_over(past.previous, state) if past.previous else state)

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
        share = self.unseen_share(self.context.draws_per_round)
        chosen = self.unstuck(self.unseen)
        if share < 1:
            chosen = Mixture([(share, chosen), (1 - share, self.unstuck(self.among_seen()))])
        return self.cap(self.with_stuck(chosen))

    def unseen_share(self, draws: float) -> float:
        """Return the share of `draws` that goes to new levels.

        It is at most two draws for each. Few are then missed, and the last of them do not take a
        whole round.
        """
        stuck_unseen = int(np.count_nonzero(~self.seen[self.context.stuck]))
        twice_each = 2 * (len(self.unseen) - stuck_unseen) / max(1, draws)
        return min(twice_each, 1.0 if self.context.size <= SMALL_BUDGET else NEW_SHARE)

    # A level that is always abandoned stays unseen, or keeps its last score and grows stale, so
    # it would come to take every draw. It gets the share that uniform sampling would give it.

    def unstuck(self, distribution: Distribution) -> Distribution:
        stuck = self.context.stuck
        return (
            Excluding(distribution, stuck) if 0 < len(stuck) < self.context.size else distribution
        )

    def with_stuck(self, others: Distribution) -> Distribution:
        stuck, size = self.context.stuck, self.context.size
        if not len(stuck):
            return others
        return Mixture([(1 - len(stuck) / size, others), (len(stuck) / size, Listed(stuck, size))])

    def cap(self, distribution: Distribution) -> Distribution:
        if self.options.max_probability is None:
            return distribution
        return Weighted(capped(distribution.probabilities(), self.options.max_probability))


def why_successes_are_no_guide(rates: np.ndarray) -> str | None:
    """Return `Sampler.why_uniform` for a strategy that ranks levels by these success rates."""
    if not len(rates) or not (rates.max() == 0 or rates.min() == 1):
        return None
    which, change = ("no", "lower") if rates.max() == 0 else ("every", "higher")
    return (
        f"{which} episode has succeeded. Set a {change} success_return on the pool, or choose a "
        "strategy that needs no successes, such as frontier"
    )
