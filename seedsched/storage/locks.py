"""File locks that the kernel releases when their process dies."""

from __future__ import annotations

from pathlib import Path

import filelock


def try_lock(path: Path) -> filelock.BaseFileLock | None:
    """The lock, held until its `release()`; None if another process holds it."""
    lock = filelock.FileLock(path, blocking=False, mode=0o600, thread_local=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        return None
    return lock
