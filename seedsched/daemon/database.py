"""The SQLite database of a state folder: for each run, a snapshot and the journal since."""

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
_APPLICATION_ID = 0x53454544
_PIECE = 16 << 20  # SQLite caps one value at 1 GB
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

Statement = tuple[str, Sequence[Any]]

_Write = tuple[Sequence[Statement], "Future[None]"]


class Stored(NamedTuple):
    snapshot: bytes
    handles: bytes  # `RunHost.state_dict()`, in a snapshot's container
    journal: list[Entry]


def _checksum(name: str, number: int, entry: Entry) -> int:
    return zlib.crc32(entry.payload, zlib.crc32(f"{name}/{number}/{entry.kind}".encode()))


def append(name: str, number: int, entry: Entry) -> Statement:
    row = (name, number, *entry, _checksum(name, number, entry))
    return "INSERT OR REPLACE INTO journal VALUES (?, ?, ?, ?, ?)", row


def delete(name: str) -> list[Statement]:
    return [
        ("DELETE FROM journal WHERE run = ?", (name,)),
        ("DELETE FROM snapshots WHERE run = ?", (name,)),
        ("DELETE FROM runs WHERE name = ?", (name,)),
    ]


def save(host: RunHost) -> tuple[list[Statement], int]:
    """Return statements that replace all that is stored of a run, and the size of its snapshot."""
    blob = memoryview(host.state.snapshot())
    pieces = [
        ("INSERT INTO snapshots VALUES (?, ?, ?)", (host.name, start, blob[start : start + _PIECE]))
        for start in range(0, len(blob), _PIECE)
    ]
    handles = snapshot.encode({"name": host.name, **host.state_dict()})
    row = ("INSERT INTO runs VALUES (?, ?)", (host.name, handles))
    return [*delete(host.name), row, *pieces], len(blob)


class Database:
    """A state folder's database. Hold the folder first, and use this from one thread at a time."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME
        with self._explained("open"):
            if not self.path.exists():
                self._create()
            self._check_header()
            self._db = sqlite3.connect(self.path, isolation_level=None, check_same_thread=False)
            # WAL then needs no shared memory, which a network file system cannot give.
            self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
            self._check_contents()
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.execute("PRAGMA synchronous = FULL")
            self._db.execute(f"PRAGMA journal_size_limit = {8 << 20}")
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
        """Copy the database as its own release left it, since that cannot read it afterwards."""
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
            header = file.read(100)
        if not header.startswith(b"SQLite format 3\0") or len(header) < 100:
            raise self._damaged("it is not an SQLite database")

    def _check_contents(self) -> None:
        if self._db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise self._damaged("it is not a seedsched database")
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise StorageError(
                f"{self.path} has format version {version}, from a newer seedsched; this one reads "
                f"up to {VERSION}. Upgrade seedsched. The file was left as it is"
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
    def _explained(self, verb: str) -> Iterator[None]:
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
        with self._explained("write to"):
            try:
                self._db.execute("BEGIN IMMEDIATE")
                for sql, parameters in statements:
                    self._db.execute(sql, parameters)
                self._db.execute("COMMIT")
            except BaseException:
                self._db.rollback()
                raise

    def names(self) -> list[str]:
        with self._explained("read"):
            return [name for (name,) in self._db.execute("SELECT name FROM runs ORDER BY name")]

    def read(self, name: str) -> Stored:
        def rows(sql: str) -> list[Any]:
            with self._explained("read"):
                return self._db.execute(sql, (name,)).fetchall()

        pieces = rows("SELECT CAST(data AS BLOB) FROM snapshots WHERE run = ? ORDER BY piece")
        [(handles,)] = rows("SELECT handles FROM runs WHERE name = ?")
        journal = rows("SELECT kind, payload, checksum FROM journal WHERE run = ? ORDER BY number")
        entries = []
        for number, (kind, payload, checksum) in enumerate(journal):
            entries.append(Entry(kind, payload))
            if not isinstance(payload, bytes) or _checksum(name, number, entries[-1]) != checksum:
                raise self._damaged(f"entry {number} in the journal of run {name!r} is wrong")
        return Stored(b"".join(data for (data,) in pieces), handles, entries)

    def close(self) -> None:
        self._db.close()


class Writer:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._lock = threading.Lock()
        self._waiting: deque[_Write] = deque()

    def commit(self, statements: Sequence[Statement]) -> None:
        """Return once the statements are on disk, all or none."""
        done: Future[None] = Future()
        self._waiting.append((statements, done))
        with self._lock:
            if not done.done():
                self._commit_group([self._waiting.popleft() for _ in range(len(self._waiting))])
        done.result()

    def _commit_group(self, group: list[_Write]) -> None:
        try:
            self.database.commit([statement for part, _ in group for statement in part])
        except Exception as error:
            if len(group) == 1:
                group[0][1].set_exception(error)
                return
            for member in group:  # one run's large write must not fail the others
                self._commit_group([member])
        else:
            for _, done in group:
                done.set_result(None)

    def read(self, name: str) -> Stored:
        with self._lock:
            return self.database.read(name)

    def close(self) -> None:
        with self._lock:
            self.database.close()
