"""Gymnasium environments on one lane of a worker."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector.utils import concatenate, create_empty_array

from seedsched.config.config import Inexact
from seedsched.core.levels import Level
from seedsched.envs import attributes
from seedsched.envs.arguments import build_lanes
from seedsched.envs.engines.base import EngineSpec, Info
from seedsched.envs.engines.gym_engine import MakeEnv, PlaysLevels
from seedsched.envs.factory import Wrap
from seedsched.envs.lane_claims import LaneClaim, claim_lane
from seedsched.envs.lanes import ResetNeededError
from seedsched.envs.saving import State
from seedsched.errors import ConfigError, SnapshotError
from seedsched.evaluation.results import Evaluation
from seedsched.run import arguments
from seedsched.run.worker import Worker


class LevelEnv(PlaysLevels):
    """An environment that asks its worker for a level at each reset, and reports each outcome.

        env = LevelEnv(run.worker(0), make_env=lambda level: gym.make("CartPole-v1"))

    It takes the arguments of `LevelVectorEnv`, apart from `num_envs` and `autoreset_mode`.

    Args:
        lane: Which of the worker's lanes to play. By default, the first lane that is free at the
            first reset. Environments in different processes must each be given their own lane.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012

    def __init__(
        self,
        worker: Worker | None = None,
        make_env: MakeEnv | None = None,
        *,
        lane: int | None = None,
        wrap: Wrap | None = None,
        env_name: str | None = None,
        distribution_mode: str | None = None,
        start_level: int | None = None,
        levels: Iterable[Level | int] | None = None,
        render_mode: str | None = None,
        **options: Any,
    ) -> None:
        if "num_envs" in options:
            raise ConfigError("a single environment takes no num_envs; use LevelVectorEnv")
        lanes = build_lanes(
            worker,
            make_env,
            None,
            wrap=wrap,
            env_name=env_name,
            distribution_mode=distribution_mode,
            start_level=start_level,
            levels=levels,
            render_mode=render_mode,
            **options,
        )
        self._lanes = lanes
        self.render_mode = render_mode
        self.observation_space = lanes.engine.observation_space
        self.action_space = lanes.engine.action_space
        if lane is not None:
            last_lane = worker.lanes - 1 if worker else 0
            lane = arguments.whole("lane", lane, 0, last_lane)
            if worker is not None:
                lanes.bind(worker, [lane])
        self._lane = lane
        self._claim: LaneClaim | None = None
        self._pinned_options: dict[str, Level] = {}  # the options of every reset
        self._resets_on_step = False

        def remake(render_mode: str | None = render_mode, **_: object) -> LevelEnv:
            return LevelEnv(
                lanes.worker,
                make_env,
                lane=lanes.numbers[0],
                wrap=wrap,
                render_mode=render_mode,
                **options,
            )

        if worker is not None:
            # Tells Gymnasium's checker that equal reset seeds need not give equal episodes.
            self.spec = EnvSpec("seedsched/Curriculum-v0", remake, nondeterministic=True)

    @property
    def worker(self) -> Worker | None:
        """The worker whose lane this is; None without a curriculum."""
        return self._lanes.worker

    @property
    def engine(self) -> str:
        """What plays the levels, such as "procgen", "envpool" or "gymnasium"."""
        return self.engine_spec.label

    @property
    def engine_spec(self) -> EngineSpec:
        """`engine` as its `label`, and the engine that plays Procgen's games as its `procgen`."""
        return self._lanes.engine.spec

    @property
    def episode_return(self) -> float:
        """The return of the episode so far, as it is reported."""
        return self._lanes.outcome(0).episode_return

    def pin(self, level: Level) -> None:
        """Play `level` at every reset. seedsched calls this on an environment from `make_env`."""
        self._pinned_options = {"level": level}
        self._lanes.begin_rollout(new_evaluation=True)  # or the record of episodes would grow

    def _take_lane(self) -> None:
        if self.worker is not None:
            self._claim = claim_lane(self.worker, self._lane)
            self._lane = self._claim.lane
            if self._lanes.numbers != [self._lane]:
                self._lanes.bind(self.worker, [self._lane])

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, Info]:
        """Start the next level. A running episode that has taken a step counts as truncated.

        The first reset after a load restarts nothing.

        Without a worker, `options={"start_level": n}` chooses the level. A seed chooses only among
        the held-out or listed levels.

        Within another library's vector, `options={"resume": states}` takes a list of
        `state_dict()`s, and loads the state of this lane. The options may also hold `inexact`.
        """
        if options and "resume" in options:
            return self._resume(**options)
        self._resets_on_step = False
        self._take_lane()
        super().reset(seed=seed)
        env_infos = self._lanes.reset([seed], [options or self._pinned_options])
        return self._lanes.engine.observe_lane(0), self._lanes.infos(env_infos)[0]

    def _resume(
        self, resume: Sequence[State], inexact: Inexact | None = None, worker: Worker | None = None
    ) -> tuple[Any, Info]:
        """Load a state within `reset`, the only call that gives vectors and wrappers a start.

        `worker` replaces this environment's copy of the worker, which loading the run has fenced.
        """
        if len(resume) > 1:
            worker_number = self.worker.number if self.worker else None
            resume = [
                state for state in resume if _worker_and_lane(state) == (worker_number, self._lane)
            ]
        if len(resume) != 1:
            raise SnapshotError(
                "not one of these states is of this environment's worker and lane. "
                "Give each environment a worker and its `lane`"
            )
        if worker is not None:
            self._lanes.bind(worker, self._lanes.numbers)
        observation = self.load_state_dict(resume[0], inexact=inexact)
        if observation is None:
            return self.reset()
        # If the saved episode has ended, the vector's next step was to reset this environment. The
        # vector forgets that in its own reset, so `step` does the reset.
        self._resets_on_step = not self._lanes.playing[0]
        return observation, self._lanes.info(0)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        """Take one step. If it ends the episode, the outcome is reported to the worker."""
        if self._resets_on_step:
            observation, info = self.reset()
            return observation, 0.0, False, False, info
        batch: object = [action]
        if isinstance(self.action_space, gym.spaces.Dict | gym.spaces.Tuple):
            empty_batch = create_empty_array(self.action_space, 1)
            batch = concatenate(self.action_space, [action], empty_batch)
        rewards, terminated, truncated, env_infos, _ = self._lanes.step(batch)
        observation = self._lanes.engine.observe_lane(0)
        info = self._lanes.infos(env_infos)[0]
        return observation, rewards.item(0), terminated.item(0), truncated.item(0), info

    def abandon(self) -> None:
        """Give up the running episode, so that it does not count. Call `reset()` after this."""
        self._lanes.abandon()

    def evaluation(self) -> Evaluation:
        """Return the episodes played since the last call, as `LevelVectorEnv.evaluation` does."""
        return self._lanes.evaluation()

    def get_wrapper_attr(self, name: str) -> Any:
        """Return an attribute of this environment, or else of the inner one playing the level."""
        if hasattr(self, name):
            return getattr(self, name)
        return attributes.get_attribute(self._lanes.engine, 0, name)

    def set_wrapper_attr(self, name: str, value: object, **more: bool) -> bool:
        """Set an attribute of the environment that plays the level. It needs `reuse_env=True`."""
        if hasattr(self, name) or not attributes.has_attribute(self._lanes.engine, 0, name):
            return super().set_wrapper_attr(name, value, **more)
        attributes.set_attribute(self._lanes.engine, 0, name, value)
        return True

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        if not self._lanes.started:
            raise ResetNeededError("there is nothing to render; call reset() first")
        return self._lanes.engine.render(0)

    def state_dict(self) -> State:
        """Return all that `load_state_dict` needs to continue this episode, even half way."""
        return self._lanes.state_dict()

    def load_state_dict(self, state: State, *, inexact: Inexact | None = None) -> Any:
        """Continue from a `state_dict()`, on its lane, and return the observation to act on.

        Load the run's own state first. `inexact` is as for `LevelVectorEnv.load_state_dict`.
        """
        self._resets_on_step = False
        lane = self._lanes.numbers[0]
        if self.worker is not None and self._lane is None:
            saved_on = _worker_and_lane(state)
            if saved_on is not None:
                _, lane = saved_on
        self._lanes.load_state_dict(state, inexact, [lane])
        if not self._lanes.started:
            return None
        self._lane = lane
        self._take_lane()
        return self._lanes.engine.observe_lane(0)

    def close(self) -> None:
        """Free the environment and its lane."""
        self._claim = None
        self._lanes.close()


def _worker_and_lane(state: State) -> tuple[int, int] | None:
    """Return a state's worker number and lane, or None. Loading the state reports any damage."""
    with contextlib.suppress(LookupError, TypeError):
        worker_number = state["worker"]["number"]
        lane = state["worker"]["ordinals"][0][0]  # a list of (lane, ordinal) pairs
        return worker_number, lane
    return None


class ProcgenEnv(LevelEnv):
    """Procgen as a Gymnasium environment, on one lane of a worker.

        env = ProcgenEnv(run.worker(0), use_backgrounds=False)  # levels from the curriculum
        env = ProcgenEnv(env_name="coinrun", start_level=17)  # or one that you choose

    It takes the arguments of `LevelEnv`, and Procgen's options such as `use_backgrounds`.
    """

    def __init__(
        self,
        worker: Worker | Mapping[str, Any] | None = None,
        lane: int | None = None,
        **options: Any,
    ) -> None:
        if isinstance(worker, Mapping):  # RLlib builds a class with its `env_config`
            options = {**worker, **options}
            worker = None
        super().__init__(worker, lane=lane, **options)
