"""The `Engine` protocol, through which environments and evaluation use every engine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np

from seedsched.core.levels import Level

# Gymnasium leaves these types to each environment.
Env = gym.Env[Any, Any]
Info = dict[str, Any]


class EngineSpec(NamedTuple):
    """Which engine plays the levels."""

    label: str  # as users and saved states see it: "gymnasium", "procgen" or "envpool, wrapped"
    procgen: str | None  # the engine that plays Procgen's games, also within a user's `make_env`


class Step(NamedTuple):
    """The result of one step, by lane. A lane that was not playing has zero or false."""

    rewards: np.ndarray  # of float64
    terminated: np.ndarray
    truncated: np.ndarray
    infos: dict[int, Info]  # the environment's own, by lane


class Outcome(NamedTuple):
    """How an episode has gone so far."""

    episode_return: float
    success: bool | None  # None if the environment does not tell
    info: Info  # the environment's own, of the last step or reset


def lanes_where(flags: np.ndarray, value: bool = True) -> list[int]:
    """Return the lanes whose flag is `value`.

    This searches the array's bytes, since a step of Procgen empties the processor's caches, and
    NumPy's operators then take 3 µs each.
    """
    data = flags.tobytes()
    lanes = []
    lane = data.find(value)
    while lane >= 0:
        lanes.append(lane)
        lane = data.find(value, lane + 1)
    return lanes


class Engine(Protocol):
    """Plays one episode on each of a fixed number of lanes, and never starts an episode by itself.

    An engine counts its lanes from 0. `Lanes` calls them slots, to tell them from a worker's lanes.
    """

    spec: EngineSpec
    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    keeps_environments: bool = False  # whether a lane's Gymnasium environment outlasts an episode
    builds_levels: bool = False  # whether recent levels were not cached, so `prepare` would help

    def prepare(self, levels: Sequence[Level]) -> None:
        """Build these levels in idle time. They replace the levels of the previous call."""
        return

    def start(self, lane: int, level: Level) -> Info:
        """Begin `level`, and return the environment's own info."""

    def checked(self, actions: object) -> Any:
        """Return a batch of actions as `step` takes it. Raise if they are not valid."""

    def step(
        self, actions: Any, playing: np.ndarray, starts: dict[int, Level], final: bool = True
    ) -> Step:
        """Step the lanes that are playing, and start the level that `starts` gives for a lane.

        With `final=False`, the engine need not keep the last observation of an episode.
        """

    def outcome(self, lane: int, rewards: float) -> Outcome:
        """Return how the lane's episode has gone, given the sum of the `rewards` of its steps."""

    def observe(self) -> Any:
        """Return a new batch with every lane's observation."""

    def observe_lane(self, lane: int) -> Any:
        """Return a copy of one lane's observation."""

    def save(self, lane: int) -> dict[str, Any]:
        """Return the lane's episode as it stands, as plain data."""

    def check(self, level: Level, state: dict[str, Any]) -> None:
        """Raise ValueError if `load` must not be given this state."""

    def load(self, lane: int, level: Level, state: dict[str, Any]) -> None:
        """Continue the episode on `level` that `save` recorded."""

    def render(self, lane: int) -> Any:
        """Return a picture of the lane, or None."""

    def env(self, lane: int) -> Env | None:
        """Return the lane's Gymnasium environment, if the engine has one for each lane."""

    def close(self) -> None: ...
