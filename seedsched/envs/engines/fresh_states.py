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
    """Holds at most `limit` bytes, and drops the least recently used state first."""

    def __init__(self, rendering: dict[str, bool], limit: int) -> None:
        self._rendering, self._limit = rendering, limit
        self._states: OrderedDict[Level, bytes] = OrderedDict()
        self._unread = Buffers(1)  # so threads may draw in them at once
        self._lock = threading.Lock()
        self.size = self.rebuilds = 0

    @classmethod
    def shared(cls, rendering: dict[str, bool], limit: int) -> FreshStates:
        """Return one cache for all environments of a process that have the same options."""
        return _shared.setdefault((*rendering.items(), limit), cls(rendering, limit))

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
        instance = Instance(level, self._rendering, self._unread, range(1))
        state = instance.get_state(0)
        instance.close()
        self.rebuilds += 1
        return state

    def keep(self, level: Level, state: bytes) -> None:
        with self._lock:
            self.size += len(state) - len(self._states.get(level, b""))
            self._states[level] = state
            while self.size > self._limit:
                self.size -= len(self._states.popitem(last=False)[1])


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
        """Build one of the expected states, and return whether any was left."""
        if not (wanted := self._wanted):
            return False
        if (level := wanted.popleft()) not in self._built and level not in self._fresh:
            state = self._fresh.build(level)
            self._built[level] = state
        return True

    def take(self, level: Level) -> bytes:
        state = self._built.pop(level, None) or self._fresh.build(level)
        self._fresh.keep(level, state)
        return state
