"""A Gymnasium environment on one lane."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector.utils import concatenate, create_empty_array

from seedsched.core.reports import UNKNOWN
from seedsched.envs.choice import Choice, check_render_mode
from seedsched.envs.lanes import Lanes, ResetNeededError
from seedsched.envs.recipe import Recipe, Wrap
from seedsched.envs.replay_engine import MakeEnv
from seedsched.run import arguments
from seedsched.run.worker import Worker


class LevelEnv(gym.Env[Any, Any]):
    """Asks its worker for a level at each reset, and reports the outcome at each end.

    `make_env(level)` builds your own environment for each episode, which is then reset with
    `seed=level.start_level`. Without it, `options` go to Procgen or to `gymnasium.make`.
    `wrap(env)` adds wrappers whose state `state_dict()` then covers.

    Without a worker, `reset(options={"start_level": n})` plays a chosen level.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012
    plays_levels = True

    def __init__(
        self,
        worker: Worker | None = None,
        make_env: MakeEnv | None = None,
        *,
        lane: int = 0,
        wrap: Wrap | None = None,
        env_name: str | None = None,
        distribution_mode: str | None = None,
        start_level: int | None = None,
        render_mode: str | None = None,
        **options: Any,
    ) -> None:
        self._choice = Choice(worker, env_name, distribution_mode, start_level)
        self.worker, self.render_mode = worker, check_render_mode(render_mode)
        lane = arguments.whole("lane", lane, 0, worker.lanes - 1 if worker else 0)
        recipe = Recipe(options, make_env, wrap, render_mode=render_mode)
        self._lanes = Lanes(recipe, self._choice.samples, worker, [lane])
        self.observation_space = self._lanes.engine.observation_space
        self.action_space = self._lanes.engine.action_space
        if worker is not None:
            # Tells Gymnasium's checker that equal reset seeds need not give equal episodes.
            self.spec = EnvSpec(
                "seedsched/Curriculum-v0",
                lambda render_mode=render_mode, **_: LevelEnv(
                    worker, make_env, lane=lane, wrap=wrap, render_mode=render_mode, **options
                ),
                nondeterministic=True,
            )

    @property
    def engine(self) -> str:
        """What plays the levels, such as "procgen", "envpool" or "gymnasium"."""
        return self._lanes.engine.name

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        last = self._lanes.assignments[0]
        own = self._lanes.start(
            0, self._choice.at_reset(last.level if last else None, seed, options)
        )
        return self._lanes.engine.observe_lane(0), own | self._lanes.info(0)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self._lanes.playing[0]:
            raise ResetNeededError("no episode is running; call reset() first")
        batch: Any = [action]
        if isinstance(self.action_space, gym.spaces.Dict | gym.spaces.Tuple):
            batch = concatenate(self.action_space, batch, create_empty_array(self.action_space, 1))
        step, ended = self._lanes.step(batch)
        info = step.infos.get(0, {}) | self._lanes.info(0)
        if ended and step.successes[0] != UNKNOWN:
            info["success"] = bool(step.successes[0])
        observation = self._lanes.engine.observe_lane(0)
        return (
            observation,
            float(step.rewards[0]),
            bool(step.terminated[0]),
            bool(step.truncated[0]),
            info,
        )

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        if self._lanes.assignments[0] is None:
            raise ResetNeededError("there is nothing to render; call reset() first")
        return self._lanes.engine.render(0)

    def state_dict(self) -> dict[str, Any]:
        """The episode as it stands, and the lane's place in the round."""
        return self._lanes.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._lanes.load_state_dict(state)

    def close(self) -> None:
        self._lanes.close()


class ProcgenEnv(LevelEnv):
    """Procgen on one lane. Keyword options such as `use_backgrounds` are Procgen's own."""

    def __init__(self, worker: Worker | None = None, lane: int = 0, **options: Any) -> None:
        super().__init__(worker, lane=lane, **options)
