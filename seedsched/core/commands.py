"""The ways to change a run. `transaction.Keeper.transact` is what carries them out."""

from __future__ import annotations

import json
import struct
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Protocol, TypeVar

import numpy as np

from seedsched.core import snapshot, tickets
from seedsched.core.host import Host, Session
from seedsched.core.reports import FRAGMENT, OUTCOME, Reports, metric_count, with_metrics
from seedsched.core.state import Advanced, Assigned
from seedsched.core.steering_commands import JOURNALED, Steer
from seedsched.core.strategies.inputs import no_levels

Result_co = TypeVar("Result_co", covariant=True)
_COUNT = struct.Struct("<II")  # of outcomes, and of their metrics


class Command(Protocol[Result_co]):
    kind: ClassVar[str]  # its name in a journal

    @property
    def size(self) -> int:
        """The number of reports that it carries."""

    def check(self, host: Host, ahead: int) -> None:
        """Raise if it must be refused, given that `ahead` reports go first. Change nothing."""

    def apply(self, host: Host) -> Result_co:
        """Make the change. Given equal hosts, this must always do the same."""

    def payload(self) -> bytes:
        """All that `apply` needs, for a journal."""


class Opened(NamedTuple):
    round: int
    ordinals: list[int]  # the next one of each lane


class Accepted(NamedTuple):
    round: int  # the one in which the reports arrived
    warnings: list[str]


@dataclass(frozen=True)
class OpenWorker:
    session: Session
    kind: ClassVar[str] = "open"
    size: ClassVar[int] = 0

    def check(self, host: Host, ahead: int) -> None:
        host.check_open(self.session)

    def apply(self, host: Host) -> Opened:
        return Opened(*host.open_worker(self.session))

    def payload(self) -> bytes:
        return json.dumps(self.session).encode()


@dataclass(frozen=True)
class Begin:
    """Counts levels toward the budget before any report of them has come."""

    worker: int
    begun: np.ndarray = field(default_factory=no_levels)
    reserved: np.ndarray = field(default_factory=no_levels)  # fetched ahead,
    reserved_lanes: np.ndarray = field(default_factory=no_levels)  # each for this lane
    idle_lanes: np.ndarray = field(default_factory=no_levels)  # which give up what they reserved
    kind: ClassVar[str] = "begin"
    size: ClassVar[int] = 0

    @classmethod
    def of_draws(cls, host: Host, worker: int, got: Assigned, at_once: int) -> Begin | None:
        """The first `at_once` draws are played now, and the rest may be. None if none is new."""
        new = np.flatnonzero(~host.state.begun[got.levels])
        if not len(new):
            return None
        now, later = new[new < at_once], new[new >= at_once]
        return cls(worker, got.levels[now], got.levels[later], tickets.lane(got.tickets[later]))

    def check(self, host: Host, ahead: int) -> None:
        """A level that was played counts, whoever says so."""

    def apply(self, host: Host) -> None:
        host.begin(self.begun)
        host.release(self.worker, self.idle_lanes)
        host.reserve(self.worker, self.reserved_lanes, self.reserved)

    def payload(self) -> bytes:
        return snapshot.encode(vars(self))


@dataclass(frozen=True)
class Report:
    reports: Reports
    epoch: str = ""  # empty skips the check that the run was not replaced
    worker: int = 0
    token: str = ""  # empty for a learner, which has no worker and sends only fragments
    kind: ClassVar[str] = "report"

    @property
    def size(self) -> int:
        return len(self.reports)

    def check(self, host: Host, ahead: int) -> None:
        if self.epoch:
            host.check_epoch(self.epoch)
        if self.token or len(self.reports.outcomes):
            host.check_session(self.worker, self.token)
        host.state.check(self.reports, ahead)

    def apply(self, host: Host) -> Accepted:
        return Accepted(host.state.round, host.state.accept(self.reports) if self.size else [])

    def payload(self) -> bytes:
        outcomes, fragments = self.reports.outcomes, self.reports.fragments
        counts = _COUNT.pack(len(outcomes), metric_count(outcomes))
        return counts + outcomes.tobytes() + fragments.tobytes()


@dataclass(frozen=True)
class Advance:
    request_id: str = ""  # a retry repeats it, and then advances no further
    kind: ClassVar[str] = "advance"
    size: ClassVar[int] = 0

    def check(self, host: Host, ahead: int) -> None:
        """A round may always end."""

    def apply(self, host: Host) -> Advanced:
        return host.advance(self.request_id)

    def payload(self) -> bytes:
        return self.request_id.encode()


class Entry(NamedTuple):
    """A command as a journal stores it."""

    kind: str
    payload: bytes

    def command(self) -> OpenWorker | Advance | Begin | Report | Steer:
        if self.kind in JOURNALED:
            return JOURNALED[self.kind].from_payload(self.payload)
        if self.kind == OpenWorker.kind:
            return OpenWorker(Session(*json.loads(self.payload)))
        if self.kind == Advance.kind:
            return Advance(self.payload.decode())
        if self.kind == Begin.kind:
            return Begin(**snapshot.decode(self.payload))
        if self.kind != Report.kind:
            raise ValueError(f"the journal has an entry of the unknown kind {self.kind!r:.40}")
        count, metrics = _COUNT.unpack_from(self.payload)
        outcomes = np.frombuffer(self.payload, with_metrics(OUTCOME, metrics), count, _COUNT.size)
        fragments = np.frombuffer(self.payload, FRAGMENT, offset=_COUNT.size + outcomes.nbytes)
        return Report(Reports(outcomes, fragments))
