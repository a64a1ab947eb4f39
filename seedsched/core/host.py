"""A run with its handles: who may call, and which calls were already answered.

The daemon and the in-process scheduler both go through this class. What it adds to `RunState`
outlives a daemon restart, but is never part of a snapshot.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from seedsched.core import health, limits
from seedsched.core.reports import OUTCOME, Reports, from_bytes, to_bytes
from seedsched.core.scheduler import Advanced, Assigned, RunState
from seedsched.errors import FencedError, InvalidArgumentError, LimitError

_FENCED_KEPT = 8
_ADVANCES_KEPT = 64


class Session(NamedTuple):
    """One opening of a worker number. The caller picks the token, so a retry repeats it."""

    worker: int
    lanes: int
    token: str


class Status(NamedTuple):
    round: int
    levels: int
    seen: int
    episodes: int
    pending: int
    effective_levels: float
    top_probability: float
    stage: int
    top: np.ndarray  # level rows, most likely first
    workers: list[tuple[int, int, float | None]]  # number, lanes, seconds since last heard
    warnings: list[str]
    episodes_per_second: float | None = None


class Host:
    def __init__(self, name: str, state: RunState, epoch: str) -> None:
        self.name = name
        self.state = state
        self.epoch = epoch  # random; changes when the run is replaced
        self.sessions: dict[int, Session] = {}
        self._fenced: dict[int, list[str]] = {}
        self._advances: dict[str, int] = {}
        self._last = Advanced(state.round, np.empty(0, OUTCOME), [])

    def check_epoch(self, epoch: str) -> None:
        if epoch != self.epoch:
            raise FencedError(
                f"run {self.name!r} was restored or replaced after this handle was opened, "
                "so the call was refused; open the run and its workers again"
            )

    def check_session(self, worker: int, token: str) -> Session:
        session = self.sessions.get(worker)
        if session is None or session.token != token:
            raise self._replaced(worker)
        return session

    def _replaced(self, worker: int) -> FencedError:
        return FencedError(
            f"worker {worker} of run {self.name!r} was opened again, which fenced off this "
            "handle; give each process its own worker number"
        )

    def check_open(self, session: Session) -> None:
        if session.worker < 0 or session.lanes < 1:
            raise InvalidArgumentError(
                "a worker needs a number from 0 and at least 1 lane, "
                f"got worker {session.worker} with {session.lanes} lanes"
            )
        if session.worker >= limits.MAX_WORKERS or session.lanes > limits.MAX_LANES:
            raise LimitError(
                f"the limits are worker number {limits.MAX_WORKERS - 1} and {limits.MAX_LANES} "
                f"lanes, got worker {session.worker} with {session.lanes} lanes"
            )
        if session.token in self._fenced.get(session.worker, ()):
            raise self._replaced(session.worker)

    def open_worker(self, session: Session) -> tuple[int, list[int]]:
        """The round, and each lane's next ordinal."""
        old = self.sessions.get(session.worker)
        if old is not None and old.token != session.token:
            fenced = self._fenced.setdefault(session.worker, [])
            fenced[:] = [*fenced, old.token][-_FENCED_KEPT:]
        self.sessions[session.worker] = session
        return self.state.round, self.state.next_ordinals(session.worker, session.lanes)

    def assign(
        self,
        session: Session,
        round: int,
        lanes: np.ndarray,
        firsts: np.ndarray,
        counts: np.ndarray,
    ) -> Assigned:
        """If `round` is over, ordinals start from 0 in the current one."""
        if not len(lanes) == len(firsts) == len(counts):
            raise InvalidArgumentError("lanes, first_ordinals and counts differ in length")
        if lanes.max(initial=0) >= session.lanes:
            raise InvalidArgumentError(f"worker {session.worker} has {session.lanes} lanes")
        if round != self.state.round:
            firsts = np.zeros_like(firsts)
        return self.state.assign(session.worker, lanes, firsts, counts)

    def check_reports(self, worker: int, token: str, reports: Reports, ahead: int = 0) -> None:
        if token or len(reports.outcomes):  # a learner sends fragments, and has no worker
            self.check_session(worker, token)
        self.state.check(reports, ahead)

    def answered(self, request_id: str) -> Advanced | None:
        """The answer that an earlier try of this `advance` got."""
        round = self._advances.get(request_id)
        if round is None:
            return None
        return (
            self._last if round == self._last.round else Advanced(round, np.empty(0, OUTCOME), [])
        )

    def advance(self, request_id: str) -> Advanced:
        self._last = self.state.advance()
        if request_id:
            self._advances[request_id] = self._last.round
            if len(self._advances) > _ADVANCES_KEPT:
                del self._advances[next(iter(self._advances))]
        return self._last

    def status(self, top: int) -> Status:
        state = self.state
        probabilities = state.probabilities()
        likely = probabilities[probabilities > 0]
        count = min(max(top, 1), len(probabilities))
        bar = np.partition(probabilities, -count)[-count]
        above, level = np.flatnonzero(probabilities > bar), np.flatnonzero(probabilities == bar)
        best = np.r_[above[np.argsort(-probabilities[above], kind="stable")], level][:count]
        peak = float(probabilities[best[0]])
        return Status(
            round=state.round,
            levels=len(state.levels),
            seen=int(np.count_nonzero(state.statistics.episodes)),
            episodes=state.episodes,
            pending=state.pending,
            effective_levels=float(np.exp(-(likely * np.log(likely)).sum())),
            top_probability=peak,
            stage=state.strategy.stage,
            top=state.level_rows(best[:top]),
            workers=[(s.worker, s.lanes, None) for s in sorted(self.sessions.values())],
            warnings=[
                *state.health.starved(state.config.strategy.name, state.strategy.signals()),
                *state.health.piled_up(state.pending),
                *health.concentrated(state.levels[int(best[0])], peak, len(state.levels)),
            ],
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "sessions": list(self.sessions.values()),
            "fenced": list(self._fenced.items()),
            "advances": self._advances,
            "last": [self._last.round, to_bytes(self._last.outcomes), self._last.warnings],
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.epoch = saved["epoch"]
        self.sessions = {fields[0]: Session(*fields) for fields in saved["sessions"]}
        self._fenced = dict(saved["fenced"])
        self._advances = saved["advances"]
        round, outcomes, warnings = saved["last"]
        self._last = Advanced(round, from_bytes(outcomes, OUTCOME), warnings)
