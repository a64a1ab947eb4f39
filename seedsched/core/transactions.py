"""Applies every change to a run whole or not at all, in process and in the daemon alike."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import TypeVar

from seedsched.core.commands import Command
from seedsched.core.run_host import RunHost

T = TypeVar("T")
Journal = Callable[[Sequence[Command[object]]], None]

# Work is counted in reports. A new savepoint is taken when redoing the commands since the last
# savepoint would cost more than each of: `_MOST_WORK`, half the levels, and the pending reports.
_MOST_WORK = 1 << 16
_WORK_PER_COMMAND = 32


class _Savepoint:
    """A copy of a run, and the commands that have succeeded since it was made.

    Copying the run before each command would make an episode cost O(levels). Commands are
    deterministic, so the same state can instead be rebuilt on the rare failure.
    """

    def __init__(self, host: RunHost) -> None:
        self._host = host.copy_without_strategy()
        self._strategy_state = copy.deepcopy(host.state.strategy.state_dict())
        self._commands: list[Command[object]] = []
        self._work_left = max(_MOST_WORK, len(host.state.levels) // 2, host.state.pending)

    @property
    def stale(self) -> bool:
        return self._work_left < 0

    def add(self, commands: Sequence[Command[object]]) -> None:
        self._commands.extend(commands)
        for command in commands:
            self._work_left -= _WORK_PER_COMMAND + command.size

    def rebuild(self) -> RunHost:
        host = self._host.copy_without_strategy()
        host.state.start_strategy(copy.deepcopy(self._strategy_state))
        for command in self._commands:
            command.apply(host)
        return host


class Transactions:
    """Owns a run, and lets it change only through `transact`. Not thread-safe."""

    def __init__(self, host: RunHost) -> None:
        self._host: RunHost | None = host  # None during a change, and after a failed change
        self._savepoint: _Savepoint | None = None
        self._snapshot: bytes | None = None

    @property
    def host(self) -> RunHost:
        """The run as the last successful transaction left it. Read it, but do not change it."""
        if self._host is None:
            assert self._savepoint is not None
            self._host = self._savepoint.rebuild()
            self.drop_savepoint()  # so that another failure does not redo the same commands
        return self._host

    def transact(self, commands: Sequence[Command[T]], journal: Journal | None = None) -> list[T]:
        """Validate and apply the commands, and return their results.

        `journal` is called last, to store them. If anything raises, be it a check, a strategy,
        the journal or Ctrl-C, the run stays as it was before the call.
        """
        self._snapshot = None
        host = self.host
        reports_ahead = 0
        for command in commands:
            command.check(host, reports_ahead)
            reports_ahead += command.size
        if self._savepoint is None or self._savepoint.stale:
            self.drop_savepoint()
            self._savepoint = _Savepoint(host)

        old_revision = host.state.revision
        old_catalog = host.state.catalog
        new_savepoint = None
        self._host = None  # rebuilt from the savepoint if anything below raises
        results = [command.apply(host) for command in commands]
        reconfigured = host.state.catalog is not old_catalog
        custom_strategy_changed = host.state.custom and host.state.revision != old_revision
        if reconfigured or custom_strategy_changed:
            host.state.check_strategy()
            # A rebuild must not have to run a user's `update` again: it may be what just failed.
            new_savepoint = _Savepoint(host)
        if journal is not None:
            journal(commands)

        if new_savepoint is None:
            self._savepoint.add(commands)
        else:
            self._savepoint = new_savepoint
        self._host = host
        return results

    def snapshot(self) -> bytes:
        """Return the run's snapshot. It is cached, because each environment may ask for it."""
        if self._snapshot is None:
            self._snapshot = self.host.snapshot()
        return self._snapshot

    def drop_savepoint(self) -> None:
        """Free the savepoint's memory until the next transaction."""
        if self._host is not None:
            self._savepoint = None
