"""The old `gym` API, for code that was written against `gym.make("procgen:...")`."""

from __future__ import annotations

from typing import Any

import numpy as np

from seedsched.envs.engines.libenv import ACTIONS, FRAME
from seedsched.envs.single import ProcgenEnv
from seedsched.errors import SnapshotError
from seedsched.processes import defer_interrupts
from seedsched.run.worker import Worker

try:
    import gym
except ImportError:  # only Procgen's package for Python 3.10 brings it
    import gymnasium as gym


class GymProcgenEnv(gym.Env):
    """Procgen with the old `gym` API: `step` returns four values, and `reset` one.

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
        self._frame = np.zeros(FRAME, np.uint8)
        self._steps: int | None = None

    def seed(self, seed: int | None = None) -> list[int | None]:
        """Do nothing, as in Procgen."""
        return [seed]

    def reset(self, **ignored: Any) -> np.ndarray:
        if self._steps != 0:
            self._begin()
        return self._frame.copy()

    def _begin(self) -> int:
        self._frame, info = self.inner.reset()
        self._steps = 0
        return info["start_level"]

    def step(self, action: int) -> tuple[np.ndarray, float, bool, dict[str, Any]]:
        if self._steps is None:
            self._begin()
        with defer_interrupts():
            return self._step(action)

    def _step(self, action: int) -> tuple[np.ndarray, float, bool, dict[str, Any]]:
        self._frame, reward, terminated, truncated, info = self.inner.step(action)
        self._steps = (self._steps or 0) + 1
        done = terminated or truncated
        info["prev_level_seed"] = info["start_level"]
        info["prev_level_complete"] = int(info.get("success", False))
        info["level_seed"] = self._begin() if done else info["start_level"]
        if truncated:
            info["TimeLimit.truncated"] = True
        return self._frame.copy(), reward, done, info

    def render(self, mode: str = "rgb_array") -> np.ndarray:
        return self._frame.copy()

    def state_dict(self) -> dict[str, Any]:
        return self.inner.state_dict() | {"steps": self._steps, "frame": self._frame.tobytes()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not {"steps", "frame"} <= state.keys():
            raise SnapshotError("this is not the state_dict() of a GymProcgenEnv")
        steps, frame = state["steps"], np.frombuffer(state["frame"], np.uint8).reshape(FRAME)
        self.inner.load_state_dict(state)
        self._steps, self._frame = steps, frame

    def close(self) -> None:
        self.inner.close()
