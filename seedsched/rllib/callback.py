"""`curriculum_callback`: a curriculum as one more of an RLlib config's callbacks, on any Ray."""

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
from seedsched.rllib.plan import CallbackPlan, CurriculumOptions, is_unseeded, new_options, written
from seedsched.rllib.runner_levels import CallbackRunner, for_each_runner
from seedsched.run import arguments

STATE_KEY = "curriculum"  # ours in `get_state()`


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
        curriculum: A `Config`, its dict, or the path of a config file. With no seed, it takes the
            RLlib config's; or else 0, or under Tune a new one for each trial.
        address: "host:port" of a shared daemon. Without it, the algorithm starts its own.
        out: A run folder, for `seedsched report` and `status`. Under Tune, each trial gets a folder
            inside it; by default, one inside the trial's own.
        start_again: Start in a used `out`. What it holds is set aside, and not deleted.
        run_name: The run's name on the daemon. Under Tune, each trial adds to it.
        evaluation_levels: Pools to evaluate on, which may share no level with the training pools.
            The default is the held-out seeds.
        reuse_env: Whether one environment can play one level after another. By default a few
            levels are played twice to find out. If not, each episode gets a new environment.
        timeout: Seconds to wait for a daemon that does not answer.
        token_file: A file with the shared daemon's token.
        tls_ca: The certificate by which to trust the shared daemon.

    Raises:
        ConfigError: The curriculum is not valid, or its strategy needs the learner's scores.
            `build_algo()` raises it for RLlib settings that cannot work with the curriculum.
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
    return _callback_class(written(config), options)


def _callback_class(curriculum: dict[str, Any], options: CurriculumOptions) -> type[LevelsCallback]:
    # RLlib takes classes, and builds them with no arguments.
    settings = {"curriculum": curriculum, "options": options, "__module__": __package__}
    return type("curriculum_callback", (LevelsCallback,), settings)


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


def is_ours(callback: object) -> bool:
    return isinstance(callback, type) and issubclass(callback, CurriculumCallback)


@pickled_as("seedsched.rllib")
class CurriculumCallback(RLlibCallback):
    """The base of the callbacks that `curriculum_callback` returns and `with_curriculum` installs.

    `Tuner("PPO", ...)` builds RLlib's stock class, and RLlib has no callback for saving. So this
    changes the algorithm's class to a subclass whose checkpoints hold the curriculum.
    """

    def on_algorithm_init(self, *, algorithm: Algorithm, **kwargs: Any) -> None:
        if sum(map(is_ours, force_list(algorithm.config.callbacks_class))) > 1:
            raise ConfigError("give the config one curriculum_callback, or else with_curriculum")
        self._attach(algorithm)

    def _attach(self, algorithm: Algorithm) -> None:
        if getattr(algorithm.config, "curriculum_options", None) is None:
            raise ConfigError(
                "CurriculumCallback has no curriculum. Pass curriculum_callback(curriculum) to "
                "config.callbacks() in its place"
            )
        # By name, because that class builds on this file, and needs a Ray that is tested.
        mixin = pkgutil.resolve_name("seedsched.rllib:CurriculumAlgorithm")
        algorithm.__class__ = extend(algorithm.__class__, mixin)
        algorithm.attach_curriculum()


@pickled_as("seedsched.rllib")
class LevelsCallback(CurriculumCallback):
    """What `curriculum_callback` subclasses, to give it a curriculum and options."""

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
        **kwargs: Any,
    ) -> None:
        algorithm.seedsched.reach(env_runner_group, env_runner_indices)
        if not is_evaluation:
            algorithm.seedsched.bind_runners(env_runner_indices)

    def on_environment_created(self, *, env_runner: SingleAgentEnvRunner, **kwargs: Any) -> None:
        if hasattr(env_runner, "seedsched"):
            env_runner.seedsched.environment_was_made()

    def on_episode_created(self, *, env_runner: SingleAgentEnvRunner, **kwargs: Any) -> None:
        if not (hasattr(env_runner, "seedsched") and env_runner.seedsched.has_levels):
            raise ConfigError(
                "this env runner has no levels yet, so it would play others than the curriculum's. "
                "Sample only after the algorithm is built, and evaluate with algorithm.evaluate()"
            )
        env_runner.seedsched.before_episode()

    def on_sample_end(self, *, env_runner: SingleAgentEnvRunner, **kwargs: Any) -> None:
        env_runner.seedsched.end_rollout()


class CallbackDriver(Driver):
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
            plan.evaluation_setup().held_out(1)
        self.steps = 0  # counted here, since RLlib 2.49 loses count in a restore
        super().__init__(algorithm, plan, is_unseeded(config, curriculum))

    @property
    def env_steps(self) -> int:
        return self.steps

    def iterate(self, stock: Callable[[], ResultDict]) -> ResultDict:
        try:
            result = stock()
        finally:
            # After Ctrl-C in the middle of a sample, a checkpoint still gets all the reports.
            if self.algorithm.env_runner is not None:
                self.algorithm.env_runner.seedsched.end_rollout()
        self.steps += self.take_steps()
        return result

    def take_steps(self) -> int:
        def take(runner: SingleAgentEnvRunner) -> int:
            return runner.seedsched.take_steps() if hasattr(runner, "seedsched") else 0

        return sum(for_each_runner(self.algorithm.env_runner_group, take).values())

    def start(self) -> None:
        given = self.plan.reuses_env
        self.reach(self.algorithm.env_runner_group)
        self.reach(self.algorithm.eval_env_runner_group)
        self.inspect_environment()
        if given is None and not self.plan.reuses_env and not self.plan.levels.has_tasks:
            warnings.warn(
                "your environment plays a seed differently after other episodes, so each episode "
                "gets a new one from your creator, and on_environment_created does not see those. "
                "To keep one environment, pass reuse_env=True; to accept this, reuse_env=False",
                SeedschedWarning,
                stacklevel=2,
            )
        self.bind_runners()

    def reach(self, group: EnvRunnerGroup | None, indices: list[int] | None = None) -> list[int]:
        """Give these runners their `seedsched` attribute, and return those that had none."""
        facts = self.plan.written, self.plan.options, self.algorithm.env_creator

        def attach(runner: SingleAgentEnvRunner) -> None:
            runner.seedsched = CallbackRunner(runner, CallbackPlan(runner.config, *facts))

        has_one = for_each_runner(group, lambda runner: hasattr(runner, "seedsched"), indices)
        if new := [index for index, has in has_one.items() if not has]:
            for_each_runner(group, attach, new)
        return new

    def find_restarted_runners(self) -> None:
        if restarted := self.reach(self.algorithm.env_runner_group):
            self.bind_runners(restarted)

    def before_evaluation(self) -> None:
        self.reach(self.algorithm.eval_env_runner_group)

    def follow_run(self) -> None:
        run = self.job.run
        if run.view.refresh().generation:
            _refuse_scores(run.config.strategy)


@pickled_as("seedsched.rllib")
class CallbackAlgorithm(DrivenAlgorithm):
    """Keeps the run in the algorithm's state, through which RLlib saves and restores."""

    seedsched: CallbackDriver

    def get_state(self, components: object = None, **kwargs: Any) -> StateDict:
        state = super().get_state(components, **kwargs)
        if components is None:
            state[STATE_KEY] = self.curriculum.state_dict() | {"steps": self.seedsched.steps}
        return state

    def set_state(self, state: StateDict) -> None:
        driver = self.seedsched
        if STATE_KEY not in state:
            if "training_iteration" in state:  # it is a whole checkpoint, and not one part
                message = "this checkpoint holds no curriculum, so the curriculum stays as it is"
                warnings.warn(message, SeedschedWarning, stacklevel=2)
            return super().set_state(state)
        arguments.saved_state(state[STATE_KEY], "run", 1)
        snapshot, seed = driver.run_to_restore(state[STATE_KEY]["snapshot"], checkpoints.VERSION)
        super().set_state(state)
        driver.restore_run(snapshot, seed)
        driver.take_steps()
        driver.steps = state[STATE_KEY]["steps"]
        driver.bind_runners()

    def restore_from_path(self, *args: Any, **kwargs: Any) -> None:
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
        own = _callback_class(plan.written, plan.options.portable())
        callbacks = [
            own if is_ours(each) else each for each in force_list(config["callbacks_class"])
        ]
        return (config | {"callbacks_class": callbacks},), kwargs
