"""Admits only as many runs as the daemon could also save, and load again after a restart."""

from __future__ import annotations

import contextlib
import json
import os
import resource
import threading
from collections.abc import Iterator
from pathlib import Path

from seedsched.core import snapshot
from seedsched.core.config import Curriculum
from seedsched.core.size import array_bytes
from seedsched.core.statistics import Statistics
from seedsched.errors import LimitError

_OWN_USE = 256 << 20  # Python, gRPC and requests in hand
_OWN_ADDRESS_SPACE = 512 << 20  # more that threads reserve, and never use
_LARGE = 64 << 20
_STRATEGY_PROCESS = 64 << 20

# Memory for each byte that is measured. tests/daemon/test_memory.py checks the sum.
_PER_ARRAY_BYTE = 3  # the savepoint's copy, and what a strategy builds as it goes
_PER_STORED_ARRAY_BYTE = 2  # the least, so that a stored run is set aside only if it cannot fit
_PER_CONFIG_BYTE = 12  # JSON as Python's objects
_PER_UNKNOWN_JSON_BYTE = 32  # the same at its worst, as in "[{},{},..."
_PER_OWN_STATE_BYTE = 6  # two processes hold a user's strategy's state, and send copies


def of_run(config: Curriculum, retired: int, is_stored: bool = False) -> int:
    """Return the memory that a run needs once all its levels have been played."""
    arrays = config.size(closely_above=_LARGE).held
    arrays += retired * array_bytes(Statistics(1, len(config.metrics)))
    text = len(json.dumps(config.to_dict()))
    process = _STRATEGY_PROCESS if config.strategy.custom_names() else 0
    per_array_byte = _PER_STORED_ARRAY_BYTE if is_stored else _PER_ARRAY_BYTE
    return per_array_byte * arrays + _PER_CONFIG_BYTE * text + process


def of_own_state(saved_bytes: int) -> int:
    return _PER_OWN_STATE_BYTE * saved_bytes


def of_reading(blob: bytes) -> int:
    text, arrays = snapshot.sizes(blob)
    return _PER_UNKNOWN_JSON_BYTE * text + arrays


def _control_group_limits() -> Iterator[int]:
    """Yield the limits that Docker, Slurm or systemd set on this process's group or above it."""
    groups = Path("/proc/self/cgroup")
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        file = "memory.limit_in_bytes" if controllers else "memory.max"
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                yield int(Path("/sys/fs/cgroup", controllers, folder, file).read_text())


class OutgrownError(LimitError):
    """A user's strategy has taken all that its run may have."""


class Memory:
    """The daemon's memory. Each run claims what it needs once all its levels are played.

    Saving or loading a run takes as much again for a moment. Large runs take turns at that, so
    room is kept for only the largest.
    """

    def __init__(self, limit: int | None) -> None:
        physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._limit = limit or min([physical, *_control_group_limits()])
        self._claims: dict[object, int] = {}
        self._lock, self._turn = threading.Lock(), threading.Lock()

    def _available(self) -> int:
        limits = [self._limit]
        for kind, unusable in ((resource.RLIMIT_DATA, 0), (resource.RLIMIT_AS, _OWN_ADDRESS_SPACE)):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                limits.append(limit - unusable)
        least = max(0, min(limits))
        return max(least - _OWN_USE, least // 8)  # so that small runs fit under any cap

    def claim(self, run: object, size: int, replacing: object = None, grown: int = 0) -> None:
        """Raise `LimitError` if there is no room for `run` to have, or to grow to, this size.

        A run must leave as much free as it has `grown` since it was opened. So the one that has
        grown most is always the first to be refused, and there is room left for the others.
        """
        with self._lock:
            if size > self._claims.get(run, 0):
                others = [n for key, n in self._claims.items() if key not in (run, replacing)]
                needed, free = size + max([size, *others]), self._available() - sum(others)
                if grown and needed + grown > free:
                    raise OutgrownError(
                        f"its strategy's saved state has grown until the run takes {size >> 20:,} "
                        "MiB of the daemon's memory, and the rest is kept for other runs. Have the "
                        "strategy keep less, or give the daemon more memory (see --max-memory)"
                    )
                if needed > free:
                    raise LimitError(
                        f"the daemon has too little memory to hold, save and reload this run: it "
                        f"needs about {needed >> 20:,} MiB, and {max(free, 0) >> 20:,} MiB are "
                        "left under its limit. Delete a run, use fewer levels, or give the daemon "
                        "more memory (see --max-memory)"
                    )
            self._claims[run] = size

    def release(self, run: object) -> None:
        with self._lock:
            self._claims.pop(run, None)

    def turn(self, run: object) -> contextlib.AbstractContextManager[object]:
        """Hold this while saving or loading `run`."""
        return self._turn if self._claims.get(run, 0) > _LARGE else contextlib.nullcontext()
