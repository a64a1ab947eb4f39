"""Procgen itself, which changes level by restoring the state of a new instance."""

from __future__ import annotations

import functools
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

import numpy as np

from seedsched.core import games
from seedsched.core.digest import fingerprint
from seedsched.core.levels import Level
from seedsched.core.model import differences
from seedsched.cores import usable_cores
from seedsched.envs.engines import procgen_library, procgen_options
from seedsched.envs.engines.fresh_states import FreshStates
from seedsched.envs.engines.procgen_library import Buffers, Instance
from seedsched.envs.engines.procgen_options import FRAME, LARGE_FRAME, ProcgenOptions
from seedsched.envs.engines.protocol import Step
from seedsched.errors import InvalidArgumentError


def _shards(lanes: int, threads: int | None) -> list[range]:
    """The first is stepped by the caller, and each other by a thread of its own.

    Procgen's own pool wakes the caller after every lane, and idles while one lane is restored.
    """
    if threads is None:
        threads = min(usable_cores(), 8, lanes // 8) - 1 if lanes >= 16 else 0
    count = max(1, min(threads + 1, lanes))
    return [range(lanes * i // count, lanes * (i + 1) // count) for i in range(count)]


def _kind(level: Level) -> str:
    """Procgen aborts when an instance gets the state of another kind of level.

    That is another game, or another mode of chaser, which keeps a maze generator of its size.
    """
    return f"chaser {level.distribution_mode}" if level.env_name == "chaser" else level.env_name


class ProcgenEngine:
    """Lanes share a few instances that step in parallel, if all levels are of one kind.

    Otherwise each lane has its own instance of each kind that it has played.
    """

    name = "procgen"

    def __init__(self, samples: Collection[Level], lanes: int, options: ProcgenOptions) -> None:
        procgen_library.load()
        self.observation_space, self.action_space = procgen_options.spaces()
        self._options, self._lanes = options, lanes
        self._kinds = set(map(_kind, samples))
        self._together = len(self._kinds) == 1 and lanes > 1
        self.fresh = FreshStates.shared(options.rendering(), options.cache_bytes)
        self._buffers = Buffers(lanes)
        shards = _shards(lanes, options.num_threads if self._together else lanes)
        self._shard_of = [shard for shard in shards for _ in shard]
        self._instances: dict[tuple[str, range], Instance] = {}
        self._threaded: list[Instance] = []
        self._painters: dict[str, tuple[Instance, np.ndarray]] = {}
        self._current: dict[int, Instance] = {}
        self._levels: dict[int, Level] = {}
        self._steps_left = np.zeros(lanes, np.int64)
        # Procgen resets itself inside an episode's last step, so the frame before it stands in.
        self._before = self._buffers.frames.copy()
        self._final: dict[int, np.ndarray] = {}

    def _put(self, lane: int, level: Level, state: bytes) -> None:
        if self._together and _kind(level) not in self._kinds:
            raise InvalidArgumentError(f"this vector plays {min(self._kinds)}, not {level}")
        lanes = self._shard_of[lane]
        instance = self._instances.get((_kind(level), lanes))
        if instance is None:
            threads = int(self._together and lanes.start > 0)
            instance = Instance(level, self._options.rendering(), self._buffers, lanes, threads)
            self._instances[_kind(level), lanes] = instance
            self._threaded += [instance] * threads
        instance.set_state(lane, state)
        self._current[lane], self._levels[lane] = instance, level
        self._final.pop(lane, None)

    def start(self, lane: int, level: Level) -> dict[str, Any]:
        self._put(lane, level, self.fresh.get(level))
        self._steps_left[lane] = games.time_limit(level.env_name, level.distribution_mode)
        return {}

    def checked(self, actions: Any) -> np.ndarray:
        return procgen_options.checked_actions(actions, self._lanes)

    def step(self, actions: Any, playing: np.ndarray, starts: dict[int, Level]) -> Step:
        buffers = self._buffers
        buffers.actions[:] = actions
        np.copyto(self._before, buffers.frames)
        for instance in self._threaded:
            instance.act()
        for lane in (0,) if self._together else playing.nonzero()[0].tolist():
            self._current[lane].act()
        for lane, level in starts.items():  # each waits for its own shard alone
            self.start(lane, level)
        for instance in self._threaded:
            instance.wait()
        self._steps_left -= playing
        ended = buffers.ended & playing
        truncated = np.zeros(self._lanes, bool)
        for lane in ended.nonzero()[0].tolist():
            self._final[lane] = self._before[lane].copy()
            timed_out = self._steps_left[lane] <= 0 and not buffers.completed[lane]
            truncated[lane] = timed_out and not self._options.terminate_on_time_limit
        rewards = np.zeros(self._lanes)
        np.copyto(rewards, buffers.rewards, where=playing)
        return Step(rewards, ended ^ truncated, truncated, buffers.completed.copy(), {})

    def observe(self) -> np.ndarray:
        frames = self._buffers.frames.copy()
        for lane, frame in self._final.items():
            frames[lane] = frame
        return frames

    def observe_lane(self, lane: int) -> np.ndarray:
        return self.render(lane)

    def render(self, lane: int) -> np.ndarray:
        return self._final.get(lane, self._buffers.frames[lane]).copy()

    def large_picture(self, lane: int) -> np.ndarray:
        """The lane as Procgen draws it for people. Drawing it while stepping would be slow."""
        level = self._levels[lane]
        if _kind(level) not in self._painters:
            canvas = np.zeros((1, *LARGE_FRAME), np.uint8)
            painter = Instance(level, self._options.rendering(), Buffers(1), range(1), 0, canvas)
            self._painters[_kind(level)] = painter, canvas
        painter, canvas = self._painters[_kind(level)]
        painter.set_state(0, self._current[lane].get_state(lane))
        painter.wait()
        return canvas[0].copy()

    def views(self) -> list[Any]:
        return [
            SimpleNamespace(render=functools.partial(self.render, i)) for i in range(self._lanes)
        ]

    def save(self, lane: int) -> dict[str, Any]:
        state = self._current[lane].get_state(lane)
        return {
            "state": state,
            "checksum": fingerprint(self._levels[lane], state),
            "steps_left": int(self._steps_left[lane]),
            "final": self._final[lane].tobytes() if lane in self._final else None,
            "rendering": self._options.rendering(),
        }

    def check(self, level: Level, state: dict[str, Any]) -> None:
        if fingerprint(level, state["state"]) != state["checksum"]:
            raise ValueError(f"Procgen's state is cut short, altered, or not of {level}")
        if changes := differences(state["rendering"], self._options.rendering()):
            raise ValueError(f"it was saved with other rendering options ({'; '.join(changes)})")
        if state["final"] is not None and len(state["final"]) != np.prod(FRAME):
            raise ValueError("the final frame has the wrong size")

    def load(self, lane: int, level: Level, state: dict[str, Any]) -> None:
        self._put(lane, level, state["state"])
        self._steps_left[lane] = state["steps_left"]
        if state["final"] is not None:
            self._final[lane] = np.frombuffer(state["final"], np.uint8).reshape(FRAME)

    def close(self) -> None:
        for instance in self._instances.values():
            instance.close()
        self._instances.clear()
        self._painters.clear()
        self._threaded.clear()
        self._current.clear()
