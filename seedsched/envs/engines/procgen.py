"""Procgen itself, which changes level by restoring the state of a new instance."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import numpy as np

from seedsched.core import games
from seedsched.core.hashing import fingerprint
from seedsched.core.levels import Level
from seedsched.core.validation import differences
from seedsched.envs.engines import libenv
from seedsched.envs.engines.base import EngineSpec, Step
from seedsched.envs.engines.libenv import FRAME, LARGE_FRAME, Buffers, Instance, ProcgenOptions
from seedsched.errors import InvalidArgumentError
from seedsched.processes import usable_cores

_shared: weakref.WeakValueDictionary[object, FreshStates] = weakref.WeakValueDictionary()

_PARTS_EACH = 2  # with more than one, whoever is ahead takes over from whoever is behind


def _kind(level: Level) -> str:
    """Return the kind of a level. Procgen aborts when an instance gets another kind's state.

    That is another game, or another mode of chaser, which keeps a maze generator of its size.
    """
    return f"chaser {level.distribution_mode}" if level.env_name == "chaser" else level.env_name


class ProcgenEngine:
    """Lanes share a few instances, if all levels are of one kind.

    Otherwise each lane has its own instance of each kind that it has played.
    """

    spec = EngineSpec("procgen")

    def __init__(self, samples: Collection[Level], lanes: int, options: ProcgenOptions) -> None:
        libenv.load()
        self.observation_space, self.action_space = libenv.spaces()
        self._options, self._lanes = options, lanes
        self._kinds = set(map(_kind, samples))
        self._together = len(self._kinds) == 1 and lanes > 1
        self.fresh = FreshStates.shared(options.rendering(), options.cache_bytes)
        self._buffers = Buffers(lanes)
        self._step_pool = StepPool(lanes, options.num_threads)
        shards = (
            self._step_pool.parts if self._together else [range(i, i + 1) for i in range(lanes)]
        )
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
        return libenv.checked_actions(actions, self._lanes)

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
        self._step_pool.run(functools.partial(self._step_part, playing, starts, batch))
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
        """Return the lane as Procgen draws it for people.

        Drawing it while stepping would be slow.
        """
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
        self._step_pool.close()
        for instance in self._instances.values():
            instance.close()
        self._instances.clear()
        self._painters.clear()
        self._current.clear()


class FreshStates:
    """Holds at most `limit` bytes, and drops the least recently used state first."""

    def __init__(self, rendering: dict[str, bool], limit: int) -> None:
        self._rendering, self._limit = rendering, limit
        self._states: OrderedDict[Level, bytes] = OrderedDict()
        self._scratch = Buffers(1)
        self._lock = threading.Lock()
        self.size = self.rebuilds = 0

    @classmethod
    def shared(cls, rendering: dict[str, bool], limit: int) -> FreshStates:
        """Return one cache for all environments of a process that have the same options."""
        return _shared.setdefault((*rendering.items(), limit), cls(rendering, limit))

    def get(self, level: Level) -> bytes:
        with self._lock:
            state = self._states.get(level)
            if state is not None:
                self._states.move_to_end(level)
                return state
            instance = Instance(level, self._rendering, self._scratch, range(1))
            state = self._states[level] = instance.get_state(0)
            instance.close()
            self.rebuilds += 1
            self.size += len(state)
            while self.size > self._limit:
                self.size -= len(self._states.popitem(last=False)[1])
            return state


class StepPool:
    """Shares a step among threads. Procgen's own pool wakes the caller after every lane."""

    def __init__(self, lanes: int, threads: int | None) -> None:
        if threads is None:
            threads = min(usable_cores(), 8, lanes // 8) - 1
        self._threads = max(0, min(threads, lanes - 1))
        self._pool = self._new_pool()
        count = min(lanes, _PARTS_EACH * (self._threads + 1)) if self._threads else 1
        self.parts = [range(lanes * i // count, lanes * (i + 1) // count) for i in range(count)]

    def run(self, work: Callable[[range], None]) -> None:
        """Call `work` on each part of the lanes. It is parallel as far as it releases the GIL."""
        left = collections.deque(self.parts)
        helping: list[Future[None]] = []
        try:
            with contextlib.suppress(RuntimeError):  # pools refuse work once the main thread ends
                helping += (self._pool.submit(_drain, left.pop, work) for _ in range(self._threads))
            _drain(left.popleft, work)
            # A thread that has not begun is not waited for. In a forked child, none ever will.
            for future in [future for future in helping if not future.cancel()]:
                future.result()
        except BaseException:
            # A signal can leave the pool with a thread that it does not know of. Only a shutdown
            # ends that one, and Python would wait for it for ever.
            left.clear()
            self.close()
            self._pool = self._new_pool()
            raise

    def _new_pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(max(1, self._threads), "seedsched-step")

    def close(self) -> None:
        self._pool.shutdown()


def _drain(take: Callable[[], range], work: Callable[[range], None]) -> None:
    while True:
        try:
            part = take()
        except IndexError:
            return
        work(part)
