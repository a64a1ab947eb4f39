"""One run inside the daemon: its transactions, its journal and its memory."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from seedsched.core.barrier import Arrival, Barrier, Missing
from seedsched.core.commands import Advance, Command, Entry, Reconfigure, Recount
from seedsched.core.config import Curriculum
from seedsched.core.findings import Finding, Kind
from seedsched.core.registry import LearnerNeeds, StrategyConfig
from seedsched.core.run_host import RunHost
from seedsched.core.run_state import Advanced, Builder
from seedsched.core.strategies import Context, Sampler
from seedsched.core.transactions import Transactions
from seedsched.daemon import codec, database, memory, monitoring
from seedsched.daemon.activity import Activity
from seedsched.daemon.codec import LevelNamer
from seedsched.daemon.database import Writer
from seedsched.daemon.memory import Memory, OutgrownError
from seedsched.daemon.strategy_process import StrategyProcess
from seedsched.errors import ConfigError, DaemonError, LimitError, StorageError
from seedsched.run import restore
from seedsched.run.rows import status_of
from seedsched.v1 import scheduler_pb2 as pb

T = TypeVar("T")

# Work on fewer levels or reports than this takes less time than handing it to a thread.
_MIN_ITEMS_FOR_THREAD = 20_000
# Past either bound, the journal is compacted: a new snapshot replaces it. The bound on bytes grows
# with the snapshot, since a byte of snapshot costs ten times as much to write as a byte of journal.
JOURNAL_ENTRIES = 2000
JOURNAL_BYTES = 2 << 20
_JOURNAL_BYTES_PER_SNAPSHOT_BYTE = 4
_BUSY_SECONDS = 2  # a strategy is listed as busy once a call has taken this long


@dataclass(frozen=True)
class SharedResources:
    """What all runs of a daemon share."""

    writer: Writer | None  # None without a state folder
    memory: Memory
    strategy_timeout: float


class RunSummary(NamedTuple):
    """A run as its last transaction left it. Listings and metrics read this, and take no lock."""

    epoch: str = ""
    round: int = 0
    levels: int = 0
    episodes: int = 0
    strategy: str = ""
    updates: str = ""
    pending: int = 0
    fragments: int = 0
    workers: int = 0
    starved_rounds: int = 0
    generation: int = 0
    metrics: tuple[str, ...] = ()
    environments: tuple[str, ...] = ()
    steps: int = 0
    histories: tuple[str, ...] = ()
    lanes: int = 0
    learner_needs: LearnerNeeds | None = None


class ServedRun:
    """A run in the daemon. Call `reserve`, then `open`, and finally `close`.

    Hold the run's lock (see `RunRegistry.hold`) to call the methods that reach its state.
    """

    def __init__(self, name: str, resources: SharedResources) -> None:
        self.name = name
        self.summary = RunSummary()
        self.activity = Activity()
        self.round_ended = asyncio.Event()  # each round has a new event
        self._barrier = Barrier()
        self.config: Curriculum | None = None
        # Gives the config and the catalog's history as JSON, even for a run that is not loaded.
        self.config_and_history: Callable[[], tuple[dict[str, Any], dict[str, Any]]] | None = None
        self.was_stored = False  # by an earlier daemon, which found room for it
        self.load_failure: str | None = None
        self.strategy_failure: str | None = None  # why the last change was undone, if it was
        self.snapshot_bytes = 0
        self.journal_bytes = 0
        self.journal_entries = 0
        self._writer = resources.writer
        self._memory = resources.memory
        self._process = StrategyProcess(resources.strategy_timeout)
        self._transactions: Transactions | None = None
        self._has_custom_strategy = False
        self._base_bytes = 0  # of memory, apart from the state of a user's strategy
        self._initial_custom_bytes = 0  # that state's size when the run was opened or reconfigured
        self._retry_compaction_at = 0  # in journal entries, after a compaction has failed
        self._last_logged_warnings: tuple[int, list[str]] = (-1, [])  # with their round

    @property
    def loaded(self) -> bool:
        return self._transactions is not None

    @property
    def set_aside(self) -> str | None:
        """Why the run is no longer served; None while it is served."""
        return self.load_failure or self._process.stopped

    @property
    def busy(self) -> str | None:
        """A message, if a call to a user's strategy has taken unusually long so far."""
        seconds = self._process.busy_seconds
        if seconds > _BUSY_SECONDS:
            return f"its strategy has not answered for {seconds:.0f} s"
        return None

    @property
    def in_strategy(self) -> bool:
        """Whether a call to a user's strategy is in progress."""
        return self._process.busy_seconds > 0

    def check_served(self) -> None:
        if self.set_aside:
            raise StorageError(
                f"run {self.name!r} was set aside: {self.set_aside}. It can still be exported, "
                "replaced or deleted"
            )

    def reserve(self, config: Curriculum, retired: int = 0, old: ServedRun | None = None) -> None:
        """Reserve the run's memory before using any. `old` is a run that it is about to replace."""
        self._has_custom_strategy = bool(config.strategy.custom_names())
        self._base_bytes = memory.of_run(config, retired, self.was_stored)
        self._memory.reserve(self, self._base_bytes, old)
        if old is not None and old._transactions is not None:
            old._transactions.drop_savepoint()

    def reserve_to_load(self, blob: bytes, old: ServedRun | None = None) -> None:
        """Reserve the memory to read a snapshot that a client has sent."""
        self._memory.reserve(self, memory.of_reading(blob), old)

    def open(self, make_host: Callable[[Builder], RunHost]) -> None:
        """Build or load the run, after `reserve`. This blocks, so call it in a thread."""
        with self._save_or_load_lock():
            host = make_host(self._build)
        self._initial_custom_bytes = host.state.custom_bytes
        if host.state.catalog.renumbered:
            self._reserve_for_current_config(host)
        self._reserve_for_custom_state(host)
        self._refresh_config(host)
        self._transactions = Transactions(host)

    def _reserve_for_current_config(self, host: RunHost) -> None:
        catalog = host.state.catalog
        self.reserve(host.state.config, len(catalog.ever) - len(catalog.current))

    def _build(self, config: StrategyConfig, context: Context) -> Sampler:
        if config.custom_names():
            return self._process.build(config, context)
        return config.build(context)

    def _refresh_config(self, host: RunHost) -> None:
        config = host.state.config
        catalog = host.state.catalog
        self.namer = LevelNamer(catalog)
        self.config = config
        self.config_and_history = lambda: (config.to_dict(), catalog.history())
        self._refresh_summary(host)

    def close(self, reason: str) -> None:
        self._process.stop(reason)
        self._memory.release(self)

    def _save_or_load_lock(self) -> contextlib.AbstractContextManager[object]:
        if self._has_custom_strategy:
            # The strategy might hang with the lock held. So the run takes no lock, and the memory
            # reserved for it leaves room to do without.
            return contextlib.nullcontext()
        return self._memory.save_or_load_lock(self)

    def _reserve_for_custom_state(self, host: RunHost) -> None:
        """Measure the state of a user's strategy, whose size the config does not tell."""
        if self._has_custom_strategy:
            state_bytes = host.state.custom_bytes
            needed = self._base_bytes + memory.of_custom_state(state_bytes)
            grown = memory.of_custom_state(max(0, state_bytes - self._initial_custom_bytes))
            self._memory.reserve(self, needed, grown=grown)

    def _set_aside_outgrown(self, reason: str) -> None:
        """End the strategy's process, but keep its last state, so that the run can be exported."""
        assert self._transactions is not None
        self._process.stop(reason)
        self._memory.release(self)
        with contextlib.suppress(LimitError):  # another run has just taken the room
            kept = self._base_bytes + self._transactions.host.state.custom_bytes
            self._memory.reserve(self, kept)
        monitoring.event("run_set_aside", logging.ERROR, run=self.name, error=reason)

    def _refresh_summary(self, host: RunHost) -> None:
        state = host.state
        self.summary = RunSummary(
            epoch=host.epoch,
            round=state.round,
            levels=len(state.levels),
            episodes=state.episodes,
            strategy=state.config.strategy.name,
            updates=state.config.updates,
            pending=state.pending,
            fragments=state.ledger.fragment_count,
            workers=len(host.sessions),
            starved_rounds=state.starved_rounds,
            generation=state.catalog.generation,
            metrics=state.config.metrics,
            environments=state.environments,
            steps=state.steps,
            histories=state.histories,
            lanes=state.open_lanes,
            learner_needs=state.learner_needs,
        )

    def status(self, host: RunHost, top: int) -> pb.RunStatus:
        """Return the run's status, with what only the daemon knows. Call it within `read`."""
        findings = list(self.activity.findings(host.state, self._barrier.missing(host)))
        if self.strategy_failure:
            findings.insert(0, Finding(Kind.STRATEGY_FAILED, self.strategy_failure))
        status = self.activity.annotate(status_of(host, top, findings))
        return codec.encode_status(status, host.state, self.namer)

    async def read(self, work: Callable[[RunHost], T], size: int = 0) -> T:
        """Return `work(host)`. `size` is the number of items, such as draws, that it handles."""
        transactions = self._transactions
        assert transactions is not None
        return await self._compute(lambda: work(transactions.host), size)

    async def _compute(self, work: Callable[[], T], size: int, blocks: bool = False) -> T:
        """Do `work`, in a thread if it might take long enough to hold up other runs.

        Pass `blocks` for work that is slow whatever its size, such as a write to the disk.
        """
        levels = len(self.namer.catalog.ever)
        items = max(levels, self.summary.pending, self.summary.fragments, size)
        may_block = blocks or self._has_custom_strategy
        if items < _MIN_ITEMS_FOR_THREAD and not may_block:
            return work()
        was_served = not self.set_aside
        try:
            return await asyncio.to_thread(work)
        except StorageError:
            if was_served and self.set_aside:
                monitoring.event(
                    "run_set_aside", logging.ERROR, run=self.name, error=self.set_aside
                )
                self.check_served()
            raise

    async def change(self, commands: Sequence[Command[T]]) -> list[T]:
        """Apply and journal the commands in one transaction, and return their results."""
        size = sum(command.size for command in commands)
        writes_to_disk = self._writer is not None
        return await self._compute(lambda: self._change(commands), size, blocks=writes_to_disk)

    async def end_round(self, command: Advance | Recount) -> Advanced:
        round_before = self.summary.round
        [ended] = await self.change([command])
        if self.summary.round != round_before:
            self.round_ended.set()
            self.round_ended = asyncio.Event()
            self.activity.round_ended()
            self.log_warnings(ended.warnings)
            monitoring.event("round_advanced", logging.DEBUG, run=self.name, round=ended.round)
        return ended

    async def arrive(self, arrival: Arrival) -> Advanced | Missing:
        """Note that a worker has finished a round, and end the round if all workers now have."""
        answer = await self.read(lambda host: self._barrier.arrive(host, arrival))
        self.activity.heard(arrival.worker)
        if isinstance(answer, Missing):
            self.activity.worker_waits()
        if isinstance(answer, Advance):
            return await self.end_round(answer)
        return answer

    def encode_round(self, ended: Advanced, episodes: bool) -> pb.AdvanceRoundResponse:
        return codec.encode_round(ended, self.summary.generation, self.summary.metrics, episodes)

    def _change(self, commands: Sequence[Command[T]]) -> list[T]:
        assert self._transactions is not None
        host = self._transactions.host
        revision = host.state.revision

        def journal(commands: Sequence[Command[object]]) -> None:
            self._reserve_for_custom_state(host)
            self._append([Entry(command.kind, command.payload()) for command in commands])

        try:
            results = self._transactions.transact(commands, journal)
        except OutgrownError as error:
            self._set_aside_outgrown(str(error))
            raise LimitError(f"run {self.name!r} was set aside: {error}") from None
        except Exception as error:
            if isinstance(error, ConfigError | DaemonError):
                self.strategy_failure = f"its last change failed, and was undone: {error}"
                monitoring.event("strategy_failed", logging.ERROR, run=self.name, error=str(error))
            raise
        if host.state.revision != revision:
            self.strategy_failure = None
        self._refresh_summary(host)
        max_bytes = max(JOURNAL_BYTES, _JOURNAL_BYTES_PER_SNAPSHOT_BYTE * self.snapshot_bytes)
        journal_is_full = self.journal_entries > JOURNAL_ENTRIES or self.journal_bytes > max_bytes
        if journal_is_full and self.journal_entries >= self._retry_compaction_at:
            self.compact()
        return results

    async def reconfigure(self, command: Reconfigure) -> list[str]:
        return await self._compute(lambda: self._reconfigure(command), size=0, blocks=True)

    def _reconfigure(self, command: Reconfigure) -> list[str]:
        """Apply the command and store a snapshot, so that no journal spans two configs."""
        assert self._transactions is not None
        host = self._transactions.host
        if command.request_id in host.answered:
            return host.answered[command.request_id]
        config = command.validate(host.state)

        def store(_: Sequence[Command[object]]) -> None:
            self._initial_custom_bytes = host.state.custom_bytes
            self._reserve_for_custom_state(host)
            self._store(host)

        try:
            # At worst, the new config retires every level that the run ever had.
            self.reserve(config, retired=len(host.state.catalog.ever))
            [warnings] = self._transactions.transact([command], store)
        finally:
            self._reserve_for_current_config(self._transactions.host)
        self.strategy_failure = None
        self._refresh_config(host)
        return warnings

    def _append(self, entries: list[Entry]) -> None:
        if self._writer:
            statements = [
                database.append(self.name, position, entry)
                for position, entry in enumerate(entries, start=self.journal_entries)
            ]
            self._writer.commit(statements)
            self.journal_entries += len(entries)
            self.journal_bytes += sum(len(entry.payload) for entry in entries)

    def save(self) -> None:
        """Replace what is stored of the run with a new snapshot. This blocks."""
        if self._transactions:
            self._store(self._transactions.host)

    def _store(self, host: RunHost) -> None:
        if self._writer:
            with self._save_or_load_lock():
                statements, size = database.save(host)
                self._writer.commit(statements)
            self.snapshot_bytes = size
            self.journal_bytes = 0
            self.journal_entries = 0
            self._retry_compaction_at = 0

    def compact(self) -> None:
        """Replace the journal with a new snapshot. A failure is only logged. This blocks."""
        try:
            self.save()
        except Exception as error:  # the journal still holds everything
            self._retry_compaction_at = self.journal_entries + JOURNAL_ENTRIES // 10
            monitoring.event("compaction_failed", logging.ERROR, run=self.name, error=str(error))

    async def export(self) -> bytes:
        """Return a snapshot. This needs no working strategy."""

        def snapshot(host: RunHost) -> bytes:
            with self._save_or_load_lock():
                return host.snapshot()

        def from_disk() -> bytes:
            assert self._writer is not None
            stored = self._writer.read(self.name)
            return restore.with_journal(stored.snapshot, stored.journal)

        if self.loaded:
            return await self.read(snapshot)
        return await asyncio.to_thread(from_disk)

    def log_warnings(self, warnings: list[str]) -> None:
        """Log the warnings, unless the same warnings were just logged in this round."""
        if warnings and self._last_logged_warnings != (self.summary.round, warnings):
            self._last_logged_warnings = (self.summary.round, warnings)
            for warning in warnings:
                monitoring.event("run_warning", logging.WARNING, run=self.name, message=warning)
