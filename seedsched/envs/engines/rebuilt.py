"""Procgen that is built anew for each episode, where no state can be saved."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np

from seedsched.core import games
from seedsched.core.levels import Level
from seedsched.envs.engines import libenv
from seedsched.envs.engines.base import Info
from seedsched.envs.engines.libenv import Buffers, Instance, ProcgenOptions
from seedsched.errors import MissingDependencyError, missing_extra


class _OneEpisode(gym.Env[np.ndarray, int]):
    """A Gymnasium environment that plays a single episode of a Procgen level."""

    def __init__(self, level: Level, options: ProcgenOptions) -> None:
        self.observation_space, self.action_space = libenv.spaces()
        self._level = level
        self._options = options
        self._steps_left = games.time_limit(level.env_name, level.distribution_mode)

    def _build(self) -> np.ndarray:
        """Build the level, and return its first frame."""
        raise NotImplementedError

    def _act(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool]:
        """Return the frame, the reward, whether the episode ended, and whether it was won."""
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[np.ndarray, Info]:
        self._frame = self._build()
        return self._frame, {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, Info]:
        frame, reward, ended, solved = self._act(libenv.checked_actions(action, 1))
        self._steps_left -= 1
        if not ended:
            self._frame = frame
            return frame, reward, False, False, {}
        timed_out = self._steps_left <= 0 and not solved
        truncated = timed_out and not self._options.terminate_on_time_limit
        # Procgen has no final frame, so the frame before it stands in.
        return self._frame, reward, not truncated, truncated, {"success": solved}

    def render(self) -> Any:
        return self._frame.copy()


class RebuiltProcgen(_OneEpisode):
    """Procgen with `use_generated_assets`, under which its `get_state` aborts."""

    def _build(self) -> np.ndarray:
        self._buffers = Buffers(1)
        self._instance = Instance(self._level, self._options.rendering(), self._buffers, range(1))
        return self._buffers.frames[0].copy()

    def _act(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool]:
        buffers = self._buffers
        buffers.actions[:] = action
        self._instance.act()
        return (
            buffers.frames[0].copy(),
            float(buffers.rewards[0]),
            bool(buffers.ended[0]),
            bool(buffers.completed[0]),
        )

    def close(self) -> None:
        if hasattr(self, "_instance"):
            self._instance.close()


def import_envpool() -> ModuleType:
    try:
        import envpool
        import envpool.procgen
    except ImportError as error:
        if getattr(error, "name", None) == "envpool":
            needs = "" if sys.version_info >= (3, 11) else " (it needs Python 3.11 or later)"
            raise missing_extra(f"EnvPool{needs}", "envpool") from None
        raise MissingDependencyError(
            f"EnvPool's Procgen cannot be loaded: {error}. It needs the system's Qt 5; "
            "on Debian or Ubuntu, run `apt-get install libqt5gui5`"
        ) from None
    return envpool


class EnvPoolProcgen(_OneEpisode):
    """EnvPool's port of Procgen, as a pool with a single environment."""

    def _build(self) -> np.ndarray:
        game = self._level.env_name
        mode = self._level.distribution_mode or ""
        self._pool = import_envpool().make_gymnasium(
            f"{game.capitalize()}{mode.capitalize()}-v0",
            num_envs=1,
            num_threads=1,
            num_levels=1,
            start_level=self._level.start_level,
            channel_first=False,
            max_episode_steps=self._steps_left,
            **self._options.rendering(),
        )
        frames, _ = self._pool.reset()
        return frames[0].copy()

    def _act(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool]:
        frames, rewards, terminated, truncated, info = self._pool.step(action.astype(np.int32))
        ended = terminated[0] or truncated[0]
        solved = info["prev_level_complete"][0]
        return frames[0].copy(), float(rewards[0]), bool(ended), bool(solved)

    def close(self) -> None:
        if hasattr(self, "_pool"):
            self._pool.close()
