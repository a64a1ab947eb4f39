"""Procgen itself, which changes level by restoring the state of a new instance."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from seedsched.core import games
from seedsched.core.hashing import fingerprint
from seedsched.core.levels import Level
from seedsched.core.validation import differences
from seedsched.envs.engines import libenv
from seedsched.envs.engines.base import Engine, EngineSpec, Outcome, Step, lanes_where
from seedsched.envs.engines.fresh_states import FreshStates, StatesAhead
from seedsched.envs.engines.libenv import FRAME, Buffers, Instance, ProcgenOptions
from seedsched.envs.engines.step_pool import StepPool
from seedsched.errors import InvalidArgumentError


def _kind(level: Level) -> str:
    """Return the kind of a level. Procgen aborts when an instance gets another kind's state.

    That is another game, or another mode of chaser, which keeps a maze generator of its size.
    """
    return f"chaser {level.distribution_mode}" if level.env_name == "chaser" else level.env_name


class ProcgenEngine(Engine):
    """Lanes share a few instances, if all levels are of one kind.

    Otherwise each lane has its own instance of each kind that it has played.
    """

    spec = EngineSpec("procgen", "procgen")

    def __init__(self, samples: Collection[Level], lanes: int, options: ProcgenOptions) -> None:
        libenv.load()
        self.observation_space, self.action_space = libenv.spaces()
        self._options, self._lanes = options, lanes
        self._kinds = set(map(_kind, samples))
        self._together = len(self._kinds) == 1 and lanes > 1
        self.fresh = FreshStates.shared(options.rendering(), options.cache_bytes)
        self._ahead = StatesAhead(self.fresh)
        self.builds_levels = False
        self._buffers = Buffers(lanes)
        self._step_pool = StepPool(lanes, options.num_threads)
        shards = (
            self._step_pool.parts if self._together else [range(i, i + 1) for i in range(lanes)]
        )
        self._shard_of = [shard for shard in shards for _ in shard]
        self._instances: dict[tuple[str, int], Instance] = {}  # by kind and first lane
        self._painters: dict[str, Instance] = {}
        self._current: dict[int, Instance] = {}
        self._levels: dict[int, Level] = {}
        self._steps, self._last_steps = 0, [0] * lanes  # so far, and at each lane's time limit
        # Procgen resets itself inside an episode's last step, so the frame before it stands in.
        self._before = self._buffers.frames.copy()
        self._final: dict[int, np.ndarray] = {}
        # The batch for the next `observe()`. Each thread copies its own frames into it: once
        # another core has read the buffers, drawing in them takes twice as long.
        self._batch: np.ndarray | None = None

    def _put(self, lane: int, level: Level, state: bytes) -> None:
        kind, lanes = _kind(level), self._shard_of[lane]
        instance = self._instances.get((kind, lanes.start))
        if instance is None:
            if self._together and kind not in self._kinds:
                raise InvalidArgumentError(f"this vector plays {min(self._kinds)}, not {level}")
            instance = Instance(level, self._options.rendering(), self._buffers, lanes)
            self._instances[kind, lanes.start] = instance
        instance.set_state(lane, state)
        self._current[lane], self._levels[lane] = instance, level
        self._final.pop(lane, None)
        if self._batch is not None:
            self._batch[lane] = self._buffers.frames[lane]

    def start(self, lane: int, level: Level) -> dict[str, Any]:
        state = self.fresh.cached(level)
        if state is None:
            state, self.builds_levels = self._ahead.take(level), self._step_pool.threads > 0
        self._put(lane, level, state)
        limit = games.time_limit(level.env_name, level.distribution_mode)
        self._last_steps[lane] = self._steps + limit
        return {}

    def prepare(self, levels: Sequence[Level]) -> None:
        self.builds_levels = self._ahead.expect(levels)
        self._step_pool.when_idle(self._ahead.build_one)

    def checked(self, actions: Any) -> np.ndarray:
        return libenv.checked_actions(actions, self._lanes)

    def _step_part(
        self,
        playing: np.ndarray,
        starts: dict[int, Level],
        final: bool,
        batch: np.ndarray,
        part: range,
    ) -> None:
        rows = slice(part.start, part.stop)
        frames = self._buffers.frames[rows]
        if final:
            self._before[rows] = frames
        for lane in (part.start,) if self._together else (i for i in part if playing[i]):
            self._current[lane].act()
        for lane, level in starts.items():
            if lane in part:
                self.start(lane, level)
        batch[rows] = frames

    def step(
        self, actions: Any, playing: np.ndarray, starts: dict[int, Level], final: bool = True
    ) -> Step:
        buffers = self._buffers
        buffers.actions[:] = actions
        self._steps += 1
        batch, self._batch = np.empty(buffers.frames.shape, np.uint8), None
        self._step_pool.run(functools.partial(self._step_part, playing, starts, final, batch))
        self._batch = batch
        rewards = buffers.rewards.astype(float)
        for lane in lanes_where(playing, False):
            rewards[lane] = 0
        terminated, truncated = np.zeros(self._lanes, bool), np.zeros(self._lanes, bool)
        for lane in lanes_where(buffers.ended):
            if playing[lane]:
                if final:
                    self._final[lane] = self._before[lane].copy()
                timed_out = self._steps >= self._last_steps[lane] and not buffers.completed[lane]
                is_cut = timed_out and not self._options.terminate_on_time_limit
                (truncated if is_cut else terminated)[lane] = True
        return Step(rewards, terminated, truncated, {})

    def outcome(self, lane: int, rewards: float) -> Outcome:
        return Outcome(rewards, bool(self._buffers.completed[lane]), {})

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
        """Return the lane as Procgen draws it for people.

        Drawing it while stepping would be slow.
        """
        level = self._levels[lane]
        if _kind(level) not in self._painters:
            canvas = Buffers(1, pictures=True)
            painter = Instance(level, self._options.rendering(), canvas, range(1))
            self._painters[_kind(level)] = painter
        painter = self._painters[_kind(level)]
        painter.set_state(0, self._current[lane].get_state(lane))
        painter.paint()
        assert painter.buffers.pictures is not None
        return painter.buffers.pictures[0].copy()

    def env(self, lane: int) -> None:
        return None

    def save(self, lane: int) -> dict[str, Any]:
        state = self._current[lane].get_state(lane)
        return {
            "state": state,
            "checksum": fingerprint(self._levels[lane], state),
            "steps_left": self._last_steps[lane] - self._steps,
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
        self._last_steps[lane] = self._steps + state["steps_left"]
        if state["final"] is not None:
            self._final[lane] = np.frombuffer(state["final"], np.uint8).reshape(FRAME)

    def close(self) -> None:
        self._step_pool.close()
        for instance in self._instances.values():
            instance.close()
        self._instances.clear()
        self._painters.clear()
        self._current.clear()
