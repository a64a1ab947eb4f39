"""Learnability (Rutherford et al., 2024): favour levels that the agent sometimes solves."""

from __future__ import annotations

import numpy as np
import pydantic

from seedsched.core.distributions import Distribution, Mixture, Ranked, Uniform
from seedsched.core.registry import register_strategy
from seedsched.core.strategies import Batch, LevelHistory
from seedsched.core.validation import Int, Probability
from seedsched.strategies.adaptive import Adaptive, AdaptiveOptions, why_successes_are_no_guide


@register_strategy("learnability")
class Learnability(Adaptive):
    """The top k levels by p(1 - p), for success rate p, mixed with uniform. O(log levels)."""

    class Options(AdaptiveOptions):
        k: Int | None = pydantic.Field(
            None, ge=1, lt=2**31, description="Default: a tenth of the levels, up to 200."
        )
        uniform_share: Probability = 0.5
        window: Int = pydantic.Field(
            20, ge=2, lt=2**31, description="The success rate covers about this many episodes."
        )

    derived = ("top",)
    needs = "success"

    def setup(self) -> None:
        super().setup()
        self.wins = np.zeros(self.context.size)
        self.tries = np.zeros(self.context.size)

    def rebuild(self) -> None:
        super().rebuild()
        # A tenth of a large budget would be more levels than have been played.
        k = self.options.k or min(max(1, self.context.size // 10), 200)
        priorities = self._priorities(slice(None))
        self.top = Ranked(priorities, self.seen, lambda ranks: (ranks <= k).astype(float))

    def estimate(self, past: LevelHistory) -> dict[str, np.ndarray]:
        has_rate = np.isfinite(past.success_rates)
        tries = np.where(has_rate, np.minimum(past.episodes, self.options.window), 0.0)
        wins = tries * np.nan_to_num(past.success_rates)
        return super().estimate(past) | {"tries": tries, "wins": wins}

    def _priorities(self, levels: np.ndarray | slice) -> np.ndarray:
        success_rate = self.wins[levels] / np.maximum(self.tries[levels], 1e-300)
        return success_rate * (1 - success_rate)

    def learn(self, batch: Batch, newly_seen: np.ndarray) -> None:
        levels = batch.played
        tries = batch.total(batch.successes >= 0)  # an unknown success is -1
        wins = batch.total(batch.successes > 0)
        decay = (1 - 1 / self.options.window) ** tries
        self.wins[levels] = decay * self.wins[levels] + wins
        self.tries[levels] = decay * self.tries[levels] + tries
        self.top.set(levels, self._priorities(levels))

    def among_seen(self) -> Distribution:
        # The draws for unseen levels are uniform too, so they count toward `uniform_share`.
        unseen_share = self.unseen_share(self.context.draws_per_round)
        uniform_share = max(0.0, (self.options.uniform_share - unseen_share) / (1 - unseen_share))
        return Mixture([(1 - uniform_share, self.top), (uniform_share, Uniform(self.context.size))])

    def why_uniform(self) -> str | None:
        tried = np.flatnonzero(self.tries)
        if reason := why_successes_are_no_guide(self.wins[tried] / self.tries[tried]):
            return reason
        all_retried = len(tried) > 0 and self.tries[tried].min() > 1
        if all_retried and not self._priorities(tried).any():
            return "each level is either always or never solved. Add levels of medium difficulty"
        return None
