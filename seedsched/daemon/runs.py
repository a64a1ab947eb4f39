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

_LOADING_SECONDS = 3  # how long a start waits for users' strategies before serving other runs
_BUSY_POLL_SECONDS = 0.05
_MAX_DIFFERENCES_SHOWN = 8

_QueuedReport = tuple[Report, Begin | None, "asyncio.Future[Accepted]"]


class _RunLock(asyncio.Lock):
    """The lock of one run's name, with the reports that wait for the lock."""

    def __init__(self) -> None:
        super().__init__()
        self.reports: list[_QueuedReport] = []  # to be committed together


class RunRegistry:
    """Creates, finds, locks and deletes runs.

    Attributes:
        served: The runs by name, including those that are set aside or still loading.
        loading: The tasks that load stored runs with users' strategies.
    """

    def __init__(self, resources: SharedResources) -> None:
        self.served: dict[str, ServedRun] = {}
        self.loading: list[asyncio.Task[None]] = []
        self._resources = resources
        self._writer = resources.writer
        self._locks: weakref.WeakValueDictionary[str, _RunLock] = weakref.WeakValueDictionary()
        self._creating: set[ServedRun] = set()

    async def recover(self) -> None:
        """Load the stored runs. Raises only if every one of them is damaged."""
        if self._writer is None:
            return
        names = self._writer.database.names()
        damage_errors = []
        for name in names:
            run = ServedRun(name, self._resources)
            self.served[name] = run
            recovery = await asyncio.to_thread(Recovery, run, self._writer)
            if recovery.damage is not None:
                damage_errors.append(recovery.damage)
            if recovery.built_in:
                await self._load(recovery)
            else:  # a user's strategy may hang, so its run loads in the background
                self.loading.append(asyncio.create_task(self._load(recovery)))
        if names and len(damage_errors) == len(names):
            raise damage_errors[0]
        if self.loading:
            await asyncio.wait(self.loading, timeout=_LOADING_SECONDS)

    async def _load(self, recovery: Recovery) -> None:
        async with self._lock_of(recovery.run.name):
            await asyncio.to_thread(recovery.load)

    def _lock_of(self, name: str) -> _RunLock:
        lock = self._locks.get(name)
        if lock is None:
            limits.check_run_name(name)
            lock = _RunLock()
            self._locks[name] = lock
        return lock

    def find(self, name: str, epoch: str = "") -> ServedRun:
        """Return the run, even if it is set aside. Raise if `epoch` is given and out of date."""
        run = self.served.get(limits.check_run_name(name))
        if run is None:
            message = f"the daemon has no run named {name!r}"
            if self._writer is None:
                message += " (it keeps its runs in memory, so a restart forgets them)"
            hint = suggest(name, self.served) if self.served else "it has no runs"
            raise RunNotFoundError(f"{message}; {hint}")
        if epoch:
            check_epoch(name, run.summary.epoch, epoch)
        return run

    @contextlib.asynccontextmanager
    async def hold(
        self, name: str, epoch: str = "", *, wait: bool = True
    ) -> AsyncIterator[ServedRun]:
        """Lock a run that is being served. Without `wait`, raise if its strategy is busy."""
        lock = self._lock_of(name)
        while not wait and lock.locked():
            run = self.find(name, epoch)
            if run.busy:
                raise StorageError(f"run {name!r} is busy: {run.busy}")
            if not run.in_strategy:
                break
            await asyncio.sleep(_BUSY_POLL_SECONDS)
        async with lock:
            run = self.find(name, epoch)
            run.check_served()
            yield run

    async def create(self, name: str, config: Curriculum) -> ServedRun:
        """Create the run; or return the existing run of this name, if its config matches."""

        def open_new(run: ServedRun) -> None:
            run.reserve(config)
            run.open(
                lambda build: RunHost(name, RunState.new(config, build), secrets.token_hex(16))
            )

        async with self._lock_of(name):
            if name not in self.served:
                return await self._install(name, open_new, "run_created")
            run = self.served[name]
            run.check_served()
            assert run.config is not None
            existing = run.config
            origin = run.namer.catalog.origin
            differences = await asyncio.to_thread(
                lambda: mismatches(existing.to_dict(), config.to_dict(), origin)
            )
            if differences:
                shown = "; ".join(differences[:_MAX_DIFFERENCES_SHOWN])
                raise RunExistsError(
                    f"run {name!r} exists with another config (existing -> given): {shown}. "
                    "Choose another name, or leave the config out"
                )
            return run

    async def restore(
        self, name: str, blob: bytes, epoch: str, replace: bool, old_epoch: str
    ) -> ServedRun:
        """Create or replace a run from a snapshot.

        `epoch` is for the restored run. `old_epoch`, if given, must be the existing run's epoch.
        """
        epoch = epoch or secrets.token_hex(16)

        def open_snapshot(run: ServedRun) -> None:
            run.reserve_to_load(blob, old)
            run.reserve(restore.config_of(restore.read_outline(blob)), old=old)
            run.open(lambda build: restore.load(blob, name, epoch, build=build))

        async with self._lock_of(name):
            old = self.served.get(name)
            if old and old.summary.epoch == epoch:  # a retry of a call that succeeded
                return old
            if old_epoch:
                self.find(name, old_epoch)  # raises if the caller's handle is out of date
            if old and not replace:
                raise RunExistsError(
                    f"run {name!r} exists; choose another name, or ask to replace it with "
                    "replace=True or --replace"
                )
            return await self._install(name, open_snapshot, "run_restored")

    async def _install(
        self, name: str, open_run: Callable[[ServedRun], None], event: str
    ) -> ServedRun:
        """Serve a new run under `name`, once `open_run` has built it and it is on disk."""
        old = self.served.get(name)
        run = ServedRun(name, self._resources)
        if old is None and len(self.served) + len(self._creating) >= limits.MAX_RUNS:
            raise LimitError(f"a daemon holds at most {limits.MAX_RUNS} runs; delete one first")
        self._creating.add(run)
        try:
            await asyncio.to_thread(open_run, run)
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
        if not run.loaded:  # a hung strategy may hold the lock, and the disk has the whole run
            return await run.export()
        async with self._lock_of(name):
            return await self.find(name, epoch).export()

    async def delete(self, name: str, epoch: str) -> None:
        run = self.find(name, epoch)
        if run.in_strategy:  # a hung strategy would never release the lock
            run.close("it is being deleted")
        async with self._lock_of(name):
            run = self.find(name, epoch)
            if self._writer:
                await asyncio.to_thread(self._writer.commit, database.delete(name))
            del self.served[name]
            run.close("it was deleted")
            monitoring.event("run_deleted", run=name)

    async def report(self, name: str, report: Report, begin: Begin | None) -> Accepted:
        """Commit a report. The call that gets the lock commits all the reports that wait for it."""
        lock = self._lock_of(name)
        answer: asyncio.Future[Accepted] = asyncio.get_running_loop().create_future()
        lock.reports.append((report, begin, answer))
        async with lock:
            if not answer.done():
                group = lock.reports
                lock.reports = []
                await self._commit(name, group)
        return answer.result()

    async def _commit(self, name: str, group: list[_QueuedReport]) -> None:
        try:
            run = self.find(name)
            run.check_served()
            commands: list[Command[object]] = [report for report, _, _ in group]
            commands += [begin for _, begin, _ in group if begin]
            results = await run.change(commands)
        except Exception as error:
            if len(group) == 1:
                [(_, _, answer)] = group
                answer.set_exception(error)
                return
            for queued in group:  # one worker's mistake must not fail the other workers' reports
                await self._commit(name, [queued])
            return
        # The results of the `Begin` commands come last, and are not needed.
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
            if run.journal_entries and not self._lock_of(name).locked():
                async with self._lock_of(name):
                    await asyncio.to_thread(run.compact)


class Recovery:
    """Loads a stored run in two steps. Both steps block, so call them in a thread.

    The constructor reads enough to list the run, and `load` builds the run. A failure in either
    step sets the run aside.

    Attributes:
        damage: The error, if the stored data could not be read.
        built_in: Whether `load` runs only built-in strategies, and none of a user's code.
    """

    def __init__(self, run: ServedRun, writer: Writer) -> None:
        self.run = run
        self.damage: StorageError | None = None
        self.built_in = True
        try:
            self._read(writer)
        except Exception as error:
            self._set_aside(error)
            if isinstance(error, SnapshotError | StorageError):
                path = writer.database.path
                self.damage = StorageError(f"cannot load run {run.name!r} from {path}: {error}")

    def _read(self, writer: Writer) -> None:
        """Read enough to list the run, even if it cannot be loaded later."""
        self._stored = writer.read(self.run.name)
        self._handles = snapshot.decode(self._stored.handles)
        self._outline = restore.read_outline(self._stored.snapshot)
        config = self._outline["config"]
        history = self._outline["catalog"]
        self.run.config_and_history = lambda: (config, history)
        self.built_in = set(registry.names_in(config["strategy"])) <= registry.built_in_names()
        levels = 0
        for pool in config["levels"]:
            if pool.get("num_levels"):
                levels += pool["num_levels"]
            elif pool.get("seeds"):
                levels += len(pool["seeds"])
            else:
                levels += len(pool["tasks"])
        self.run.summary = RunSummary(
            epoch=self._handles["epoch"],
            round=self._outline["round"],
            levels=levels,
            episodes=self._outline["episodes"],
            strategy=config["strategy"]["name"],
            updates=config["updates"],
            generation=history["generation"],
            metrics=tuple(config["metrics"]),
        )

    def load(self) -> None:
        run = self.run
        if run.set_aside:
            return
        blob = self._stored.snapshot
        journal = self._stored.journal
        del self._stored  # so that the snapshot is freed when this returns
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
        run.snapshot_bytes = len(blob)
        run.journal_entries = len(journal)
        run.journal_bytes = sum(len(entry.payload) for entry in journal)
        monitoring.event("run_recovered", run=run.name, round=run.summary.round)

    def _set_aside(self, error: BaseException) -> None:
        self.run.load_failure = str(error) or type(error).__name__
        self.run.close(self.run.load_failure)
        monitoring.event(
            "run_unusable", logging.ERROR, run=self.run.name, error=self.run.load_failure
        )
