"""`Worker`: draws levels for its lanes and reports how they went."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import secrets
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from seedsched.core import tickets
from seedsched.core.level_ids import Catalog
from seedsched.core.levels import Level, LevelSet, Task
from seedsched.core.limits import MAX_DRAWS_PER_CALL, MAX_DRAWS_PER_LANE
from seedsched.core.reports import ABANDONED, OUTCOME, UNKNOWN, RecordBuffer, Reports
from seedsched.core.run_host import Session
from seedsched.core.run_state import Assigned
from seedsched.errors import FencedError, InvalidArgumentError, SnapshotError
from seedsched.run import arguments
from seedsched.run.arguments import Outcome
from seedsched.run.link import Link, warn
from seedsched.run.view import RunView

ADVANCED_IN_ROLLOUT = (
    "advance() was called while a rollout was open, so the results depend on timing. "
    "Leave every `with worker.rollout()` block first"
)
_LAST_ORDINAL = MAX_DRAWS_PER_LANE - 1
_LEVELS_KEPT = 1 << 14

_DRAW = np.dtype([("ticket", np.int64), ("level", np.int32), ("replay", bool)], align=True)
_workers: weakref.WeakValueDictionary[int, Worker] = weakref.WeakValueDictionary()

_REPORTS_PER_CALL = 1 << 14  # reports in one call


class Assignment(NamedTuple):
    """One episode to play. Give it back to `Worker.report` when the episode ends.

    Attributes:
        level: What to play.
        ticket: A number that identifies this episode within the run. It fits an int64.
        lane: The lane that asked for it.
        replay: Whether the level was played before. Under `robust_plr`, whether to train on it.
        level_index: The level's place in `run.levels()`, when it was drawn.
    """

    level: Level
    ticket: int
    lane: int
    replay: bool
    level_index: int


class _Depth(threading.local):
    rollouts = 0


class Worker:
    """Draws levels and reports episodes for one rollout process. Get it from `run.worker()`.

    A *lane* is one of its environments, which plays one episode after another:

        with worker.rollout():
            assignment = worker.next_level(lane=0)
            ...  # play assignment.level
            worker.report(assignment, episode_return=10.0, length=57)

    The environments of `seedsched.envs` make these calls for you. Threads may share a worker. One
    of a daemon's run can also be pickled or forked; each copy must then keep to lanes of its own.

    Attributes:
        number: The number that it was opened with.
        lanes: How many lanes it has.
    """

    def __init__(self, link: Link, number: int, lanes: int) -> None:
        self._link = link
        self.number = arguments.whole("a worker's number", number)
        self.lanes = arguments.whole("lanes", lanes, 1)
        self._open()
        self._start_process(copied=False)

    def __repr__(self) -> str:
        return f"<seedsched worker {self.number} of run {self._link.name!r}, {self.lanes} lanes>"

    @property
    def levels(self) -> LevelSet:
        """The levels of the run's pools."""
        return self._link.catalog.current

    @property
    def metrics(self) -> tuple[str, ...]:
        """The names of the metrics that the run's config declares."""
        return self._link.catalog.metrics

    @property
    def view(self) -> RunView:
        """What seedsched's environments and scorers use of the worker's run."""
        return RunView(self._link)

    @property
    def session_id(self) -> str:
        """A string that this worker shares with its copies, until its number is opened again."""
        return self._session.session_id

    def _open(self) -> None:
        session = Session(self.number, self.lanes, secrets.token_hex(16))
        self._round, ordinals = self._link.open_worker(session)
        self._session, self._epoch = session, self._link.epoch
        self._ordinals = np.array(ordinals)  # of each lane's next draw
        self._usual = np.zeros_like(self._ordinals)  # each lane's draws in the round before
        self._link.reported_lengths.clear()  # after a load, their tickets come again

    def _start_process(self, copied: bool = True) -> None:
        """Make the state that belongs to one process."""
        self._lock = threading.RLock()
        self._depth = _Depth()
        self._prefetched = _Prefetched(self.lanes)
        self._copied = copied  # another copy may have reported on these lanes since
        self._start_session()
        _workers[id(self)] = self

    def _start_session(self) -> None:
        self._outbox = _Outbox()
        self._known: dict[int, tuple[Level, int]] = {}  # by id, each level and its index
        self._known_from: Catalog | None = None
        self._drop_prefetched()

    def _drop_prefetched(self) -> None:
        self._prefetched.clear()
        self._revision: int | None = None
        self._confirmed = False  # whether this rollout has learned the round

    def __getstate__(self) -> dict[str, Any]:
        shared = ("_link", "number", "lanes", "_session", "_epoch", "_round")
        with self._lock:
            counts = {"_ordinals": self._ordinals.tolist(), "_usual": self._usual.tolist()}
            return {key: getattr(self, key) for key in shared} | counts

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._ordinals, self._usual = np.array(self._ordinals), np.array(self._usual)
        self._start_process()

    @contextlib.contextmanager
    def rollout(self) -> Iterator[Worker]:
        """Within this `with` block, fetch levels ahead and send reports together when it ends.

        That saves a call to the daemon for each episode, and changes no result.
        """
        self._depth.rollouts += 1
        try:
            yield self
        finally:
            self._depth.rollouts -= 1
            if not self._depth.rollouts:
                self.flush()

    def next_level(self, lane: int = 0) -> Assignment:
        """Draw the level that `lane` plays next, and return it as an `Assignment`."""
        if type(lane) is not int or not 0 <= lane < self.lanes:
            lane = arguments.whole("lane", lane, 0, self.lanes - 1)
        with self._lock:
            if not (self._confirmed and self._depth.rollouts):
                self._check_prefetched()
            ahead = self._prefetched
            if self._ordinals.item(lane) >= ahead.stops.item(lane):
                self._fetch(lane)
            ordinal = self._ordinals.item(lane)
            draw: Any = ahead.draws.item(lane, ordinal % ahead.depth)
            ticket, level_id, replay = draw
            self._ordinals[lane] = ordinal + 1
            level, index = self._known.get(level_id) or self._level(level_id)
            if type(level) is Task:
                level = self._link.catalog.played(level, ticket)
            return Assignment(level, ticket, lane, replay, index)

    def _level(self, number: int) -> tuple[Level, int]:
        """Look up a level that this handle has not started lately, and note that it starts."""
        self._link.begin(self._epoch, number, self._outbox.begun)
        if len(self._known) >= _LEVELS_KEPT:
            self._known.clear()
        catalog = self._known_from or self._link.catalog
        place = int(catalog.indices(np.array(number))) if catalog.renumbered else number
        found = self._known[number] = catalog.ever[number], place
        return found

    def number_of(self, assignment: Assignment) -> int:
        """Return the number that the assignment's level keeps, even if the run is reconfigured.

        Until then it is the `level_index`.
        """
        level, index = assignment.level, assignment.level_index
        known = self._known.get(index)
        if known is not None and (known[0] is level or known[0] == level):
            return index
        for catalog in (lambda: self._link.catalog, self._link.synced):
            levels = catalog().ever
            if 0 <= index < len(levels) and levels[index] == level:
                return index
            if self._link.catalog.generation and (number := levels.index_of(level)) >= 0:
                return number
        raise InvalidArgumentError(f"the assignment of {level} is not from this run")

    def resume(self, assignment: Assignment) -> None:
        """Say that an episode from a checkpoint is running again. The environments call this."""
        with self._lock:
            self._link.begin(self._epoch, self.number_of(assignment), self._outbox.begun)

    def _catch_up(self) -> None:
        if self._epoch == self._link.epoch:  # otherwise the next call says why it is refused
            round, ordinals = self._link.open_worker(self._session)
            mine = self._ordinals if round == self._round else ordinals
            self._round, self._ordinals = round, np.maximum(mine, ordinals)
        self._copied = False

    def _check_prefetched(self) -> None:
        if self._copied:
            self._catch_up()
        revision = self._link.revision(self._epoch, self._session)
        if revision is None or revision != self._revision:
            self._prefetched.clear()
        self._revision = revision

    def _fetch(self, lane: int) -> None:
        """Fetch the next draws of `lane`, which has none left, and of any that run low."""
        ahead = self._prefetched
        firsts = np.maximum(self._ordinals, ahead.stops)
        lanes, counts = self._wants(lane, firsts)
        firsts = firsts[lanes]
        got = self._link.assign(self._epoch, self._session, self._round, lanes, firsts, counts)
        if got.reserved:
            self._outbox.reserving.update(lanes.tolist())
        if self._known_from is not self._link.catalog:
            self._known_from = self._link.catalog
            self._known.clear()
        if got.round != self._round:  # the draws are then from ordinal 0 of the new round
            self._usual, self._ordinals = self._ordinals, np.zeros_like(self._ordinals)
            self._round = got.round
            ahead.clear()
            firsts[:] = 0
        ahead.add(got)
        ahead.stops[lanes] = firsts + counts
        self._confirmed = self._depth.rollouts > 0

    def _wants(self, lane: int, firsts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the lanes to fetch for, starting with `lane`, and how many draws for each."""
        keeps = self._depth.rollouts or self._revision is not None
        if self._link.live or not keeps:
            return np.array([lane]), np.array([1])
        used = self._ordinals
        most = np.minimum(MAX_DRAWS_PER_LANE - used, self._prefetched.depth)
        targets, held = np.minimum(np.maximum(used, self._usual) + 1, most), firsts - used
        low = 2 * held < targets
        low[lane] = False
        lanes = np.concatenate([[lane], low.nonzero()[0]])
        return lanes, np.maximum((targets - held)[lanes], 1)

    def report(
        self,
        assignment: Assignment,
        episode_return: float,
        length: int,
        score: float | None = None,
        success: bool | None = None,
        metrics: Mapping[str, float] | None = None,
    ) -> None:
        """Report how an episode ended. Reporting one assignment twice counts once.

        Args:
            assignment: What `next_level` returned for it.
            episode_return: The sum of its rewards, before any scaling.
            length: Its number of steps.
            score: How much there is to learn on the level, for `plr`. Leave it out if
                `Run.report_score` or a `RolloutScorer` supplies it later.
            success: Whether the agent solved the level, if that is known.
            metrics: Numbers of your own, by the names that the config's `metrics` declares.

        Raises:
            InvalidArgumentError: A number is not finite, or the assignment is of another run.
        """
        outcome = arguments.checked_outcome(episode_return, length, score, success)
        values: Sequence[float] = ()
        if metrics:
            if not set(metrics) <= set(self.metrics):
                self._link.synced()  # another handle may just have declared it
            values = arguments.checked_metrics(metrics, self.metrics)
        self._send(assignment, outcome, values)
        self._link.reported_lengths.append((assignment.ticket, outcome[0]))

    def abandon(self, assignment: Assignment) -> None:
        """Give up an episode that will not end. It counts as not played, and gets no score."""
        self._send(assignment, (ABANDONED, 0.0, math.nan, UNKNOWN))

    def _send(
        self, assignment: Assignment, outcome: Outcome, metrics: Sequence[float] = ()
    ) -> None:
        if type(assignment) is not Assignment:
            raise InvalidArgumentError(f"pass what next_level() returned, got {assignment!r:.60}")
        _, ticket, lane, _, _ = assignment
        number = self.number_of(assignment)
        with self._lock:
            # A ticket from before a restore must not be handed out again.
            if lane < self.lanes and ticket & _LAST_ORDINAL >= self._ordinals.item(lane):
                self._skip_past(ticket, lane)
            self._outbox.add(ticket, number, outcome, metrics)
            if not self._depth.rollouts:
                self.flush()
            elif len(self._outbox.unsent) >= _REPORTS_PER_CALL:
                self._outbox.deliver(self._report)

    def _skip_past(self, ticket: int, lane: int) -> None:
        if ticket & ~_LAST_ORDINAL == tickets.pack(self._round, self.number, lane, 0):
            self._ordinals[lane] = tickets.ordinal(ticket) + 1

    def flush(self) -> None:
        """Send the batched reports. If that fails, they are kept for the next flush."""
        with self._lock:
            try:
                self._outbox.deliver(functools.partial(self._report, last=True))
                self._announce_begun()
            finally:
                self._confirmed = False

    def _announce_begun(self) -> None:
        outbox = self._outbox
        if outbox.begun or outbox.reserving:
            with contextlib.suppress(FencedError):  # no report is lost by that
                self._link.report(
                    self._epoch, self._session, Reports(), outbox.begun, outbox.reserving
                )
            outbox.begun, outbox.reserving = set(), set()

    def _report(self, reports: Reports, last: bool = False) -> None:
        """Send reports. After a rollout's `last`, no level that was fetched ahead is played."""
        outbox = self._outbox
        round, warnings = self._link.report(
            self._epoch, self._session, reports, outbox.begun, outbox.reserving if last else ()
        )
        outbox.begun.clear()
        if last:
            outbox.reserving.clear()
        if self._confirmed and round != self._round and not self._link.live:
            self._drop_prefetched()
            warnings = [*warnings, ADVANCED_IN_ROLLOUT]
        warn(self._link.name, warnings)

    def state_dict(self, lanes: list[int] | None = None) -> dict[str, Any]:
        """Send waiting reports, and return how many levels each lane has drawn in this round.

        `lanes` limits it to those lanes. Save the run after this, so that it holds the reports.
        """
        with self._lock:
            self.flush()
            chosen = [
                arguments.whole("lane", i, 0, self.lanes - 1) for i in lanes or range(self.lanes)
            ]
            ordinals = [[lane, self._ordinals.item(lane)] for lane in chosen]
            return {
                "kind": "worker",
                "version": 1,
                "number": self.number,
                "round": self._round,
                "ordinals": ordinals,
            }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a `state_dict()`. Load the run's state first."""
        round, ordinals = self.read_state(state)
        with self._lock:
            if self._epoch != self._link.epoch:
                self._open()
                self._start_session()
            self._drop_prefetched()
            self._copied = False
            if round > self._round:
                self._round, self._ordinals = round, np.zeros_like(self._ordinals)
            if round == self._round:  # otherwise that round is over, and its ordinals with it
                for lane, ordinal in ordinals.items():
                    self._ordinals[lane] = ordinal

    def read_state(self, state: dict[str, Any]) -> tuple[int, dict[int, int]]:
        """Return the round and the ordinals of a state, or raise unless this worker can load it."""
        arguments.saved_state(state, "worker", 1)
        try:
            number, round = state["number"], arguments.whole("round", state["round"], 0, 2**62)
            ordinals = {
                arguments.whole("lane", lane, 0, self.lanes - 1): arguments.whole(
                    "ordinal", ordinal
                )
                for lane, ordinal in state["ordinals"]
            }
        except (KeyError, TypeError, ValueError) as error:
            raise SnapshotError(f"this state does not fit {self!r}: {error}") from None
        if number != self.number:
            raise SnapshotError(f"this state is of worker {number}, not of worker {self.number}")
        return round, ordinals


class _Prefetched:
    """The draws that were fetched ahead: for each lane, a ring that is indexed by ordinal."""

    def __init__(self, lanes: int) -> None:
        self.depth = MAX_DRAWS_PER_CALL // max(128, lanes)
        self.draws = np.empty((lanes, self.depth), _DRAW)
        self.stops = np.zeros(lanes, np.int64)  # for each lane, the first ordinal that it lacks

    def add(self, got: Assigned) -> None:
        where = tickets.lane(got.tickets), tickets.ordinal(got.tickets) % self.depth
        self.draws["ticket"][where] = got.tickets
        self.draws["level"][where] = got.levels
        self.draws["replay"][where] = got.replays

    def clear(self) -> None:
        self.stops.fill(0)


class _Outbox:
    """What a worker has yet to tell its run."""

    def __init__(self) -> None:
        self.unsent = RecordBuffer(OUTCOME)
        self.begun: set[int] = set()  # levels that were started, of which the run may not know
        self.reserving: set[int] = set()  # lanes for which the run holds levels in reserve
        self._metrics = 0  # that each record has room for

    def add(self, ticket: int, level: int, outcome: Outcome, metrics: Sequence[float]) -> None:
        if len(metrics) > self._metrics:
            self._metrics = len(metrics)
            self.unsent.widen(self._metrics)
        if self._metrics:
            missing = [math.nan] * (self._metrics - len(metrics))
            self.unsent.append((ticket, level, *outcome, [*metrics, *missing]))
        else:
            self.unsent.append((ticket, level, *outcome))

    def deliver(self, send: Callable[[Reports], None]) -> None:
        """Send all outcomes. If `send` fails, those stay that might be taken later."""
        size, refusal = _REPORTS_PER_CALL, None
        while self.unsent:
            outcomes = self.unsent.records[:size]
            try:
                send(Reports(outcomes))
            except FencedError:
                self.unsent.take()
                raise
            except InvalidArgumentError as error:
                if len(outcomes) > 1:  # narrow it down, so that the valid reports still count
                    size = len(outcomes) // 2
                    continue
                refusal, size = error, _REPORTS_PER_CALL
            self.unsent.drop(len(outcomes))
        if refusal is not None:
            raise refusal


def holds_reports(link: Link) -> bool:
    """Return whether this thread is in a rollout of that run, with unsent reports."""
    return any(w._link is link and w._depth.rollouts and w._outbox.unsent for w in _all_workers())


def in_rollout(link: Link) -> bool:
    """Return whether this thread is in a rollout of that run."""
    return any(worker._link is link and worker._depth.rollouts for worker in _all_workers())


def flush_workers(link: Link) -> None:
    for worker in _all_workers():
        if worker._link is link and worker._epoch == link.epoch:
            worker.flush()


def _all_workers() -> list[Worker]:
    return [worker for reference in _workers.valuerefs() if (worker := reference())]


def _after_fork() -> None:
    # The parent still sends what it had batched, and may have held the lock.
    for worker in _all_workers():
        worker._start_process()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
