"""Atomic writes, and file locks that the kernel releases when their process dies."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import warnings
from pathlib import Path

import filelock

from seedsched.errors import SeedschedWarning, StorageError

# What Lustre without its flock option, NFS without its lock daemon and some FUSE mounts answer.
_UNSUPPORTED = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP}


class NoLocksError(StorageError):
    """The file system cannot lock a file."""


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


def try_lock(path: Path, seconds: float = 0, mode: int = 0o600) -> filelock.BaseFileLock | None:
    """Return the lock, held until its `release()`; None if another process keeps it for `seconds`.

    With -1 seconds, it waits for ever.
    """
    # A marker file in place of the lock would outlive a killed job, and keep its resume out.
    lock = filelock.FileLock(path, seconds, mode, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        return None
    except OSError as error:
        if error.errno in _UNSUPPORTED:
            raise NoLocksError(f"the file system of {path.parent} has no locks") from None
        raise
    return lock


def hold_if_possible(path: Path, stack: contextlib.ExitStack, *, wait: bool) -> bool:
    """Hold the lock until `stack` closes. False if another process has it, and `wait` is off.

    Where the file system has no locks, this warns and goes on without.
    """
    try:
        lock = try_lock(path, -1 if wait else 0, 0o644)
    except NoLocksError as error:
        message = f"{error}, so nothing stops a second process from writing there too"
        warnings.warn(message, SeedschedWarning, stacklevel=2)
        return True
    if lock is not None:
        stack.callback(lock.release)
    return lock is not None
