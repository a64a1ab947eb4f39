"""`Worker`: draws levels for its lanes and reports how they went."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import secrets
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from seedsched.core import tickets
from seedsched.core.barrier import Arrival
from seedsched.core.level_ids import Catalog
from seedsched.core.levels import Level, LevelSet, Task
from seedsched.core.limits import MAX_DRAWS_PER_CALL, MAX_PENDING, MAX_WORKERS
from seedsched.core.reports import ABANDONED, OUTCOME, UNKNOWN, Reports
from seedsched.core.run_host import Session
from seedsched.errors import FencedError, InvalidArgumentError, LimitError, SnapshotError
from seedsched.migrations.checkpoints import upgrade_pickled_worker, upgrade_worker
from seedsched.run import arguments
from seedsched.run.arguments import Outcome
from seedsched.run.buffers import (
    DRAW,
    NOT_DRAWN,
    REPORTS_PER_CALL,
    Outbox,
    Prefetched,
    Running,
    Shown,
    expected_draws,
    no_episode,
)
from seedsched.run.link import Link, wait_for_round, warn
from seedsched.run.rows import RoundSummary, episode_rows
from seedsched.run.view import RunView

ADVANCED_IN_ROLLOUT = (
    "advance() was called while a rollout was open, so the results depend on timing. "
    "Leave every `with worker.rollout()` block first"
)
VERSION = 2
_LEVELS_KEPT = 1 << 14
_NO_OUTCOME = (ABANDONED, 0.0, math.nan, UNKNOWN)

_workers: weakref.WeakValueDictionary[int, Worker] = weakref.WeakValueDictionary()


class Assignment(NamedTuple):
    """One episode to play. Give it back to `Worker.report` when the episode ends.

    Attributes:
        level: What to play.
        ticket: A number that identifies this episode within the run. It fits an int64.
        lane: The lane that asked for it.
        replay: Whether the level was played before. Under `robust_plr`, whether to train on it.
        level_index: The level's place in `run.levels()`, when it was drawn.
        level_id: A number that the level keeps even if the run is reconfigured. Until then it is
            the `level_index`.
    """

    level: Level
    ticket: int
    lane: int
    replay: bool
    level_index: int
    level_id: int = -1  # unknown, in an assignment that was not made by a worker


@dataclass(frozen=True, eq=False)
class Assignments:
    """Episodes to play, as NumPy arrays with an entry for each lane that asked.

    Attributes:
        start_levels: Each level's seed. For a task, the episode's reset seed.
        level_indices: Each level's place in `run.levels()` and `worker.levels`.
        tickets, replays: As in `Assignment`.
    """

    start_levels: np.ndarray
    level_indices: np.ndarray
    tickets: np.ndarray
    replays: np.ndarray

    def __len__(self) -> int:
        return len(self.tickets)


class _Depth(threading.local):
    rollouts = 0


class Worker:
    """Draws levels and reports episodes for one rollout process. Get it from `run.worker()`.

    A *lane* is one of its environments, which plays one episode after another:

        with worker.rollout():
            assignment = worker.next_level(lane=0)
            ...  # play assignment.level
            worker.report(assignment, episode_return=10.0, length=57)

    `next_levels` and `report_lanes` do the same for many lanes at once.

    The environments of `seedsched.envs` make these calls for you. Threads may share a worker. One
    of a daemon's run can also be pickled or forked; each copy must then keep to lanes of its own.

    Attributes:
        number: The number that it was opened with.
        lanes: How many lanes it has.
    """

    _shown: Shown | None = None  # by `upcoming`
    _finishing: int | None = None  # the round of a `finish_round` that has not returned
    _loaded_round: int | None = None  # that of a state, until the next `finish_round`
    _drawn_in = -1  # the round of its last draws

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
        self._running = Running(self.lanes)
        self._link.reported_lengths.clear()  # after a load, their tickets come again

    def _start_process(self, copied: bool = True) -> None:
        """Make the state that belongs to one process."""
        self._lock = threading.RLock()
        self._depth = _Depth()
        self._prefetched = Prefetched(self.lanes)
        self._most_draws = tickets.most_draws(np.arange(self.lanes))
        self._copied = copied  # another copy may have reported on these lanes since
        self._start_session()
        _workers[id(self)] = self

    def _start_session(self) -> None:
        self._outbox = Outbox()
        self._started = np.zeros(0, bool)  # by id, the levels that `next_levels` has announced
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
            running = {"_running": self._running.unfinished(range(self.lanes))}
            return {key: getattr(self, key) for key in shared} | counts | running

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state := upgrade_pickled_worker(state))
        self._ordinals, self._usual = np.array(self._ordinals), np.array(self._usual)
        self._running = Running(self.lanes)
        self._running.load(range(self.lanes), np.array(state["_running"], DRAW))
        self._start_process()

    def rollout(self) -> contextlib.AbstractContextManager[Worker]:
        """Within this `with` block, fetch levels ahead and send reports together when it ends.

        That saves a call to the daemon for each episode, and changes no result.
        """
        return _Rollout(self)

    def next_level(self, lane: int = 0) -> Assignment:
        """Draw the level that `lane` plays next, and return it as an `Assignment`."""
        if type(lane) is not int or not 0 <= lane < self.lanes:
            lane = arguments.whole("lane", lane, 0, self.lanes - 1)
        with self._lock:
            if not (self._confirmed and self._depth.rollouts):
                self._check_prefetched()
            ahead, ordinal = self._prefetched, self._ordinals.item(lane)
            if ordinal >= ahead.stops.item(lane):
                self._fetch(np.array([lane]), 1)
                ordinal = self._ordinals.item(lane)
            draw: Any = ahead.draws.item(lane * ahead.depth + ordinal % ahead.depth)
            if self._shown:
                self._shown.check(np.array([lane]), np.array([ordinal]), np.array([draw], DRAW))
            self._ordinals[lane] = ordinal + 1
            self._running.set(lane, draw)
            return self._assignment(lane, *draw)

    def _assignment(self, lane: int, ticket: int, level_id: int, replay: bool) -> Assignment:
        level, index = self._known.get(level_id) or self._level(level_id)
        if type(level) is Task:
            level = self._link.catalog.played(level, ticket)
        return Assignment(level, ticket, lane, replay, index, level_id)

    def next_levels(self, lanes: ArrayLike | None = None) -> Assignments:
        """Draw the levels that these lanes play next, as `next_level` would one by one.

        Args:
            lanes: Their numbers, or a mask with a boolean for each lane. By default, all.

        Raises:
            InvalidArgumentError: A lane's last episode was neither reported nor abandoned. Or the
                worker looks ahead, and its latest `upcoming` did not show these levels.
        """
        chosen = arguments.LaneChoice(lanes, self.lanes).lanes
        with self._lock:
            if len(unreported := self._running.among(chosen)):
                raise InvalidArgumentError(
                    f"lane {unreported[0]} is still playing an episode, whose report would count "
                    "for the new level. Call report_lanes() or abandon_lanes() before you draw. "
                    "After a resume, go on with the episodes that were running"
                )
            drawn, ids, replays = self.draw_for(chosen)
            catalog = self._known_from or self._link.catalog
            return Assignments(
                catalog.start_levels(ids, drawn), catalog.indices(ids), drawn, replays
            )

    def draw_for(self, lanes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return new tickets, level ids and replay flags, even for lanes that are still playing.

        The environments call this, since they keep each episode's assignment themselves.
        """
        with self._lock:
            self._have_ahead(lanes, 1)
            ordinals = self._ordinals[lanes]
            draws = self._prefetched.take(lanes, ordinals)
            if self._shown:
                self._shown.check(lanes, ordinals, draws)
            self._ordinals[lanes] = ordinals + 1
            drawn, replays = draws["ticket"].copy(), draws["replay"].copy()
            ids = draws["level"].astype(np.int64)
            self._running.begin(lanes, drawn, ids, replays)
            self._begin(ids)
            return drawn, ids, replays

    def upcoming(self, count: int, *, indices: bool | None = None) -> np.ndarray:
        """Return the `count` levels that come next on each lane, shaped (lanes, count).

        This draws nothing: `next_levels` then gives these, in order. They hold until the round
        ends. Steering changes them too, but not within one `with worker.rollout()` block. From
        now on, this worker refuses a draw that its latest `upcoming` did not show.

        Args:
            count: How many for each lane.
            indices: True for each level's place in `run.levels()`, and false for its seed. Seeds
                are the default, unless the run has tasks or several games: then you must choose.
        """
        count = arguments.whole("count", count)
        if count * self.lanes > MAX_PENDING:
            raise LimitError(
                f"a round holds at most {MAX_PENDING:,} episodes, so {self.lanes:,} lanes can look "
                f"{MAX_PENDING // self.lanes:,} levels ahead, not {count:,}. Use shorter rollouts"
            )
        if self._link.live:
            raise InvalidArgumentError(
                "with `updates: live`, each report changes the levels that come next, so they "
                "cannot be known ahead. Use `updates: rounds`"
            )
        with self._lock:
            draws = self.peek(count)
            catalog, ids = self._known_from or self._link.catalog, draws["level"].astype(np.int64)
            if indices is None and (catalog.current.has_tasks or len(catalog.current.games) > 1):
                raise InvalidArgumentError(
                    "this run has tasks or several games, so a seed does not say which level it "
                    "is. Pass indices=True for places in run.levels(), and indices=False for the "
                    "seeds"
                )
            self._shown = Shown(self._ordinals.copy(), draws)
        return catalog.indices(ids) if indices else catalog.start_levels(ids, draws["ticket"])

    def peek(self, count: int) -> np.ndarray:
        """Return each lane's next draws as records, and bind no later draw to them.

        The environments call this, to prepare levels that they may play.
        """
        lanes = np.arange(self.lanes)
        with self._lock, self.rollout():
            if count > self._prefetched.depth:
                self._prefetched = Prefetched(self.lanes, count)
            self._have_ahead(lanes, count)
            self._confirmed = True
            return self._prefetched.take(lanes[:, None], self._ordinals[:, None] + np.arange(count))

    def running(self, lane: int = 0) -> Assignment:
        """Return the episode that `lane` drew last: for its `level`, or to `abandon` it."""
        lane = arguments.whole("lane", lane, 0, self.lanes - 1)
        with self._lock:
            draw = self._running.get(lane)
            if draw[0] == NOT_DRAWN:
                raise no_episode(lane)
            return self._assignment(lane, *draw)

    def _begin(self, ids: np.ndarray) -> None:
        """Tell the run of those of these levels that this handle has not started before."""
        if len(self._started) < (size := len(self._link.catalog.ever)):
            self._started = np.zeros(size, bool)
        if len(new := ids[~self._started[ids]]):
            self._link.begin(self._epoch, new.tolist(), self._outbox.started)
            self._started[new] = True

    def _level(self, number: int) -> tuple[Level, int]:
        """Look up a level that this handle has not started lately, and note that it starts."""
        self._link.begin(self._epoch, [number], self._outbox.started)
        if len(self._known) >= _LEVELS_KEPT:
            self._known.clear()
        catalog = self._known_from or self._link.catalog
        place = int(catalog.indices(np.array(number))) if catalog.renumbered else number
        found = self._known[number] = catalog.ever[number], place
        return found

    def checked_id(self, assignment: Assignment) -> int:
        """Return the id of the assignment's level, or raise if the run has never had that level."""
        level, level_id = assignment.level, assignment.level_id
        known = self._known.get(level_id)
        if known is not None and (known[0] is level or known[0] == level):
            return level_id
        found = self._link.catalog.ever.index_of(level)
        if found < 0:  # another handle may just have added it
            found = self._link.synced().ever.index_of(level)
        if found < 0:
            raise InvalidArgumentError(f"the assignment of {level} is not from this run")
        return found

    def resume(self, assignment: Assignment) -> None:
        """Make an episode its lane's running one again. The environments call this."""
        ticket, lane = assignment.ticket, assignment.lane
        with self._lock:
            level_id = self.checked_id(assignment)
            self._link.begin(self._epoch, [level_id], self._outbox.started)
            self._running.resume(lane, (ticket, level_id, assignment.replay))
            self._skip_past(ticket, lane)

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

    def _have_ahead(self, lanes: np.ndarray, count: int) -> None:
        """Fetch until each of these lanes has its next `count` draws."""
        if not (self._confirmed and self._depth.rollouts):
            self._check_prefetched()
        while len(short := lanes[self._prefetched.stops[lanes] - self._ordinals[lanes] < count]):
            self._fetch(short, count)

    def _fetch(self, short: np.ndarray, count: int) -> None:
        """Make one call for the lanes that are `short` of `count` draws, and any that run low."""
        ahead = self._prefetched
        keeps = not self._link.live and bool(self._depth.rollouts or self._revision is not None)
        firsts = np.maximum(self._ordinals, ahead.stops)
        lanes, counts = self._wants(short, count, firsts) if keeps else (short, np.ones_like(short))
        firsts = firsts[lanes]
        got = self._link.assign(
            self._epoch, self._session, self._round, lanes, firsts, counts, keeps
        )
        if got.reserved:
            self._outbox.reserving.update(lanes.tolist())
        if self._known_from is not self._link.catalog:
            self._known_from = self._link.catalog
            self._known.clear()
        if got.round != self._round:  # the draws are then from ordinal 0 of the new round
            self._enter_round(got.round)
            firsts[:] = 0
        self._drawn_in = got.round
        ahead.add(got, lanes, firsts, counts)
        self._confirmed = self._depth.rollouts > 0

    def _enter_round(self, round: int) -> None:
        self._round = round
        self._usual = self._ordinals
        self._ordinals = np.zeros_like(self._ordinals)
        self._prefetched.clear()

    def _wants(
        self, short: np.ndarray, count: int, firsts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the lanes to fetch for, starting with `short`, and how many draws for each."""
        used, ahead = self._ordinals, self._prefetched
        # After a pause the round may be over, and then these draws are the first of the next.
        more = used + 1 if ahead.stops.any() else expected_draws(used)
        most = np.minimum(self._most_draws - used, ahead.depth)
        targets, held = np.minimum(np.maximum(more, self._usual - used), most), firsts - used
        low = 2 * held < targets
        low[short], targets[short] = False, np.maximum(targets[short], count)
        lanes = np.concatenate([short, low.nonzero()[0]])
        counts = np.minimum((targets - held)[lanes], MAX_DRAWS_PER_CALL)
        fit = counts.cumsum().searchsorted(MAX_DRAWS_PER_CALL, "right")
        return lanes[:fit], counts[:fit]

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
        values = arguments.checked_metrics(metrics, self._declared(metrics)) if metrics else ()
        self._send(assignment, outcome, values)
        self._link.reported_lengths.single.append((assignment.ticket, outcome[0]))

    def report_lanes(
        self,
        lanes: ArrayLike | None,
        returns: ArrayLike,
        lengths: ArrayLike,
        successes: ArrayLike | None = None,
        scores: ArrayLike | None = None,
        metrics: Mapping[str, ArrayLike] | None = None,
        *,
        start_levels: ArrayLike | None = None,
    ) -> None:
        """Report how the running episodes of these lanes ended, as `report` would one by one.

        Arrays are NumPy, torch or JAX. They have an entry for each of `lanes` or, beside a mask,
        for each lane of the worker. Either all the episodes are taken, or none.

        Args:
            lanes: Their numbers, or a mask with a boolean for each lane. None stands for all.
            returns: Each episode's sum of rewards, before any scaling.
            lengths: Their numbers of steps.
            successes: Whether each level was solved. NaN stands for not known.
            scores: As for `report`.
            metrics: Arrays by the names that the config declares. NaN stands for a missing value.
            start_levels: The seeds that were played. They are checked against the lanes' draws.

        Raises:
            InvalidArgumentError: A number is not finite, or a lane has no running episode.
        """
        chosen = arguments.LaneChoice(lanes, self.lanes)
        outcomes = arguments.checked_outcomes(
            chosen, returns, lengths, successes, scores, metrics, self._declared(metrics or ())
        )
        with self._lock:
            self._running.check_single(chosen.lanes)
            if start_levels is not None:
                played, running = chosen.column("start_levels", start_levels), self._running
                drawn = self._link.catalog.start_levels(
                    running.levels[chosen.lanes], running.tickets[chosen.lanes]
                )
                chosen.refuse("start_levels", played, played != drawn, "the lanes' last draws")
            warn(self._link.name, self._running.finish(chosen.lanes, outcomes))
            self._outbox.extend(outcomes)
            self._link.reported_lengths.extend(outcomes)
            self._deliver_if_due()

    def _declared(self, reported: Iterable[str]) -> tuple[str, ...]:
        """Return the run's metrics. Another handle may just have declared a reported one."""
        if not set(reported) <= set(self.metrics):
            self._link.synced()
        return self.metrics

    def abandon(self, assignment: Assignment) -> None:
        """Give up an episode that will not end. It counts as not played, and gets no score."""
        self._send(assignment, _NO_OUTCOME)

    def abandon_lanes(self, lanes: ArrayLike | None = None) -> None:
        """Give up the running episodes of these lanes, or of all. A lane with none is skipped."""
        chosen = arguments.LaneChoice(lanes, self.lanes).lanes
        with self._lock:
            playing = self._running.among(chosen)
            outcomes = np.repeat(np.array([(0, 0, *_NO_OUTCOME)], OUTCOME), len(playing))
            self._running.finish(playing, outcomes)
            self._outbox.extend(outcomes)
            self._deliver_if_due()

    def _send(
        self, assignment: Assignment, outcome: Outcome, metrics: Sequence[float] = ()
    ) -> None:
        if type(assignment) is not Assignment:
            raise InvalidArgumentError(f"pass what next_level() returned, got {assignment!r:.60}")
        ticket, lane = assignment.ticket, assignment.lane
        level_id = self.checked_id(assignment)
        with self._lock:
            # A ticket from before a restore must not be handed out again.
            if lane < self.lanes and not self._running.end(lane, ticket, outcome):
                self._skip_past(ticket, lane)
            self._outbox.add(ticket, level_id, outcome, metrics)
            self._deliver_if_due()

    def _skip_past(self, ticket: int, lane: int) -> None:
        ordinal = tickets.ordinal(ticket)
        is_ahead = ordinal >= self._ordinals.item(lane)
        if is_ahead and ticket == tickets.pack(self._round, self.number, lane, ordinal):
            self._ordinals[lane] = ordinal + 1

    def _deliver_if_due(self) -> None:
        if not self._depth.rollouts:
            self.flush()
        elif self._outbox.size >= REPORTS_PER_CALL:
            self._outbox.deliver(self._report)

    def flush(self) -> None:
        """Send the batched reports. If that fails, they are kept for the next flush."""
        with self._lock:
            try:
                if self._outbox.size:
                    self._outbox.deliver(functools.partial(self._report, last=True))
                self._announce_started()
            finally:
                self._confirmed = False

    def finish_round(
        self,
        workers: int,
        *,
        round: int | None = None,
        episodes: bool = False,
        timeout: float | None = None,
    ) -> RoundSummary:
        """Send this worker's reports, and wait for the others. The round then ends, once.

        Every worker calls this after its rollout, in place of `run.advance()`. The wait outlasts a
        restart of the daemon or of another worker. If it is long, a warning names who is missing.

        Args:
            workers: How many workers take part, this one included.
            round: The round that this worker has finished, counted from 0; by default, the current
                one. If it has just ended, the call returns at once, as a resumed worker needs.
            episodes: Whether to list the episodes of all workers in the result.
            timeout: The most seconds to wait. By default there is no limit.

        Returns:
            What `run.advance()` returns, and the same to every worker.

        Raises:
            WorkersMissingError: The `timeout` has passed. The worker still counts as finished, so
                call again, or exit.
            InvalidArgumentError: The workers disagree on `workers`, or more than that take part.
            RunExistsError: All workers passed a config, but found the run of an earlier job.
        """
        link = self._link
        workers = arguments.whole("workers", workers, 1, MAX_WORKERS)
        seconds = math.inf if timeout is None else arguments.finite("timeout", timeout)
        if round is None:
            if self._finishing is None or self._finishing < self._drawn_in:
                self._finishing = link.progress().round
            round = self._finishing
        round = arguments.whole("round", round, 0, 2**62)
        if self._drawn_in > round:
            raise InvalidArgumentError(
                f"worker {self.number} finishes round {round}, but has been playing round "
                f"{self._drawn_in}. If it was resumed, it has played one rollout twice: save its "
                "state after each rollout, and before finish_round()"
            )
        self.flush()
        arrival = Arrival(
            self.number,
            self.session_id,
            round,
            workers,
            link.steps.of_worker(self.number, self.lanes, round),
            found_trained=self._loaded_round is None
            and self.view.already_trained_message() is not None,
        )
        ended = wait_for_round(link, self._epoch, arrival, episodes, seconds)
        with self._lock:
            # A resumed worker starts the round again from its first draws. So it repeats any
            # tickets that it had reported before it stopped, and those count once.
            if ended.round > self._round or self._loaded_round == round:
                self._enter_round(ended.round)
            self._finishing = self._loaded_round = None
        warn(link.name, ended.warnings)
        played = episode_rows(ended, link.catalog) if episodes else []
        return RoundSummary(ended.round, played, ended.warnings)

    def _announce_started(self) -> None:
        outbox = self._outbox
        if outbox.started or outbox.reserving:
            with contextlib.suppress(FencedError):  # no report is lost by that
                self._link.report(
                    self._epoch, self._session, Reports(), outbox.started, outbox.reserving
                )
            outbox.started, outbox.reserving = set(), set()

    def _report(self, reports: Reports, last: bool = False) -> None:
        """Send reports. After a rollout's `last`, no level that was fetched ahead is played."""
        outbox = self._outbox
        round, warnings = self._link.report(
            self._epoch, self._session, reports, outbox.started, outbox.reserving if last else ()
        )
        outbox.started.clear()
        if last:
            outbox.reserving.clear()
        if self._confirmed and round != self._round and not self._link.live:
            self._drop_prefetched()
            warnings = [*warnings, ADVANCED_IN_ROLLOUT]
        warn(self._link.name, warnings)

    def state_dict(self, lanes: list[int] | None = None) -> dict[str, Any]:
        """Send waiting reports, and return each lane's place in this round and running episode.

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
                "version": VERSION,
                "number": self.number,
                "round": self._round,
                "ordinals": ordinals,
                "running": self._running.unfinished(chosen),
            }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a `state_dict()`. Load the run's state first."""
        round, ordinals, running = self.read_state(state)
        with self._lock:
            if self._epoch != self._link.epoch:
                self._open()
                self._start_session()
            self._drop_prefetched()
            self._copied = False
            self._loaded_round = round
            self._finishing = None
            self._drawn_in = -1
            self._running.load([*ordinals], running)
            if round > self._round:
                self._round, self._ordinals = round, np.zeros_like(self._ordinals)
            if round == self._round:  # otherwise that round is over, and its ordinals with it
                for lane, ordinal in ordinals.items():
                    self._ordinals[lane] = ordinal

    def read_state(self, state: dict[str, Any]) -> tuple[int, dict[int, int], np.ndarray]:
        """Return a state's round, ordinals and running draws, or raise if it does not fit."""
        arguments.saved_state(state, "worker", VERSION)
        try:
            state = upgrade_worker(state)
            number, round = state["number"], arguments.whole("round", state["round"], 0, 2**62)
            ordinals = {
                arguments.whole("lane", lane, 0, self.lanes - 1): arguments.whole(
                    "ordinal", ordinal
                )
                for lane, ordinal in state["ordinals"]
            }
            running = np.array([*map(tuple, state["running"])], DRAW).reshape(len(ordinals))
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise SnapshotError(f"this state does not fit {self!r}: {error}") from None
        if number != self.number:
            raise SnapshotError(f"this state is of worker {number}, not of worker {self.number}")
        return round, ordinals, running


class _Rollout:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def __enter__(self) -> Worker:
        self._worker._depth.rollouts += 1
        return self._worker

    def __exit__(self, *exception: object) -> None:
        depth = self._worker._depth
        depth.rollouts -= 1
        if not depth.rollouts:
            self._worker.flush()


def holds_reports(link: Link) -> bool:
    """Return whether this thread is in a rollout of that run, with unsent reports."""
    return any(w._link is link and w._depth.rollouts and w._outbox.size for w in _all_workers())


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
