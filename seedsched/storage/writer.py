"""Shares a database among threads. Whatever arrives during one disk sync shares the next."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future

from seedsched.storage.database import Database, Statement, Stored

_Write = tuple[Sequence[Statement], "Future[None]"]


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
