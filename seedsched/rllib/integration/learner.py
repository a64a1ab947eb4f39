"""What a curriculum adds to each learner: scores, normalised returns, and their state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ray.rllib.algorithms.ppo.ppo_learner import PPOLearner
from ray.rllib.connectors.learner import AddOneTsToEpisodesAndTruncate, GeneralAdvantageEstimation
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.learner import Learner
from ray.rllib.core.rl_module.apis import TargetNetworkAPI, ValueFunctionAPI
from ray.rllib.utils.typing import ResultDict
from torch import distributed

from seedsched.core.digest import fingerprint
from seedsched.core.sequence import derive
from seedsched.errors import ConfigError
from seedsched.repro.generators import OwnGenerators
from seedsched.rllib import internals
from seedsched.rllib.integration.frames import SetFramesAside
from seedsched.rllib.integration.gradients import average_in_rank_order
from seedsched.rllib.integration.heap import keep_freed_memory
from seedsched.rllib.integration.normalizers import ReturnNormalizer
from seedsched.rllib.integration.plan import Plan
from seedsched.rllib.integration.scoring import NoteEpisodes, NothingToTrainOn, ScoreEpisodes
from seedsched.rllib.integration.values import sees_what_runners_saw
from seedsched.scoring.chunks import ChunkScorer, Fragment
from seedsched.scoring.unfinished import Unfinished

_NEEDS_A_CRITIC = (
    "needs a learner that builds its own batches from fresh episodes and has a value function, "
    "such as PPO, APPO or IMPALA with no aggregator actors. frontier works with any algorithm"
)


class LearnerPart:
    """The `seedsched` attribute of a learner. It is made once RLlib has built the learner."""

    def __init__(self, learner: Learner, plan: Plan) -> None:
        internals.check_learner(learner, isinstance(learner, PPOLearner))
        self.learner, self._plan = learner, plan
        grouped = distributed.is_available() and distributed.is_initialized()
        self.rank: int = distributed.get_rank() if grouped else 0
        self._generators = OwnGenerators(derive(plan.seed, "learner", self.rank))
        self._scoring, self._can_score = _add_scoring(learner, plan)
        self._aside = SetFramesAside()
        pipeline = internals.learner_pipeline(learner)
        if pipeline and self._scoring.gae and isinstance(learner, PPOLearner):
            pipeline.connectors.append(self._aside)
            internals.before_each_minibatch(learner, self._aside.put_back)
        average_in_rank_order(learner)
        keep_freed_memory()

    def start_from(self, seed: int) -> None:
        """Be as a learner that was built with this seed, first weights included."""
        self._plan.use_seed(seed)
        self._generators = OwnGenerators(derive(self._plan.seed, "learner", self.rank))
        with OwnGenerators(self._plan.seed):
            fresh = internals.new_module(self.learner)
        for name, module in fresh.items():
            if isinstance(module, TargetNetworkAPI):
                module.make_target_networks()
            self.learner.module[name].unwrapped().load_state_dict(module.state_dict())

    def update(self, stock: Callable[[], ResultDict]) -> ResultDict:
        """Run RLlib's own update, on this learner's generators."""
        try:
            with self._generators:
                return stock()
        except NothingToTrainOn:
            return self.learner.metrics.reduce()
        finally:
            self._aside.frames = None

    def use_score(self, score: str | None, replays_only: bool, unfinished: bool) -> None:
        """Follow a strategy that the run was reconfigured to."""
        scoring, old = self._scoring, self._scoring.scorer
        score = score or ("value_l1" if scoring.gae else None)
        if score and not self._can_score:
            raise ConfigError(f"the new strategy {_NEEDS_A_CRITIC}")
        scoring.scorer = _scorer(self.learner, score)
        if scoring.scorer and old:
            scoring.scorer.load_state_dict(old.state_dict())
        scoring.replays_only, scoring.scores_unfinished = replays_only, unfinished

    def take_scores(self) -> tuple[list[Fragment], list[Unfinished]]:
        """Return the scores that were computed since the last call."""
        scoring = self._scoring
        fragments, scoring.fragments = scoring.fragments, []
        unfinished, scoring.unfinished = scoring.unfinished, []
        return fragments, unfinished

    def fingerprints(self) -> dict[str, str]:
        coefficients = internals.schedule_state(self.learner)["coefficients"]
        return {
            "weights": fingerprint(self.learner.module.get_state()),
            "optimizer": fingerprint(internals.optimizer_states(self.learner), coefficients),
            "normalizer": fingerprint(self._scoring.normalizer),
            "generators": fingerprint(self._generators.state),
        }

    def _stateful(self) -> dict[str, ChunkScorer | ReturnNormalizer]:
        scoring = self._scoring
        parts = (("scorer", scoring.scorer), ("normalizer", scoring.normalizer))
        return {name: part for name, part in parts if part is not None}

    def state_dict(self) -> dict[str, Any]:
        return {
            **{name: part.state_dict() for name, part in self._stateful().items()},
            "generators": self._generators.state,
            "schedules": internals.schedule_state(self.learner),
            "fragments": list(self._scoring.fragments),
        }

    def load_state_dict(self, state: dict[str, Any], changed: set[str], steps: int) -> None:
        """The `changed` settings keep this config's values, as of `steps` environment steps."""
        for name, part in self._stateful().items():
            if name in state:
                part.load_state_dict(state[name])
        self._generators.state = state["generators"]
        internals.load_schedule_state(self.learner, state["schedules"], changed, steps)
        self._scoring.fragments = list(state["fragments"])


def _scorer(learner: Learner, score: str | None) -> ChunkScorer | None:
    config = learner.config
    return ChunkScorer(score, config.gamma, getattr(config, "lambda_", 0.95)) if score else None


def _add_scoring(learner: Learner, plan: Plan) -> tuple[ScoreEpisodes, bool]:
    """Put our connectors in the learner's pipeline, if it trains on fresh episodes.

    Also returns whether the learner can compute scores.
    """
    pipeline, strategy = internals.learner_pipeline(learner), plan.curriculum.strategy
    connectors = pipeline.connectors if pipeline else []
    gae = next((c for c in connectors if isinstance(c, GeneralAdvantageEstimation)), None)
    on_policy = any(isinstance(c, AddOneTsToEpisodesAndTruncate) for c in connectors)
    critic = isinstance(learner.module[DEFAULT_MODULE_ID].unwrapped(), ValueFunctionAPI)
    # With PPO the values are needed anyway, so scores come free, whatever the strategy.
    score = strategy.learner_score() or ("value_l1" if gae else None)
    normalize = plan.options.normalize_returns
    if (score and not (on_policy and critic)) or (normalize and not on_policy):
        raise ConfigError(f"{strategy.name if score else 'normalize_returns'} {_NEEDS_A_CRITIC}")
    place = connectors.index(gae) if gae else len(connectors)
    scoring = ScoreEpisodes(
        gae,
        _scorer(learner, score),
        ReturnNormalizer(learner.config.gamma) if normalize else None,
        strategy.parsed().replays_only(),
        # Asynchronous learners do not update in step, so they cannot wait for each other.
        in_step=isinstance(learner, PPOLearner) and learner.config.num_learners > 1,
        minibatch=learner.config.minibatch_size,
        trust_features=sees_what_runners_saw(connectors[:place]),
        scores_unfinished=strategy.parsed().scores_unfinished(),
    )
    if on_policy:
        connectors[place : place + 1] = [scoring]
        connectors.insert(0, NoteEpisodes())
    return scoring, on_policy and critic
