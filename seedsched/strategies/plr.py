"""Prioritized Level Replay and Robust PLR (Jiang et al., 2021)."""

from __future__ import annotations

from typing import ClassVar, Literal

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


# A preset's options were measured together. The default preset's values are those of `PLROptions`.
PRESETS: dict[str, dict[str, str | float]] = {
    "default": {},
    "paper": {"transform": "rank", "temperature": 0.1, "smoothing": 1.0},
}


class PLROptions(AdaptiveOptions):
    preset: Literal["default", "paper"] | None = pydantic.Field(
        None,
        exclude=True,  # a stored config spells every option out
        description="The defaults for the options that you leave out.",
    )
    score: ScoreName = pydantic.Field("value_l1", description="What the learner measures.")
    transform: Transform = pydantic.Field(
        "power", description="From scores to weights. The paper's is rank."
    )
    temperature: Float = pydantic.Field(
        0.5,
        ge=1e-6,
        description="A lower value favours the top levels more. The paper's is 0.1.",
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
    def _apply_preset(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        preset = PRESETS.get(str(data.get("preset")), {})  # the field refuses an unknown preset
        return {**preset, **data}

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

    def estimate(self, past: LevelHistory) -> dict[str, np.ndarray]:
        scores = np.nan_to_num(past.scores)
        last_played = (past.episodes > 0).astype(np.int64)  # all seen levels are equally stale
        return super().estimate(past) | {"scores": scores, "last_played": last_played}

    def update(self, batch: Batch) -> None:
        # A probe with no score would make its level seen with a score of 0, and so hide the level.
        super().update(batch.without_probes())

    def _priorities(self, levels: np.ndarray) -> np.ndarray:
        """Return log weights for power and softmax, and scores to rank for the other transforms."""
        options = self.options
        scores = self.scores[levels]
        if options.score not in POLICY_SCORES:
            scores = self.context.common_scale(levels, scores)
        if options.transform == "power":  # the floor makes all-zero scores a tie, not 0 / 0
            return np.log(np.maximum(scores, 1e-300)) / options.temperature
        if options.transform == "softmax":
            return scores / options.temperature
        return scores

    def _rank_weights(self, ranks: np.ndarray) -> np.ndarray:
        if self.options.transform == "rank":
            return ranks ** (-1 / self.options.temperature)
        k = self.options.k if self.options.transform == "top_k" else 1  # greedy keeps one level
        return (ranks <= k).astype(float)

    def learn(self, batch: Batch, newly_seen: np.ndarray) -> None:
        # For each played level, the position of its last episode in the batch, counted from 1.
        last_episode = np.zeros(len(batch.played), np.int64)
        np.maximum.at(last_episode, batch.groups, np.arange(1, len(batch.levels) + 1))
        self.by_staleness.update(batch.played, self.by_staleness.clock + last_episode, newly_seen)

        alpha = self.options.smoothing
        self.scores[batch.scored] = (1 - alpha) * self.scores[batch.scored] + alpha * batch.scores
        changed = batch.scored[self.seen[batch.scored]]
        if len(newly_seen):
            changed = np.union1d(changed, newly_seen)
        self.by_score.set(changed, self._priorities(changed))

    def among_seen(self) -> Distribution:
        stale_share = self.options.staleness if self.by_staleness.total else 0.0
        epsilon = self.options.epsilon if self.options.transform == "epsilon_greedy" else 0.0
        uniform_over_seen = self.by_staleness.seen
        return Mixture(
            [
                ((1 - stale_share) * (1 - epsilon), self.by_score),
                ((1 - stale_share) * epsilon, uniform_over_seen),
                (stale_share, self.by_staleness),
            ]
        )

    def level_scores(self) -> np.ndarray:
        return self.scores

    def why_uniform(self) -> str | None:
        scores = self.scores[self.seen]
        if not len(scores):
            return None
        if not scores.any():
            return "every score is 0. Check the scores that you report, or choose another `score`"
        if self.options.transform == "power" and scores.max() <= 0:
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
    """Explores to score levels, and trains only on replays. `max_probability` caps the replays."""

    Options = RobustOptions

    def _replay_share(self) -> float:
        any_seen = len(self.unseen) < self.context.size
        return self.options.replay_probability if any_seen else 0.0

    def distribution(self) -> Distribution:
        replay_share = self._replay_share()
        if not replay_share:
            return self.unseen
        unseen_share = self.unseen_share((1 - replay_share) * self.context.draws_per_round)
        any_level = self.without_stuck(Uniform(self.context.size))
        unseen = self.without_stuck(self.unseen)
        explore = self.with_stuck(Mixture([(unseen_share, unseen), (1 - unseen_share, any_level)]))
        replay = self.cap(self.without_stuck(self.among_seen()))
        # Replays come first, so they take the lowest quantiles, as `replays` assumes.
        return Mixture([(replay_share, replay), (1 - replay_share, explore)])

    def replays(self, draws: Draws) -> np.ndarray:
        return draws.u < self._replay_share()
