"""The commands that change a run. `transactions.Transactions` applies them.

Journals store most commands under the names of their fields, so do not rename a field.
"""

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
_REPORT_HEADER = struct.Struct("<II")  # the count of outcomes, and of metrics in each outcome


class Command(Protocol[Result_co]):
    kind: ClassVar[str]  # the command's name in a journal

    @property
    def size(self) -> int:
        """The number of reports that the command carries."""

    def check(self, host: RunHost, reports_ahead: int) -> None:
        """Raise if the command must be refused. Change nothing.

        `reports_ahead` counts the reports of the earlier commands in the same transaction.
        """

    def apply(self, host: RunHost) -> Result_co:
        """Make the change. Given equal hosts, this must always do the same."""

    def payload(self) -> bytes:
        """Return all that `apply` needs, for a journal."""


class Opened(NamedTuple):
    round: int
    ordinals: list[int]  # each lane's next ordinal


class Accepted(NamedTuple):
    round: int  # the round in which the reports arrived
    warnings: list[str]


@dataclass(frozen=True)
class OpenWorker:
    session: Session
    kind: ClassVar[str] = "open"
    size: ClassVar[int] = 0

    def check(self, host: RunHost, reports_ahead: int) -> None:
        host.check_open(self.session)

    def apply(self, host: RunHost) -> Opened:
        return Opened(*host.open_worker(self.session))

    def payload(self) -> bytes:
        return json.dumps(self.session).encode()


@dataclass(frozen=True)
class Begin:
    """Counts levels toward the budget before any report of them has come."""

    worker: int
    begun: np.ndarray = field(default_factory=no_levels)  # ids of levels whose episodes started
    reserved: np.ndarray = field(default_factory=no_levels)  # ids of levels that were fetched ahead
    reserved_lanes: np.ndarray = field(default_factory=no_levels)  # the lane of each reserved level
    idle_lanes: np.ndarray = field(default_factory=no_levels)  # lanes that free what they reserved
    kind: ClassVar[str] = "begin"
    size: ClassVar[int] = 0

    @classmethod
    def of_draws(cls, host: RunHost, worker: int, assigned: Assigned, ahead: bool) -> Begin | None:
        """Return the command that counts the new levels among these draws; None if none is new.

        Draws that are fetched `ahead` may never be played, so they are only reserved.
        """
        new = np.flatnonzero(~host.state.budget.started[assigned.levels])
        if not len(new):
            return None
        level_ids = assigned.levels[new]
        if not ahead:
            return cls(worker, begun=level_ids)
        return cls(worker, reserved=level_ids, reserved_lanes=tickets.lane(assigned.tickets[new]))

    def check(self, host: RunHost, reports_ahead: int) -> None:
        """Never refuse: a level that was played counts, whichever caller reports it."""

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

    def check(self, host: RunHost, reports_ahead: int) -> None:
        if self.epoch:
            host.check_epoch(self.epoch)
        if self.session_id or len(self.reports.outcomes):
            host.check_session(self.worker, self.session_id)
        host.state.check(self.reports, reports_ahead)

    def apply(self, host: RunHost) -> Accepted:
        round = host.state.round  # read first, because `accept` may end a live run's round
        warnings = host.state.accept(self.reports) if self.size else []
        return Accepted(round, warnings)

    def payload(self) -> bytes:
        outcomes = self.reports.outcomes
        header = _REPORT_HEADER.pack(len(outcomes), metric_count(outcomes))
        return header + outcomes.tobytes() + self.reports.fragments.tobytes()

    @classmethod
    def from_payload(cls, payload: bytes) -> Report:
        count, metrics = _REPORT_HEADER.unpack_from(payload)
        start = _REPORT_HEADER.size
        outcomes = np.frombuffer(payload, with_metrics(OUTCOME, metrics), count, offset=start)
        fragments = np.frombuffer(payload, FRAGMENT, offset=start + outcomes.nbytes)
        return cls(Reports(outcomes, fragments))


@dataclass(frozen=True)
class Advance:
    """Ends the current round."""

    request_id: str = ""  # a retry has the same id, and does not end another round
    steps: int | None = None  # the environment steps so far, if the caller knows them
    kind: ClassVar[str] = "round"
    size: ClassVar[int] = 0

    def check(self, host: RunHost, reports_ahead: int) -> None:
        """Never refuse: a round may always end."""

    def apply(self, host: RunHost) -> Advanced:
        return host.advance(self.request_id, self.steps)

    def payload(self) -> bytes:
        return json.dumps(vars(self)).encode()


@dataclass(frozen=True)
class Recount:
    """Corrects a round's steps, if the caller that ended the round did not know them."""

    iteration: int
    steps: int
    history: str = ""  # replaces the run's history hash; set only in a migrated journal
    kind: ClassVar[str] = "recount"
    size: ClassVar[int] = 0

    def check(self, host: RunHost, reports_ahead: int) -> None:
        """Never refuse: a recount that comes too late changes nothing."""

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
    lanes: int = 0  # how many lanes `total` covers; 0 if it is known to cover all the run's lanes


def command_to_end(
    host: RunHost, round: int | None, steps: Steps, request_id: str = ""
) -> Advance | Recount | None:
    """Return the command that ends `round`, or the current one; None if nothing is left to do."""
    state = host.state
    covers_only_some_lanes = 0 < steps.lanes < state.open_lanes
    total = None if covers_only_some_lanes else steps.total
    if round is None or not host.has_ended(round):
        if steps.lanes and total is not None and total < state.steps:
            total = None  # the caller has missed some steps
        return Advance(request_id, total)

    # Another caller has ended the round. Only the last round's steps can still be corrected.
    if total is None or round + 1 < state.round:
        return None
    if total == state.steps and host.ended(round).exact:
        return None
    return Recount(round + 1, total)


class Entry(NamedTuple):
    """A command as a journal stores it."""

    kind: str
    payload: bytes

    def command(self) -> OpenWorker | Advance | Recount | Begin | Report | Steer:
        kind, payload = self
        if kind in _JOURNALED_STEERING:
            return _JOURNALED_STEERING[kind].from_payload(payload)
        if kind == OpenWorker.kind:
            return OpenWorker(Session(*json.loads(payload)))
        if kind == Advance.kind:
            return Advance(**json.loads(payload))
        if kind == Recount.kind:
            return Recount(**json.loads(payload))
        if kind == Begin.kind:
            return Begin(**snapshot.decode(payload))
        if kind == Report.kind:
            return Report.from_payload(payload)
        raise ValueError(f"the journal has an entry of the unknown kind {kind!r:.40}")


@dataclass(frozen=True)
class Steer(ABC):
    """The base of the commands by which a user steers a run. A retry of one changes nothing.

    Levels are given by level id, because a `reconfigure` may change their indices meanwhile.
    """

    kind: ClassVar[str]
    request_id: str = field(default="", kw_only=True)  # a retry has the same id

    @property
    def size(self) -> int:
        return sum(len(value) for value in vars(self).values() if isinstance(value, np.ndarray))

    def check(self, host: RunHost, reports_ahead: int) -> None:
        if self.request_id not in host.answered:
            self.validate(host.state)

    def apply(self, host: RunHost) -> list[str]:
        if self.request_id in host.answered:
            return host.answered[self.request_id]
        warnings = self.change(host) or []
        return host.answer(self.request_id, warnings)

    @abstractmethod
    def validate(self, state: RunState) -> object:
        """Raise if the command must be refused."""

    @abstractmethod
    def change(self, host: RunHost) -> list[str] | None:
        """Make the change, and return any warnings."""

    def payload(self) -> bytes:
        return snapshot.encode(vars(self))

    @classmethod
    def from_payload(cls, payload: bytes) -> Steer:
        return cls(**snapshot.decode(payload))


@dataclass(frozen=True)
class Pin(Steer):
    worker: int
    lane: int  # or `steering.ALL_LANES`
    levels: np.ndarray  # an empty array lifts the pin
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
    levels: np.ndarray  # an empty array hands the choice back to the strategy
    weights: np.ndarray
    kind: ClassVar[str] = "weights"

    def validate(self, state: RunState) -> Steering:
        indices = state.catalog.checked_indices(self.levels)
        return state.steering.with_weights(indices, self.weights)

    def change(self, host: RunHost) -> None:
        host.state.steer(self.validate(host.state))


@dataclass(frozen=True)
class Probe(Steer):
    outcomes: np.ndarray  # a probe has no ticket, so that field is 0
    kind: ClassVar[str] = "probe"

    def validate(self, state: RunState) -> None:
        state.catalog.checked_indices(self.outcomes["level"])
        if (self.outcomes["length"] < 0).any():
            raise InvalidArgumentError("the probes were refused: a length is negative")
        state.check(Reports(self.outcomes), check_tickets=False)

    def change(self, host: RunHost) -> None:
        self.validate(host.state)  # the journal inside an imported snapshot cannot be trusted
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
        """Return the run's descriptions, with the new description added.

        It replaces an older description that differs only in its surroundings.
        """
        by_build = {
            EnvironmentSpec.from_json(text).without_surroundings().to_json(): text
            for text in (*state.environments, self.description)
        }
        return checked_environments(list(by_build.values()))

    def change(self, host: RunHost) -> None:
        host.state.environments = self.validate(host.state)


@dataclass(frozen=True)
class Reconfigure(Steer):
    """Changes the config. It is never journaled: a daemon stores a whole snapshot instead."""

    changes: dict[str, Any]  # keys of the curriculum, as JSON
    kind: ClassVar[str] = "reconfigure"

    def validate(self, state: RunState) -> Curriculum:
        return revised_config(state.config, self.changes)

    def change(self, host: RunHost) -> list[str]:
        return reconfigure(host.state, self.validate(host.state), host.reserved_levels())


_JOURNALED_STEERING: dict[str, type[Steer]] = {
    cls.kind: cls for cls in (Pin, SetWeights, Probe, DescribeEnvironment)
}
