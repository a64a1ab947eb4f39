"""Keeps two single environments off one lane, where they would share levels and tickets."""

from __future__ import annotations

import gc
import os
import tempfile
import weakref
from pathlib import Path

from filelock import BaseFileLock

from seedsched.core.digest import fingerprint
from seedsched.errors import InvalidArgumentError
from seedsched.run.worker import Worker
from seedsched.storage.locks import try_lock

_claims: weakref.WeakValueDictionary[tuple[int, str, int], LaneClaim]
_claims = weakref.WeakValueDictionary()


class LaneClaim:
    """A lane is this process's for as long as an environment holds this object."""

    def __init__(self, worker: Worker, lane: int) -> None:
        self.lane = lane
        if worker._link.in_process:
            return
        # The kernel releases a file lock when its process dies, so a replacement finds it free.
        name = f"seedsched-lane-{fingerprint(worker._session.token, lane)}"
        path = Path(tempfile.gettempdir(), name)
        if (lock := try_lock(path)) is None:
            # Taking the next free lane would make the run depend on which process started first.
            raise InvalidArgumentError(
                f"an environment in another process plays lane {lane} of worker {worker.number}, "
                "and the two would get the same levels and tickets. Give each its own lane, as in "
                "[functools.partial(LevelEnv, worker, lane=n) for n in range(worker.lanes)]"
            )
        weakref.finalize(self, _release, lock, os.getpid())

    def __reduce__(self) -> tuple[object, ...]:
        return type(None), ()  # a copy of the environment makes its own claim


def _release(lock: BaseFileLock, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must not end its parent's claim
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()


def _key(worker: Worker, lane: int) -> tuple[int, str, int]:
    return os.getpid(), worker._session.token, lane


def claim(worker: Worker, lane: int | None) -> LaneClaim:
    """Claim `lane`, or else the first that no environment of this process plays."""
    if lane is None:
        lane = _free_lane(worker)
    if (found := _claims.get(_key(worker, lane))) is None:
        found = _claims[_key(worker, lane)] = LaneClaim(worker, lane)
    return found


def _free_lane(worker: Worker) -> int:
    if _key(worker, 0) in _claims:
        gc.collect()  # or the lane would depend on when a dropped environment is collected
    for lane in range(worker.lanes):
        if _key(worker, lane) not in _claims:
            return lane
    raise InvalidArgumentError(
        f"other environments play all {worker.lanes} lane(s) of worker {worker.number}. Close one, "
        f"or open the worker with a lane for each: run.worker({worker.number}, lanes=...)"
    )
