"""Gymnasium's interface for a single environment, over one lane of an engine."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
from gymnasium.vector.utils import concatenate, create_empty_array

from seedsched import interrupts
from seedsched.config.train import Inexact
from seedsched.core.reports import UNKNOWN
from seedsched.envs import saving
from seedsched.envs.lanes import Lanes, ResetNeededError
from seedsched.run.worker import Worker


class OneLaneEnv(gym.Env[Any, Any]):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012
    plays_levels = True

    def __init__(self, lanes: Lanes, render_mode: str | None) -> None:
        self._lanes, self.render_mode = lanes, render_mode
        self.observation_space = lanes.engine.observation_space
        self.action_space = lanes.engine.action_space

    @property
    def worker(self) -> Worker | None:
        """The worker whose lane this is; None without a curriculum."""
        return self._lanes.worker

    @property
    def engine(self) -> str:
        """What plays the levels, such as "procgen", "envpool" or "gymnasium"."""
        return self._lanes.engine.name

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        last = self._lanes.assignments[0]
        level = self._lanes.choice.at_reset(last.level if last else None, seed, options)
        own = self._lanes.reset({0: level})[0]
        return self._lanes.engine.observe_lane(0), own | self._lanes.info(0)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Take one step. If it ends the episode, the outcome is reported to the worker."""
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
        """Return all that `load_state_dict` needs to continue this episode, even half way."""
        return saving.state_of(self._lanes)

    def load_state_dict(self, state: dict[str, Any], *, inexact: Inexact | None = None) -> Any:
        """Continue from a `state_dict()`, and return the observation to act on.

        Load the run's own state first. `inexact` is as for `LevelVectorEnv.load_state_dict`.
        """
        with saving.Load(self._lanes, state, inexact) as load:
            return self._commit(load)

    def _commit(self, load: saving.Load) -> Any:
        with interrupts.deferred():
            load.commit()
            if not load.exact:
                return self.reset()[0]
        return self._lanes.engine.observe_lane(0) if self._lanes.assignments[0] else None

    def close(self) -> None:
        self._lanes.close()
