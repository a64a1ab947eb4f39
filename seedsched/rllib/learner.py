"""What a curriculum adds to each learner: scores, normalised returns, and their state."""

from __future__ import annotations

import functools
import typing
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from ray.rllib.algorithms.ppo.ppo_learner import PPOLearner
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.learner import AddOneTsToEpisodesAndTruncate, GeneralAdvantageEstimation
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.learner import Learner, LearnerGroup
from ray.rllib.core.rl_module.apis import TargetNetworkAPI, ValueFunctionAPI
from ray.rllib.utils.typing import ResultDict
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from seedsched.core.hashing import derive_seed, fingerprint
from seedsched.core.registry import LearnerNeeds
from seedsched.core.reports import Reports
from seedsched.errors import ConfigError
from seedsched.pickling import pickled_as
from seedsched.repro.determinism import describe_system, deterministic, make_deterministic
from seedsched.repro.generators import OwnGenerators
from seedsched.rllib import ray_internals
from seedsched.rllib.learner_connectors import (
    NoteEpisodes,
    NothingToTrainOn,
    ScoreEpisodes,
    SetFramesAside,
    keeps_observations,
)
from seedsched.rllib.plan import Plan
from seedsched.rllib.preprocessing import ReturnNormalizer
from seedsched.scoring.scores import DEFAULT_SCORE, PartScorer

_NEEDS_A_CRITIC = (
    "needs a learner that builds its own batches from fresh episodes and has a value function, "
    "such as PPO, APPO or IMPALA with no aggregator actors. frontier works with any algorithm"
)
_DEFAULT_LAMBDA = 0.95  # for the scores of an algorithm that has no `lambda_`

T = TypeVar("T")


class LearnerPart:
    """The `seedsched` attribute of a learner. It is made once RLlib has built the learner."""

    def __init__(self, learner: Learner, plan: Plan) -> None:
        self.learner = learner
        self._plan = plan
        is_distributed = distributed.is_available() and distributed.is_initialized()
        self.rank: int = distributed.get_rank() if is_distributed else 0
        self._generators = OwnGenerators(derive_seed(plan.seed, "learner", self.rank))
        self._scoring, self._can_score = _add_scoring(learner, plan)
        self._frames_aside = SetFramesAside()
        pipeline = ray_internals.learner_pipeline(learner)
        if pipeline and self._scoring.gae and isinstance(learner, PPOLearner):
            pipeline.connectors.append(self._frames_aside)
            ray_internals.before_each_minibatch(learner, self._frames_aside.put_back)
        average_in_rank_order(learner)

    def start_from(self, seed: int) -> None:
        """Reset the weights and the generators, as if the learner had been built with this seed."""
        self._plan.use_seed(seed)
        self._generators = OwnGenerators(derive_seed(self._plan.seed, "learner", self.rank))
        with OwnGenerators(self._plan.seed), deterministic(self._plan.options.threads):
            fresh = ray_internals.new_module(self.learner)
        for name, module in fresh.items():
            if isinstance(module, TargetNetworkAPI):
                module.make_target_networks()
            self.learner.module[name].unwrapped().load_state_dict(module.state_dict())

    def update(self, rllib_update: Callable[[], ResultDict]) -> ResultDict:
        """Run RLlib's own update, on this learner's generators."""
        try:
            with self._generators, deterministic(self._plan.options.threads):
                return rllib_update()
        except NothingToTrainOn:
            return self.learner.metrics.reduce()
        finally:
            self._frames_aside.frames = None

    def follow(self, needs: LearnerNeeds) -> None:
        """Follow a strategy that the run was reconfigured to."""
        scoring = self._scoring
        old_scorer = scoring.scorer
        score = _score_to_compute(needs.score, scoring.gae)
        if score and not self._can_score:
            raise ConfigError(f"the new strategy {_NEEDS_A_CRITIC}")
        scoring.scorer = _scorer(self.learner, score)
        if scoring.scorer and old_scorer:
            scoring.scorer.load_state_dict(old_scorer.state_dict())
        scoring.needs = needs

    def take_scores(self) -> list[Reports]:
        """Return the scores that were computed since the last call."""
        waiting, self._scoring.waiting = self._scoring.waiting, []
        return waiting

    def system(self) -> dict[str, Any]:
        """Describe the versions, hardware and numerical settings that the learner trains with."""
        with deterministic(self._plan.options.threads):
            return describe_system()

    def fingerprints(self) -> dict[str, str]:
        coefficients = ray_internals.schedule_state(self.learner)["coefficients"]
        return {
            "weights": fingerprint(self.learner.module.get_state()),
            "optimizer": fingerprint(ray_internals.optimizer_states(self.learner), coefficients),
            "normalizer": fingerprint(self._scoring.normalizer),
            "generators": fingerprint(self._generators.state),
        }

    def _stateful(self) -> dict[str, PartScorer | ReturnNormalizer]:
        scoring = self._scoring
        components = (("scorer", scoring.scorer), ("normalizer", scoring.normalizer))
        return {name: component for name, component in components if component is not None}

    def state_dict(self) -> dict[str, Any]:
        return {
            **{name: component.state_dict() for name, component in self._stateful().items()},
            "generators": self._generators.state,
            "schedules": ray_internals.schedule_state(self.learner),
            "scores": [(scores.outcomes, scores.fragments) for scores in self._scoring.waiting],
        }

    def load_state_dict(self, state: dict[str, Any], changed: set[str], steps: int) -> None:
        """Load a state. The `changed` settings keep this config's values, as of `steps`."""
        for name, component in self._stateful().items():
            if name in state:
                component.load_state_dict(state[name])
        self._generators.state = state["generators"]
        ray_internals.load_schedule_state(self.learner, state["schedules"], changed, steps)
        self._scoring.waiting = [Reports(*arrays) for arrays in state["scores"]]


def _score_to_compute(strategys_score: str | None, gae: ConnectorV2 | None) -> str | None:
    if strategys_score:
        return strategys_score
    # PPO's GAE needs the values anyway, so scores cost nothing, whatever the strategy.
    return DEFAULT_SCORE if gae else None


def _scorer(learner: Learner, score: str | None) -> PartScorer | None:
    if not score:
        return None
    config = learner.config
    return PartScorer(score, config.gamma, getattr(config, "lambda_", _DEFAULT_LAMBDA))


def _add_scoring(learner: Learner, plan: Plan) -> tuple[ScoreEpisodes, bool]:
    """Put our connectors in the learner's pipeline, if the learner trains on fresh episodes.

    Returns the scoring connector, and whether the learner can compute scores.
    """
    pipeline = ray_internals.learner_pipeline(learner)
    strategy = plan.curriculum.strategy
    connectors = pipeline.connectors if pipeline else []
    gae = next((c for c in connectors if isinstance(c, GeneralAdvantageEstimation)), None)
    on_policy = any(isinstance(c, AddOneTsToEpisodesAndTruncate) for c in connectors)
    has_critic = isinstance(learner.module[DEFAULT_MODULE_ID].unwrapped(), ValueFunctionAPI)
    can_score = on_policy and has_critic
    score = _score_to_compute(strategy.learner_score(), gae)
    normalize = plan.options.normalize_returns
    if score and not can_score:
        raise ConfigError(f"{strategy.name} {_NEEDS_A_CRITIC}")
    if normalize and not on_policy:
        raise ConfigError(f"normalize_returns {_NEEDS_A_CRITIC}")
    position = connectors.index(gae) if gae else len(connectors)
    scoring = ScoreEpisodes(
        gae,
        _scorer(learner, score),
        ReturnNormalizer(learner.config.gamma) if normalize else None,
        strategy.learner_needs(),
        # Asynchronous learners do not update in step, so they cannot wait for each other.
        in_step=isinstance(learner, PPOLearner) and learner.config.num_learners > 1,
        minibatch=learner.config.minibatch_size,
        trust_features=keeps_observations(connectors[:position]),
    )
    if on_policy:
        if gae:
            connectors[position] = scoring
        else:
            connectors.append(scoring)
        connectors.insert(0, NoteEpisodes())
    return scoring, can_score


def average_in_rank_order(learner: Learner) -> None:
    """Make the average of the learners' gradients independent of how DDP groups them.

    DDP regroups the gradients after its first step. With three or more learners, the order of the
    additions depends on the grouping, so the first step after a resume would round differently.
    """
    if learner.config.num_learners > 2:
        for module in learner.module.values():
            if isinstance(module, DistributedDataParallel):
                module.register_comm_hook(None, _average)


def _average(_: None, bucket: distributed.GradBucket) -> torch.futures.Future[torch.Tensor]:
    local = bucket.buffer()
    by_rank = [torch.empty_like(local) for _ in range(distributed.get_world_size())]
    gathered = distributed.all_gather(by_rank, local, async_op=True).get_future()
    return gathered.then(lambda _: sum(by_rank[1:], by_rank[0]) / len(by_rank))


# DDP compares these annotations with the classes themselves, so they must not stay strings.
_average.__annotations__ = typing.get_type_hints(_average)


@pickled_as("seedsched.rllib")
class CurriculumLearner(Learner):
    """What `with_curriculum` adds to a learner."""

    seedsched: LearnerPart

    def build(self) -> None:
        if not hasattr(self, "seedsched"):
            plan = Plan(self.config)
            if self.config.num_learners:  # a remote learner has its process to itself
                make_deterministic(plan.options.threads)
            with deterministic(plan.options.threads):
                super().build()
            self.seedsched = LearnerPart(self, plan)

    def update(self, *args: object, **kwargs: object) -> ResultDict:
        return self.seedsched.update(functools.partial(super().update, *args, **kwargs))


def on_learners(group: LearnerGroup, call: Callable[[LearnerPart], T]) -> list[T]:
    """Call the `seedsched` attribute of every learner, and raise the first error."""
    results = []
    for answer in group.foreach_learner(lambda learner: call(learner.seedsched)):
        if not answer.ok:
            raise answer.get()
        results.append(answer.get())
    return results
