"""Group commit: whatever arrives during one disk sync shares the next."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from seedsched.storage.database import Database, Recovered, Statement


class Writer:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._thread = ThreadPoolExecutor(1, "seedsched-storage")
        self._waiting: list[tuple[Sequence[Statement], asyncio.Future[None]]] = []
        self._task: asyncio.Task[None] | None = None

    async def commit(self, statements: Sequence[Statement]) -> None:
        """Return once the statements are on disk, all or none."""
        done = asyncio.get_running_loop().create_future()
        self._waiting.append((statements, done))
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._drain())
        await done

    async def _drain(self) -> None:
        while self._waiting:
            group, self._waiting = self._waiting, []
            await self._commit_group(group)

    async def _commit_group(
        self, group: list[tuple[Sequence[Statement], asyncio.Future[None]]]
    ) -> None:
        statements = [statement for part, _ in group for statement in part]
        try:
            await asyncio.wrap_future(self._thread.submit(self.database.commit, statements))
        except Exception as error:
            if len(group) == 1:
                group[0][1].set_exception(error)
                return
            for member in group:  # one run's large write must not fail the others
                await self._commit_group([member])
        else:
            for _, done in group:
                done.set_result(None)

    async def recover(self, name: str) -> Recovered:
        return await asyncio.wrap_future(self._thread.submit(self.database.recover, name))

    def close(self) -> None:
        self._thread.shutdown()
        self.database.close()
