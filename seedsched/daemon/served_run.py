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
from seedsched.daemon.codec import Namer
from seedsched.daemon.database import Writer
from seedsched.daemon.memory import Memory, OutgrownError
from seedsched.daemon.strategy_process import StrategyProcess
from seedsched.errors import ConfigError, DaemonError, LimitError, StorageError
from seedsched.run import restore
from seedsched.run.rows import status_of
from seedsched.v1 import scheduler_pb2 as pb

T = TypeVar("T")

# Work on fewer levels or reports than this takes less time than a hop to a thread.
SMALL = 20_000
# The journal is folded into a snapshot past either bound. That of bytes grows with the snapshot,
# since writing one costs ten times as much as writing the same bytes of journal.
JOURNAL_BYTES = 2 << 20
JOURNAL_ENTRIES = 2000
BUSY_SECONDS = 2  # in one call, after which a strategy is listed as busy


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
    """A run in the daemon. Hold its lock to call the methods that reach its state."""

    def __init__(self, name: str, resources: SharedResources) -> None:
        self.name = name
        self.summary = RunSummary()
        self.activity = Activity()
        self.round_ended = asyncio.Event()  # each round has a new one
        self._barrier = Barrier()
        self.config: Curriculum | None = None
        # Gives the config and the catalog's history as JSON, even for a run that is not loaded.
        self.described: Callable[[], tuple[dict[str, Any], dict[str, Any]]] | None = None
        self.was_stored = False  # by an earlier daemon, which found room for it
        self.load_failure: str | None = None
        self.strategy_failure: str | None = None  # that of the last change, which was undone
        self.snapshot_bytes = self.journal_bytes = self.entries = 0
        self._writer, self._memory = resources.writer, resources.memory
        self._process = StrategyProcess(resources.strategy_timeout)
        self._transactions: Transactions | None = None
        self._custom = False
        self._needed = 0  # bytes, apart from the state of a user's strategy
        self._first_state_bytes = 0  # of a user's strategy, when it was opened or reconfigured
        self._next_try = 0  # after a failed compaction
        self._warned: tuple[int, list[str]] = (-1, [])

    @property
    def loaded(self) -> bool:
        return self._transactions is not None

    @property
    def set_aside(self) -> str | None:
        """Why the run is no longer served, if it is not."""
        return self.load_failure or self._process.stopped

    @property
    def busy(self) -> str | None:
        seconds = self._process.busy_seconds
        return (
            f"its strategy has not answered for {seconds:.0f} s" if seconds > BUSY_SECONDS else None
        )

    @property
    def in_strategy(self) -> bool:
        return self._process.busy_seconds > 0

    def check_served(self) -> None:
        if self.set_aside:
            raise StorageError(
                f"run {self.name!r} was set aside: {self.set_aside}. It can still be exported, "
                "replaced or deleted"
            )

    def reserve(self, config: Curriculum, retired: int = 0, old: ServedRun | None = None) -> None:
        """Claim the run's memory before any is used. It may be about to replace an `old` run."""
        self._custom = bool(config.strategy.custom_names())
        self._needed = memory.of_run(config, retired, self.was_stored)
        self._memory.claim(self, self._needed, old)
        if old is not None and old._transactions is not None:
            old._transactions.drop_savepoint()

    def reserve_to_load(self, blob: bytes, old: ServedRun | None = None) -> None:
        """Claim what it takes to read a snapshot that a client has sent."""
        self._memory.claim(self, memory.of_reading(blob), old)

    def open(self, make_host: Callable[[Builder], RunHost]) -> None:
        """Build or load the run, after `reserve`. This blocks, so call it in a thread."""
        with self._turn():
            host = make_host(self._build)
        self._first_state_bytes = host.state.custom_bytes
        if host.state.catalog.renumbered:
            self._reserve_as_it_is(host)
        self._claim_growth(host)
        self._describe(host)
        self._transactions = Transactions(host)

    def _reserve_as_it_is(self, host: RunHost) -> None:
        catalog = host.state.catalog
        self.reserve(host.state.config, len(catalog.ever) - len(catalog.current))

    def _build(self, config: StrategyConfig, context: Context) -> Sampler:
        return (self._process.build if config.custom_names() else StrategyConfig.build)(
            config, context
        )

    def _describe(self, host: RunHost) -> None:
        config, catalog = host.state.config, host.state.catalog
        self.namer, self.config = Namer(catalog), config
        self.described = lambda: (config.to_dict(), catalog.history())
        self._summarize(host)

    def close(self, reason: str) -> None:
        self._process.stop(reason)
        self._memory.release(self)

    def _turn(self) -> contextlib.AbstractContextManager[object]:
        # A user's strategy might hang in its turn, so its claim leaves room to do without.
        return contextlib.nullcontext() if self._custom else self._memory.turn(self)

    def _claim_growth(self, host: RunHost) -> None:
        if self._custom:  # only it knows its size
            size = host.state.custom_bytes
            grown = memory.of_own_state(max(0, size - self._first_state_bytes))
            self._memory.claim(self, self._needed + memory.of_own_state(size), grown=grown)

    def _set_aside_outgrown(self, reason: str) -> None:
        """End the strategy's process, and keep the last state, so that it can be exported."""
        assert self._transactions is not None
        self._process.stop(reason)
        self._memory.release(self)
        with contextlib.suppress(LimitError):  # another run has just taken the room
            kept = self._needed + self._transactions.host.state.custom_bytes
            self._memory.claim(self, kept)
        monitoring.event("run_set_aside", logging.ERROR, run=self.name, error=reason)

    def _summarize(self, host: RunHost) -> None:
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
        """Compute something from the run. `size` is the number of items, beyond its levels."""
        transactions = self._transactions
        assert transactions is not None
        return await self._compute(lambda: work(transactions.host), size)

    async def _compute(self, work: Callable[[], T], size: int, blocks: bool = False) -> T:
        """Do `work`, in a thread if it might take long enough to hold up other runs."""
        levels = len(self.namer.catalog.ever)
        largest = max(levels, self.summary.pending, self.summary.fragments, size)
        if largest < SMALL and not (blocks or self._custom):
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
        size = sum(command.size for command in commands)
        return await self._compute(lambda: self._change(commands), size, self._writer is not None)

    async def end_round(self, command: Advance | Recount) -> Advanced:
        before = self.summary.round
        [ended] = await self.change([command])
        if self.summary.round != before:
            self.round_ended.set()
            self.round_ended = asyncio.Event()
            self.activity.round_ended()
            self.log_warnings(ended.warnings)
            monitoring.event("round_advanced", logging.DEBUG, run=self.name, round=ended.round)
        return ended

    async def arrive(self, arrival: Arrival) -> Advanced | Missing:
        """Note that a worker has finished a round, and end the round if that was the last."""
        answer = await self.read(lambda host: self._barrier.arrive(host, arrival))
        self.activity.heard(arrival.worker)
        if isinstance(answer, Missing):
            self.activity.waits()
        return await self.end_round(answer) if isinstance(answer, Advance) else answer

    def encode_round(self, ended: Advanced, episodes: bool) -> pb.AdvanceRoundResponse:
        return codec.encode_round(ended, self.summary.generation, self.summary.metrics, episodes)

    def _change(self, commands: Sequence[Command[T]]) -> list[T]:
        assert self._transactions is not None
        host = self._transactions.host
        revision = host.state.revision

        def journal(commands: Sequence[Command[object]]) -> None:
            self._claim_growth(host)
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
        self._summarize(host)
        long = self.entries > JOURNAL_ENTRIES
        large = self.journal_bytes > max(JOURNAL_BYTES, 4 * self.snapshot_bytes)
        if (long or large) and self.entries >= self._next_try:
            self.compact()
        return results

    async def reconfigure(self, command: Reconfigure) -> list[str]:
        return await self._compute(lambda: self._reconfigure(command), 0, blocks=True)

    def _reconfigure(self, command: Reconfigure) -> list[str]:
        """Apply it, and store a snapshot, so that a journal always follows its own config."""
        assert self._transactions is not None
        host = self._transactions.host
        if command.request_id in host.answered:
            return host.answered[command.request_id]
        config = command.validate(host.state)

        def store(_: Sequence[Command[object]]) -> None:
            self._first_state_bytes = host.state.custom_bytes
            self._claim_growth(host)
            self._store(host)

        try:
            self.reserve(config, retired=len(host.state.catalog.ever))  # at the most
            [warnings] = self._transactions.transact([command], store)
        finally:
            self._reserve_as_it_is(self._transactions.host)
        self.strategy_failure = None
        self._describe(host)
        return warnings

    def _append(self, entries: list[Entry]) -> None:
        if self._writer:
            numbered = enumerate(entries, self.entries)
            self._writer.commit([database.append(self.name, n, entry) for n, entry in numbered])
            self.entries += len(entries)
            self.journal_bytes += sum(len(entry.payload) for entry in entries)

    def save(self) -> None:
        """Replace what is stored of the run with a new snapshot. This blocks."""
        if self._transactions:
            self._store(self._transactions.host)

    def _store(self, host: RunHost) -> None:
        if self._writer:
            with self._turn():
                statements, size = database.save(host)
                self._writer.commit(statements)
            self.snapshot_bytes, self.journal_bytes, self.entries = size, 0, 0
            self._next_try = 0

    def compact(self) -> None:
        try:
            self.save()
        except Exception as error:  # the journal still holds everything
            self._next_try = self.entries + JOURNAL_ENTRIES // 10
            monitoring.event("compaction_failed", logging.ERROR, run=self.name, error=str(error))

    async def export(self) -> bytes:
        """Return a snapshot. This needs no working strategy."""

        def snapshot(host: RunHost) -> bytes:
            with self._turn():
                return host.snapshot()

        def from_disk() -> bytes:
            assert self._writer is not None
            stored = self._writer.read(self.name)
            return restore.with_journal(stored.snapshot, stored.journal)

        return await (self.read(snapshot) if self.loaded else asyncio.to_thread(from_disk))

    def log_warnings(self, warnings: list[str]) -> None:
        if warnings and self._warned != (self.summary.round, warnings):
            self._warned = (self.summary.round, warnings)
            for warning in warnings:
                monitoring.event("run_warning", logging.WARNING, run=self.name, message=warning)
