"""`curriculum_callback`: a curriculum as an ordinary RLlib callback, for any release of Ray."""

from __future__ import annotations

import os
import pkgutil
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import gymnasium as gym
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.env.env_runner_group import EnvRunnerGroup
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils import force_list
from ray.rllib.utils.typing import ResultDict, StateDict

from seedsched.config.config import Config, ConfigLike
from seedsched.core.registry import StrategyConfig
from seedsched.errors import ConfigError, SeedschedError, SeedschedWarning
from seedsched.logs import checkpoints
from seedsched.pickling import pickled_as
from seedsched.rllib.driver import DrivenAlgorithm, Driver, default_seed, extend
from seedsched.rllib.plan import (
    CallbackPlan,
    CurriculumOptions,
    is_unseeded,
    new_options,
    written_form,
)
from seedsched.rllib.runner_levels import CallbackRunner, for_each_runner
from seedsched.run import arguments

STATE_KEY = "curriculum"  # our entry in an algorithm's `get_state()`


def curriculum_callback(
    curriculum: ConfigLike,
    address: str | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    start_again: bool = False,
    run_name: str | None = None,
    evaluation_levels: Sequence[Any] | None = None,
    reuse_env: bool | None = None,
    timeout: float = 60.0,
    token_file: str | os.PathLike[str] | None = None,
    tls_ca: str | os.PathLike[str] | None = None,
) -> type[RLlibCallback]:
    """Return an RLlib callback that has your environment play the levels of a curriculum.

        curriculum = {"levels": [{"env_name": "my_env", "num_levels": 200}]}
        config = PPOConfig().environment("my_env").callbacks(curriculum_callback(curriculum))
        print(config.build_algo().train()["curriculum"])

    Each episode resets the environment with its level as the seed. Each iteration is one round,
    `algorithm.curriculum` is the `Run`, and RLlib's checkpoints hold its state. Evaluation runners
    play held-out levels. No model, loss or default of yours changes.

    Args:
        curriculum: A `Config`, its dict, or the path of a config file. Its seed defaults to the
            RLlib config's. If neither has a seed, the seed is 0, or under Tune differs by trial.
        address: "host:port" of a shared daemon. Without it, the algorithm starts its own.
        out: A run folder, for `seedsched report` and `status`. Under Tune, each trial gets a folder
            inside `out`, or by default inside the trial's own folder.
        start_again: Start in a used `out`. The earlier run is set aside, and not deleted.
        run_name: The run's name on the daemon. Under Tune, each trial adds a suffix.
        evaluation_levels: Pools to evaluate on, which may share no level with the training pools.
            The default is the held-out seeds.
        reuse_env: Whether one environment can play one level after another. By default a few
            levels are played twice to find out. If not, each episode gets a new environment.
        timeout: Seconds to wait for a daemon that does not answer.
        token_file: A file with the shared daemon's token.
        tls_ca: The certificate by which to trust the shared daemon.

    Raises:
        ConfigError: The curriculum is not valid, or its strategy needs the learner's scores.
            `build_algo()` raises this error for RLlib settings that do not fit the curriculum.
    """
    config = Config.of(curriculum)
    _refuse_scores(config.strategy)
    options = new_options(
        address,
        out,
        run_name,
        evaluation_levels,
        timeout,
        token_file,
        tls_ca,
        start_again=start_again,
        reuse_env=reuse_env,
    )
    return _callback_class(written_form(config), options)


def _callback_class(curriculum: dict[str, Any], options: CurriculumOptions) -> type[LevelsCallback]:
    # RLlib takes classes, and builds them with no arguments.
    attributes = {"curriculum": curriculum, "options": options, "__module__": __package__}
    return type("curriculum_callback", (LevelsCallback,), attributes)


def _refuse_scores(strategy: StrategyConfig) -> None:
    if strategy.learner_score():
        raise ConfigError(
            f"{strategy.name} needs scores from the learner, which a callback cannot reach. Use "
            "with_curriculum(config, curriculum), or a strategy that needs none, such as frontier"
        )


def check_algorithm(config: AlgorithmConfig, live: bool) -> None:
    """Raise for an RLlib config that no curriculum can work with."""
    if config.is_multi_agent or not config.enable_env_runner_and_connector_v2:
        raise ConfigError("a curriculum needs RLlib's new API stack and a single agent")
    if isinstance(config, IMPALAConfig) and not live:
        raise ConfigError(
            "this algorithm samples while it learns, so it has no rounds. Give the curriculum "
            "`updates: live`"
        )
    evaluation = config.get_evaluation_config_object()
    if evaluation is not None and evaluation.env != config.env:
        raise ConfigError(
            "evaluation_config names another environment, but held-out levels are those of the "
            "training environment. Leave `env` out of it"
        )


def _is_curriculum_callback(callback: object) -> bool:
    return isinstance(callback, type) and issubclass(callback, CurriculumCallback)


def curriculum_callbacks_in(config: AlgorithmConfig) -> list[type]:
    return [
        callback
        for callback in force_list(config.callbacks_class)
        if _is_curriculum_callback(callback)
    ]


@pickled_as("seedsched.rllib")
class CurriculumCallback(RLlibCallback):
    """The base of the callbacks that `curriculum_callback` returns and `with_curriculum` installs.

    `Tuner("PPO", ...)` builds RLlib's stock class, and RLlib has no callback for saving. So this
    callback changes the algorithm's class to a subclass whose checkpoints hold the curriculum.
    """

    def on_algorithm_init(self, *, algorithm: Algorithm, **kwargs: object) -> None:
        if len(curriculum_callbacks_in(algorithm.config)) > 1:
            raise ConfigError("give the config one curriculum_callback, or else with_curriculum")
        self._attach(algorithm)

    def _attach(self, algorithm: Algorithm) -> None:
        if getattr(algorithm.config, "curriculum_options", None) is None:
            raise ConfigError(
                "CurriculumCallback has no curriculum. Pass curriculum_callback(curriculum) to "
                "config.callbacks() in its place"
            )
        # Looked up by name, because algorithm.py imports this file and needs a tested Ray release.
        mixin = pkgutil.resolve_name("seedsched.rllib:CurriculumAlgorithm")
        algorithm.__class__ = extend(algorithm.__class__, mixin)
        algorithm.attach_curriculum()


@pickled_as("seedsched.rllib")
class LevelsCallback(CurriculumCallback):
    """`curriculum_callback` returns a subclass of this, with `curriculum` and `options` set."""

    curriculum: ClassVar[dict[str, Any]]
    options: ClassVar[CurriculumOptions]

    def _attach(self, algorithm: Algorithm) -> None:
        algorithm.__class__ = extend(algorithm.__class__, CallbackAlgorithm)
        try:
            algorithm.seedsched = CallbackDriver(algorithm, self.curriculum, self.options)
            algorithm.seedsched.start()
        except BaseException:
            algorithm.cleanup()
            raise

    def on_env_runners_recreated(
        self,
        *,
        algorithm: Algorithm,
        env_runner_group: EnvRunnerGroup,
        env_runner_indices: list[int],
        is_evaluation: bool,
        **kwargs: object,
    ) -> None:
        algorithm.seedsched.attach_to_runners(env_runner_group, env_runner_indices)
        if not is_evaluation:
            algorithm.seedsched.bind_runners(env_runner_indices)

    def on_environment_created(self, *, env_runner: SingleAgentEnvRunner, **kwargs: object) -> None:
        if hasattr(env_runner, "seedsched"):
            env_runner.seedsched.environment_was_made()

    def on_episode_created(self, *, env_runner: SingleAgentEnvRunner, **kwargs: object) -> None:
        if not (hasattr(env_runner, "seedsched") and env_runner.seedsched.has_levels):
            raise ConfigError(
                "this env runner has no levels yet, so it would play outside the curriculum. "
                "Sample only after the algorithm is built, and evaluate with algorithm.evaluate()"
            )
        env_runner.seedsched.before_episode()

    def on_sample_end(self, *, env_runner: SingleAgentEnvRunner, **kwargs: object) -> None:
        env_runner.seedsched.end_rollout()


class CallbackDriver(Driver):
    """The `seedsched` attribute of a `CallbackAlgorithm`."""

    def __init__(
        self, algorithm: Algorithm, curriculum: dict[str, Any], options: CurriculumOptions
    ) -> None:
        config = algorithm.config
        seed = default_seed(algorithm) if config.seed is None else config.seed
        plan = CallbackPlan(config, {"seed": seed} | curriculum, options, algorithm.env_creator)
        check_algorithm(config, plan.live)
        if config.gym_env_vectorize_mode not in ("sync", "SYNC", gym.VectorizeMode.SYNC):
            raise ConfigError(
                "a curriculum resets each environment with a seed of its own, so leave "
                "gym_env_vectorize_mode at SYNC. For more processes, raise num_env_runners"
            )
        if config.evaluation_interval or plan.evaluation_levels:
            plan.evaluation_setup().held_out(1)  # raises now if no level is held out
        self.steps = 0  # counted here, since RLlib 2.49 loses count in a restore
        super().__init__(algorithm, plan, is_unseeded(config, curriculum))

    @property
    def env_steps(self) -> int:
        return self.steps

    def iterate(self, rllib_step: Callable[[], ResultDict]) -> ResultDict:
        try:
            result = rllib_step()
        finally:
            # After Ctrl-C in the middle of a sample, a checkpoint still gets all the reports.
            if self.algorithm.env_runner is not None:
                self.algorithm.env_runner.seedsched.end_rollout()
        self.steps += self.take_steps()
        return result

    def take_steps(self) -> int:
        """Return the training steps of all runners since the last call."""

        def take(runner: SingleAgentEnvRunner) -> int:
            return runner.seedsched.take_steps() if hasattr(runner, "seedsched") else 0

        return sum(for_each_runner(self.algorithm.env_runner_group, take).values())

    def start(self) -> None:
        user_chose_reuse = self.plan.reuses_env is not None
        self.attach_to_runners(self.algorithm.env_runner_group)
        self.attach_to_runners(self.algorithm.eval_env_runner_group)
        self.inspect_environment()
        if not user_chose_reuse and not self.plan.reuses_env and not self.plan.levels.has_tasks:
            warnings.warn(
                "your environment plays a seed differently after other episodes, so each episode "
                "gets a new one from your creator. on_environment_created does not see the new "
                "environments. To keep one environment, pass reuse_env=True; to accept this, "
                "reuse_env=False",
                SeedschedWarning,
                stacklevel=2,
            )
        self.bind_runners()

    def attach_to_runners(
        self, group: EnvRunnerGroup | None, indices: list[int] | None = None
    ) -> list[int]:
        """Give these runners a `seedsched` attribute. Return the indices that lacked one."""
        # Locals, because `attach` is pickled for remote runners, and must not take `self` along.
        curriculum = self.plan.written
        options = self.plan.options
        creator = self.algorithm.env_creator

        def attach(runner: SingleAgentEnvRunner) -> None:
            plan = CallbackPlan(runner.config, curriculum, options, creator)
            runner.seedsched = CallbackRunner(runner, plan)

        attached = for_each_runner(group, lambda runner: hasattr(runner, "seedsched"), indices)
        new_runners = [index for index, is_attached in attached.items() if not is_attached]
        if new_runners:
            for_each_runner(group, attach, new_runners)
        return new_runners

    def find_restarted_runners(self) -> None:
        restarted = self.attach_to_runners(self.algorithm.env_runner_group)
        if restarted:
            self.bind_runners(restarted)

    def before_evaluation(self) -> None:
        self.attach_to_runners(self.algorithm.eval_env_runner_group)

    def follow_run(self) -> None:
        run = self.job.run
        if run.view.refresh().generation > 0:  # the run was reconfigured
            _refuse_scores(run.config.strategy)


@pickled_as("seedsched.rllib")
class CallbackAlgorithm(DrivenAlgorithm):
    """Keeps the run in the algorithm's state, through which RLlib saves and restores."""

    seedsched: CallbackDriver

    def get_state(self, components: object = None, **kwargs: object) -> StateDict:
        state = super().get_state(components, **kwargs)
        if components is None:
            state[STATE_KEY] = self.curriculum.state_dict() | {"steps": self.seedsched.steps}
        return state

    def set_state(self, state: StateDict) -> None:
        driver = self.seedsched
        if STATE_KEY not in state:
            if "training_iteration" in state:  # a whole checkpoint, and not one component
                message = "this checkpoint holds no curriculum, so the curriculum stays as it is"
                warnings.warn(message, SeedschedWarning, stacklevel=2)
            return super().set_state(state)
        arguments.saved_state(state[STATE_KEY], "run", 1)
        snapshot, seed = driver.run_to_restore(state[STATE_KEY]["snapshot"], checkpoints.VERSION)
        super().set_state(state)
        driver.restore_run(snapshot, seed)
        driver.take_steps()  # discards the steps from before the restore
        driver.steps = state[STATE_KEY]["steps"]
        driver.bind_runners()

    def restore_from_path(self, *args: object, **kwargs: object) -> None:
        # RLlib loads the weights before `set_state` can refuse the checkpoint.
        before = super().get_state()
        try:
            super().restore_from_path(*args, **kwargs)
        except SeedschedError:
            super().set_state(before)
            raise

    def get_ctor_args_and_kwargs(self) -> tuple[tuple[StateDict], dict[str, Any]]:
        """Leave the daemon out, so that `from_checkpoint` cannot disturb a live job."""
        (config,), kwargs = super().get_ctor_args_and_kwargs()
        plan = self.seedsched.plan
        portable = _callback_class(plan.written, plan.options.portable())
        callbacks = [
            portable if _is_curriculum_callback(callback) else callback
            for callback in force_list(config["callbacks_class"])
        ]
        return (config | {"callbacks_class": callbacks},), kwargs
