"""What every engine provides. Environments and evaluation know engines only through this."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np

from seedsched.core.levels import Level


class Step(NamedTuple):
    """Entries of lanes that were not playing are zero or false."""

    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    successes: np.ndarray  # 1, 0, or -1 for unknown; meaningful where an episode ended
    infos: dict[int, dict[str, Any]]  # the environment's own, by lane


class Engine(Protocol):
    """Plays one episode on each of a fixed number of lanes. It never starts one by itself."""

    name: str
    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]

    def start(self, lane: int, level: Level) -> dict[str, Any]:
        """Begin `level`, and return the environment's own info."""

    def checked(self, actions: Any) -> Any:
        """A batch of actions as `step` takes it. Raises if they are not valid."""

    def step(self, actions: Any, playing: np.ndarray, starts: dict[int, Level]) -> Step:
        """Step the lanes that are playing, and begin a level on each of `starts`."""

    def observe(self) -> Any:
        """A new batch with every lane's observation."""

    def observe_lane(self, lane: int) -> Any:
        """A copy of one lane's observation."""

    def save(self, lane: int) -> dict[str, Any]:
        """The lane's episode as it stands, as plain data."""

    def check(self, level: Level, state: dict[str, Any]) -> None:
        """Raise ValueError if `load` must not be given this state."""

    def load(self, lane: int, level: Level, state: dict[str, Any]) -> None:
        """Continue the episode on `level` that `save` recorded."""

    def render(self, lane: int) -> Any:
        """A picture of the lane, or None."""

    def views(self) -> list[Any]:
        """Each lane's environment, or, where there is none, something with `render()`."""

    def close(self) -> None: ...
