"""The state in which a new Procgen instance begins each level: cached, or built ahead."""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Sequence

from seedsched.core.levels import Level
from seedsched.envs.engines.libenv import Buffers, Instance

_shared: weakref.WeakValueDictionary[object, FreshStates] = weakref.WeakValueDictionary()


class FreshStates:
    """A cache of starting states. Beyond `limit` bytes, it drops the least recently used."""

    def __init__(self, rendering: dict[str, bool], limit: int) -> None:
        self._rendering = rendering
        self._limit = limit
        self._states: OrderedDict[Level, bytes] = OrderedDict()
        self._scratch = Buffers(1)  # never read, so several threads may draw in them at once
        self._lock = threading.Lock()
        self.size = 0  # in bytes
        self.rebuilds = 0

    @classmethod
    def shared(cls, rendering: dict[str, bool], limit: int) -> FreshStates:
        """Return one cache for all environments of a process that have the same options."""
        key = (*rendering.items(), limit)
        return _shared.setdefault(key, cls(rendering, limit))

    def __contains__(self, level: Level) -> bool:
        return level in self._states

    def cached(self, level: Level) -> bytes | None:
        with self._lock:
            state = self._states.get(level)
            if state is not None:
                self._states.move_to_end(level)
            return state

    def build(self, level: Level) -> bytes:
        """Return the state of a new instance. Other threads run meanwhile."""
        instance = Instance(level, self._rendering, self._scratch, range(1))
        state = instance.get_state(0)
        instance.close()
        self.rebuilds += 1
        return state

    def keep(self, level: Level, state: bytes) -> None:
        with self._lock:
            self.size += len(state) - len(self._states.get(level, b""))
            self._states[level] = state
            while self.size > self._limit:
                _, oldest_state = self._states.popitem(last=False)
                self.size -= len(oldest_state)


class StatesAhead:
    """The states that one engine expects to need. They enter the cache only if they are played."""

    def __init__(self, fresh: FreshStates) -> None:
        self._fresh = fresh
        self._built: dict[Level, bytes] = {}
        self._wanted: deque[Level] = deque()

    def expect(self, levels: Sequence[Level]) -> bool:
        """Forget all but these levels, and return whether the cache lacks any of them."""
        missing = dict.fromkeys(level for level in levels if level not in self._fresh)
        self._built = {level: self._built[level] for level in missing if level in self._built}
        self._wanted = deque(level for level in missing if level not in self._built)
        return bool(missing)

    def build_one(self) -> bool:
        """Build the next expected state. Return False if no expected state was left."""
        wanted = self._wanted  # read once, since `expect` may replace it from another thread
        if not wanted:
            return False
        level = wanted.popleft()
        if level not in self._built and level not in self._fresh:
            state = self._fresh.build(level)
            self._built[level] = state
        return True

    def take(self, level: Level) -> bytes:
        """Return the state of a level that is about to be played, and add it to the cache."""
        state = self._built.pop(level, None)
        if state is None:
            state = self._fresh.build(level)
        self._fresh.keep(level, state)
        return state
