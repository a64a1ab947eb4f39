"""The state of a new Procgen instance on each level, kept so that it is built only once."""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict

from seedsched.core.levels import Level
from seedsched.envs.engines.procgen_library import Buffers, Instance

_shared: weakref.WeakValueDictionary[object, FreshStates] = weakref.WeakValueDictionary()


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
        """One cache for all environments of a process that have the same options."""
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
