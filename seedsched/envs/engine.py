"""What plays levels, behind both the single and the vector environment."""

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
    """A fixed number of lanes. It never starts an episode by itself."""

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

    def observe_lane(self, lane: int) -> Any: ...

    def save(self, lane: int) -> dict[str, Any]: ...

    def check(self, level: Level, state: dict[str, Any]) -> None:
        """Raise ValueError if `load` must not be given this state."""

    def load(self, lane: int, level: Level, state: dict[str, Any]) -> None: ...

    def render(self, lane: int) -> Any: ...

    def views(self) -> list[Any]:
        """Each lane's environment, or, where there is none, something with `render()`."""

    def close(self) -> None: ...
