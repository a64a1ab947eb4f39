"""Atomic writes, and file locks that the kernel releases when their process dies."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import warnings
from pathlib import Path

import filelock

from seedsched.errors import SeedschedWarning

# What Lustre without its flock option, NFS without its lock daemon and some FUSE mounts answer.
_UNSUPPORTED = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP}


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(draft: Path, target: Path) -> None:
    """Give a finished file or folder its name, once all of it is on disk."""
    for path in [*draft.rglob("*"), draft] if draft.is_dir() else [draft]:
        sync(path)
    if target.exists():
        shutil.copymode(target, draft)
    os.replace(draft, target)
    sync(target.parent)


def write_atomically(target: Path, data: bytes) -> None:
    if target.exists() and not target.is_file():  # such as /dev/stdout, which must stay what it is
        target.write_bytes(data)
        return
    target = target.resolve()  # a symbolic link stays one
    draft = target.with_name(f".{target.name}.draft")
    try:
        # Private until it takes the mode of the file that it replaces.
        draft.touch(0o600 if target.exists() else 0o666)
        draft.write_bytes(data)
        publish(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def _lock(path: Path, blocking: bool, mode: int) -> filelock.BaseFileLock:
    # A marker file in place of the lock would outlive a killed job, and keep its resume out.
    lock = filelock.FileLock(
        path, blocking=blocking, mode=mode, thread_local=False, fallback_to_soft=False
    )
    lock.acquire()
    return lock


def try_lock(path: Path) -> filelock.BaseFileLock | None:
    """Return the lock, held until its `release()`; None if another process holds it."""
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
