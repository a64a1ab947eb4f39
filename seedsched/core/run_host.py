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
_FENCED_KEPT = 8  # old session ids of each worker
_ADVANCES_KEPT = 64  # request ids of `advance`
_REQUESTS_KEPT = 1024  # request ids of steering calls
_MOST_RESERVED = 4 * limits.MAX_DRAWS_PER_CALL  # levels, by one worker
_NO_DRAWS = np.empty((0, 2), np.int64)  # rows of lane and level id
# The most ended rounds that are kept besides the last round, and the most episodes in them.
_RECENT_ROUNDS = 256
_RECENT_EPISODES = 1 << 16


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
    """Return the message for a new job that has opened an earlier job's run."""
    return (
        f"the daemon's run {name!r} had been trained before this job opened it. To start afresh, "
        "choose another name, or delete that run with `seedsched runs delete`. To continue it, "
        "load your checkpoint's state, or open it with no config. Episodes that this job has "
        "already reported stay in the run, unless you load a state"
    )


def _remember(answers: dict[str, T], request_id: str, answer: T, most: int) -> None:
    """Store an answer for retries, and keep only the newest `most` answers."""
    if request_id:
        answers[request_id] = answer
        if len(answers) > most:
            oldest = next(iter(answers))
            del answers[oldest]


class RunHost:
    """A `RunState`, with the sessions of its workers and the answers that retries get."""

    def __init__(self, name: str, state: RunState, epoch: str) -> None:
        self.name = name
        self.state = state
        self.epoch = epoch  # random; changes when the run is replaced
        self.sessions: dict[int, Session] = {}
        self._opened: dict[int, int] = {}  # by worker, the round in which it opened; not saved
        self._fenced: dict[int, list[str]] = {}  # by worker, the ids of its replaced sessions
        self._advances: dict[str, int] = {}  # by request id, the round that the request began
        self._recent: tuple[Advanced, ...] = ()  # the last rounds that ended, oldest first
        self.answered: dict[str, list[str]] = {}  # the warnings of steering calls, by request id

        # By worker, rows of lane and level id: the new levels that it fetched ahead in an open
        # rollout. They count toward the budget until the worker says which levels it started.
        self.reserved: dict[int, np.ndarray] = {}

    def copy_without_strategy(self) -> RunHost:
        """Return an independent copy, whose state needs `start_strategy` before it can be used."""
        clone = copy.copy(self)
        clone.state = self.state.copy_without_strategy()
        clone.sessions = self.sessions.copy()
        clone._opened = self._opened.copy()
        clone._fenced = copy.deepcopy(self._fenced)
        clone._advances = self._advances.copy()
        clone.answered = self.answered.copy()
        clone.reserved = self.reserved.copy()
        return clone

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
            fenced.append(old.session_id)
            del fenced[:-_FENCED_KEPT]
        if old != session:
            # The old handle can no longer say which of its reserved levels it played.
            self._count_reserved_as_started(session.worker)
            self._opened[session.worker] = self.state.round
        self.sessions[session.worker] = session
        old_lanes = 0 if old is None else old.lanes
        self.state.open_lanes += session.lanes - old_lanes
        return self.state.round, self.state.next_ordinals(session.worker, session.lanes)

    def stuck_lanes(self) -> dict[int, SilentLanes]:
        """Return, by worker, the lanes that have been silent for far longer than is usual."""
        silences = self.state.diagnostics.silences
        if silences is None:
            return {}
        workers = {
            worker: (session.lanes, self._opened.get(worker, 0))
            for worker, session in self.sessions.items()
        }
        return silences.stuck(self.state.round, workers)

    def assign(
        self,
        session: Session,
        round: int,
        lanes: np.ndarray,
        firsts: np.ndarray,
        counts: np.ndarray,
    ) -> Assigned:
        """Draw levels. If the caller's `round` is over, start from ordinal 0 of the new round."""
        if not len(lanes) == len(firsts) == len(counts):
            raise InvalidArgumentError("lanes, first_ordinals and counts differ in length")
        if lanes.max(initial=0) >= session.lanes:
            raise InvalidArgumentError(f"worker {session.worker} has {session.lanes} lanes")
        if round != self.state.round:
            firsts = np.zeros_like(firsts)
        return self.state.assign(session.worker, lanes, firsts, counts)

    def begin(self, ids: np.ndarray) -> None:
        """Count these levels toward the budget. Ids that are not in the run are ignored."""
        in_run = (ids >= 0) & (ids < len(self.state.catalog.ever))
        self.state.budget.count(ids[in_run])

    def reserve(self, worker: int, lanes: np.ndarray, ids: np.ndarray) -> None:
        """Note that each of these lanes has fetched a new level ahead, and may play it."""
        if len(ids):
            rows = [self.reserved.get(worker, _NO_DRAWS), np.column_stack([lanes, ids])]
            self.reserved[worker] = np.concatenate(rows)
            if len(self.reserved[worker]) > _MOST_RESERVED:  # the worker never says what started
                self._count_reserved_as_started(worker)

    def _count_reserved_as_started(self, worker: int) -> None:
        self.begin(self.reserved.pop(worker, _NO_DRAWS)[:, 1])

    def release(self, worker: int, lanes: np.ndarray) -> None:
        """Free the levels that these lanes have reserved, since they will play none of them."""
        if len(lanes) and worker in self.reserved:
            rows = self.reserved[worker]
            self.reserved[worker] = rows[~np.isin(rows[:, 0], lanes)]

    def reserved_levels(self) -> np.ndarray:
        """Return the ids of the levels that any worker has reserved."""
        return np.concatenate([_NO_DRAWS, *self.reserved.values()])[:, 1]

    def snapshot(self) -> bytes:
        """Return a snapshot. Reserved levels count as started, since no worker can free them."""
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
        """Return the summary of a recent round; an empty summary if the round is forgotten.

        If a live run ended that round by itself, return the last summary before it.
        """
        for summary in reversed(self._recent):
            if summary.iteration <= round + 1:
                return summary._replace(round=self.state.round)
        return Advanced(self.state.round, np.empty(0, OUTCOME), [])

    def advance(self, request_id: str, steps: int | None = None) -> Advanced:
        """End the round, unless an earlier try of this request already did."""
        round = self._advances.get(request_id)
        if round is not None:
            return self.ended(round - 1)._replace(round=round)
        ended = self.state.advance(steps)
        earlier = self._recent[-_RECENT_ROUNDS:]
        episodes_since = np.cumsum([len(summary.outcomes) for summary in reversed(earlier)])
        too_old = np.count_nonzero(episodes_since > _RECENT_EPISODES)
        self._recent = (*earlier[too_old:], ended)
        _remember(self._advances, request_id, ended.round, _ADVANCES_KEPT)
        return ended

    def recount(self, steps: int) -> None:
        """Correct the steps at the end of the last round."""
        self.state.steps = steps
        if self._recent and self._recent[-1].iteration == self.state.round:
            corrected = self._recent[-1]._replace(steps=steps, exact=True)
            self._recent = (*self._recent[:-1], corrected)

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "sessions": list(self.sessions.values()),
            "fenced": list(self._fenced.items()),
            "advances": self._advances,
            "answered": list(self.answered.items()),
            "reserved": list(self.reserved.items()),
            "recent": [_stored_summary(summary) for summary in self._recent],
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.epoch = saved["epoch"]
        sessions = [Session(*fields) for fields in saved["sessions"]]
        self.sessions = {session.worker: session for session in sessions}
        self.state.open_lanes = sum(session.lanes for session in self.sessions.values())
        self._fenced = dict(saved["fenced"])
        self._advances = saved["advances"]
        self.answered = dict(saved["answered"])
        self.reserved = dict(saved["reserved"])
        self._recent = tuple(_loaded_summary(*stored) for stored in saved["recent"])


def _stored_summary(summary: Advanced) -> tuple[dict[str, Any], int]:
    """Return a summary's fields for storage, and the count of metrics in its outcomes."""
    fields = summary._asdict() | {"outcomes": to_bytes(summary.outcomes)}
    return fields, metric_count(summary.outcomes)


def _loaded_summary(fields: dict[str, Any], metrics: int) -> Advanced:
    outcomes = from_bytes(fields["outcomes"], with_metrics(OUTCOME, metrics))
    return Advanced(**fields)._replace(outcomes=outcomes)
