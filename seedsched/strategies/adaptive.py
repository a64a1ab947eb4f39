"""The base class of the strategies that learn from episodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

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

SMALL_BUDGET = 1000  # up to this many levels, all are played before any is favoured
UNSEEN_SHARE = 0.4  # with more levels, the largest share of the draws that unseen levels get


class AdaptiveOptions(StrategyOptions):
    max_probability: Float | None = pydantic.Field(
        None, gt=0, le=1, description="A cap on any level's probability. Costs O(levels) a round."
    )

    def why_slow(self, pools: Sequence[Pool], live: bool) -> str | None:
        size = sum(pool.size for pool in pools)
        limit = CAPPED_LEVELS_LIVE if live else CAPPED_LEVELS
        if self.max_probability is None or size <= limit:
            return None
        return (
            f"max_probability recomputes all {size:,} levels' shares after each "
            f"{'report' if live else 'round'}, and its limit is {limit:,} levels. Remove it, and "
            "flatten the weights by the strategy's other options; or use fewer levels"
        )


class Adaptive(Strategy):
    """Splits the draws among unseen, seen and stuck levels, and applies `max_probability`.

    A level is unseen until an episode on it has ended, and stuck while its episodes keep being
    abandoned. A subclass defines `learn` and `among_seen`.
    """

    derived: ClassVar[tuple[str, ...]] = ("unseen",)
    keeps_shapes = True

    def setup(self) -> None:
        self.seen = np.zeros(self.context.size, bool)

    def rebuild(self) -> None:
        self.unseen = Unseen(self.seen, self.context.seed)

    def estimate(self, past: LevelHistory) -> dict[str, np.ndarray]:
        """Return the parts of the state that follow from the run's statistics."""
        return {"seen": past.episodes > 0}

    def inherit(self, past: LevelHistory) -> None:
        state = self.state_dict() | self.estimate(past)
        if past.previous is not None:
            state = carry_over(past.previous, state)
        self.load_state_dict(state)

    def update(self, batch: Batch) -> None:
        newly_seen = batch.played[~self.seen[batch.played]]
        self.seen[newly_seen] = True
        self.unseen.remove(newly_seen)
        self.learn(batch, newly_seen)

    def learn(self, batch: Batch, newly_seen: np.ndarray) -> None:
        """Update the priorities. `newly_seen` has the levels that were unseen before the batch."""
        raise NotImplementedError

    def among_seen(self) -> Distribution:
        """Return the distribution of the draws that are not set aside for unseen levels."""
        raise NotImplementedError

    def distribution(self) -> Distribution:
        if len(self.unseen) == self.context.size:
            return self.unseen
        unseen_share = self.unseen_share(self.context.draws_per_round)
        distribution = self.without_stuck(self.unseen)
        if unseen_share < 1:
            among_seen = self.without_stuck(self.among_seen())
            distribution = Mixture([(unseen_share, distribution), (1 - unseen_share, among_seen)])
        return self.cap(self.with_stuck(distribution))

    def unseen_share(self, draws: float) -> float:
        """Return the share of `draws` that goes to unseen levels.

        An unseen level gets at most two draws. With two, few levels are missed, and the last unseen
        levels do not take a whole round.
        """
        stuck_unseen = int(np.count_nonzero(~self.seen[self.context.stuck]))
        two_draws_each = 2 * (len(self.unseen) - stuck_unseen) / max(1, draws)
        largest_share = 1.0 if self.context.size <= SMALL_BUDGET else UNSEEN_SHARE
        return min(two_draws_each, largest_share)

    def without_stuck(self, distribution: Distribution) -> Distribution:
        """Leave the stuck levels out, unless every level is stuck.

        A stuck level stays unseen, or keeps its last score and grows stale, so it would come to
        take every draw.
        """
        stuck = self.context.stuck
        if 0 < len(stuck) < self.context.size:
            return Excluding(distribution, stuck)
        return distribution

    def with_stuck(self, distribution: Distribution) -> Distribution:
        """Mix the stuck levels back in, with the share that uniform sampling would give them."""
        stuck = self.context.stuck
        if not len(stuck):
            return distribution
        size = self.context.size
        stuck_share = len(stuck) / size
        return Mixture([(1 - stuck_share, distribution), (stuck_share, Listed(stuck, size))])

    def cap(self, distribution: Distribution) -> Distribution:
        if self.options.max_probability is None:
            return distribution
        return Weighted(capped(distribution.probabilities(), self.options.max_probability))


def why_successes_are_no_guide(rates: np.ndarray) -> str | None:
    """Return `Sampler.why_uniform` for a strategy that ranks levels by these success rates."""
    if not len(rates):
        return None
    if rates.max() == 0:
        cause = "no episode has succeeded"
        direction = "lower"
    elif rates.min() == 1:
        cause = "every episode has succeeded"
        direction = "higher"
    else:
        return None
    return (
        f"{cause}. Set a {direction} success_return on the pool, or choose a strategy that needs "
        "no successes, such as frontier"
    )
