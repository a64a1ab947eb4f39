"""All the daemon's runs, by name. Each name has its own lock, so no run waits for another."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import secrets
import weakref
from collections.abc import AsyncIterator, Callable

from seedsched.core import limits, registry, snapshot
from seedsched.core.commands import Accepted, Begin, Command, Report
from seedsched.core.config import Curriculum, mismatches
from seedsched.core.run_host import RunHost, check_epoch
from seedsched.core.run_state import RunState
from seedsched.daemon import database, monitoring
from seedsched.daemon.database import Writer
from seedsched.daemon.served_run import RunSummary, ServedRun, SharedResources
from seedsched.errors import (
    LimitError,
    RunExistsError,
    RunNotFoundError,
    SnapshotError,
    StorageError,
    suggest,
)
from seedsched.run import restore

_LOADING_SECONDS = 3  # how long a start waits for users' strategies before it serves the rest

_QueuedReport = tuple[Report, Begin | None, "asyncio.Future[Accepted]"]


class _Gate(asyncio.Lock):
    def __init__(self) -> None:
        super().__init__()
        self.reports: list[_QueuedReport] = []  # to be committed together


class RunRegistry:
    def __init__(self, resources: SharedResources) -> None:
        self.served: dict[str, ServedRun] = {}
        self.loading: list[asyncio.Task[None]] = []
        self._resources, self._writer = resources, resources.writer
        self._gates: weakref.WeakValueDictionary[str, _Gate] = weakref.WeakValueDictionary()
        self._creating: set[ServedRun] = set()

    async def recover(self) -> None:
        """Load the stored runs. Raises only if every one of them is damaged."""
        damage = []
        for name in self._writer.database.names() if self._writer else ():
            assert self._writer is not None
            run = self.served[name] = ServedRun(name, self._resources)
            recovery = await asyncio.to_thread(Recovery, run, self._writer)
            damage.append(recovery.damage)
            if recovery.built_in:
                await self._load(recovery)
            else:
                self.loading.append(asyncio.create_task(self._load(recovery)))
        if damage and damage[0] is not None and all(damage):
            raise damage[0]
        if self.loading:
            await asyncio.wait(self.loading, timeout=_LOADING_SECONDS)

    async def _load(self, recovery: Recovery) -> None:
        async with self._gate(recovery.run.name):
            await asyncio.to_thread(recovery.load)

    def _gate(self, name: str) -> _Gate:
        gate = self._gates.get(name)
        if gate is None:
            gate = self._gates[limits.check_run_name(name)] = _Gate()
        return gate

    def find(self, name: str, epoch: str = "") -> ServedRun:
        """Return the run, even if it is set aside.

        An epoch that is given must be its current one.
        """
        run = self.served.get(limits.check_run_name(name))
        if run is None:
            hint = suggest(name, self.served) if self.served else "it has no runs"
            lost = (
                "" if self._writer else " (it keeps its runs in memory, so a restart forgets them)"
            )
            raise RunNotFoundError(f"the daemon has no run named {name!r}{lost}; {hint}")
        if epoch:
            check_epoch(name, run.summary.epoch, epoch)
        return run

    @contextlib.asynccontextmanager
    async def hold(
        self, name: str, epoch: str = "", *, wait: bool = True
    ) -> AsyncIterator[ServedRun]:
        """Lock a run that is being served. Without `wait`, raise if its strategy is busy."""
        gate = self._gate(name)
        while not wait and gate.locked():
            run = self.find(name, epoch)
            if run.busy:
                raise StorageError(f"run {name!r} is busy: {run.busy}")
            if not run.in_strategy:
                break
            await asyncio.sleep(0.05)
        async with gate:
            run = self.find(name, epoch)
            run.check_served()
            yield run

    async def create(self, name: str, config: Curriculum) -> ServedRun:
        def build(run: ServedRun) -> None:
            run.reserve(config)
            run.open(
                lambda build: RunHost(name, RunState.new(config, build), secrets.token_hex(16))
            )

        async with self._gate(name):
            if name not in self.served:
                return await self._install(name, build, "run_created")
            run = self.served[name]
            run.check_served()
            assert run.config is not None
            known, origin = run.config, run.namer.catalog.origin
            changes = await asyncio.to_thread(
                lambda: mismatches(known.to_dict(), config.to_dict(), origin)
            )
            if changes:
                raise RunExistsError(
                    f"run {name!r} exists with another config (existing -> given): "
                    f"{'; '.join(changes[:8])}. Choose another name, or leave the config out"
                )
            return run

    async def restore(
        self, name: str, blob: bytes, epoch: str, replace: bool, old_epoch: str
    ) -> ServedRun:
        epoch = epoch or secrets.token_hex(16)

        def load(run: ServedRun) -> None:
            run.reserve_to_load(blob, old)
            run.reserve(restore.config_of(restore.read_outline(blob)), old=old)
            run.open(lambda build: restore.load(blob, name, epoch, build=build))

        async with self._gate(name):
            old = self.served.get(name)
            if old and old.summary.epoch == epoch:
                return old
            if old_epoch:
                self.find(name, old_epoch)
            if old and not replace:
                raise RunExistsError(
                    f"run {name!r} exists; choose another name, or ask to replace it with "
                    "replace=True or --replace"
                )
            return await self._install(name, load, "run_restored")

    async def _install(self, name: str, fill: Callable[[ServedRun], None], event: str) -> ServedRun:
        """Serve a new run under `name`, once `fill` has built it and it is on disk."""
        old, run = self.served.get(name), ServedRun(name, self._resources)
        if old is None and len(self.served) + len(self._creating) >= limits.MAX_RUNS:
            raise LimitError(f"a daemon holds at most {limits.MAX_RUNS} runs; delete one first")
        self._creating.add(run)
        try:
            await asyncio.to_thread(fill, run)
            await asyncio.to_thread(run.save)
        except BaseException:
            run.close("it could not be created")
            raise
        finally:
            self._creating.remove(run)
        self.served[name] = run
        if old is not None:
            old.close("it was replaced")
        monitoring.event(event, run=name, levels=run.summary.levels, round=run.summary.round)
        return run

    async def export(self, name: str, epoch: str) -> bytes:
        run = self.find(name, epoch)
        if not run.loaded:  # its strategy may hold the lock, and the disk has all of it
            return await run.export()
        async with self._gate(name):
            return await self.find(name, epoch).export()

    async def delete(self, name: str, epoch: str) -> None:
        if (run := self.find(name, epoch)).in_strategy:  # it may never let go of the lock
            run.close("it is being deleted")
        async with self._gate(name):
            run = self.find(name, epoch)
            if self._writer:
                await asyncio.to_thread(self._writer.commit, database.delete(name))
            del self.served[name]
            run.close("it was deleted")
            monitoring.event("run_deleted", run=name)

    async def report(self, name: str, report: Report, begin: Begin | None) -> Accepted:
        """Commit a report. Whoever gets the lock commits all that have queued up behind it."""
        gate = self._gate(name)
        answer: asyncio.Future[Accepted] = asyncio.get_running_loop().create_future()
        gate.reports.append((report, begin, answer))
        async with gate:
            if not answer.done():
                group, gate.reports = gate.reports, []
                await self._commit(name, group)
        return answer.result()

    async def _commit(self, name: str, group: list[_QueuedReport]) -> None:
        try:
            run = self.find(name)
            run.check_served()
            commands: list[Command[object]] = [report for report, _, _ in group]
            results = await run.change(commands + [begin for _, begin, _ in group if begin])
        except Exception as error:
            if len(group) == 1:
                group[0][2].set_exception(error)
                return
            for member in group:  # one worker's mistake must not fail the others
                await self._commit(name, [member])
            return
        for (report, _, answer), result in zip(group, results, strict=False):
            assert isinstance(result, Accepted)
            if report.session_id:
                run.activity.heard(report.worker, len(report.reports.outcomes))
            run.log_warnings(result.warnings)
            answer.set_result(result)

    def any_in_strategy(self) -> bool:
        return any(run.in_strategy for run in (*self.served.values(), *self._creating))

    def stop_strategies(self) -> None:
        for run in (*self.served.values(), *self._creating):
            run.close("the daemon is stopping")

    async def compact(self) -> None:
        """Leave no journal behind, so that the next start, perhaps of a new release, is quick."""
        for name, run in list(self.served.items()):
            if run.entries and not self._gate(name).locked():
                async with self._gate(name):
                    await asyncio.to_thread(run.compact)


class Recovery:
    """The methods block, so call them in a thread."""

    def __init__(self, run: ServedRun, writer: Writer) -> None:
        self.run = run
        self.damage: StorageError | None = None
        self.built_in = True  # whether `load` runs none of a user's code
        try:
            self._read(writer)
        except Exception as error:
            self._set_aside(error)
            if isinstance(error, SnapshotError | StorageError):
                path = writer.database.path
                self.damage = StorageError(f"cannot load run {run.name!r} from {path}: {error}")

    def _read(self, writer: Writer) -> None:
        """Learn enough to list the run, whatever happens next."""
        self._stored = writer.read(self.run.name)
        self._handles = snapshot.decode(self._stored.handles)
        self._outline = restore.read_outline(self._stored.snapshot)
        config, history = self._outline["config"], self._outline["catalog"]
        self.run.described = lambda: (config, history)
        self.built_in = set(registry.names_in(config["strategy"])) <= registry.built_in_names()
        self.run.summary = RunSummary(
            self._handles["epoch"],
            self._outline["round"],
            sum(p.get("num_levels") or len(p.get("seeds") or p["tasks"]) for p in config["levels"]),
            self._outline["episodes"],
            config["strategy"]["name"],
            config["updates"],
            generation=history["generation"],
            metrics=tuple(config["metrics"]),
        )

    def load(self) -> None:
        run = self.run
        if run.set_aside:
            return
        blob, _, journal = self._stored
        del self._stored
        run.was_stored = True
        try:
            run.reserve(restore.config_of(self._outline))
            run.open(
                lambda build: restore.load(
                    blob, run.name, handles=self._handles, journal=journal, build=build
                )
            )
        except BaseException as error:  # importing a user's strategy may even call sys.exit()
            self._set_aside(error)
            return
        run.snapshot_bytes, run.entries = len(blob), len(journal)
        run.journal_bytes = sum(len(entry.payload) for entry in journal)
        monitoring.event("run_recovered", run=run.name, round=run.summary.round)

    def _set_aside(self, error: BaseException) -> None:
        self.run.load_failure = str(error) or type(error).__name__
        self.run.close(self.run.load_failure)
        monitoring.event(
            "run_unusable", logging.ERROR, run=self.run.name, error=self.run.load_failure
        )
