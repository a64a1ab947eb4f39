"""The old `gym` API, for code that was written against `gym.make("procgen:...")`."""

from __future__ import annotations

from typing import Any

import numpy as np

from seedsched.envs.engines.base import Info
from seedsched.envs.engines.libenv import ACTIONS, FRAME
from seedsched.envs.saving import State
from seedsched.envs.single import ProcgenEnv
from seedsched.evaluation.results import Evaluation
from seedsched.processes import defer_interrupts
from seedsched.run.worker import Worker

try:
    import gym
except ImportError:  # the old `gym` comes only with Procgen's package for Python 3.10
    import gymnasium as gym


class GymProcgenEnv(gym.Env):
    """Procgen with the old `gym` API: `step` returns four values, and `reset` the observation.

    As in Procgen, an episode's last step returns the first frame of the next, so calling
    `reset()` after `done` is allowed but not needed.
    """

    metadata = {"render.modes": ["rgb_array"], "render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(
        self, worker: Worker | None = None, lane: int | None = None, **options: Any
    ) -> None:
        self.inner = ProcgenEnv(worker, lane, **options)
        self.observation_space = gym.spaces.Box(0, 255, FRAME, np.uint8)
        self.action_space = gym.spaces.Discrete(ACTIONS)
        self._frame: np.ndarray | None = None  # until the first episode
        self._has_stepped = False  # since the episode began, or since a load

    def seed(self, seed: int | None = None) -> list[int | None]:
        """Do nothing, as in Procgen."""
        return [seed]

    def reset(self, **ignored: object) -> np.ndarray:
        if self._frame is None or self._has_stepped:
            self._start_episode()
        return self.render()

    def _start_episode(self) -> int:
        """Start the next episode, and return the seed of its level."""
        self._frame, info = self.inner.reset()
        self._has_stepped = False
        return info["start_level"]

    def step(self, action: int) -> tuple[np.ndarray, float, bool, Info]:
        if self._frame is None:
            self._start_episode()
        with defer_interrupts():
            self._frame, reward, terminated, truncated, info = self.inner.step(action)
            self._has_stepped = True
            done = terminated or truncated
            info["prev_level_seed"] = info["start_level"]
            info["prev_level_complete"] = int(info.get("success", False))
            if done:
                info["level_seed"] = self._start_episode()
            else:
                info["level_seed"] = info["start_level"]
        if truncated:
            info["TimeLimit.truncated"] = True
        return self.render(), reward, done, info

    def render(self, mode: str = "rgb_array") -> np.ndarray:
        return np.zeros(FRAME, np.uint8) if self._frame is None else self._frame.copy()

    def abandon(self) -> None:
        self.inner.abandon()
        self._frame = None

    def evaluation(self) -> Evaluation:
        return self.inner.evaluation()

    def state_dict(self) -> State:
        return self.inner.state_dict()

    def load_state_dict(self, state: State) -> None:
        self._frame = self.inner.load_state_dict(state)
        self._has_stepped = False

    def close(self) -> None:
        self.inner.close()
