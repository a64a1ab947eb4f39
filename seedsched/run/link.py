"""How a handle reaches its run: directly in this process, or over gRPC."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np

from seedsched.core.catalog import Catalog
from seedsched.core.curriculum import Curriculum
from seedsched.core.host import Session
from seedsched.core.log_position import LogPosition
from seedsched.core.reports import Reports
from seedsched.core.state import Advanced, Assigned
from seedsched.core.status import Status
from seedsched.core.steering_commands import Steer
from seedsched.errors import SeedschedWarning
from seedsched.run.training import Training


class Link(Protocol):
    """The methods mirror `Host`. Each worker passes the epoch in which it was opened."""

    name: str
    epoch: str
    catalog: Catalog  # it knows every level that an answer has mentioned
    training: Training
    logged: LogPosition | None  # as of the last call of `round` or `synced`
    live: bool
    in_process: bool

    def reachable(self) -> bool:
        """Whether a call would be answered now."""

    def synced(self) -> Catalog:
        """The catalog, after asking whether another handle has reconfigured the run."""

    def config(self) -> Curriculum:
        """That of `catalog`."""

    def revision(self, epoch: str, session: Session) -> int | None:
        """A number that changes whenever a draw might; None if asking would cost a call."""

    def open_worker(self, session: Session) -> tuple[int, list[int]]: ...

    def assign(
        self,
        epoch: str,
        session: Session,
        round: int,
        lanes: list[int],
        firsts: list[int],
        counts: list[int],
    ) -> Assigned: ...

    def begin(self, epoch: str, level: int, unsent: set[int]) -> None:
        """Note that an episode starts on this level; or add it to `unsent`, for the next report."""

    def report(
        self,
        epoch: str,
        session: Session | None,
        reports: Reports,
        begun: Collection[int] = (),
        idle_lanes: Collection[int] = (),
    ) -> tuple[int, list[str]]:
        """The round in which the reports were taken, and warnings. The rest is as in `Begin`."""

    def advance(self, episodes: bool, round: int | None = None) -> Advanced: ...

    def unlogged(self) -> Sequence[Advanced]: ...

    def steer(self, command: Steer) -> list[str]:
        """Returns warnings."""

    def round(self) -> int: ...

    def status(self, top: int) -> Status: ...

    def level_rows(self, retired: bool) -> Iterator[np.ndarray]: ...

    def snapshot(self) -> bytes: ...

    def restore(self, blob: bytes) -> None: ...


def warn(name: str, messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(f"run {name!r}: {message}", SeedschedWarning, stacklevel=3)
