"""One run inside the daemon: its keeper, its journal, and what is known of it without waiting."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from seedsched.core import loading
from seedsched.core.commands import Command, Entry
from seedsched.core.curriculum import Curriculum
from seedsched.core.host import Host
from seedsched.core.log_position import LogPosition
from seedsched.core.state import Builder
from seedsched.core.steering_commands import Reconfigure
from seedsched.core.strategies import Context, StrategyConfig
from seedsched.core.strategies.sampler import Sampler
from seedsched.core.transaction import Keeper
from seedsched.errors import ConfigError, DaemonError, LimitError, StorageError
from seedsched.server import logs
from seedsched.server.activity import Activity
from seedsched.server.memory import Memory, OutgrownError
from seedsched.server.strategy_process import StrategyProcess
from seedsched.storage import database
from seedsched.storage.writer import Writer
from seedsched.transport.columns import Namer

T = TypeVar("T")

# Work on fewer levels or reports than this takes less time than a hop to a thread.
SMALL = 20_000
# The journal is folded into a snapshot past either bound, or past the snapshot's own size.
JOURNAL_BYTES = 2 << 20
JOURNAL_ENTRIES = 2000
BUSY_SECONDS = 2  # in one call, after which a strategy is listed as busy
_PROCESS_BYTES = 64 << 20
_STATE_COPIES = 6  # of a user's strategy's state: both processes hold it, and send copies
_RETIRED_BYTES = 116  # that a level keeps once it has left the pools


@dataclass(frozen=True)
class Facilities:
    """What all runs of a daemon share."""

    writer: Writer | None  # None without a state folder
    memory: Memory
    strategy_timeout: float


class Glance(NamedTuple):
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
    logged: LogPosition | None = None


class Served:
    """Call the methods that reach the run's state only while holding its lock."""

    def __init__(self, name: str, facilities: Facilities) -> None:
        self.name = name
        self.glance = Glance()
        self.activity = Activity()
        self.config: Curriculum | None = None
        # Gives the config and the catalog's history as JSON, even for a run that is not loaded.
        self.described: Callable[[], tuple[dict[str, Any], dict[str, Any]]] | None = None
        self.load_failure: str | None = None
        self.strategy_failure: str | None = None  # that of the last change, which was undone
        self.snapshot_bytes = self.journal_bytes = self.entries = 0
        self._writer, self._memory = facilities.writer, facilities.memory
        self._process = StrategyProcess(facilities.strategy_timeout)
        self._keeper: Keeper | None = None
        self._custom, self._claimed = False, 0
        self._first_state_bytes = 0  # of a user's strategy, when it was opened or reconfigured
        self._next_try = 0  # after a failed compaction
        self._warned: tuple[int, list[str]] = (-1, [])

    @property
    def loaded(self) -> bool:
        return self._keeper is not None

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

    def reserve(self, config: Curriculum, saved_bytes: int = 0, old: Served | None = None) -> None:
        """Claim the run's memory before any is used. `saved_bytes` is its snapshot's payload."""
        self._custom = bool(config.strategy.custom_names())
        size = config.state_size()
        self._claimed = size.memory + (_PROCESS_BYTES if self._custom else 0)
        self._memory.claim(self, self._claimed + 2 * max(0, saved_bytes - size.saved), old)
        if old is not None and old._keeper is not None:
            old._keeper.drop_savepoint()

    def open(self, make_host: Callable[[Builder], Host]) -> None:
        """Build or load the run, after `reserve`. This blocks, so call it in a thread."""
        with self._turn():
            host = make_host(self._build)
        self._first_state_bytes = host.state.custom_bytes
        self._claim_growth(host)
        self._describe(host)
        self._keeper = Keeper(host)

    def _build(self, config: StrategyConfig, context: Context) -> Sampler:
        return (self._process.build if config.custom_names() else StrategyConfig.build)(
            config, context
        )

    def _describe(self, host: Host) -> None:
        config, catalog = host.state.config, host.state.catalog
        self.namer, self.config = Namer(catalog), config
        self.described = lambda: (config.to_dict(), catalog.history())
        self._look(host)

    def close(self, reason: str) -> None:
        self._process.stop(reason)
        self._memory.release(self)

    def _turn(self) -> contextlib.AbstractContextManager[object]:
        # A user's strategy might hang in its turn, so its claim leaves room to do without.
        return contextlib.nullcontext() if self._custom else self._memory.turn(self)

    def _claim_growth(self, host: Host) -> None:
        if self._custom:  # only it knows its size
            size = host.state.custom_bytes
            grown = _STATE_COPIES * max(0, size - self._first_state_bytes)
            self._memory.claim(self, self._claimed + _STATE_COPIES * size, grown=grown)

    def _set_aside_outgrown(self, reason: str) -> None:
        """Its strategy's process ends. The daemon keeps the last state, so it can be exported."""
        assert self._keeper is not None
        self._process.stop(reason)
        self._memory.release(self)
        with contextlib.suppress(LimitError):  # another run has just taken the room
            kept = self._claimed - _PROCESS_BYTES + self._keeper.host.state.custom_bytes
            self._memory.claim(self, kept)
        logs.event("run_set_aside", logging.ERROR, run=self.name, error=reason)

    def _look(self, host: Host) -> None:
        state = host.state
        self.glance = Glance(
            host.epoch,
            state.round,
            len(state.levels),
            state.episodes,
            state.config.strategy.name,
            state.config.updates,
            state.pending,
            state.ledger.fragment_count,
            len(host.sessions),
            state.starved_rounds,
            state.catalog.generation,
            state.config.metrics,
            state.environments,
            state.logged,
        )

    async def read(self, work: Callable[[Host], T], size: int = 0) -> T:
        """Compute something from the run. `size` is the number of items, beyond its levels."""
        keeper = self._keeper
        assert keeper is not None
        return await self._compute(lambda: work(keeper.host), size)

    async def _compute(self, work: Callable[[], T], size: int, blocks: bool = False) -> T:
        """Whatever might take long goes to a thread, so that it does not hold up other runs."""
        levels = len(self.namer.catalog.ever)
        largest = max(levels, self.glance.pending, self.glance.fragments, size)
        if largest < SMALL and not (blocks or self._custom):
            return work()
        was_served = not self.set_aside
        try:
            return await asyncio.to_thread(work)
        except StorageError:
            if was_served and self.set_aside:
                logs.event("run_set_aside", logging.ERROR, run=self.name, error=self.set_aside)
                self.check_served()
            raise

    async def change(self, commands: Sequence[Command[T]]) -> list[T]:
        size = sum(command.size for command in commands)
        return await self._compute(lambda: self._change(commands), size, self._writer is not None)

    def _change(self, commands: Sequence[Command[T]]) -> list[T]:
        assert self._keeper is not None
        host = self._keeper.host
        revision = host.state.revision

        def journal(commands: Sequence[Command[object]]) -> None:
            self._claim_growth(host)
            self._append([Entry(command.kind, command.payload()) for command in commands])

        try:
            results = self._keeper.transact(commands, journal)
        except OutgrownError as error:
            self._set_aside_outgrown(str(error))
            raise LimitError(f"run {self.name!r} was set aside: {error}") from None
        except Exception as error:
            if isinstance(error, ConfigError | DaemonError):
                self.strategy_failure = f"its last change failed, and was undone: {error}"
                logs.event("strategy_failed", logging.ERROR, run=self.name, error=str(error))
            raise
        if host.state.revision != revision:
            self.strategy_failure = None
        self._look(host)
        long = self.entries > JOURNAL_ENTRIES
        large = self.journal_bytes > max(JOURNAL_BYTES, self.snapshot_bytes)
        if (long or large) and self.entries >= self._next_try:
            self.compact()
        return results

    async def reconfigure(self, command: Reconfigure) -> list[str]:
        return await self._compute(lambda: self._reconfigure(command), 0, blocks=True)

    def _reconfigure(self, command: Reconfigure) -> list[str]:
        """A snapshot takes the journal's place, so what is stored always begins with its config."""
        assert self._keeper is not None
        host = self._keeper.host
        if command.request_id in host.answered:
            return host.answered[command.request_id]
        config, size = command.validate(host.state), len(host.state.catalog.ever)

        def store(_: Sequence[Command[object]]) -> None:
            self._first_state_bytes = host.state.custom_bytes
            self._claim_growth(host)
            self._store(host)

        try:
            self.reserve(config, config.state_size().saved + size * _RETIRED_BYTES)
            [warnings] = self._keeper.transact([command], store)
        finally:
            state = self._keeper.host.state
            retired = len(state.catalog.ever) - len(state.levels)
            self.reserve(state.config, state.config.state_size().saved + retired * _RETIRED_BYTES)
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
        if self._keeper:
            self._store(self._keeper.host)

    def _store(self, host: Host) -> None:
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
            logs.event("compaction_failed", logging.ERROR, run=self.name, error=str(error))

    async def export(self) -> bytes:
        """This needs no working strategy."""

        def snapshot(host: Host) -> bytes:
            with self._turn():
                return host.snapshot()

        def from_disk() -> bytes:
            assert self._writer is not None
            stored = self._writer.read(self.name)
            return loading.with_journal(stored.snapshot, stored.journal)

        return await (self.read(snapshot) if self.loaded else asyncio.to_thread(from_disk))

    def log_warnings(self, warnings: list[str]) -> None:
        if warnings and self._warned != (self.glance.round, warnings):
            self._warned = (self.glance.round, warnings)
            for warning in warnings:
                logs.event("run_warning", logging.WARNING, run=self.name, message=warning)
