"""File locks that the kernel releases when their process dies."""

from __future__ import annotations

import contextlib
import errno
import warnings
from pathlib import Path

import filelock

from seedsched.errors import SeedschedWarning

# What Lustre without its flock option, NFS without its lock daemon and some FUSE mounts answer.
_UNSUPPORTED = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP}


def _lock(path: Path, blocking: bool, mode: int) -> filelock.BaseFileLock:
    # A marker file in place of the lock would outlive a killed job, and keep its resume out.
    lock = filelock.FileLock(
        path, blocking=blocking, mode=mode, thread_local=False, fallback_to_soft=False
    )
    lock.acquire()
    return lock


def try_lock(path: Path) -> filelock.BaseFileLock | None:
    """The lock, held until its `release()`; None if another process holds it."""
    try:
        return _lock(path, False, 0o600)
    except filelock.Timeout:
        return None


def hold_if_possible(path: Path, stack: contextlib.ExitStack, *, wait: bool) -> bool:
    """Hold the lock until `stack` closes. False if another process has it, and `wait` is off.

    Where the file system has no locks, this warns and goes on without.
    """
    try:
        stack.callback(_lock(path, wait, 0o644).release)
    except filelock.Timeout:
        return False
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        warnings.warn(
            f"the file system of {path.parent} has no locks, so nothing stops a second process "
            "from writing there too",
            SeedschedWarning,
            stacklevel=2,
        )
    return True
