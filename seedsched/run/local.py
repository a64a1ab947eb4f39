"""`Scheduler`: a run in this process."""

from __future__ import annotations

import contextlib
import os
import secrets
import threading
from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np

from seedsched.config.curriculum import Config, ConfigLike
from seedsched.core.curriculum import Curriculum
from seedsched.core.host import Host, Session, Status
from seedsched.core.reports import Reports
from seedsched.core.scheduler import Advanced, Assigned, RunState
from seedsched.errors import InvalidArgumentError
from seedsched.run.handle import Run

_PAGE = 1 << 16
_ONE_PROCESS = (
    "an in-process Scheduler and its workers cannot be used in another process, where reports "
    "would be lost; use seedsched.serve() and Client.open_run()"
)


class Scheduler(Run):
    """A run with no daemon. It has the same methods, and gives the same levels."""

    def __init__(self, config: ConfigLike) -> None:
        super().__init__(LocalLink(RunState(Config.of(config))))

    @classmethod
    def restore(cls, blob: bytes) -> Scheduler:
        """A new scheduler from the bytes of `snapshot()`."""
        scheduler = cls.__new__(cls)
        Run.__init__(scheduler, LocalLink(RunState.restore(blob)))
        return scheduler

    def __reduce__(self) -> Any:
        return type(self).restore, (self.snapshot(),)


def _refuse_to_send(scheduler: Scheduler) -> Any:
    raise InvalidArgumentError(_ONE_PROCESS)


# A pickle of a scheduler is a copy, which is what a checkpoint wants and a child process does not.
ForkingPickler.register(Scheduler, _refuse_to_send)


class LocalLink:
    name = "local"

    def __init__(self, state: RunState) -> None:
        self._lock = threading.Lock()
        self._process = os.getpid()
        self._adopt(state)

    def _adopt(self, state: RunState) -> None:
        self.epoch = secrets.token_hex(16)
        self.levels, self.live = state.levels, state.live
        self._host = Host(self.name, state, self.epoch)

    def __reduce__(self) -> Any:
        raise InvalidArgumentError(_ONE_PROCESS)

    def _held(self) -> contextlib.AbstractContextManager[Any]:
        if os.getpid() != self._process:
            raise InvalidArgumentError(_ONE_PROCESS)
        return self._lock

    def config(self) -> Curriculum:
        return self._host.state.config

    def revision(self, epoch: str, session: Session) -> int:
        with self._held():
            self._host.check_epoch(epoch)
            self._host.check_session(session.worker, session.token)
            return self._host.state.revision

    def open_worker(self, session: Session) -> tuple[int, list[int]]:
        with self._held():
            self._host.check_open(session)
            return self._host.open_worker(session)

    def assign(
        self,
        epoch: str,
        session: Session,
        round: int,
        lanes: list[int],
        firsts: list[int],
        counts: list[int],
    ) -> Assigned:
        with self._held():
            self._host.check_epoch(epoch)
            self._host.check_session(session.worker, session.token)
            return self._host.assign(session, round, *np.array([lanes, firsts, counts], np.int64))

    def report(
        self, epoch: str, session: Session | None, reports: Reports
    ) -> tuple[int, list[str]]:
        with self._held():
            self._host.check_epoch(epoch)
            worker, token = (session.worker, session.token) if session else (0, "")
            self._host.check_reports(worker, token, reports)
            return self._host.state.round, self._host.state.accept(reports)

    def advance(self, episodes: bool) -> Advanced:
        with self._held():
            return self._host.state.advance()

    def round(self) -> int:
        return self._host.state.round

    def status(self, top: int) -> Status:
        with self._held():
            return self._host.status(top)

    def level_rows(self) -> Iterator[np.ndarray]:
        for start in range(0, len(self.levels), _PAGE):
            with self._held():
                page = self._host.state.level_rows(
                    np.arange(start, min(start + _PAGE, len(self.levels)))
                )
            yield page

    def snapshot(self) -> bytes:
        with self._held():
            return self._host.state.snapshot()

    def restore(self, blob: bytes) -> None:
        state = RunState.restore(blob)
        with self._held():
            self._adopt(state)
