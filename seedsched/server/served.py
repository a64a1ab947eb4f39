"""One run inside the daemon: validate, commit, apply, then acknowledge."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from typing import Any, TypeVar

from seedsched.core.host import Host
from seedsched.server import logs
from seedsched.server.activity import Activity
from seedsched.storage import database
from seedsched.storage.journal import Entry
from seedsched.storage.writer import Writer
from seedsched.v1.columns import Namer

T = TypeVar("T")

# Work on fewer levels or reports than this takes less time than a hop to a thread.
SMALL = 20_000
# The journal is folded into a snapshot past either bound, or past the snapshot's own size.
JOURNAL_BYTES = 2 << 20
JOURNAL_ENTRIES = 2000


class Served:
    """The caller holds the run's lock."""

    def __init__(self, host: Host, writer: Writer | None) -> None:
        self.host = host
        self.namer = Namer(host.state.levels)
        self.activity = Activity()
        self.snapshot_bytes = self.journal_bytes = self.entries = 0
        self._writer = writer
        self._next_try = 0  # after a failed compaction
        self._warned: tuple[int, list[str]] = (-1, [])

    async def compute(self, work: Callable[[], T], size: int = 0) -> T:
        """Large runs work in a thread, so that they do not hold up the others."""
        state = self.host.state
        if max(len(state.levels), state.pending, state.ledger.fragment_count, size) < SMALL:
            return work()
        return await asyncio.to_thread(work)

    async def change(self, entries: list[Entry]) -> list[Any]:
        name, first = self.host.name, self.entries
        size = sum(len(entry.payload) for entry in entries)
        if self._writer:
            rows = [database.append(name, first + i, entry) for i, entry in enumerate(entries)]
            await self._writer.commit(rows)
        try:
            results = await self.compute(lambda: [e.apply(self.host) for e in entries], size // 32)
        except Exception:
            if self._writer:  # left in the journal, the entry would fail every later start
                await self._writer.commit([database.truncate(name, first)])
                self.host = (await self._writer.recover(name)).host
            raise
        if self._writer:
            self.entries += len(entries)
            self.journal_bytes += size
            long = self.entries > JOURNAL_ENTRIES
            large = self.journal_bytes > max(JOURNAL_BYTES, self.snapshot_bytes)
            if (long or large) and self.entries >= self._next_try:
                await self.compact()
        return results

    async def save(self) -> None:
        if self._writer:
            statements, size = await self.compute(lambda: database.save(self.host))
            await self._writer.commit(statements)
            self.snapshot_bytes, self.journal_bytes, self.entries = size, 0, 0
            self._next_try = 0

    async def compact(self) -> None:
        try:
            await self.save()
        except Exception as error:  # the journal still holds everything
            self._next_try = self.entries + JOURNAL_ENTRIES // 10
            logs.event("compaction_failed", logging.ERROR, run=self.host.name, error=str(error))

    def log_warnings(self, warnings: list[str]) -> None:
        if warnings and self._warned != (self.host.state.round, warnings):
            self._warned = (self.host.state.round, warnings)
            for warning in warnings:
                logs.event("run_warning", logging.WARNING, run=self.host.name, message=warning)
