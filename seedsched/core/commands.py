"""The commands that change a run. `transactions.Transactions` applies them."""

from __future__ import annotations

import json
import struct
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import numpy as np

from seedsched.core import snapshot, tickets
from seedsched.core.config import Curriculum
from seedsched.core.environment import EnvironmentSpec
from seedsched.core.reconfigure import reconfigure, revised_config
from seedsched.core.reports import (
    FRAGMENT,
    OUTCOME,
    Reports,
    from_bytes,
    metric_count,
    to_bytes,
    with_metrics,
)
from seedsched.core.run_host import RunHost, Session
from seedsched.core.run_state import Advanced, Assigned, RunState, checked_environments
from seedsched.core.steering import Steering
from seedsched.core.strategies import no_levels
from seedsched.errors import InvalidArgumentError

Result_co = TypeVar("Result_co", covariant=True)
_COUNT = struct.Struct("<II")  # of outcomes, and of their metrics


class Command(Protocol[Result_co]):
    kind: ClassVar[str]  # its name in a journal

    @property
    def size(self) -> int:
        """The number of reports that it carries."""

    def check(self, host: RunHost, ahead: int) -> None:
        """Raise if it must be refused, given that `ahead` reports go first. Change nothing."""

    def apply(self, host: RunHost) -> Result_co:
        """Make the change. Given equal hosts, this must always do the same."""

    def payload(self) -> bytes:
        """Return all that `apply` needs, for a journal."""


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

    def check(self, host: RunHost, ahead: int) -> None:
        host.check_open(self.session)

    def apply(self, host: RunHost) -> Opened:
        return Opened(*host.open_worker(self.session))

    def payload(self) -> bytes:
        return json.dumps(self.session).encode()


@dataclass(frozen=True)
class Begin:
    """Counts levels toward the budget before any report of them has come."""

    worker: int
    begun: np.ndarray = field(default_factory=no_levels)  # started; journals store this name
    reserved: np.ndarray = field(default_factory=no_levels)  # fetched ahead,
    reserved_lanes: np.ndarray = field(default_factory=no_levels)  # each for this lane
    idle_lanes: np.ndarray = field(default_factory=no_levels)  # which give up what they reserved
    kind: ClassVar[str] = "begin"
    size: ClassVar[int] = 0

    @classmethod
    def of_draws(cls, host: RunHost, worker: int, got: Assigned, ahead: bool) -> Begin | None:
        """Return the command that counts the new levels among these draws; None if none is new.

        Draws that are fetched `ahead` may never be played, so they are only reserved.
        """
        new = np.flatnonzero(~host.state.budget.started[got.levels])
        if not len(new):
            return None
        if not ahead:
            return cls(worker, got.levels[new])
        return cls(worker, reserved=got.levels[new], reserved_lanes=tickets.lane(got.tickets[new]))

    def check(self, host: RunHost, ahead: int) -> None:
        """Accept it: a level that was played counts, whoever says so."""

    def apply(self, host: RunHost) -> None:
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
    session_id: str = ""  # empty for a learner, which has no worker and sends only fragments
    kind: ClassVar[str] = "report"

    @property
    def size(self) -> int:
        return len(self.reports)

    def check(self, host: RunHost, ahead: int) -> None:
        if self.epoch:
            host.check_epoch(self.epoch)
        if self.session_id or len(self.reports.outcomes):
            host.check_session(self.worker, self.session_id)
        host.state.check(self.reports, ahead)

    def apply(self, host: RunHost) -> Accepted:
        return Accepted(host.state.round, host.state.accept(self.reports) if self.size else [])

    def payload(self) -> bytes:
        outcomes, fragments = self.reports.outcomes, self.reports.fragments
        counts = _COUNT.pack(len(outcomes), metric_count(outcomes))
        return counts + outcomes.tobytes() + fragments.tobytes()


@dataclass(frozen=True)
class Advance:
    request_id: str = ""  # a retry repeats it, and then advances no further
    steps: int | None = None
    kind: ClassVar[str] = "round"
    size: ClassVar[int] = 0

    def check(self, host: RunHost, ahead: int) -> None:
        """Accept it: a round may always end."""

    def apply(self, host: RunHost) -> Advanced:
        return host.advance(self.request_id, self.steps)

    def payload(self) -> bytes:
        return json.dumps(vars(self)).encode()


@dataclass(frozen=True)
class Recount:
    """Corrects a round's steps, where the caller who ended it did not know them."""

    iteration: int
    steps: int
    history: str = ""  # in place of the run's; only a migrated journal has one
    kind: ClassVar[str] = "recount"
    size: ClassVar[int] = 0

    def check(self, host: RunHost, ahead: int) -> None:
        """Accept it: one that comes too late changes nothing."""

    def apply(self, host: RunHost) -> Advanced:
        if self.iteration == host.state.round:
            host.recount(self.steps)
        if self.history:
            host.state.histories = (self.history,)
        return host.ended(self.iteration - 1)

    def payload(self) -> bytes:
        return json.dumps(vars(self)).encode()


class Steps(NamedTuple):
    """What a caller who ends a round knows of the environment steps so far."""

    total: int | None = None
    lanes: int = 0  # on which they were counted; 0 if they are known to be those of all lanes


def command_to_end(
    host: RunHost, round: int | None, steps: Steps, request_id: str = ""
) -> Advance | Recount | None:
    """Return the command that ends `round`, or the current one; None if nothing is left to do."""
    state = host.state
    total = None if 0 < steps.lanes < state.open_lanes else steps.total
    if round is None or not host.has_ended(round):
        missed_some = steps.lanes and total is not None and total < state.steps
        return Advance(request_id, None if missed_some else total)
    if total is None or round + 1 < state.round:
        return None
    return None if total == state.steps and host.ended(round).exact else Recount(round + 1, total)


class Entry(NamedTuple):
    """A command as a journal stores it."""

    kind: str
    payload: bytes

    def command(self) -> OpenWorker | Advance | Recount | Begin | Report | Steer:
        kind, payload = self
        if kind in JOURNALED:
            return JOURNALED[kind].from_payload(payload)
        if kind == OpenWorker.kind:
            return OpenWorker(Session(*json.loads(payload)))
        if kind == Advance.kind:
            return Advance(**json.loads(payload))
        if kind == Recount.kind:
            return Recount(**json.loads(payload))
        if kind == Begin.kind:
            return Begin(**snapshot.decode(payload))
        if kind != Report.kind:
            raise ValueError(f"the journal has an entry of the unknown kind {kind!r:.40}")
        count, metrics = _COUNT.unpack_from(self.payload)
        outcomes = np.frombuffer(self.payload, with_metrics(OUTCOME, metrics), count, _COUNT.size)
        fragments = np.frombuffer(self.payload, FRAGMENT, offset=_COUNT.size + outcomes.nbytes)
        return Report(Reports(outcomes, fragments))


@dataclass(frozen=True)
class Steer(ABC):
    """Levels are given by their ids, which a `reconfigure` in between does not change."""

    kind: ClassVar[str]
    request_id: str = field(default="", kw_only=True)  # a retry repeats it

    @property
    def size(self) -> int:
        return sum(len(value) for value in vars(self).values() if isinstance(value, np.ndarray))

    def check(self, host: RunHost, ahead: int) -> None:
        if self.request_id not in host.answered:
            self.validate(host.state)

    def apply(self, host: RunHost) -> list[str]:
        if self.request_id in host.answered:
            return host.answered[self.request_id]
        return host.answer(self.request_id, self.change(host) or [])

    @abstractmethod
    def validate(self, state: RunState) -> object:
        """Raise if the command must be refused."""

    @abstractmethod
    def change(self, host: RunHost) -> list[str] | None: ...

    def payload(self) -> bytes:
        return snapshot.encode(vars(self))

    @classmethod
    def from_payload(cls, payload: bytes) -> Steer:
        return cls(**snapshot.decode(payload))


@dataclass(frozen=True)
class Pin(Steer):
    worker: int
    lane: int  # or `steering.ALL_LANES`
    levels: np.ndarray  # none lift the pin
    kind: ClassVar[str] = "pin"

    def validate(self, state: RunState) -> Steering:
        indices = state.catalog.checked_indices(self.levels)
        return state.steering.with_pin(self.worker, self.lane, indices)

    def change(self, host: RunHost) -> list[str]:
        host.state.steer(self.validate(host.state))
        session = host.sessions.get(self.worker)
        if session and self.lane >= session.lanes and len(self.levels):
            return [f"worker {self.worker} has no lane {self.lane}, so that pin has no effect"]
        return []


@dataclass(frozen=True)
class SetWeights(Steer):
    levels: np.ndarray  # none hand back to the strategy
    weights: np.ndarray
    kind: ClassVar[str] = "weights"

    def validate(self, state: RunState) -> Steering:
        return state.steering.with_weights(state.catalog.checked_indices(self.levels), self.weights)

    def change(self, host: RunHost) -> None:
        host.state.steer(self.validate(host.state))


@dataclass(frozen=True)
class Probe(Steer):
    outcomes: np.ndarray  # whose tickets are 0
    kind: ClassVar[str] = "probe"

    def validate(self, state: RunState) -> None:
        state.catalog.checked_indices(self.outcomes["level"])
        if (self.outcomes["length"] < 0).any():
            raise InvalidArgumentError("the probes were refused: a length is negative")
        state.check(Reports(self.outcomes), tickets_count=False)

    def change(self, host: RunHost) -> None:
        self.validate(host.state)  # a journal may have come in a snapshot
        host.state.accept_probes(self.outcomes)

    def payload(self) -> bytes:
        records = {"outcomes": to_bytes(self.outcomes), "metrics": metric_count(self.outcomes)}
        return snapshot.encode(vars(self) | records)

    @classmethod
    def from_payload(cls, payload: bytes) -> Probe:
        saved = snapshot.decode(payload)
        outcomes = from_bytes(saved["outcomes"], with_metrics(OUTCOME, saved["metrics"]))
        return cls(outcomes, request_id=saved["request_id"])


@dataclass(frozen=True)
class DescribeEnvironment(Steer):
    description: str  # an `EnvironmentSpec`, as JSON
    kind: ClassVar[str] = "environment"

    def validate(self, state: RunState) -> tuple[str, ...]:
        """Return the run's descriptions. This one replaces any that differs in its surroundings."""
        by_build = {
            EnvironmentSpec.from_json(text).without_surroundings().to_json(): text
            for text in (*state.environments, self.description)
        }
        return checked_environments(list(by_build.values()))

    def change(self, host: RunHost) -> None:
        host.state.environments = self.validate(host.state)


@dataclass(frozen=True)
class Reconfigure(Steer):
    """Changes the config. No journal holds this: a daemon stores a whole snapshot instead."""

    changes: dict[str, Any]  # keys of the curriculum, as JSON
    kind: ClassVar[str] = "reconfigure"

    def validate(self, state: RunState) -> Curriculum:
        return revised_config(state.config, self.changes)

    def change(self, host: RunHost) -> list[str]:
        return reconfigure(host.state, self.validate(host.state), host.reserved_levels())


JOURNALED: dict[str, type[Steer]] = {
    cls.kind: cls for cls in (Pin, SetWeights, Probe, DescribeEnvironment)
}
