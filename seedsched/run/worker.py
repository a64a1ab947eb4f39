"""`Worker`: draws levels for its lanes and reports how they went."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import secrets
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from seedsched.core import tickets
from seedsched.core.host import Session
from seedsched.core.levels import Level, LevelSet, Task
from seedsched.core.limits import MAX_DRAWS_PER_CALL, MAX_DRAWS_PER_LANE
from seedsched.core.reports import ABANDONED, UNKNOWN, Reports
from seedsched.errors import FencedError, InvalidArgumentError, SnapshotError
from seedsched.run import arguments, outcomes
from seedsched.run.link import Link, warn
from seedsched.run.outbox import BATCH, Outbox

ADVANCED_IN_ROLLOUT = (
    "advance() was called while a rollout was open, so the results depend on timing. "
    "Leave every `with worker.rollout()` block first"
)
_LAST_ORDINAL = MAX_DRAWS_PER_LANE - 1
_LEVELS_KEPT = 1 << 14
_workers: weakref.WeakValueDictionary[int, Worker] = weakref.WeakValueDictionary()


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
        self._start_process()
        self._open()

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

    def _start_process(self) -> None:
        """Make the state that belongs to one process."""
        self._lock = threading.RLock()
        self._depth = _Depth()
        self._outbox = Outbox()
        self._known: dict[int, tuple[Level, int]] = {}  # by number, each level and its place
        self._known_from = self._link.catalog
        self._ready: dict[int, list[tuple[int, int, bool]]] = {}  # prefetched, last first
        self._revision: int | None = None
        self._confirmed = False  # whether this rollout has learned the round
        self._copied = True  # another copy may have reported on these lanes since
        _workers[id(self)] = self

    def _open(self) -> None:
        session = Session(self.number, self.lanes, secrets.token_hex(16))
        self._round, self._ordinals = self._link.open_worker(session)
        self._session, self._epoch = session, self._link.epoch
        self._usual = [0] * self.lanes  # draws of each lane in the round before
        self._copied = False
        self._outbox = Outbox()
        self._known.clear()
        self._drop_prefetched()

    def _drop_prefetched(self) -> None:
        self._ready.clear()
        self._revision, self._confirmed = None, False

    def __getstate__(self) -> dict[str, Any]:
        shared = ("_link", "number", "lanes", "_session", "_epoch", "_round", "_usual")
        with self._lock:
            return {key: getattr(self, key) for key in shared} | {"_ordinals": self._ordinals[:]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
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
            ready = self._ready.get(lane) or self._fetch(lane)
            ticket, number, replay = ready.pop()
            self._ordinals[lane] += 1
            level, place = self._known.get(number) or self._level(number)
            if type(level) is Task:
                level = self._known_from.played(level, ticket)
            return Assignment(level, ticket, lane, replay, place)

    def _level(self, number: int) -> tuple[Level, int]:
        """Look up a level that this handle has not started lately, and note that it starts."""
        self._link.begin(self._epoch, number, self._outbox.begun)
        if len(self._known) >= _LEVELS_KEPT:
            self._known.clear()
        catalog = self._known_from
        place = int(catalog.places(np.array(number))) if catalog.renumbered else number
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
            self._round, self._ordinals = round, list(map(max, mine, ordinals))
        self._copied = False

    def _check_prefetched(self) -> None:
        if self._copied:
            self._catch_up()
        revision = self._link.revision(self._epoch, self._session)
        if revision is None or revision != self._revision:
            self._ready.clear()
        self._revision = revision

    def _fetch(self, lane: int) -> list[tuple[int, int, bool]]:
        wants = self._wants(lane)
        firsts = [self._ordinals[i] + len(self._ready.get(i, ())) for i in wants]
        counts = list(wants.values())
        got = self._link.assign(
            self._epoch, self._session, self._round, list(wants), firsts, counts
        )
        if got.reserved:
            self._outbox.reserving.update(wants)
        if self._known_from is not self._link.catalog:
            self._known_from = self._link.catalog
            self._known.clear()
        if got.round != self._round:
            self._usual, self._ordinals = self._ordinals, [0] * self.lanes
            self._round = got.round
            self._ready.clear()
        draws = list(
            zip(got.tickets.tolist(), got.levels.tolist(), got.replays.tolist(), strict=True)
        )
        end = 0
        for i, count in wants.items():
            end += count
            self._ready[i] = draws[end - count : end][::-1] + self._ready.get(i, [])
        self._confirmed = self._depth.rollouts > 0
        return self._ready[lane]

    def _wants(self, lane: int) -> dict[int, int]:
        """How many levels to fetch for each lane, given that `lane` has none left."""
        keeps = self._depth.rollouts or self._revision is not None
        if self._link.live or not keeps:
            return {lane: 1}
        wants, most = {lane: 1}, MAX_DRAWS_PER_CALL // max(128, self.lanes)
        for i, (used, usual) in enumerate(zip(self._ordinals, self._usual, strict=True)):
            held = len(self._ready.get(i, ()))
            target = min(max(used, usual) + 1, most, MAX_DRAWS_PER_LANE - used)
            if 2 * held < target:
                wants[i] = target - held
        return wants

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
        outcome, values = outcomes.checked(episode_return, length, score, success), None
        if metrics:
            if not set(metrics) <= set(self.metrics):
                self._link.synced()  # another handle may just have declared it
            values = outcomes.checked_metrics(metrics, self.metrics)
        self._send(assignment, outcome, values)

    def abandon(self, assignment: Assignment) -> None:
        """Give up an episode that will not end. It counts as not played, and gets no score."""
        self._send(assignment, (ABANDONED, 0.0, math.nan, UNKNOWN))

    def _send(
        self, assignment: Assignment, outcome: outcomes.Outcome, metrics: list[float] | None = None
    ) -> None:
        if type(assignment) is not Assignment:
            raise InvalidArgumentError(f"pass what next_level() returned, got {assignment!r:.60}")
        _, ticket, lane, _, _ = assignment
        number = self.number_of(assignment)
        with self._lock:
            # A ticket from before a restore must not be handed out again.
            if lane < self.lanes and ticket & _LAST_ORDINAL >= self._ordinals[lane]:
                self._skip_past(ticket, lane)
            self._outbox.add(ticket, number, outcome, metrics)
            if not self._depth.rollouts:
                self.flush()
            elif len(self._outbox.unsent) >= BATCH:
                self._outbox.deliver(self._report)

    def _skip_past(self, ticket: int, lane: int) -> None:
        if ticket & ~_LAST_ORDINAL == tickets.pack(self._round, self.number, lane, 0):
            self._ordinals[lane] = tickets.ordinal(ticket) + 1
            self._ready.pop(lane, None)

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
        """After the `last` report of a rollout, no level that was fetched ahead is played."""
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
            ordinals = [[lane, self._ordinals[lane]] for lane in chosen]
            return {
                "kind": "worker",
                "version": 1,
                "number": self.number,
                "round": self._round,
                "ordinals": ordinals,
            }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a `state_dict()`. Load the run's state first."""
        round, ordinals = self._read_state(state)
        with self._lock:
            if self._epoch != self._link.epoch:
                self._open()
            self._drop_prefetched()
            self._copied = False
            if round > self._round:
                self._round, self._ordinals = round, [0] * self.lanes
            if round == self._round:  # otherwise that round is over, and its ordinals with it
                for lane, ordinal in ordinals.items():
                    self._ordinals[lane] = ordinal

    def _read_state(self, state: dict[str, Any]) -> tuple[int, dict[int, int]]:
        """The round and the ordinals of a state. Raises unless this worker can load it."""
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


def holds_reports(link: Link) -> bool:
    """Whether this thread is in a rollout of that run, with reports that were not yet sent."""
    return any(w._link is link and w._depth.rollouts and w._outbox.unsent for w in _all_workers())


def in_rollout(link: Link) -> bool:
    """Whether this thread is in a rollout of that run."""
    return any(worker._link is link and worker._depth.rollouts for worker in _all_workers())


def flush_workers(link: Link) -> None:
    for worker in _all_workers():
        if worker._link is link and worker._epoch == link.epoch:
            worker.flush()


def reported_lengths(link: Link) -> dict[int, int]:
    """By ticket, the lengths of the last episodes that this process reported to that run."""
    lengths: dict[int, int] = {}
    for worker in _all_workers():
        if worker._link is link:
            with worker._lock:
                lengths |= {ticket: n for ticket, n in worker._outbox.lengths if n != ABANDONED}
    return lengths


def _all_workers() -> list[Worker]:
    return [worker for reference in _workers.valuerefs() if (worker := reference())]


def _after_fork() -> None:
    # The parent still sends what it had batched, and may have held the lock.
    for worker in _all_workers():
        worker._start_process()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
