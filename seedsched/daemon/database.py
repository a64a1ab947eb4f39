"""The SQLite database of a state folder: for each run, a snapshot and the journal after it."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import threading
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from seedsched import files
from seedsched.core import snapshot
from seedsched.core.commands import Entry
from seedsched.core.run_host import RunHost
from seedsched.errors import StorageError

VERSION = 6
FILE_NAME = "seedsched.db"
_APPLICATION_ID = 0x53454544  # "SEED"
_HEADER_BYTES = 100
_WAL_BYTES_KEPT = 8 << 20
_PIECE_BYTES = 16 << 20  # SQLite caps one value at 1 GB
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {VERSION};
CREATE TABLE runs (name TEXT PRIMARY KEY, handles BLOB NOT NULL);
CREATE TABLE snapshots (
    run TEXT NOT NULL, piece INTEGER NOT NULL, data BLOB NOT NULL, PRIMARY KEY (run, piece));
CREATE TABLE journal (
    run TEXT NOT NULL, number INTEGER NOT NULL, kind TEXT NOT NULL, payload BLOB NOT NULL,
    checksum INTEGER NOT NULL, PRIMARY KEY (run, number));
"""

Statement = tuple[str, Sequence[object]]  # SQL, and its parameters

_Write = tuple[Sequence[Statement], "Future[None]"]  # the future is done once they are on disk


class StoredRun(NamedTuple):
    snapshot: bytes
    handles: bytes  # `RunHost.state_dict()`, in a snapshot's container
    journal: list[Entry]


def _checksum(name: str, position: int, entry: Entry) -> int:
    return zlib.crc32(entry.payload, zlib.crc32(f"{name}/{position}/{entry.kind}".encode()))


def append(name: str, position: int, entry: Entry) -> Statement:
    """Return the statement that puts an entry at this position in a run's journal."""
    row = (name, position, entry.kind, entry.payload, _checksum(name, position, entry))
    return "INSERT OR REPLACE INTO journal VALUES (?, ?, ?, ?, ?)", row


def delete(name: str) -> list[Statement]:
    """Return the statements that delete all that is stored of a run."""
    return [
        ("DELETE FROM journal WHERE run = ?", (name,)),
        ("DELETE FROM snapshots WHERE run = ?", (name,)),
        ("DELETE FROM runs WHERE name = ?", (name,)),
    ]


def save(host: RunHost) -> tuple[list[Statement], int]:
    """Return statements that replace all that is stored of a run, and the size of its snapshot."""
    blob = memoryview(host.state.snapshot())
    pieces = []
    for start in range(0, len(blob), _PIECE_BYTES):
        data = blob[start : start + _PIECE_BYTES]
        pieces.append(("INSERT INTO snapshots VALUES (?, ?, ?)", (host.name, start, data)))
    handles = snapshot.encode({"name": host.name, **host.state_dict()})
    row = ("INSERT INTO runs VALUES (?, ?)", (host.name, handles))
    return [*delete(host.name), row, *pieces], len(blob)


class Database:
    """A state folder's database. Lock the folder first. Only one thread may use it at a time."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME
        with self._as_storage_error("open"):
            if not self.path.exists():
                self._create()
            self._check_header()
            self._db = sqlite3.connect(self.path, isolation_level=None, check_same_thread=False)
            # WAL then needs no shared memory, which a network file system cannot give.
            self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
            self._check_contents()
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.execute("PRAGMA synchronous = FULL")
            self._db.execute(f"PRAGMA journal_size_limit = {_WAL_BYTES_KEPT}")
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version < VERSION:  # each run is upgraded as it is loaded
                self._keep_original(version)
                self._db.execute(f"PRAGMA user_version = {VERSION}")

    def _create(self) -> None:
        """Create the database under another name, so that an empty or partial file means damage."""
        if self.path.with_name(f"{FILE_NAME}-wal").exists():
            raise self._damaged("the file is missing, but its write-ahead log is there")
        draft = self._new_draft()
        with contextlib.closing(sqlite3.connect(draft)) as db:
            db.executescript(_SCHEMA)
        files.publish(draft, self.path)

    def _keep_original(self, version: int) -> None:
        """Copy the database before an upgrade, since the older release cannot read the result."""
        original = self.path.with_name(f"{FILE_NAME}.v{version}")
        draft = self._new_draft()
        with contextlib.closing(sqlite3.connect(draft)) as copy:
            self._db.backup(copy)
        files.publish(draft, original)

    def _new_draft(self) -> Path:
        draft = self.path.with_suffix(".draft")
        draft.unlink(missing_ok=True)
        os.close(os.open(draft, os.O_CREAT, 0o600))  # SQLite gives its side files the same mode
        return draft

    def _check_header(self) -> None:
        # SQLite would take an empty file for a new database, and discard the log beside it.
        with open(self.path, "rb") as file:
            header = file.read(_HEADER_BYTES)
        if not header.startswith(b"SQLite format 3\0") or len(header) < _HEADER_BYTES:
            raise self._damaged("it is not an SQLite database")

    def _check_contents(self) -> None:
        if self._db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise self._damaged("it is not a seedsched database")
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise StorageError(
                f"{self.path} has format version {version}, from a newer seedsched; this release "
                f"reads up to version {VERSION}. Upgrade seedsched. The file was left as it is"
            )
        (verdict,) = self._db.execute("PRAGMA integrity_check(1)").fetchone()
        if verdict != "ok":
            raise self._damaged(" ".join(verdict.split()))

    def _damaged(self, reason: object) -> StorageError:
        return StorageError(
            f"{self.path} is damaged ({reason}), and was left as it is. Restore it from a backup, "
            "or start with another --state-dir and resume from your checkpoints"
        )

    @contextlib.contextmanager
    def _as_storage_error(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            raise StorageError(
                f"cannot {verb} {self.path}: {error}. Nothing was changed; "
                "check that the disk has free space and that the folder is writable"
            ) from None
        except (sqlite3.DatabaseError, UnicodeError) as error:
            raise self._damaged(error) from None

    def commit(self, statements: Sequence[Statement]) -> None:
        with self._as_storage_error("write to"):
            try:
                self._db.execute("BEGIN IMMEDIATE")
                for sql, parameters in statements:
                    self._db.execute(sql, parameters)
                self._db.execute("COMMIT")
            except BaseException:
                self._db.rollback()
                raise

    def names(self) -> list[str]:
        with self._as_storage_error("read"):
            return [name for (name,) in self._db.execute("SELECT name FROM runs ORDER BY name")]

    def read(self, name: str) -> StoredRun:
        def rows(sql: str) -> list[Any]:
            with self._as_storage_error("read"):
                return self._db.execute(sql, (name,)).fetchall()

        pieces = rows("SELECT CAST(data AS BLOB) FROM snapshots WHERE run = ? ORDER BY piece")
        [(handles,)] = rows("SELECT handles FROM runs WHERE name = ?")
        journal = rows("SELECT kind, payload, checksum FROM journal WHERE run = ? ORDER BY number")
        entries = []
        for position, (kind, payload, checksum) in enumerate(journal):
            entry = Entry(kind, payload)
            if not isinstance(payload, bytes) or _checksum(name, position, entry) != checksum:
                raise self._damaged(f"entry {position} in the journal of run {name!r} is wrong")
            entries.append(entry)
        return StoredRun(b"".join(data for (data,) in pieces), handles, entries)

    def close(self) -> None:
        self._db.close()


class Writer:
    """Lets many threads use the database. Writes that wait together share one transaction."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._lock = threading.Lock()
        self._waiting: deque[_Write] = deque()

    def commit(self, statements: Sequence[Statement]) -> None:
        """Return once the statements are on disk, all or none."""
        done: Future[None] = Future()
        self._waiting.append((statements, done))
        with self._lock:
            if not done.done():  # or else the last holder of the lock has committed this write too
                group = [self._waiting.popleft() for _ in range(len(self._waiting))]
                self._commit_group(group)
        done.result()

    def _commit_group(self, group: list[_Write]) -> None:
        try:
            self.database.commit([statement for statements, _ in group for statement in statements])
        except Exception as error:
            if len(group) == 1:
                [(_, done)] = group
                done.set_exception(error)
                return
            for write in group:  # one run's large write must not fail the other runs' writes
                self._commit_group([write])
        else:
            for _, done in group:
                done.set_result(None)

    def read(self, name: str) -> StoredRun:
        with self._lock:
            return self.database.read(name)

    def close(self) -> None:
        with self._lock:
            self.database.close()
