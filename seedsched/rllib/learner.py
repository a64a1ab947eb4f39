"""What a curriculum adds to RLlib's learner."""

from __future__ import annotations

from typing import Any

import torch
from ray.rllib.algorithms.ppo.ppo_learner import PPOLearner
from ray.rllib.connectors.learner import AddOneTsToEpisodesAndTruncate, GeneralAdvantageEstimation
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.learner import Learner
from ray.rllib.core.rl_module.apis import ValueFunctionAPI

from seedsched.core.digest import fingerprint
from seedsched.core.sequence import derive
from seedsched.errors import ConfigError
from seedsched.rllib import internals, settings
from seedsched.rllib.normalizers import ReturnNormalizer
from seedsched.rllib.scoring import NoteEpisodes, NothingToTrainOn, ScoreEpisodes
from seedsched.training.determinism import describe_system, make_deterministic
from seedsched.training.generators import OwnGenerators
from seedsched.training.signals import ChunkScorer, Fragment


class CurriculumLearner(Learner):
    def build(self) -> None:
        if hasattr(self, "_scoring"):
            return
        options = settings.options_of(self.config)
        make_deterministic(options.threads)
        super().build()
        internals.check_learner(self, isinstance(self, PPOLearner))
        rank = self._rank_in_group()
        self._generators = OwnGenerators(derive(settings.seed_of(self.config), "learner", rank))

        pipeline, strategy = internals.learner_pipeline(self), settings.strategy_of(self.config)
        connectors = pipeline.connectors if pipeline else []
        gae = next((c for c in connectors if isinstance(c, GeneralAdvantageEstimation)), None)
        on_policy = any(isinstance(c, AddOneTsToEpisodesAndTruncate) for c in connectors)
        critic = isinstance(self.module[DEFAULT_MODULE_ID].unwrapped(), ValueFunctionAPI)
        # With PPO the values are needed anyway, so scores come free, whatever the strategy.
        score = strategy.learner_score() or ("value_l1" if gae else None)
        if (score and not (on_policy and critic)) or (options.normalize_returns and not on_policy):
            raise ConfigError(
                f"{strategy.name if score else 'normalize_returns'} needs a learner that builds "
                "its own batches from fresh episodes and has a value function, such as PPO, APPO "
                "or IMPALA with no aggregator actors. learnability works with any algorithm"
            )
        gamma = self.config.gamma
        self._scoring = ScoreEpisodes(
            gae,
            ChunkScorer(score, gamma, getattr(self.config, "lambda_", 0.95)) if score else None,
            ReturnNormalizer(gamma) if options.normalize_returns else None,
            strategy.parsed().replays_only(),
        )
        if on_policy:
            place = connectors.index(gae) if gae else len(connectors)
            connectors[place : place + 1] = [self._scoring]
            connectors.insert(0, NoteEpisodes())

    @staticmethod
    def _rank_in_group() -> int:
        distributed = torch.distributed
        return (
            distributed.get_rank()
            if distributed.is_available() and distributed.is_initialized()
            else 0
        )

    def update(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with self._generators:
                return super().update(*args, **kwargs)
        except NothingToTrainOn:
            return self.metrics.reduce()

    def take_fragments(self) -> list[Fragment]:
        fragments, self._scoring.fragments = self._scoring.fragments, []
        return fragments

    def _parts(self) -> dict[str, Any]:
        parts = {"scorer": self._scoring.scorer, "normalizer": self._scoring.normalizer}
        return {name: part for name, part in parts.items() if part is not None}

    def fingerprints(self) -> dict[str, str]:
        coefficients = internals.schedule_state(self)["coefficients"]
        return {
            "weights": fingerprint(self.module.get_state()),
            "optimizer": fingerprint(internals.optimizer_states(self), coefficients),
            "normalizer": fingerprint(self._scoring.normalizer),
            "generators": fingerprint(self._generators.state),
        }

    def system(self) -> dict[str, Any]:
        return describe_system()

    def curriculum_state(self) -> dict[str, Any]:
        return {
            **{name: part.state_dict() for name, part in self._parts().items()},
            "generators": self._generators.state,
            "schedules": internals.schedule_state(self),
            "fragments": list(self._scoring.fragments),
        }

    def load_curriculum_state(self, states: list[dict[str, Any]]) -> None:
        """Take this learner's own among the states of all learners."""
        state = states[self._rank_in_group() % len(states)]
        for name, part in self._parts().items():
            if name in state:
                part.load_state_dict(state[name])
        self._generators.state = state["generators"]
        internals.load_schedule_state(self, state["schedules"])
        self._scoring.fragments = list(state["fragments"])
