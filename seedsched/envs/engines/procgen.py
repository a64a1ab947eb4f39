"""The official Procgen library. A lane changes level by restoring the state of a new instance."""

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
from seedsched.envs.engines.base import Engine, EngineSpec, Info, Outcome, Step, lanes_where
from seedsched.envs.engines.fresh_states import FreshStates, StatesAhead
from seedsched.envs.engines.libenv import FRAME, Buffers, Instance, ProcgenOptions
from seedsched.envs.engines.step_pool import StepPool
from seedsched.errors import InvalidArgumentError


def _kind(level: Level) -> str:
    """Return the kind of a level. Procgen aborts when an instance gets another kind's state.

    Each game is a kind. So is each mode of chaser, which keeps a maze generator of the mode's size.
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
        self._options = options
        self._lanes = lanes
        self._kinds = set(map(_kind, samples))
        self._shares_instances = len(self._kinds) == 1 and lanes > 1
        self.fresh = FreshStates.shared(options.rendering(), options.cache_bytes)
        self._ahead = StatesAhead(self.fresh)
        self.builds_levels = False
        self._buffers = Buffers(lanes)
        self._step_pool = StepPool(lanes, options.num_threads)
        # A shard is a range of lanes that share an instance.
        if self._shares_instances:
            shards = self._step_pool.parts
        else:
            shards = [range(lane, lane + 1) for lane in range(lanes)]
        self._shard_of = [shard for shard in shards for _ in shard]
        self._instances: dict[tuple[str, int], Instance] = {}  # by kind and first lane
        self._painters: dict[str, Instance] = {}  # by kind, for `large_picture`
        self._current: dict[int, Instance] = {}  # by lane
        self._levels: dict[int, Level] = {}  # by lane
        self._steps = 0
        self._time_limit_at = [0] * lanes  # the value of `_steps` at each lane's time limit
        # Procgen resets itself inside an episode's last step, so the frame before it stands in.
        self._previous_frames = self._buffers.frames.copy()
        self._final_frames: dict[int, np.ndarray] = {}  # by lane, once its episode has ended
        # The batch for the next `observe()`. Each thread copies its own frames into it: once
        # another core has read the buffers, drawing in them takes twice as long.
        self._batch: np.ndarray | None = None

    def _restore(self, lane: int, level: Level, state: bytes) -> None:
        kind = _kind(level)
        shard = self._shard_of[lane]
        instance = self._instances.get((kind, shard.start))
        if instance is None:
            if self._shares_instances and kind not in self._kinds:
                raise InvalidArgumentError(f"this vector plays {min(self._kinds)}, not {level}")
            instance = Instance(level, self._options.rendering(), self._buffers, shard)
            self._instances[kind, shard.start] = instance
        instance.set_state(lane, state)
        self._current[lane] = instance
        self._levels[lane] = level
        self._final_frames.pop(lane, None)
        if self._batch is not None:
            self._batch[lane] = self._buffers.frames[lane]

    def start(self, lane: int, level: Level) -> Info:
        state = self.fresh.cached(level)
        if state is None:
            state = self._ahead.take(level)
            self.builds_levels = self._step_pool.threads > 0  # only helper threads build ahead
        self._restore(lane, level, state)
        limit = games.time_limit(level.env_name, level.distribution_mode)
        self._time_limit_at[lane] = self._steps + limit
        return {}

    def prepare(self, levels: Sequence[Level]) -> None:
        self.builds_levels = self._ahead.expect(levels)
        self._step_pool.when_idle(self._ahead.build_one)

    def checked(self, actions: object) -> np.ndarray:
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
            self._previous_frames[rows] = frames
        if self._shares_instances:
            self._current[part.start].act()  # this instance steps every lane of the part
        else:
            for lane in part:
                if playing[lane]:
                    self._current[lane].act()
        for lane, level in starts.items():
            if lane in part:
                self.start(lane, level)
        batch[rows] = frames

    def step(
        self, actions: np.ndarray, playing: np.ndarray, starts: dict[int, Level], final: bool = True
    ) -> Step:
        buffers = self._buffers
        buffers.actions[:] = actions
        self._steps += 1
        batch = np.empty(buffers.frames.shape, np.uint8)
        self._batch = None
        self._step_pool.run(functools.partial(self._step_part, playing, starts, final, batch))
        self._batch = batch
        rewards = buffers.rewards.astype(float)
        for lane in lanes_where(playing, False):
            rewards[lane] = 0
        terminated = np.zeros(self._lanes, bool)
        truncated = np.zeros(self._lanes, bool)
        for lane in lanes_where(buffers.ended):
            if playing[lane]:
                if final:
                    self._final_frames[lane] = self._previous_frames[lane].copy()
                timed_out = self._steps >= self._time_limit_at[lane] and not buffers.completed[lane]
                if timed_out and not self._options.terminate_on_time_limit:
                    truncated[lane] = True
                else:
                    terminated[lane] = True
        return Step(rewards, terminated, truncated, {})

    def outcome(self, lane: int, rewards: float) -> Outcome:
        return Outcome(rewards, bool(self._buffers.completed[lane]), {})

    def observe(self) -> np.ndarray:
        frames = self._buffers.frames.copy() if self._batch is None else self._batch
        self._batch = None
        for lane, frame in self._final_frames.items():
            frames[lane] = frame
        return frames

    def observe_lane(self, lane: int) -> np.ndarray:
        return self.render(lane)

    def render(self, lane: int) -> np.ndarray:
        return self._final_frames.get(lane, self._buffers.frames[lane]).copy()

    def large_picture(self, lane: int) -> np.ndarray:
        """Return the lane as Procgen draws it for people.

        A separate instance draws the picture, since drawing it at every step would be slow.
        """
        level = self._levels[lane]
        kind = _kind(level)
        if kind not in self._painters:
            canvas = Buffers(1, pictures=True)
            self._painters[kind] = Instance(level, self._options.rendering(), canvas, range(1))
        painter = self._painters[kind]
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
            "steps_left": self._time_limit_at[lane] - self._steps,
            "final": self._final_frames[lane].tobytes() if lane in self._final_frames else None,
            "rendering": self._options.rendering(),
        }

    def check(self, level: Level, state: dict[str, Any]) -> None:
        if fingerprint(level, state["state"]) != state["checksum"]:
            raise ValueError(f"Procgen's state is cut short, altered, or not of {level}")
        changes = differences(state["rendering"], self._options.rendering())
        if changes:
            raise ValueError(f"it was saved with other rendering options ({'; '.join(changes)})")
        if state["final"] is not None and len(state["final"]) != np.prod(FRAME):
            raise ValueError("the final frame has the wrong size")

    def load(self, lane: int, level: Level, state: dict[str, Any]) -> None:
        self._restore(lane, level, state["state"])
        self._time_limit_at[lane] = self._steps + state["steps_left"]
        if state["final"] is not None:
            self._final_frames[lane] = np.frombuffer(state["final"], np.uint8).reshape(FRAME)

    def close(self) -> None:
        self._step_pool.close()
        for instance in self._instances.values():
            instance.close()
        self._instances.clear()
        self._painters.clear()
        self._current.clear()
