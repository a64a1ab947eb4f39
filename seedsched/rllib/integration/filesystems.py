"""Moves whole checkpoints to and from any file system that RLlib accepts."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pyarrow.fs

from seedsched.errors import InvalidArgumentError, StorageError
from seedsched.experiments import checkpoints
from seedsched.storage import atomic


def _resolve(
    path: str | os.PathLike[str], filesystem: pyarrow.fs.FileSystem | None
) -> tuple[pyarrow.fs.FileSystem | None, str]:
    """The file system, or None for the local one, and the path within it."""
    text = os.fspath(path)
    if filesystem is None and "://" in text:
        try:
            filesystem, text = pyarrow.fs.FileSystem.from_uri(text)
        except (pyarrow.ArrowException, OSError) as error:
            raise InvalidArgumentError(f"cannot open {text}: {error}") from None
    if filesystem is None or isinstance(filesystem, pyarrow.fs.LocalFileSystem):
        return None, os.path.abspath(text)
    return filesystem, text


@contextlib.contextmanager
def reading(
    path: str | os.PathLike[str], filesystem: pyarrow.fs.FileSystem | None
) -> Iterator[Path]:
    filesystem, text = _resolve(path, filesystem)
    if filesystem is None:
        yield Path(text)
        return
    with tempfile.TemporaryDirectory() as copy:
        try:
            pyarrow.fs.copy_files(text, copy, source_filesystem=filesystem)
        except OSError as error:
            raise StorageError(f"cannot read {os.fspath(path)}: {error}") from None
        yield Path(copy)


@contextlib.contextmanager
def writing(
    path: str | os.PathLike[str], filesystem: pyarrow.fs.FileSystem | None
) -> Iterator[tuple[Path, str]]:
    """A draft folder to fill, and the path that it gets once it is whole."""
    filesystem, text = _resolve(path, filesystem)
    if filesystem is not None:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder), os.fspath(path)
            pyarrow.fs.copy_files(folder, text, destination_filesystem=filesystem)
        return
    target = Path(text).resolve()
    # A folder that holds other things, or that a process may stand in, must stay the same folder.
    fill = target.exists() and (any(target.iterdir()) or target.is_mount() or target == Path.cwd())
    draft = (target if fill else target.parent) / f".{target.name}.{secrets.token_hex(4)}"
    draft.mkdir(parents=True)
    try:
        yield draft, text
        if fill:
            _replace_entries(draft, target)
        else:
            atomic.publish(draft, target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _replace_entries(draft: Path, target: Path) -> None:
    """The manifest moves last, so a checkpoint that a crash mixed up fails its checksums."""
    for entry in sorted(draft.iterdir(), key=lambda entry: entry.name == checkpoints.FOLDER):
        if (target / entry.name).is_dir():
            shutil.rmtree(target / entry.name)
        atomic.publish(entry, target / entry.name)
