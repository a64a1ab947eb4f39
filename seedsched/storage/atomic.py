"""Writes that a crash cannot leave half done."""

from __future__ import annotations

import os
import shutil
from pathlib import Path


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


def write_bytes(target: Path, data: bytes) -> None:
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
