"""A run's state, together with which workers may call and which calls were already answered.

Opening a worker number again, or restoring the run, *fences off* the older handles: their calls
are refused from then on. All this outlives a daemon's restart, but is never part of a snapshot.
"""

from __future__ import annotations

import copy
from typing import Any, NamedTuple, TypeVar

import numpy as np

from seedsched.core import limits
from seedsched.core.reports import OUTCOME, from_bytes, metric_count, to_bytes, with_metrics
from seedsched.core.run_state import Advanced, Assigned, Progress, RunState
from seedsched.core.silences import SilentLanes
from seedsched.errors import FencedError, InvalidArgumentError, LimitError

T = TypeVar("T")
_FENCED_KEPT = 8
_ADVANCES_KEPT = 64
_REQUESTS_KEPT = 1024
_MOST_RESERVED = 4 * limits.MAX_DRAWS_PER_CALL  # by one worker
_NO_DRAWS = np.empty((0, 2), np.int64)
_RECENT_ROUNDS, _RECENT_EPISODES = 256, 1 << 16  # the most that are kept, beyond the last round


class Session(NamedTuple):
    """One opening of a worker number. The caller picks the id, so a retry fences off nobody."""

    worker: int
    lanes: int
    session_id: str


def check_epoch(name: str, current: str, quoted: str) -> None:
    if quoted != current:
        raise FencedError(
            f"run {name!r} was restored or replaced after this handle was opened, "
            "so the call was refused; open the run and its workers again. To resume, load the "
            "run's state first, and then each environment's"
        )


def already_trained(name: str) -> str:
    """Return the message for a new job that has found the run of an earlier one."""
    return (
        f"the daemon's run {name!r} had been trained before this job opened it. To start afresh, "
        "choose another name, or delete that run with `seedsched runs delete`. To continue it, "
        "load your checkpoint's state, or open it with no config. Episodes that this job has "
        "already reported stay in the run, unless you load a state"
    )


def _remember(answers: dict[str, T], request_id: str, answer: T, most: int) -> None:
    if request_id:
        answers[request_id] = answer
        if len(answers) > most:
            del answers[next(iter(answers))]


class RunHost:
    """A `RunState`, with the sessions of its workers and the answers that retries get."""

    def __init__(self, name: str, state: RunState, epoch: str) -> None:
        self.name = name
        self.state = state
        self.epoch = epoch  # random; changes when the run is replaced
        self.sessions: dict[int, Session] = {}
        self._opened: dict[int, int] = {}  # in which round, by worker; it is not saved
        self._fenced: dict[int, list[str]] = {}
        self._advances: dict[str, int] = {}
        self._recent: tuple[Advanced, ...] = ()
        self.answered: dict[str, list[str]] = {}  # the warnings of steering calls, by request id

        # By worker, rows of lane and level: new levels that it fetched ahead in an open rollout.
        # They count toward the budget until it says which of them it began.
        self.reserved: dict[int, np.ndarray] = {}

    def copy_without_strategy(self) -> RunHost:
        """Return an independent copy, whose state needs `start_strategy` before it can be used."""
        twin = copy.copy(self)
        twin.state = self.state.copy_without_strategy()
        twin.sessions, twin._advances = self.sessions.copy(), self._advances.copy()
        twin._fenced, twin.reserved = copy.deepcopy(self._fenced), self.reserved.copy()
        twin.answered, twin._opened = self.answered.copy(), self._opened.copy()
        return twin

    def check_epoch(self, epoch: str) -> None:
        check_epoch(self.name, self.epoch, epoch)

    def check_session(self, worker: int, session_id: str) -> Session:
        session = self.sessions.get(worker)
        if session is None or session.session_id != session_id:
            raise self._replaced(worker)
        return session

    def _replaced(self, worker: int) -> FencedError:
        return FencedError(
            f"worker {worker} of run {self.name!r} was opened again, which fenced off this "
            "handle. Give each process its own worker number. Environments of one process share "
            "one worker, opened with a lane for each"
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
        if session.session_id in self._fenced.get(session.worker, ()):
            raise self._replaced(session.worker)

    def open_worker(self, session: Session) -> tuple[int, list[int]]:
        """Fence off the worker's last session. Returns the round, and each lane's next ordinal."""
        old = self.sessions.get(session.worker)
        if old is not None and old.session_id != session.session_id:
            fenced = self._fenced.setdefault(session.worker, [])
            fenced[:] = [*fenced, old.session_id][-_FENCED_KEPT:]
        if old != session:
            self._take_as_started(
                session.worker
            )  # the old handle can no longer say which it played
            self._opened[session.worker] = self.state.round
        self.sessions[session.worker] = session
        self.state.open_lanes += session.lanes - (old.lanes if old else 0)
        return self.state.round, self.state.next_ordinals(session.worker, session.lanes)

    def stuck_lanes(self) -> dict[int, SilentLanes]:
        workers = {n: (each.lanes, self._opened.get(n, 0)) for n, each in self.sessions.items()}
        silences = self.state.diagnostics.silences
        return silences.stuck(self.state.round, workers) if silences else {}

    def assign(
        self,
        session: Session,
        round: int,
        lanes: np.ndarray,
        firsts: np.ndarray,
        counts: np.ndarray,
    ) -> Assigned:
        """Draw levels. If the caller's `round` is over, start from ordinal 0 of this one."""
        if not len(lanes) == len(firsts) == len(counts):
            raise InvalidArgumentError("lanes, first_ordinals and counts differ in length")
        if lanes.max(initial=0) >= session.lanes:
            raise InvalidArgumentError(f"worker {session.worker} has {session.lanes} lanes")
        if round != self.state.round:
            firsts = np.zeros_like(firsts)
        return self.state.assign(session.worker, lanes, firsts, counts)

    def begin(self, ids: np.ndarray) -> None:
        self.state.budget.count(ids[(ids >= 0) & (ids < len(self.state.catalog.ever))])

    def reserve(self, worker: int, lanes: np.ndarray, ids: np.ndarray) -> None:
        if len(ids):
            rows = [self.reserved.get(worker, _NO_DRAWS), np.column_stack([lanes, ids])]
            self.reserved[worker] = np.concatenate(rows)
            if len(self.reserved[worker]) > _MOST_RESERVED:  # it never says which it began
                self._take_as_started(worker)

    def _take_as_started(self, worker: int) -> None:
        self.begin(self.reserved.pop(worker, _NO_DRAWS)[:, 1])

    def release(self, worker: int, lanes: np.ndarray) -> None:
        """Free the levels that these lanes have reserved, since they will play none of them."""
        if len(lanes) and worker in self.reserved:
            rows = self.reserved[worker]
            self.reserved[worker] = rows[~np.isin(rows[:, 0], lanes)]

    def reserved_levels(self) -> np.ndarray:
        return np.concatenate([_NO_DRAWS, *self.reserved.values()])[:, 1]

    def snapshot(self) -> bytes:
        """Return the run for use elsewhere, where its workers cannot say what they began."""
        return self.state.snapshot(self.reserved_levels())

    def progress(self) -> Progress:
        state = self.state
        return Progress(
            state.round, state.steps, state.histories, len(self.sessions), state.open_lanes
        )

    def answer(self, request_id: str, warnings: list[str]) -> list[str]:
        """Remember a steering call, so that its retry changes nothing."""
        _remember(self.answered, request_id, warnings, _REQUESTS_KEPT)
        return warnings

    def has_ended(self, round: int) -> bool:
        now = self.state.round
        if round > now:
            raise InvalidArgumentError(
                f"round {round} cannot end, because run {self.name!r} is only in round {now}. "
                "Rounds count from 0: pass the value that run.round had during the rollout"
            )
        return round < now

    def ended(self, round: int) -> Advanced:
        """Return a recent round; or the one before it, if a live run turned it by itself."""
        none = Advanced(0, np.empty(0, OUTCOME), [])
        found = next((x for x in reversed(self._recent) if x.iteration <= round + 1), none)
        return found._replace(round=self.state.round)

    def advance(self, request_id: str, steps: int | None = None) -> Advanced:
        """End the round, unless an earlier try of this request already did."""
        round = self._advances.get(request_id)
        if round is not None:
            return self.ended(round - 1)._replace(round=round)
        ended = self.state.advance(steps)
        earlier = self._recent[-_RECENT_ROUNDS:]
        sizes = np.cumsum([len(each.outcomes) for each in reversed(earlier)])
        self._recent = (*earlier[np.count_nonzero(sizes > _RECENT_EPISODES) :], ended)
        _remember(self._advances, request_id, ended.round, _ADVANCES_KEPT)
        return ended

    def recount(self, steps: int) -> None:
        """Correct the steps at the end of the last round."""
        self.state.steps = steps
        if self._recent and self._recent[-1].iteration == self.state.round:
            self._recent = (*self._recent[:-1], self._recent[-1]._replace(steps=steps, exact=True))

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "sessions": list(self.sessions.values()),
            "fenced": list(self._fenced.items()),
            "advances": self._advances,
            "answered": list(self.answered.items()),
            "reserved": list(self.reserved.items()),
            "recent": [
                (
                    each._asdict() | {"outcomes": to_bytes(each.outcomes)},
                    metric_count(each.outcomes),
                )
                for each in self._recent
            ],
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.epoch = saved["epoch"]
        self.sessions = {fields[0]: Session(*fields) for fields in saved["sessions"]}
        self.state.open_lanes = sum(session.lanes for session in self.sessions.values())
        self._fenced = dict(saved["fenced"])
        self._advances = saved["advances"]
        self.answered = dict(saved["answered"])
        self.reserved = dict(saved["reserved"])
        self._recent = tuple(
            Advanced(**each | {"outcomes": from_bytes(each["outcomes"], with_metrics(OUTCOME, n))})
            for each, n in saved["recent"]
        )
