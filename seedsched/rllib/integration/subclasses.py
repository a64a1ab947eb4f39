"""The subclasses through which RLlib calls seedsched.

RLlib has no callback for saving, restoring or making an environment, so those methods are
overridden. Each subclass hands the work to a plain object, its `seedsched` attribute.
"""

from __future__ import annotations

import functools
import os
import secrets
import tempfile
from collections.abc import Callable
from typing import Any, TypeVar

from pyarrow.fs import FileSystem
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.learner import Learner
from ray.rllib.env.env_runner_group import EnvRunnerGroup
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.typing import ResultDict, StateDict
from ray.util import log_once

from seedsched.envs.engines import registry
from seedsched.errors import ConfigError, SeedschedError
from seedsched.repro.determinism import make_deterministic
from seedsched.rllib import internals
from seedsched.rllib.integration import checkpoint_files, filesystems, saving
from seedsched.rllib.integration.driver import DriverPart
from seedsched.rllib.integration.extend import extend
from seedsched.rllib.integration.learner import LearnerPart
from seedsched.rllib.integration.plan import Plan
from seedsched.rllib.integration.policy import Policy
from seedsched.rllib.integration.runner import RunnerPart
from seedsched.rllib.integration.validate import check_plan
from seedsched.run.handle import Run
from seedsched.run.rows import Episode

T = TypeVar("T")
_KEY = "curriculum"  # ours in `get_state()`


class CurriculumCallback(RLlibCallback):
    """Attaches the curriculum to an algorithm as it starts. `with_curriculum` installs it.

    `Tuner("PPO", ...)` builds RLlib's stock class, whatever the config's `algo_class` says. This
    callback then changes that algorithm's class to one whose checkpoints hold the curriculum.
    """

    def on_algorithm_init(self, *, algorithm: Algorithm, **kwargs: Any) -> None:
        algorithm.__class__ = extend(algorithm.__class__, CurriculumAlgorithm)
        algorithm.attach_curriculum()


def checked_plan(config: AlgorithmConfig) -> Plan:
    """Raises `ConfigError` if the config cannot train with its curriculum."""
    plan = Plan(config)
    engine = check_plan(plan)
    runner = config.env_runner_cls or object
    if not (
        issubclass(runner, CurriculumRunner) and issubclass(config.learner_class, CurriculumLearner)
    ):
        raise ConfigError("call with_curriculum() after setting env_runner_cls or learner_class")
    # The driver chooses for all runners, so that they agree and EnvPool is announced once.
    if chosen := registry.family(engine):
        plan.prefer_engine(chosen)
    return plan


class CurriculumAlgorithm(Algorithm):
    seedsched: DriverPart

    @classmethod
    def from_checkpoint(
        cls, path: str | os.PathLike[str], filesystem: FileSystem | None = None, **kwargs: Any
    ) -> Algorithm:
        """RLlib's own takes no relative path."""
        if filesystem is None and isinstance(path, str | os.PathLike) and os.path.exists(path):
            path = os.path.abspath(path)
        return super().from_checkpoint(path, filesystem, **kwargs)

    @property
    def curriculum(self) -> Run:
        """The run that this algorithm's levels come from."""
        return self.seedsched.job.run

    @property
    def last_episodes(self) -> list[Episode]:
        """The episodes that ended in the last iteration."""
        return self.seedsched.last_episodes

    def policy(self, *, greedy: bool = False) -> Policy:
        """The current module with its preprocessing, frozen, as `load_policy` would give it."""
        return self.seedsched.policy(greedy)

    def system(self) -> dict[str, Any]:
        """The learner's versions, hardware and numerical settings."""
        return self.seedsched.system(self.seedsched.plan.options.engine)

    def setup(self, config: AlgorithmConfig) -> None:
        try:
            checked_plan(self.config)  # before any runner starts
            super().setup(config)
            self.attach_curriculum()
        except BaseException:
            self.cleanup()
            raise

    def attach_curriculum(self) -> None:
        if not hasattr(self, "seedsched"):
            self.seedsched = DriverPart(self, checked_plan(self.config))
            self.seedsched.bind_runners()

    def cleanup(self) -> None:
        try:
            super().cleanup()
        finally:
            if hasattr(self, "seedsched"):
                self.seedsched.job.close()

    def step(self) -> ResultDict:
        return self.seedsched.step(super().step)

    def training_step(self) -> ResultDict | None:
        result = super().training_step()
        self.seedsched.after_training_step()
        return result

    def restore_env_runners(self, env_runner_group: EnvRunnerGroup) -> list[int]:
        if env_runner_group is not self.env_runner_group:
            return super().restore_env_runners(env_runner_group)
        self.seedsched.check_runners()
        if restored := super().restore_env_runners(env_runner_group):
            self.seedsched.welcome_back(restored)
        return restored

    def evaluate(self, *args: Any, **kwargs: Any) -> ResultDict:
        with self.seedsched.evaluating():
            return super().evaluate(*args, **kwargs)

    def get_state(
        self, components: object = None, *, not_components: object = None, **kwargs: Any
    ) -> StateDict:
        state = super().get_state(components, not_components=not_components, **kwargs)
        if components is None and not_components is None:
            state[_KEY] = saving.state_of(self.seedsched)
        return state

    def set_state(self, state: StateDict) -> None:
        if _KEY not in state:
            return super().set_state(state)
        with saving.restoring(self.seedsched, state[_KEY]):
            super().set_state(state)

    def get_ctor_args_and_kwargs(self) -> tuple[tuple[StateDict], dict[str, Any]]:
        """`from_checkpoint` then starts a daemon of its own, and cannot disturb a live job."""
        (config,), kwargs = super().get_ctor_args_and_kwargs()
        return (config | {"curriculum_options": self.seedsched.plan.options.portable()},), kwargs

    def save_to_path(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        state: StateDict | None = None,
        filesystem: FileSystem | None = None,
        **kwargs: Any,
    ) -> str:
        path = path or os.path.join(tempfile.gettempdir(), f"checkpoint-{secrets.token_hex(8)}")
        ours = (state or {}).get(_KEY) or saving.state_of(self.seedsched)
        stock = None if state is None else {key: state[key] for key in state if key != _KEY}
        (config,), _ = self.get_ctor_args_and_kwargs()
        with filesystems.writing(path, filesystem) as (draft, target):
            super().save_to_path(str(draft), state=stock, **kwargs)
            checkpoint_files.write(
                draft, ours, config | {"env": internals.env_creator(self.config)}
            )
        return target

    def restore_from_path(
        self,
        path: str | os.PathLike[str],
        *,
        component: str | None = None,
        filesystem: FileSystem | None = None,
        **kwargs: Any,
    ) -> None:
        if component is not None:
            super().restore_from_path(path, component=component, filesystem=filesystem, **kwargs)
            return
        with (
            filesystems.reading(path, filesystem) as checkpoint,
            saving.restoring(self.seedsched, checkpoint_files.read(checkpoint)),
        ):
            super().restore_from_path(str(checkpoint), **kwargs)


class CurriculumRunner(SingleAgentEnvRunner):
    def __init__(self, *, config: AlgorithmConfig, **kwargs: Any) -> None:
        if kwargs.get("worker_index"):
            make_deterministic(1)
        # RLlib itself uses this deprecated class, and every runner would print the notice.
        log_once("RLModule(config=[RLModuleConfig object])")
        super().__init__(config=config, **kwargs)
        internals.check_runner(self)

    @functools.cached_property
    def seedsched(self) -> RunnerPart:
        """Made on first use, because RLlib's constructor already calls `make_env`."""
        return RunnerPart(self)

    def make_env(self) -> None:
        self.seedsched.make_env()

    def sample(self, **kwargs: Any) -> list[SingleAgentEpisode]:
        if self.seedsched.evaluating:
            return self.seedsched.evaluate(
                kwargs.get("num_episodes"), kwargs.get("num_timesteps"), kwargs.get("explore")
            )
        return self.seedsched.sample(functools.partial(super().sample, **kwargs))

    def apply(self, func: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Raise our errors at once. RLlib would log them, wait a minute and restart the runner."""

        def guarded(*args: Any, **kwargs: Any) -> tuple[T | None, SeedschedError | None]:
            try:
                return func(*args, **kwargs), None
            except SeedschedError as error:
                return None, error

        result, error = super().apply(guarded, *args, **kwargs)
        if error is not None:
            raise error
        return result


class CurriculumLearner(Learner):
    seedsched: LearnerPart

    def build(self) -> None:
        if not hasattr(self, "seedsched"):
            plan = Plan(self.config)
            make_deterministic(plan.options.threads)
            super().build()
            self.seedsched = LearnerPart(self, plan)

    def update(self, *args: Any, **kwargs: Any) -> ResultDict:
        return self.seedsched.update(functools.partial(super().update, *args, **kwargs))
