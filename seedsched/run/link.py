"""How a handle reaches its run: directly in this process, or over gRPC."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np

from seedsched.core.curriculum import Curriculum
from seedsched.core.host import Session, Status
from seedsched.core.levels import LevelSet
from seedsched.core.reports import Reports
from seedsched.core.state import Advanced, Assigned
from seedsched.errors import SeedschedWarning


class Link(Protocol):
    """The methods mirror `Host`. Each worker passes the epoch in which it was opened."""

    name: str
    epoch: str
    levels: LevelSet
    live: bool

    def config(self) -> Curriculum: ...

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

    def report(
        self, epoch: str, session: Session | None, reports: Reports
    ) -> tuple[int, list[str]]:
        """The round in which the reports were taken, and warnings."""

    def advance(self, episodes: bool, round: int | None = None) -> Advanced: ...

    def round(self) -> int: ...

    def status(self, top: int) -> Status: ...

    def level_rows(self) -> Iterator[np.ndarray]: ...

    def snapshot(self) -> bytes: ...

    def restore(self, blob: bytes) -> None: ...

    def without_token(self) -> Link:
        """This link, or a copy of it, whose pickle holds no token."""


def warn(name: str, messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(f"run {name!r}: {message}", SeedschedWarning, stacklevel=3)
