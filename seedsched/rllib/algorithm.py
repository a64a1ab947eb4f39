"""What `with_curriculum` adds to a `Driver`: scores, fingerprints and exact checkpoints.

RLlib has no callback for saving, restoring or making an environment, so seedsched subclasses the
algorithm, env runner and learner. Each subclass hands the work to a plain object in its `seedsched`
attribute, called its "part": a `DriverPart`, a `RunnerPart` or a `LearnerPart`.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from pyarrow.fs import FileSystem
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.connectors.connector_pipeline_v2 import ConnectorPipelineV2
from ray.rllib.env.env_runner_group import EnvRunnerGroup
from ray.rllib.utils.typing import ResultDict, StateDict

from seedsched.core.hashing import derive_seed, fingerprint
from seedsched.envs.engines import procgen_files
from seedsched.errors import ConfigError, InvalidArgumentError
from seedsched.logs import checkpoints
from seedsched.pickling import pickled_as
from seedsched.repro.determinism import deterministic
from seedsched.repro.generators import OwnGenerators
from seedsched.rllib import ray_internals
from seedsched.rllib.callback import STATE_KEY, CurriculumCallback  # noqa: F401 (stored pickles)
from seedsched.rllib.checkpoints import (
    draft_folder,
    job_state,
    local_copy,
    read_checkpoint,
    restoring,
    write_checkpoint,
)
from seedsched.rllib.driver import DrivenAlgorithm, Driver, default_seed
from seedsched.rllib.env_runner import CurriculumRunner
from seedsched.rllib.gpus import check_gpus
from seedsched.rllib.learner import CurriculumLearner, on_learners
from seedsched.rllib.plan import Plan, is_unseeded
from seedsched.rllib.policy import ConnectorStates, Policy
from seedsched.rllib.runner_levels import on_runners, runner_groups
from seedsched.rllib.validation import check_plan

_LIVE_SCORE_SECONDS = 0.2  # between two collections of a live learner's scores


def checked_plan(config: AlgorithmConfig) -> Plan:
    """Return the config's plan, or raise `ConfigError` if it cannot train with its curriculum."""
    plan = Plan(config)
    engine = check_plan(plan)
    has_our_runner = issubclass(config.env_runner_cls or object, CurriculumRunner)
    if not (has_our_runner and issubclass(config.learner_class, CurriculumLearner)):
        raise ConfigError("call with_curriculum() after setting env_runner_cls or learner_class")
    # The driver chooses for all runners, so that they agree and EnvPool is announced once.
    if engine.procgen:
        plan.set_options(engine=engine.procgen)
    return plan


@pickled_as("seedsched.rllib")
class CurriculumAlgorithm(DrivenAlgorithm):
    """What `with_curriculum` adds to an algorithm: its run, its policy and exact checkpoints."""

    seedsched: DriverPart

    @classmethod
    def from_checkpoint(
        cls, path: str | os.PathLike[str], filesystem: FileSystem | None = None, **kwargs: object
    ) -> Algorithm:
        """Build an algorithm from a checkpoint. Unlike RLlib's own, this takes a relative path."""
        if filesystem is None and isinstance(path, str | os.PathLike) and os.path.exists(path):
            path = os.path.abspath(path)
        return super().from_checkpoint(path, filesystem, **kwargs)

    def policy(self, *, greedy: bool = False) -> Policy:
        """Return the current module with its preprocessing, frozen, as `load_policy` does."""
        return self.seedsched.policy(greedy)

    def system(self) -> dict[str, Any]:
        """Return the learner's versions, hardware and numerical settings."""
        return self.seedsched.system(self.seedsched.plan.options.engine)

    def setup(self, config: AlgorithmConfig) -> None:
        try:
            plan = checked_plan(self.config)  # before any runner starts
            check_gpus(self.config)
            with deterministic(plan.options.threads):
                super().setup(config)
            self.attach_curriculum()
        except BaseException:
            self.cleanup()
            raise

    def attach_curriculum(self) -> None:
        if not hasattr(self, "seedsched"):
            self.seedsched = DriverPart(self, checked_plan(self.config))
            self.seedsched.inspect_environment()
            self.seedsched.bind_runners()

    def training_step(self) -> ResultDict | None:
        result = super().training_step()
        self.seedsched.after_training_step()
        return result

    def restore_env_runners(self, env_runner_group: EnvRunnerGroup) -> list[int]:
        if env_runner_group is not self.env_runner_group:
            return super().restore_env_runners(env_runner_group)
        self.seedsched.check_runners()
        restored = super().restore_env_runners(env_runner_group)
        if restored:
            self.seedsched.resume_runners(restored)
        return restored

    def get_state(
        self, components: object = None, *, not_components: object = None, **kwargs: object
    ) -> StateDict:
        state = super().get_state(components, not_components=not_components, **kwargs)
        if components is None and not_components is None:
            state[STATE_KEY] = job_state(self.seedsched)
        return state

    def set_state(self, state: StateDict) -> None:
        if STATE_KEY not in state:
            return super().set_state(state)
        with restoring(self.seedsched, state[STATE_KEY]):
            super().set_state(state)

    def get_ctor_args_and_kwargs(self) -> tuple[tuple[StateDict], dict[str, Any]]:
        """Leave the daemon out, so that `from_checkpoint` cannot disturb a live job."""
        (config,), kwargs = super().get_ctor_args_and_kwargs()
        config = config | {"curriculum_options": self.seedsched.plan.options.portable()}
        return (config,), kwargs

    def save_to_path(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        state: StateDict | None = None,
        filesystem: FileSystem | None = None,
        **kwargs: object,
    ) -> str:
        path = path or os.path.join(tempfile.gettempdir(), f"checkpoint-{secrets.token_hex(8)}")
        our_state = (state or {}).get(STATE_KEY) or job_state(self.seedsched)
        rllib_state = None
        if state is not None:
            rllib_state = {key: value for key, value in state.items() if key != STATE_KEY}
        (config,), _ = self.get_ctor_args_and_kwargs()
        with draft_folder(path, filesystem) as (draft, target):
            super().save_to_path(str(draft), state=rllib_state, **kwargs)
            # A name from `register_env` means nothing in the process that loads the policy.
            policy_config = config | {"env": ray_internals.env_creator(self.config)}
            write_checkpoint(draft, our_state, policy_config)
        return target

    def restore_from_path(
        self,
        path: str | os.PathLike[str],
        *,
        component: str | None = None,
        filesystem: FileSystem | None = None,
        **kwargs: object,
    ) -> None:
        if component is not None:
            super().restore_from_path(path, component=component, filesystem=filesystem, **kwargs)
            return
        with (
            local_copy(path, filesystem) as checkpoint,
            restoring(self.seedsched, read_checkpoint(checkpoint)),
        ):
            super().restore_from_path(str(checkpoint), **kwargs)


class DriverPart(Driver):
    """The `seedsched` attribute of a `CurriculumAlgorithm`."""

    def __init__(self, algorithm: Algorithm, plan: Plan) -> None:
        seed_is_default = is_unseeded(plan.config, plan.written)
        if plan.config.seed is None:
            _seed_parts(algorithm, plan)
        self.generators = OwnGenerators(derive_seed(plan.seed, "driver"))
        self.cut_short = False  # whether the last iteration raised
        self._scores_due = 0.0  # on the monotonic clock
        self._failed_runners: set[int] = set()
        self.runners_lost = 0
        if hasattr(algorithm.local_replay_buffer, "rng"):  # RLlib leaves it unseeded
            algorithm.local_replay_buffer.rng = np.random.default_rng(
                derive_seed(plan.seed, "replay")
            )
        super().__init__(algorithm, plan, seed_is_default)
        # The epoch and the catalog's generation that the learners were last set up for.
        self._followed = (self.job.run.view.epoch, 0)

    @property
    def env_steps(self) -> int:
        path = ("env_runners", "num_env_steps_sampled_lifetime")
        return int(self.algorithm.metrics.peek(path, default=0))

    def follow_run(self) -> None:
        """Have the learners compute what the run's strategy now needs, after a `reconfigure`."""
        view = self.job.run.view
        epoch = view.epoch
        generation = view.refresh().generation
        _, last_generation = self._followed
        # Generation 0 is the config's own curriculum, for which the learners were built.
        is_or_was_reconfigured = generation > 0 or last_generation > 0
        if (epoch, generation) != self._followed and is_or_was_reconfigured:
            check_plan(self.plan.reconfigured(self.job.run.config))
            needs = view.learner_needs()
            on_learners(self.algorithm.learner_group, lambda part: part.follow(needs))
        self._followed = (epoch, generation)

    def iterate(self, rllib_step: Callable[[], ResultDict]) -> ResultDict:
        self.cut_short = True
        with self.generators, deterministic(self.plan.options.threads):
            result = rllib_step()
        self._forward_scores()
        return result

    def round_ended(self) -> dict[str, str]:
        self.cut_short = False
        return self._fingerprints()

    def after_training_step(self) -> None:
        self.check_runners()
        if self.plan.live and time.monotonic() >= self._scores_due:
            self._forward_scores()
            self._scores_due = time.monotonic() + _LIVE_SCORE_SECONDS

    def _forward_scores(self) -> None:
        learners = self.algorithm.learner_group
        for waiting in on_learners(learners, lambda part: part.take_scores()):
            for scores in waiting:
                self.job.run.view.report_scores(scores)

    def check_runners(self) -> None:
        """Warn of a failed runner, or raise the error that stopped it. RLlib would just go on."""
        group = self.algorithm.env_runner_group
        remote_runners = set(range(1, group.num_remote_workers() + 1))
        failed_runners = remote_runners - set(group.healthy_worker_ids())
        for index in sorted(failed_runners - self._failed_runners):
            for failure in on_runners(group, lambda part: part.failure, [index]).values():
                if failure is not None:
                    raise failure
            self.runners_lost += 1
            reason = f"env runner {index} failed, and its running episodes are lost"
            checkpoints.refuse_or_warn([reason], self.plan.options.inexact, refuse_by_default=False)
        self._failed_runners = failed_runners

    def resume_runners(self, restored: list[int]) -> None:
        """Let the env runners that RLlib restarted play again."""
        iteration = self.algorithm.iteration
        self.bind_runners(restored)
        on_runners(self.algorithm.env_runner_group, lambda part: part.reseed(iteration), restored)
        self._failed_runners -= set(restored)

    def pipelines(self) -> tuple[ConnectorPipelineV2, ConnectorPipelineV2]:
        """Return the driver's env-to-module and module-to-env connectors."""
        algorithm = self.algorithm
        if algorithm.env_runner is not None:
            return ray_internals.pipelines(algorithm.env_runner)
        return algorithm.env_to_module_connector, algorithm.module_to_env_connector

    def connector_states(self) -> ConnectorStates:
        """Return the state of the preprocessing, merged over all runners."""
        inbound, outbound = self.pipelines()
        return inbound.get_state(), outbound.get_state()

    def _fingerprints(self) -> dict[str, str]:
        """Return a fingerprint for each kind of state, over the driver, runners and learners."""
        algorithm = self.algorithm
        played = sorted((episode.ticket, str(episode.level)) for episode in self.last_episodes)
        of_driver = {
            "levels": fingerprint(played),
            "normalizer": fingerprint(_hashable(self.connector_states())),
            "generators": fingerprint(self.generators.state),
        }
        of_runners = on_runners(algorithm.env_runner_group, lambda part: part.take_fingerprints())
        of_learners = on_learners(algorithm.learner_group, lambda part: part.fingerprints())
        by_kind: dict[str, list[str]] = {}
        for fingerprints in (of_driver, *of_runners.values(), *of_learners):
            for kind, digest in fingerprints.items():
                by_kind.setdefault(kind, []).append(digest)
        return {kind: fingerprint(digests) for kind, digests in by_kind.items()}

    def system(self, engine: str | None) -> dict[str, Any]:
        """Return the learner's versions, hardware and numerical settings, for a job on `engine`."""
        facts = on_learners(self.algorithm.learner_group, lambda part: part.system())[0]
        if self.plan.plays_procgen and engine != "envpool" and procgen_files.find():
            facts.setdefault("procgen", procgen_files.VERSION)  # a fetched library is in no package
        return facts

    def policy(self, greedy: bool) -> Policy:
        algorithm = self.algorithm
        if algorithm.env_runner is None:
            raise InvalidArgumentError("algorithm.policy() needs create_local_env_runner=True")
        if self.plan.live:  # asynchronous algorithms update remote runners alone
            algorithm.env_runner_group.sync_weights(
                from_worker_or_learner_group=algorithm.learner_group, inference_only=True
            )
        policy = algorithm.env_runner.seedsched.policy(greedy)
        policy.evaluation_setup = self.evaluation_setup()
        return policy

    def before_evaluation(self) -> None:
        algorithm = self.algorithm
        # RLlib leaves the filters empty on a local evaluation runner, and stale on a remote runner.
        if not self.plan.live and not algorithm.config.evaluation_parallel_to_training:
            algorithm.env_runner_group.sync_env_runner_states(
                config=algorithm.config,
                env_to_module=algorithm.env_to_module_connector,
                module_to_env=algorithm.module_to_env_connector,
            )
        states = self.connector_states()
        on_runners(algorithm.eval_env_runner_group, lambda part: part.load_connector_states(states))


def _seed_parts(algorithm: Algorithm, plan: Plan) -> None:
    """Seed the learners and runners after the fact: under Tune, RLlib builds them first."""
    seed = plan.config.curriculum.get("seed", default_seed(algorithm))
    plan.use_seed(seed)
    on_learners(algorithm.learner_group, lambda part: part.start_from(seed))
    for group in runner_groups(algorithm):
        on_runners(group, lambda part: part.start_from(seed))
        group.sync_weights(
            from_worker_or_learner_group=algorithm.learner_group, inference_only=True
        )


def _hashable(state: object) -> object:
    """Return a connector's state, with None for the user's objects that have no fingerprint."""
    if isinstance(state, dict):
        return {key: _hashable(value) for key, value in state.items()}
    if isinstance(state, list | tuple):
        return [_hashable(value) for value in state]
    with contextlib.suppress(InvalidArgumentError):
        return fingerprint(state)
    return None
