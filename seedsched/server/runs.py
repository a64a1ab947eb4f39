"""All the daemon's runs. Each name has its own lock, so no run waits for another."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import secrets
import weakref
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from seedsched.core import limits
from seedsched.core.curriculum import Curriculum
from seedsched.core.host import Host
from seedsched.core.reports import Reports
from seedsched.core.scheduler import RunState
from seedsched.errors import (
    ConfigError,
    LimitError,
    RunExistsError,
    RunNotFoundError,
    SeedschedError,
    StorageError,
    suggest,
)
from seedsched.server import logs
from seedsched.server.served import Served
from seedsched.storage import database
from seedsched.storage.journal import Entry
from seedsched.storage.writer import Writer


class _Report(NamedTuple):
    epoch: str
    worker: int
    token: str
    reports: Reports
    answer: asyncio.Future[Any]


class _Gate(asyncio.Lock):
    def __init__(self) -> None:
        super().__init__()
        self.reports: list[_Report] = []  # waiting to be committed together


class Runs:
    def __init__(self, writer: Writer | None) -> None:
        self.served: dict[str, Served] = {}
        self._writer = writer
        self._gates: weakref.WeakValueDictionary[str, _Gate] = weakref.WeakValueDictionary()
        self._creating = 0
        self._unusable: dict[str, str] = {}
        for name in writer.database.names() if writer else ():
            assert writer
            try:
                host, *sizes = writer.database.recover(name)
            except (
                ConfigError
            ) as error:  # its strategy is not installed; the other runs need not wait
                self._unusable[name] = f"run {name!r} is stored, but cannot be served: {error}"
                logs.event("run_unusable", logging.ERROR, run=name, error=str(error))
                continue
            run = self.served[name] = Served(host, writer)
            run.snapshot_bytes, run.journal_bytes, run.entries = sizes
            logs.event("run_recovered", run=name, round=host.state.round)

    def _gate(self, name: str) -> _Gate:
        gate = self._gates.get(name)
        if gate is None:
            gate = self._gates[limits.check_run_name(name)] = _Gate()
        return gate

    def _find(self, name: str, epoch: str) -> Served:
        run = self.served.get(name)
        if name in self._unusable:
            raise StorageError(self._unusable[name])
        if run is None:
            hint = suggest(name, self.served) if self.served else "it has no runs"
            lost = "" if self._writer else " (without --state-dir, a restart forgets all runs)"
            raise RunNotFoundError(f"the daemon has no run named {name!r}{lost}; {hint}")
        if epoch:
            run.host.check_epoch(epoch)
        return run

    @contextlib.asynccontextmanager
    async def hold(self, name: str, epoch: str = "") -> AsyncIterator[Served]:
        async with self._gate(name):
            yield self._find(name, epoch)

    async def create(self, name: str, config: Curriculum) -> Served:
        async with self._gate(name):
            if name not in self.served and name not in self._unusable:
                with self._room():
                    state = await asyncio.to_thread(RunState, config)
                    return await self._install(
                        Host(name, state, secrets.token_hex(16)), "run_created"
                    )
            run = self._find(name, "")
            if changes := await asyncio.to_thread(run.host.state.config.differences, config):
                raise RunExistsError(
                    f"run {name!r} exists with another config (existing -> given): "
                    f"{'; '.join(changes[:8])}. Choose another name, or leave the config out"
                )
            return run

    async def restore(
        self, name: str, blob: bytes, epoch: str, replace: bool, old_epoch: str
    ) -> Served:
        async with self._gate(name):
            old = self.served.get(name)
            if old and old.host.epoch == epoch:
                return old
            if old_epoch:
                self._find(name, old_epoch)
            if (old or name in self._unusable) and not replace:
                raise RunExistsError(
                    f"run {name!r} exists; choose another name, or ask to replace it"
                )
            with contextlib.nullcontext() if old else self._room():
                state = await asyncio.to_thread(RunState.restore, blob)
                return await self._install(
                    Host(name, state, epoch or secrets.token_hex(16)), "run_restored"
                )

    @contextlib.contextmanager
    def _room(self) -> Any:
        if len(self.served) + self._creating >= limits.MAX_RUNS:
            raise LimitError(f"a daemon holds at most {limits.MAX_RUNS} runs; delete one first")
        self._creating += 1
        try:
            yield
        finally:
            self._creating -= 1

    async def _install(self, host: Host, event: str) -> Served:
        run = Served(host, self._writer)
        await run.save()
        self.served[host.name] = run
        self._unusable.pop(host.name, None)
        logs.event(event, run=host.name, levels=len(host.state.levels), round=host.state.round)
        return run

    async def delete(self, name: str, epoch: str) -> None:
        async with self._gate(name):
            if name not in self._unusable:
                self._find(name, epoch)
            if self._writer:
                await self._writer.commit(database.delete(name))
            self.served.pop(name, None)
            self._unusable.pop(name, None)
            logs.event("run_deleted", run=name)

    async def report(
        self, name: str, epoch: str, worker: int, token: str, reports: Reports
    ) -> tuple[int, list[str]]:
        """Whoever gets the lock commits all the reports that queued up behind it."""
        gate = self._gate(name)
        mine = _Report(epoch, worker, token, reports, asyncio.get_running_loop().create_future())
        gate.reports.append(mine)
        async with gate:
            if not mine.answer.done():
                group, gate.reports = gate.reports, []
                await self._commit_reports(name, group)
        return mine.answer.result()

    async def _commit_reports(self, name: str, group: list[_Report]) -> None:
        valid, ahead = [], 0
        try:
            for item in group:
                try:
                    host = self._find(name, item.epoch).host
                    host.check_reports(item.worker, item.token, item.reports, ahead)
                except SeedschedError as error:
                    item.answer.set_exception(error)
                else:
                    valid.append(item)
                    ahead += len(item.reports)
            if valid:
                run = self.served[name]
                answers = await run.change([Entry.report(item.reports) for item in valid])
                for item, answer in zip(valid, answers, strict=True):
                    if item.token:
                        run.activity.heard(item.worker, len(item.reports.outcomes))
                    run.log_warnings(answer[1])
                    item.answer.set_result(answer)
        except Exception as error:
            for item in group:
                if not item.answer.done():
                    item.answer.set_exception(error)

    async def close(self) -> None:
        """Leave no journal behind, so that the next start, perhaps of a new release, is quick."""
        for name in list(self.served):
            async with self._gate(name):
                if name in self.served and self.served[name].entries:
                    await self.served[name].compact()
