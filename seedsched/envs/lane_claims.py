"""Gives each single environment a lane that no other environment on the machine plays."""

from __future__ import annotations

import os
import tempfile
import weakref
from pathlib import Path

from filelock import BaseFileLock

from seedsched.core.hashing import fingerprint
from seedsched.errors import InvalidArgumentError
from seedsched.files import try_lock
from seedsched.run.worker import Worker

# By process, session and lane. A claim ends when its environment drops it.
_claims: weakref.WeakValueDictionary[tuple[int, str, int], LaneClaim]
_claims = weakref.WeakValueDictionary()


class LaneClaim:
    """Keeps other environments off a lane, where they would share levels and tickets."""

    def __init__(self, worker: Worker, lane: int) -> None:
        self.lane = lane
        if worker.view.in_process:
            return
        # The kernel releases a file lock when its process dies, so a replacement finds it free.
        name = f"seedsched-lane-{fingerprint(worker.session_id, lane)}"
        path = Path(tempfile.gettempdir(), name)
        lock = try_lock(path)
        if lock is None:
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


def _claim_key(worker: Worker, lane: int) -> tuple[int, str, int]:
    return os.getpid(), worker.session_id, lane


def claim_lane(worker: Worker, lane: int | None) -> LaneClaim:
    """Claim `lane`, or with None the first lane that no environment of this process plays."""
    if lane is None:
        lane = _free_lane(worker)
    key = _claim_key(worker, lane)
    claim = _claims.get(key)
    if claim is None:
        claim = LaneClaim(worker, lane)
        _claims[key] = claim
    return claim


def _free_lane(worker: Worker) -> int:
    for lane in range(worker.lanes):
        if _claim_key(worker, lane) not in _claims:
            return lane
    raise InvalidArgumentError(
        f"other environments play all {worker.lanes} lane(s) of worker {worker.number}. Close one "
        "of them, or open the worker with a lane for each environment: "
        f"run.worker({worker.number}, lanes=...)"
    )
