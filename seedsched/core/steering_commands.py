"""The commands by which users steer a run. Each returns warnings, and applies once."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from seedsched.core import snapshot, stored, succession
from seedsched.core.curriculum import Curriculum
from seedsched.core.host import Host
from seedsched.core.log_position import LogPosition
from seedsched.core.reports import (
    OUTCOME,
    Reports,
    from_bytes,
    metric_count,
    to_bytes,
    with_metrics,
)
from seedsched.core.state import RunState
from seedsched.core.steering import Steering
from seedsched.errors import InvalidArgumentError


@dataclass(frozen=True)
class Steer(ABC):
    """Levels are numbers in the catalog, which a `reconfigure` in between does not change."""

    kind: ClassVar[str]
    request_id: str = field(default="", kw_only=True)  # a retry repeats it

    @property
    def size(self) -> int:
        return sum(len(value) for value in vars(self).values() if isinstance(value, np.ndarray))

    def check(self, host: Host, ahead: int) -> None:
        if self.request_id not in host.answered:
            self.validate(host.state)

    def apply(self, host: Host) -> list[str]:
        if self.request_id in host.answered:
            return host.answered[self.request_id]
        return host.answer(self.request_id, self.change(host) or [])

    @abstractmethod
    def validate(self, state: RunState) -> object:
        """Raise if the command must be refused."""

    @abstractmethod
    def change(self, host: Host) -> list[str] | None: ...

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
        places = state.catalog.checked_places(self.levels)
        return state.steering.with_pin(self.worker, self.lane, places)

    def change(self, host: Host) -> list[str]:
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
        return state.steering.with_weights(state.catalog.checked_places(self.levels), self.weights)

    def change(self, host: Host) -> None:
        host.state.steer(self.validate(host.state))


@dataclass(frozen=True)
class Probe(Steer):
    outcomes: np.ndarray  # whose tickets are 0
    kind: ClassVar[str] = "probe"

    def validate(self, state: RunState) -> None:
        state.catalog.checked_places(self.outcomes["level"])
        if (self.outcomes["length"] < 0).any():
            raise InvalidArgumentError("the probes were refused: a length is negative")
        state.check(Reports(self.outcomes), tickets_count=False)

    def change(self, host: Host) -> None:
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
        return stored.checked_environments([*state.environments, self.description])

    def change(self, host: Host) -> None:
        host.state.environments = self.validate(host.state)


@dataclass(frozen=True)
class MoveLog(Steer):
    position: str  # a `LogPosition`, as JSON
    kind: ClassVar[str] = "log"

    def validate(self, state: RunState) -> LogPosition:
        position = LogPosition.from_json(self.position)
        if position.iteration > state.round:
            raise InvalidArgumentError(f"only {state.round} rounds can have been logged")
        return position

    def change(self, host: Host) -> None:
        host.move_log(self.validate(host.state))


@dataclass(frozen=True)
class Reconfigure(Steer):
    """No journal holds this: a daemon stores a whole snapshot in its place."""

    changes: dict[str, Any]  # keys of the curriculum, as JSON
    kind: ClassVar[str] = "reconfigure"

    def validate(self, state: RunState) -> Curriculum:
        return succession.revised(state.config, self.changes)

    def change(self, host: Host) -> list[str]:
        return succession.reconfigure(host.state, self.validate(host.state), host.reserved_levels())


JOURNALED: dict[str, type[Steer]] = {
    cls.kind: cls for cls in (Pin, SetWeights, Probe, DescribeEnvironment, MoveLog)
}
