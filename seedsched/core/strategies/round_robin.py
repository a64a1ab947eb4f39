"""Each level in turn."""

from __future__ import annotations

import numpy as np

from seedsched.core import sequence
from seedsched.core.distributions import Distribution, Uniform
from seedsched.core.strategies.base import Batch, Draws, FixedShape
from seedsched.core.strategies.registry import register_strategy


@register_strategy("round_robin")
class RoundRobin(FixedShape):
    """Lanes walk a queue of the least-played levels, each from its own place. O(levels) a round.

    Lanes cannot see each other within a round, so some may meet; the next queue evens that out.
    """

    derived = ("queue",)

    def setup(self) -> None:
        self.plays = np.zeros(self.context.size, np.int64)

    def rebuild(self) -> None:
        self.queue = np.argsort(self.plays, kind="stable")

    def update(self, batch: Batch) -> None:
        self.plays[batch.played] += batch.counts
        self.rebuild()

    def distribution(self) -> Distribution:
        return Uniform(self.context.size)  # the shares in the long run

    def draw(self, draws: Draws) -> np.ndarray:
        places = sequence.points(0, draws.worker, draws.lanes, np.zeros_like(draws.lanes))
        starts = (places * (self.context.draws_per_round or self.context.size)).astype(np.int64)
        return self.queue[(starts + draws.turns) % self.context.size]
