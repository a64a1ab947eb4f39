"""Prioritized Level Replay and Robust PLR (Jiang et al., 2021)."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

import numpy as np
import pydantic

from seedsched.core.distributions import (
    Distribution,
    LogWeighted,
    Mixture,
    Ranked,
    Staleness,
    Uniform,
)
from seedsched.core.registry import register_strategy
from seedsched.core.strategies import POLICY_SCORES, Batch, Draws, LevelHistory, ScoreName
from seedsched.core.validation import Float, Int, Probability
from seedsched.strategies.adaptive import Adaptive, AdaptiveOptions

Transform = Literal["rank", "power", "softmax", "greedy", "epsilon_greedy", "top_k"]


# Our defaults were measured together, and so were the paper's.
PRESETS: dict[str, dict[str, str | float]] = {
    "default": {},
    "paper": {"transform": "rank", "temperature": 0.1, "smoothing": 1.0},
}


class PLROptions(AdaptiveOptions):
    preset: Literal["default", "paper"] | None = pydantic.Field(
        None,
        exclude=True,  # a stored config spells every option out
        description="Where the options that you leave out come from.",
    )
    score: ScoreName = pydantic.Field("value_l1", description="What the learner measures.")
    transform: Transform = pydantic.Field(
        "power", description="From scores to weights. The paper's is rank."
    )
    temperature: Float = pydantic.Field(
        0.5,
        ge=1e-6,
        description="Lower favours the top more. The paper's is 0.1.",
    )
    staleness: Probability = pydantic.Field(
        0.1, description="Share of draws for long-unplayed levels."
    )
    smoothing: Float = pydantic.Field(
        0.4,
        gt=0,
        le=1,
        description="Weight of the newest score. The paper's is 1.",
    )
    epsilon: Probability = pydantic.Field(0.05, description="Uniform share, for epsilon_greedy.")
    k: Int = pydantic.Field(10, ge=1, lt=2**31, description="Levels kept, for top_k.")
    score_unfinished: bool = pydantic.Field(
        False, description="Count each rollout's part of an episode as a score of its own."
    )

    @pydantic.model_validator(mode="after")
    def _check(self) -> PLROptions:
        if self.score_unfinished and self.score == "max_mc":
            raise ValueError("max_mc needs an episode's return, so it cannot score_unfinished")
        return self

    @pydantic.model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {**PRESETS.get(str(data.get("preset")), {}), **data}

    def learner_score(self) -> str:
        return self.score

    def scores_unfinished(self) -> bool:
        return self.score_unfinished


@register_strategy("plr")
class PLR(Adaptive):
    """Replays levels by their scores and their staleness. O(log levels) an episode."""

    Options: ClassVar[type[PLROptions]] = PLROptions
    derived = ("by_score", "by_staleness")
    needs = "score"

    def setup(self) -> None:
        super().setup()
        self.scores = np.zeros(self.context.size)
        self.last_played = np.zeros(self.context.size, np.int64)

    def rebuild(self) -> None:
        super().rebuild()
        self.by_staleness = Staleness(self.last_played)
        self.last_played = self.by_staleness.last.leaves  # shared, to save memory
        priorities = self._priorities(np.arange(self.context.size))
        self.by_score: Ranked | LogWeighted
        if self.options.transform in ("power", "softmax"):
            self.by_score = LogWeighted(np.where(self.seen, priorities, -np.inf))
        else:
            self.by_score = Ranked(priorities, self.seen, self._rank_weights)

    def estimate(self, past: LevelHistory) -> dict[str, Any]:
        equally_stale = (past.episodes > 0).astype(np.int64)
        known = {"scores": np.nan_to_num(past.scores), "last_played": equally_stale}
        return super().estimate(past) | known

    def update(self, batch: Batch) -> None:
        super().update(batch.without_probes())  # one with no score would only hide its level

    def _priorities(self, levels: np.ndarray) -> np.ndarray:
        options, scores = self.options, self.scores[levels]
        if options.score not in POLICY_SCORES:
            scores = self.context.common_scale(levels, scores)
        if options.transform == "power":  # the floor makes all-zero scores a tie, not 0 / 0
            return np.log(np.maximum(scores, 1e-300)) / options.temperature
        return scores / options.temperature if options.transform == "softmax" else scores

    def _rank_weights(self, ranks: np.ndarray) -> np.ndarray:
        if self.options.transform == "rank":
            return ranks ** (-1 / self.options.temperature)
        return (ranks <= (self.options.k if self.options.transform == "top_k" else 1)) * 1.0

    def learn(self, batch: Batch, first_time: np.ndarray) -> None:
        last = np.zeros(len(batch.played), np.int64)
        np.maximum.at(last, batch.groups, np.arange(1, len(batch.levels) + 1))
        self.by_staleness.update(batch.played, self.by_staleness.clock + last, first_time)
        alpha = self.options.smoothing
        self.scores[batch.scored] = (1 - alpha) * self.scores[batch.scored] + alpha * batch.scores
        changed = batch.scored[self.seen[batch.scored]]
        if len(first_time):
            changed = np.union1d(changed, first_time)
        self.by_score.set(changed, self._priorities(changed))

    def among_seen(self) -> Distribution:
        rho = self.options.staleness if self.by_staleness.total else 0.0
        epsilon = self.options.epsilon if self.options.transform == "epsilon_greedy" else 0.0
        return Mixture(
            [
                ((1 - rho) * (1 - epsilon), self.by_score),
                ((1 - rho) * epsilon, self.by_staleness.seen),
                (rho, self.by_staleness),
            ]
        )

    def level_scores(self) -> np.ndarray:
        return self.scores

    def why_uniform(self) -> str | None:
        scores = self.scores[self.seen]
        if len(scores) and not scores.any():
            return "every score is 0. Check the scores that you report, or choose another `score`"
        if len(scores) and self.options.transform == "power" and scores.max() <= 0:
            return (
                "all scores are negative or 0, and the power transform counts those as 0. Set "
                "`transform: rank`, or use a score that cannot be negative, such as value_l1"
            )
        return None


class RobustOptions(PLROptions):
    staleness: Probability = 0.3
    replay_probability: Float = pydantic.Field(0.5, gt=0, lt=1)

    def replays_only(self) -> bool:
        return True


@register_strategy("robust_plr")
class RobustPLR(PLR):
    """Explores to score levels, and trains on replays alone, which `max_probability` caps."""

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
