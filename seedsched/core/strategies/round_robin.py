"""Each level in turn."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from seedsched.core.distributions import Distribution, Uniform
from seedsched.core.levels import Pool
from seedsched.core.ranking import Ranked
from seedsched.core.sizes import Size
from seedsched.core.strategies.base import FixedShape
from seedsched.core.strategies.inheritance import Past
from seedsched.core.strategies.inputs import Batch, Draws
from seedsched.core.strategies.options import StrategyOptions
from seedsched.core.strategies.registry import register_strategy

_GOLDEN_RATIO = (1 + 5**0.5) / 2  # its multiples are evenly spaced, however many there are


@register_strategy("round_robin")
class RoundRobin(FixedShape):
    """Deals a queue of the least-played levels out to the lanes, like cards.

    A slow lane leaves some of its share unplayed, and those levels head the next round's queue.
    O(log levels) an episode.
    """

    class Options(StrategyOptions):
        def state_size(self, pools: Sequence[Pool]) -> Size:
            return Size(saved=8, derived=70).times(sum(pool.size for pool in pools))

    derived = ("queue",)

    def setup(self) -> None:
        self.plays = np.zeros(self.context.size, np.int64)

    def rebuild(self) -> None:
        self.queue = Ranked(-1.0 * self.plays, np.ones(len(self.plays), bool), np.ones_like)

    def inherit(self, past: Past) -> None:
        """A new level joins the least played, and does not take every turn to catch up."""
        super().inherit(past)
        if past.predecessor and (kept := past.predecessor.places >= 0).any():
            self.plays[~kept] = self.plays[kept].min()
            self.rebuild()

    def update(self, batch: Batch) -> None:
        batch = batch.without_probes()
        self.plays[batch.played] += batch.counts
        # Or levels that are always abandoned would stay at the head of the queue.
        stuck = batch.abandoned[np.isin(batch.abandoned, self.context.stuck)]
        np.add.at(self.plays, stuck, 1)
        changed = np.union1d(batch.played, stuck)
        self.queue.set(changed, -1.0 * self.plays[changed])

    def distribution(self) -> Distribution:
        return Uniform(self.context.size)  # the shares in the long run

    def draw(self, draws: Draws) -> np.ndarray:
        size = self.context.size
        # Until it is known how many lanes there are, only each worker's first goes in order.
        in_order = int(draws.worker * _GOLDEN_RATIO % 1 * size) + draws.turns
        places = np.where(draws.lanes == 0, in_order, (draws.u * size).astype(np.int64))
        places = np.where(draws.ranks < 0, places, draws.turns * draws.known_lanes + draws.ranks)
        return self.queue.at(places % size)
