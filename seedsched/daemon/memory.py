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

_BASE_BYTES = 256 << 20  # for Python, gRPC and the requests in progress
_UNUSED_ADDRESS_SPACE = 512 << 20  # which threads reserve beyond that, and never use
_LARGE_RUN_BYTES = 64 << 20
_STRATEGY_PROCESS_BYTES = 64 << 20

# Bytes of memory for each byte that is measured. tests/daemon/test_memory.py checks the sum.
_PER_ARRAY_BYTE = 3  # the array, the savepoint's copy, and what a strategy builds as it goes
_PER_STORED_ARRAY_BYTE = 2  # the minimum, so that a stored run is set aside only if it cannot fit
_PER_CONFIG_BYTE = 12  # JSON text, parsed into Python objects
_PER_UNKNOWN_JSON_BYTE = 32  # the worst case for JSON text, as in "[{},{},..."
_PER_CUSTOM_STATE_BYTE = 6  # two processes hold the state of a user's strategy, and send copies


def of_run(config: Curriculum, retired: int, is_stored: bool = False) -> int:
    """Return the bytes of memory that a run needs once all its levels have been played.

    Args:
        config: The run's current config.
        retired: The number of levels that have left its pools, whose statistics it still holds.
        is_stored: Whether an earlier daemon accepted the run, which then gets the lowest estimate.
    """
    array_size = config.size(refine_above=_LARGE_RUN_BYTES).held
    array_size += retired * array_bytes(Statistics(1, len(config.metrics)))
    config_size = len(json.dumps(config.to_dict()))
    per_array_byte = _PER_STORED_ARRAY_BYTE if is_stored else _PER_ARRAY_BYTE
    needed = per_array_byte * array_size + _PER_CONFIG_BYTE * config_size
    if config.strategy.custom_names():
        needed += _STRATEGY_PROCESS_BYTES
    return needed


def of_custom_state(saved_bytes: int) -> int:
    """Return the bytes of memory for a user's strategy whose saved state has this size."""
    return _PER_CUSTOM_STATE_BYTE * saved_bytes


def of_reading(blob: bytes) -> int:
    """Return the most bytes of memory that reading this snapshot can take."""
    json_size, array_size = snapshot.sizes(blob)
    return _PER_UNKNOWN_JSON_BYTE * json_size + array_size


def _control_group_limits() -> Iterator[int]:
    """Yield the limits that Docker, Slurm or systemd set on this process's group or above it."""
    groups = Path("/proc/self/cgroup")
    if not groups.exists():
        return
    for line in groups.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        # Version 1 of cgroups lists the controllers here, and version 2 leaves them empty.
        file = "memory.limit_in_bytes" if controllers else "memory.max"
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                yield int(Path("/sys/fs/cgroup", controllers, folder, file).read_text())


class OutgrownError(LimitError):
    """A user's strategy has used up the memory that its run may have."""


class Memory:
    """The daemon's memory. Each run reserves what it needs once all its levels are played.

    Saving or loading a run takes as much memory again for a moment. Large runs save and load one at
    a time, so that extra room is kept for only the largest run.
    """

    def __init__(self, limit: int | None) -> None:
        physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._limit = limit or min([physical, *_control_group_limits()])
        self._reserved: dict[object, int] = {}  # bytes, by run
        self._lock = threading.Lock()
        self._save_or_load_lock = threading.Lock()

    def _available(self) -> int:
        """Return the bytes that all runs together may reserve."""
        limits = [self._limit]
        data_limit, _ = resource.getrlimit(resource.RLIMIT_DATA)
        if data_limit != resource.RLIM_INFINITY:
            limits.append(data_limit)
        address_space_limit, _ = resource.getrlimit(resource.RLIMIT_AS)
        if address_space_limit != resource.RLIM_INFINITY:
            limits.append(address_space_limit - _UNUSED_ADDRESS_SPACE)
        limit = max(0, min(limits))
        return max(limit - _BASE_BYTES, limit // 8)  # an eighth, so that small runs always fit

    def reserve(self, run: object, size: int, replacing: object = None, grown: int = 0) -> None:
        """Set the bytes that are reserved for `run`. Raise `LimitError` if they do not fit.

        Args:
            run: The run.
            size: All the bytes that the run needs from now on.
            replacing: A run that this run is about to replace, whose memory counts as free.
            grown: The bytes by which the run has grown since it was opened. It must leave as many
                bytes free. So the run that has grown most is always the first to be refused, and
                there is room left for the other runs.
        """
        with self._lock:
            if size > self._reserved.get(run, 0):
                self._check_room(run, size, replacing, grown)
            self._reserved[run] = size

    def _check_room(self, run: object, size: int, replacing: object, grown: int) -> None:
        other_sizes = [
            reserved
            for holder, reserved in self._reserved.items()
            if holder not in (run, replacing)
        ]
        room_to_save = max([size, *other_sizes])
        needed = size + room_to_save
        free = self._available() - sum(other_sizes)
        if grown and needed + grown > free:
            raise OutgrownError(
                f"its strategy's saved state has grown until the run takes {size >> 20:,} MiB of "
                "the daemon's memory, and the rest is kept for other runs. Have the strategy keep "
                "less, or give the daemon more memory (see --max-memory)"
            )
        if needed > free:
            raise LimitError(
                "the daemon has too little memory to hold, save and reload this run: the run needs "
                f"about {needed >> 20:,} MiB, and {max(free, 0) >> 20:,} MiB are left under the "
                "daemon's limit. Delete a run, use fewer levels, or give the daemon more memory "
                "(see --max-memory)"
            )

    def release(self, run: object) -> None:
        with self._lock:
            self._reserved.pop(run, None)

    def save_or_load_lock(self, run: object) -> contextlib.AbstractContextManager[object]:
        """Return the lock to hold while saving or loading `run`. A small run needs none."""
        if self._reserved.get(run, 0) > _LARGE_RUN_BYTES:
            return self._save_or_load_lock
        return contextlib.nullcontext()
