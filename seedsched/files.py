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

# The errors from Lustre without its flock option, NFS without its lock daemon and some FUSE mounts.
_NO_LOCKS_ERRNOS = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP}


class NoLocksError(StorageError):
    """The file system cannot lock a file."""


def sync(path: Path) -> None:
    """Wait until the file, or the folder's list of entries, is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(draft: Path, target: Path) -> None:
    """Rename a finished file or folder to `target`, once all its contents are on disk."""
    if draft.is_dir():
        for path in draft.rglob("*"):
            sync(path)
    sync(draft)
    if target.exists():
        shutil.copymode(target, draft)
    os.replace(draft, target)
    sync(target.parent)


def write_atomically(target: Path, data: bytes) -> None:
    """Write a file so that readers see either its old contents or all of `data`."""
    if target.exists() and not target.is_file():  # such as /dev/stdout, which must not be replaced
        target.write_bytes(data)
        return
    target = target.resolve()  # replace the file that a symbolic link names, and keep the link
    draft = target.with_name(f".{target.name}.draft")
    try:
        # The draft is private until `publish` gives it the mode of the file that it replaces.
        draft.touch(0o600 if target.exists() else 0o666)
        draft.write_bytes(data)
        publish(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def try_lock(path: Path, seconds: float = 0, mode: int = 0o600) -> filelock.BaseFileLock | None:
    """Lock the file, and return the lock, which is held until its `release()`.

    Return None if another process still holds the lock after `seconds`. Pass -1 to wait for ever.
    """
    # A "soft" lock is a marker file, which would outlive a killed job and stop it from resuming.
    lock = filelock.FileLock(path, seconds, mode, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        return None
    except OSError as error:
        if error.errno in _NO_LOCKS_ERRNOS:
            raise NoLocksError(f"the file system of {path.parent} has no locks") from None
        raise
    return lock


def hold_if_possible(path: Path, stack: contextlib.ExitStack, *, wait: bool) -> bool:
    """Hold the lock until `stack` closes. Return False if it is taken, and `wait` is false.

    Where the file system has no locks, this warns and returns True.
    """
    try:
        lock = try_lock(path, seconds=-1 if wait else 0, mode=0o644)
    except NoLocksError as error:
        message = f"{error}, so nothing stops a second process from writing there too"
        warnings.warn(message, SeedschedWarning, stacklevel=2)
        return True
    if lock is None:
        return False
    stack.callback(lock.release)
    return True
