"""Robust PLR (Jiang et al., 2021): explore to score levels, and train on replays alone."""

from __future__ import annotations

import numpy as np
import pydantic

from seedsched.core.distributions import Distribution, Mixture, Uniform
from seedsched.core.model import Real, Share
from seedsched.core.strategies.inputs import Draws
from seedsched.core.strategies.plr import PLR, PLROptions
from seedsched.core.strategies.registry import register_strategy


class RobustOptions(PLROptions):
    staleness: Share = 0.3
    replay_probability: Real = pydantic.Field(0.5, gt=0, lt=1)

    def replays_only(self) -> bool:
        return True


@register_strategy("robust_plr")
class RobustPLR(PLR):
    """O(log levels) an episode. `max_probability` caps the distribution of replays."""

    Options = RobustOptions

    def _replay_share(self) -> float:
        return self.options.replay_probability if len(self.unseen) < self.context.size else 0.0

    def distribution(self) -> Distribution:
        share = self._replay_share()
        if not share:
            return self.unseen
        new = self.unseen_share((1 - share) * self.context.draws_per_round)
        anywhere = self.unstuck(Uniform(self.context.size))
        explore = self.with_stuck(Mixture([(new, self.unstuck(self.unseen)), (1 - new, anywhere)]))
        return Mixture([(share, self.cap(self.unstuck(self.among_seen()))), (1 - share, explore)])

    def replays(self, draws: Draws) -> np.ndarray:
        return draws.u < self._replay_share()
