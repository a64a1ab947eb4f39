"""Has an env runner play the run's levels. This uses only RLlib's public names."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.env.env_runner_group import EnvRunnerGroup
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from seedsched.core.level_ids import Catalog
from seedsched.core.levels import Level
from seedsched.daemon.encryption import KeyPair
from seedsched.envs.engines.base import Env
from seedsched.envs.lanes import Lanes
from seedsched.envs.playlist import Playlist
from seedsched.envs.vector import describe_vector, lane_views
from seedsched.errors import ConfigError, SeedschedError
from seedsched.evaluation.results import Played
from seedsched.rllib import own_environment
from seedsched.rllib.plan import CurriculumOptions, Plan
from seedsched.run.run import Run
from seedsched.run.worker import Worker

T = TypeVar("T")
_HELD_OUT_LEVELS = 1000  # the levels to cycle through, if an evaluation's length is not in episodes


def splittable(space: spaces.Space[Any], batch: Any) -> Any:
    """Return a vector environment's observations, in a form that RLlib can split by lane.

    Gymnasium batches text and the like as a tuple, which RLlib would take for one more level of
    nesting, and so give each lane one letter of every string.
    """
    if isinstance(batch, np.ndarray):
        return batch
    if isinstance(space, spaces.Dict):
        return {key: splittable(part, batch[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(splittable, space, batch))
    return np.fromiter(batch, object, len(batch))


class RunnerEnv(VectorEnv[Any, Any, Any]):
    """An env runner's environment. RLlib needs its spaces before there is a worker to bind.

    It returns infos as a list, so RLlib's `DictInfoToList` wrapper is not needed.
    """

    def __init__(
        self, plan: Plan, lanes: int, worker_index: int = 0, made: list[Env] | None = None
    ) -> None:
        """`made` has environments that RLlib has built. The lanes take theirs out of the list."""
        samples = plan.levels.samples()
        all_lanes = range(lanes)
        playlist = Playlist(samples, all_lanes, listed=samples)
        self.lanes = Lanes(plan.factory(worker_index, made), playlist, all_lanes, "next_step")
        describe_vector(self, self.lanes, AutoresetMode.NEXT_STEP)
        self.steps = 0  # summed over the lanes; a step that only resets a lane does not count

    @property
    def engine(self) -> str:
        return self.lanes.engine.spec.label

    @property
    def envs(self) -> list[Any]:
        return lane_views(self.lanes)

    def call(self, name: str, *args: object, **kwargs: object) -> tuple[object, ...]:
        """Call a method of each environment, or read an attribute, as `SyncVectorEnv` does."""
        results = []
        for env in self.envs:
            attribute = env.get_wrapper_attr(name)
            results.append(attribute(*args, **kwargs) if callable(attribute) else attribute)
        return tuple(results)

    def get_attr(self, name: str) -> tuple[object, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: object) -> None:
        by_lane = values if isinstance(values, list | tuple) else [values] * self.num_envs
        for env, value in zip(self.envs, by_lane, strict=True):
            env.set_wrapper_attr(name, value)

    def reset(self, *, seed: object = None, options: object = None) -> tuple[Any, Any]:
        self.lanes.abandon()  # RLlib drops its running episodes, which no time limit has ended
        infos = self.lanes.infos(self.lanes.reset())
        return self._observe(), infos

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, Any]:
        self.steps += int(np.count_nonzero(self.lanes.playing))
        rewards, terminated, truncated, engine_infos, _ = self.lanes.step(actions)
        return self._observe(), rewards, terminated, truncated, self.lanes.infos(engine_infos)

    def _observe(self) -> Any:
        return splittable(self.single_observation_space, self.lanes.engine.observe())

    def close_extras(self, **kwargs: object) -> None:
        if hasattr(self, "lanes"):  # Gymnasium calls this even if the constructor raised
            self.lanes.close()


class CallbackEnv(RunnerEnv):
    """Makes one rollout of each sample, so that its steps need no calls to the daemon.

    RLlib has no callback for the start of a sample, so the first step opens the rollout.
    """

    _rollout: contextlib.ExitStack | None = None

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, Any]:
        worker = self.lanes.worker
        if self._rollout is None and worker is not None and not worker.view.live:
            self._rollout = contextlib.ExitStack()
            self._rollout.enter_context(worker.rollout())
        return super().step(actions)

    def end_rollout(self) -> None:
        rollout, self._rollout = self._rollout, None
        if rollout is not None:
            rollout.close()


class HeldOutEnv(RunnerEnv):
    """Plays `levels` in order, on one lane.

    RLlib stops when enough episodes have ended, so several lanes would favour short episodes.
    """

    def __init__(self, plan: Plan, worker_index: int, made: list[Env]) -> None:
        super().__init__(plan, 1, worker_index, made)
        self.levels: Iterator[Level] = iter(())
        self.played: list[Played] = []

    def reset(self, *, seed: object = None, options: object = None) -> tuple[Any, Any]:
        self._level = next(self.levels)
        infos = self.lanes.infos(self.lanes.reset(options=[{"level": self._level}]))
        return self._observe(), infos

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, Any]:
        if not self.lanes.playing[0]:
            observations, infos = self.reset()
            return observations, np.zeros(1), np.zeros(1, bool), np.zeros(1, bool), infos
        result = super().step(actions)
        if not self.lanes.playing[0]:
            episode_return, success, _ = self.lanes.outcome(0)
            length = self.lanes.lengths.item(0)
            self.played.append(Played(0, self._level, episode_return, length, success))
        return result


class RunnerLevels:
    """The `seedsched` attribute of an env runner: the base of `CallbackRunner` and `RunnerPart`."""

    def __init__(self, runner: SingleAgentEnvRunner, plan: Plan) -> None:
        self.runner = runner
        self.plan = plan
        self.index: int = runner.worker_index or 0  # 0 for the local runner
        self.evaluating = bool(runner.config.in_evaluation)
        self.catalog: Catalog | None = None  # the run's, which tells an evaluation what is held out
        self.keys = KeyPair()  # for receiving the daemon's token from the driver
        self._env: RunnerEnv | None = None  # RLlib's local runner often has none
        self._worker: Worker | None = None

    def inspect_environment(self) -> bool:
        """Raise unless the pools name this environment. Return whether it can be reused."""
        assert self._env is not None
        return own_environment.inspect(self._env.lanes.engine, self.plan)

    def follow(self, options: CurriculumOptions) -> None:
        """Take over what the driver has decided about the environments."""
        self.plan.set_options(reuse_env=options.reuse_env)

    def bind(self, run: Run, options: CurriculumOptions) -> None:
        """Take this runner's worker number in `run`, and start new episodes."""
        raise NotImplementedError

    @contextlib.contextmanager
    def lent_for_evaluation(self) -> Iterator[None]:
        """Lend a training runner to `Algorithm.evaluate()`, with metrics apart from training's."""
        runner = self.runner
        training_metrics = runner.metrics
        lookup = getattr(runner.config, "stats_cls_lookup", None)  # an older RLlib has none
        runner.metrics = MetricsLogger(stats_cls_lookup=lookup) if lookup else MetricsLogger()
        try:
            self._switch(evaluating=True)
            yield
        finally:
            runner.metrics = training_metrics
            self._switch(evaluating=False)

    def _switch(self, evaluating: bool) -> None:
        self.evaluating = evaluating

    def begin_evaluation(self, catalog: Catalog, options: CurriculumOptions) -> None:
        self.catalog = catalog
        self.follow(options)

    def take_played(self) -> list[Played]:
        """Return the episodes of the evaluation that has just ended."""
        raise NotImplementedError

    def evaluation_share(self) -> tuple[int, int]:
        """Return `first` and `stride`: this runner plays `held_out_levels[first::stride]`."""
        if self.index == 0:
            return 0, 1
        return self.index - 1, self.runner.num_workers


class CallbackRunner(RunnerLevels):
    """Takes over the environments that RLlib has made, once every callback has seen them."""

    def __init__(self, runner: SingleAgentEnvRunner, plan: Plan) -> None:
        super().__init__(runner, plan)
        self._remaking = False  # whether we, and not RLlib, are calling `make_env`
        self._was_remade = False  # whether RLlib has new environments for us to take over
        self._steps = 0  # of training environments that have been replaced
        if runner.env is not None:
            self._take_over()

    def _take_over(self) -> None:
        self.end_rollout()
        self._was_remade = False
        holder = self._holder()
        self._steps = self.take_steps()
        # The old vector's own list. It must end up empty, or the vector would close these
        # environments when it is garbage collected.
        made = self.runner.env.unwrapped.envs
        if self.evaluating:
            self._env = HeldOutEnv(self.plan, self.index, made)
        else:
            self._env = CallbackEnv(self.plan, len(made), self.index, made)
            if self._worker is not None:
                self._env.lanes.bind(self._worker, range(self._worker.lanes))
        for lane in range(self._env.num_envs):
            self._env.lanes.engine.env(lane)  # takes this lane's environment out of `made` now
        for unused in made:
            unused.close()
        made.clear()
        holder.env = VectorWrapper(self._env)
        self.runner.num_envs = self._env.num_envs
        if self.evaluating and self.catalog is not None:
            self._list_held_out()

    def end_rollout(self) -> None:
        """Send the reports of the sample that has ended, or that an error has cut short."""
        if isinstance(self._env, CallbackEnv):
            self._env.end_rollout()

    def take_steps(self) -> int:
        """Return the training steps since the last call."""
        steps = self._steps
        self._steps = 0
        if isinstance(self._env, CallbackEnv):
            steps += self._env.steps
            self._env.steps = 0
        return steps

    def _holder(self) -> SingleAgentEnvRunner | VectorWrapper:
        """Return what holds RLlib's vector: the runner, or the user's innermost wrapper."""
        holder = self.runner
        while not isinstance(holder.env, DictInfoToList) and isinstance(holder.env, VectorWrapper):
            holder = holder.env
        if isinstance(getattr(holder.env, "env", None), VectorWrapper):
            raise ConfigError("put your vector wrappers around env_runner.env, and not inside it")
        return holder

    def environment_was_made(self) -> None:
        """Go on after RLlib has replaced an environment that failed."""
        self._was_remade = not self._remaking
        if self._was_remade and self.evaluating:  # RLlib is about to count the lanes
            self._take_over()

    def before_episode(self) -> None:
        if self._was_remade:  # only now have all the user's callbacks seen the new environment
            self._take_over()

    def _start_anew(self) -> None:
        """Have RLlib drop its running episodes. The only public way is to remake the envs."""
        self._remaking = True
        try:
            self.runner.make_env()
        finally:
            self._remaking = False
        self._take_over()

    @property
    def has_levels(self) -> bool:
        if self.evaluating:
            return self.catalog is not None
        return self._worker is not None

    def bind(self, run: Run, options: CurriculumOptions) -> None:
        self.follow(options)
        if self._env is not None:
            self._worker = run.worker(self.index, self._env.num_envs)
            if self._env.lanes.started:
                self._start_anew()
            else:
                self._env.lanes.bind(self._worker, range(self._worker.lanes))

    def _switch(self, evaluating: bool) -> None:
        self.evaluating = evaluating
        if self._env is not None:
            self._start_anew()

    def begin_evaluation(self, catalog: Catalog, options: CurriculumOptions) -> None:
        super().begin_evaluation(catalog, options)
        self._list_held_out()

    def _list_held_out(self) -> None:
        if not isinstance(self._env, HeldOutEnv):
            return
        config = self.runner.config
        count = config.evaluation_duration
        if config.evaluation_duration_unit != "episodes" or count == "auto":
            count = _HELD_OUT_LEVELS
        first, stride = self.evaluation_share()
        levels = self.plan.evaluation_setup(self.catalog).held_out(max(count, stride))
        self._env.levels = itertools.cycle(levels[first::stride])
        self._env.played = []

    def take_played(self) -> list[Played]:
        return self._env.played if isinstance(self._env, HeldOutEnv) else []


def runner_groups(algorithm: Algorithm) -> list[EnvRunnerGroup]:
    """Return the training runners' group, and the evaluation runners' group if there is one."""
    groups = (algorithm.env_runner_group, algorithm.eval_env_runner_group)
    return [group for group in groups if group is not None]


def on_runners(
    group: EnvRunnerGroup | None,
    call: Callable[[Any], T],
    indices: Iterable[int] | None = None,
) -> dict[int, T]:
    """Call the `seedsched` attribute of every live runner. Results are by index, 0 if local."""
    return for_each_runner(group, lambda runner: call(runner.seedsched), indices)


def for_each_runner(
    group: EnvRunnerGroup | None,
    call: Callable[[SingleAgentEnvRunner], T],
    indices: Iterable[int] | None = None,
) -> dict[int, T]:
    """Call every live runner, and raise our errors here. RLlib would restart the runner."""

    def guarded(runner: SingleAgentEnvRunner) -> tuple[int, T | SeedschedError]:
        try:
            return runner.worker_index or 0, call(runner)
        except SeedschedError as error:
            return 0, error

    if group is None:
        return {}
    if indices is None:
        answers = group.foreach_env_runner(guarded, local_env_runner=True, healthy_only=True)
    else:
        chosen = list(indices)
        answers = group.foreach_env_runner(
            guarded,
            local_env_runner=0 in chosen,
            remote_worker_ids=[index for index in chosen if index != 0],
            healthy_only=False,
        )
    for _, answer in answers:
        if isinstance(answer, SeedschedError):
            raise answer
    return dict(sorted(answers, key=lambda answer: answer[0]))
