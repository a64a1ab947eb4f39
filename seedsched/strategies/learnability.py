"""Learnability (Rutherford et al., 2024): favour levels that the agent sometimes solves."""

from __future__ import annotations

from typing import Any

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
        window: Int = pydantic.Field(20, ge=2, lt=2**31, description="Episodes that p recalls.")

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
        self.top = Ranked(self._priorities(slice(None)), self.seen, lambda rank: (rank <= k) * 1.0)

    def estimate(self, past: LevelHistory) -> dict[str, Any]:
        tries = np.minimum(past.episodes, self.options.window) * np.isfinite(past.success_rates)
        known = {"tries": tries * 1.0, "wins": tries * np.nan_to_num(past.success_rates)}
        return super().estimate(past) | known

    def _priorities(self, levels: np.ndarray | slice) -> np.ndarray:
        p = self.wins[levels] / np.maximum(self.tries[levels], 1e-300)
        return p * (1 - p)

    def learn(self, batch: Batch, first_time: np.ndarray) -> None:
        levels, tries = batch.played, batch.total(batch.successes >= 0)
        kept = (1 - 1 / self.options.window) ** tries
        self.wins[levels] = kept * self.wins[levels] + batch.total(batch.successes > 0)
        self.tries[levels] = kept * self.tries[levels] + tries
        self.top.set(levels, self._priorities(levels))

    def among_seen(self) -> Distribution:
        # The draws for unseen levels are uniform too, so they count toward that share.
        new = self.unseen_share(self.context.draws_per_round)
        share = max(0.0, (self.options.uniform_share - new) / (1 - new))
        return Mixture([(1 - share, self.top), (share, Uniform(self.context.size))])

    def why_uniform(self) -> str | None:
        judged = np.flatnonzero(self.tries)
        if reason := why_successes_are_no_guide(self.wins[judged] / self.tries[judged]):
            return reason
        retried = len(judged) and self.tries[judged].min() > 1
        if retried and not self._priorities(judged).any():
            return "each level is either always or never solved. Add levels of a difficulty between"
        return None
