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
from seedsched.envs.engines import procgen_library, procgen_options
from seedsched.envs.engines.crew import Crew
from seedsched.envs.engines.fresh_states import FreshStates
from seedsched.envs.engines.procgen_library import Buffers, Instance
from seedsched.envs.engines.procgen_options import FRAME, LARGE_FRAME, ProcgenOptions
from seedsched.envs.engines.protocol import Step
from seedsched.errors import InvalidArgumentError


def _kind(level: Level) -> str:
    """Procgen aborts when an instance gets the state of another kind of level.

    That is another game, or another mode of chaser, which keeps a maze generator of its size.
    """
    return f"chaser {level.distribution_mode}" if level.env_name == "chaser" else level.env_name


class ProcgenEngine:
    """Lanes share a few instances, if all levels are of one kind.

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
        self._crew = Crew(lanes, options.num_threads)
        shards = self._crew.parts if self._together else [range(i, i + 1) for i in range(lanes)]
        self._shard_of = [shard for shard in shards for _ in shard]
        self._instances: dict[tuple[str, range], Instance] = {}
        self._painters: dict[str, tuple[Instance, np.ndarray]] = {}
        self._current: dict[int, Instance] = {}
        self._levels: dict[int, Level] = {}
        self._steps_left = np.zeros(lanes, np.int64)
        # Procgen resets itself inside an episode's last step, so the frame before it stands in.
        self._before = self._buffers.frames.copy()
        self._final: dict[int, np.ndarray] = {}
        # The batch for the next `observe()`. Each thread copies its own frames into it: once
        # another core has read the buffers, drawing in them takes twice as long.
        self._batch: np.ndarray | None = None

    def _put(self, lane: int, level: Level, state: bytes) -> None:
        if self._together and _kind(level) not in self._kinds:
            raise InvalidArgumentError(f"this vector plays {min(self._kinds)}, not {level}")
        lanes = self._shard_of[lane]
        instance = self._instances.get((_kind(level), lanes))
        if instance is None:
            instance = Instance(level, self._options.rendering(), self._buffers, lanes)
            self._instances[_kind(level), lanes] = instance
        instance.set_state(lane, state)
        self._current[lane], self._levels[lane] = instance, level
        self._final.pop(lane, None)
        if self._batch is not None:
            self._batch[lane] = self._buffers.frames[lane]

    def start(self, lane: int, level: Level) -> dict[str, Any]:
        self._put(lane, level, self.fresh.get(level))
        self._steps_left[lane] = games.time_limit(level.env_name, level.distribution_mode)
        return {}

    def checked(self, actions: Any) -> np.ndarray:
        return procgen_options.checked_actions(actions, self._lanes)

    def _step_part(
        self, playing: np.ndarray, starts: dict[int, Level], batch: np.ndarray, part: range
    ) -> None:
        rows = slice(part.start, part.stop)
        self._before[rows] = self._buffers.frames[rows]
        for lane in part[:1] if self._together else (lane for lane in part if playing[lane]):
            self._current[lane].act()
        for lane, level in starts.items():
            if lane in part:
                self.start(lane, level)
        batch[rows] = self._buffers.frames[rows]

    def step(self, actions: Any, playing: np.ndarray, starts: dict[int, Level]) -> Step:
        buffers = self._buffers
        buffers.actions[:] = actions
        batch, self._batch = np.empty_like(buffers.frames), None
        self._crew.run(functools.partial(self._step_part, playing, starts, batch))
        self._batch = batch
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
        frames = self._buffers.frames.copy() if self._batch is None else self._batch
        self._batch = None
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
            painter = Instance(level, self._options.rendering(), Buffers(1), range(1), canvas)
            self._painters[_kind(level)] = painter, canvas
        painter, canvas = self._painters[_kind(level)]
        painter.set_state(0, self._current[lane].get_state(lane))
        painter.paint()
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
        self._crew.close()
        for instance in self._instances.values():
            instance.close()
        self._instances.clear()
        self._painters.clear()
        self._current.clear()
