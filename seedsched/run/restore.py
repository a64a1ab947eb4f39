"""Brings a run back from a snapshot, and from any journal entries that follow it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from seedsched.core import snapshot
from seedsched.core.commands import Entry, OpenWorker, Report
from seedsched.core.config import Curriculum
from seedsched.core.level_ids import Catalog
from seedsched.core.levels import LevelSet, Pool
from seedsched.core.registry import StrategyConfig
from seedsched.core.run_host import RunHost
from seedsched.core.run_state import Builder, RunState
from seedsched.errors import ConfigError, SnapshotError
from seedsched.migrations.snapshots import (
    upgrade_entry,
    upgrade_handles,
    upgrade_outline,
    upgrade_snapshot,
)


def read(blob: bytes) -> dict[str, Any]:
    """Decode a run's snapshot of any release, as today's `RunState.state_dict()`."""
    tree = snapshot.decode(blob)
    with _as_damage():
        return upgrade_snapshot(tree, snapshot.version_of(blob))


def read_outline(blob: bytes) -> dict[str, Any]:
    """Do as `read`, but leave the arrays out."""
    tree = snapshot.outline(blob)
    with _as_damage():
        return upgrade_outline(tree, snapshot.version_of(blob))


def config_of(tree: dict[str, Any]) -> Curriculum:
    """Parse a snapshot's config. If its strategy is missing, a `ConfigError` is the cause."""
    with _as_damage():
        try:
            return Curriculum(**tree["config"])
        except ConfigError as error:
            raise SnapshotError(f"the snapshot's config cannot be used here: {error}") from error


def load(
    blob: bytes,
    name: str = "",
    epoch: str = "",
    *,
    handles: dict[str, Any] | None = None,
    journal: Sequence[Entry] = (),
    build: Builder = StrategyConfig.build,
) -> RunHost:
    """Rebuild a run. A daemon also passes the `RunHost.state_dict()` and journal that it stored."""
    tree = read(blob)
    config = config_of(tree)
    with _as_damage():
        host = RunHost(name, _without_strategy(config, tree, build), epoch)
        if handles is not None:
            has_histories = bool(host.state.histories)
            host.load_state_dict(upgrade_handles(handles, host.state.steps, has_histories))
            last_round = host.ended(host.state.round - 1)
            host.state.steps = max(host.state.steps, last_round.steps)
        in_snapshot = [Entry(kind, payload.tobytes()) for kind, payload in tree["journal"]]
        entries = [Entry(*upgrade_entry(*entry)) for entry in (*in_snapshot, *journal)]
        commands = [entry.command() for entry in entries]
        for command in commands:
            if isinstance(command, Report):
                command.reports.check(len(host.state.catalog.ever), len(config.metrics))
        strategy_state = tree["strategy"]
    explain_errors = _as_strategy_fault(config) if host.state.custom else _as_damage()
    with explain_errors:
        host.state.start_strategy(strategy_state)
        for command in commands:
            command.apply(host)
        host.state.check_strategy()
    return host


def load_to_read(blob: bytes) -> RunState:
    """Return a run to look at, even if its strategy's class is missing here."""
    try:
        return load(blob).state
    except SnapshotError as error:
        tree = read(blob)
        lacks_strategy = isinstance(error.__cause__, ConfigError)
        if not lacks_strategy or tree["journal"]:  # only the strategy could replay a journal
            raise
    with _as_damage():
        config = Curriculum(**tree["config"] | {"strategy": "uniform"})
        state = _without_strategy(config, tree, StrategyConfig.build)
        state.start_strategy(None)
        saved = tree["probabilities"]
        unknown = np.full(len(state.levels), np.nan)
        state.shares = unknown if saved is None else snapshot.like(saved, unknown, "probabilities")
    state.stands_in = True
    return state


def catalog_in(blob: bytes) -> Catalog:
    """Return a saved run's levels. This needs neither its arrays nor its strategy."""
    tree = read_outline(blob)
    with _as_damage():
        levels = LevelSet([Pool(**pool) for pool in tree["config"]["levels"]])
        return Catalog.of(tree["config"], levels, tree["catalog"])


def _without_strategy(config: Curriculum, tree: dict[str, Any], build: Builder) -> RunState:
    catalog = Catalog.of(tree["config"], config.level_set(), tree["catalog"])
    state = RunState(config, build, catalog)
    state.load_state_dict(tree)
    return state


def with_journal(blob: bytes, journal: Sequence[Entry]) -> bytes:
    """Return a snapshot that also holds the journal, made without running the strategy."""
    changes = [entry for entry in journal if entry.kind != OpenWorker.kind]
    if not changes:
        return blob
    entries = [[kind, np.frombuffer(payload, np.uint8)] for kind, payload in changes]
    return snapshot.encode(read(blob) | {"journal": entries})


@contextlib.contextmanager
def _as_damage() -> Iterator[None]:
    """Report any error in this block as damage to the snapshot."""
    try:
        yield
    except (SnapshotError, MemoryError):
        raise
    except Exception as error:  # the checksum holds, but the contents could be anything
        raise snapshot.damaged(f"{type(error).__name__}: {error}") from error


class StrategyFault(SnapshotError):
    """The snapshot is whole, but a user's strategy fails on it."""


@contextlib.contextmanager
def _as_strategy_fault(config: Curriculum) -> Iterator[None]:
    """Report any error in this block as a fault of the user's strategy."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise StrategyFault(
            f"the saved run is whole, but strategy {config.strategy.name!r} fails on it "
            f"({type(error).__name__}: {error}). Fix the strategy, and load the run again"
        ) from error
