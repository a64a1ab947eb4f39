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
_LEVEL_CACHE_SIZE = 1 << 14
_NO_OUTCOME = (ABANDONED, 0.0, math.nan, UNKNOWN)

# Every worker of this process, by `id`. A forked child must reset them all, whatever their link.
_workers: weakref.WeakValueDictionary[int, Worker] = weakref.WeakValueDictionary()


class Assignment(NamedTuple):
    """One episode to play. Give it back to `Worker.report` when the episode ends.

    Attributes:
        level: What to play.
        ticket: A number that identifies this episode within the run. It fits an int64.
        lane: The lane that asked for the level.
        replay: Whether the level was played before. Under `robust_plr`, whether to train on it.
        level_index: The level's place in `run.levels()`, when it was drawn.
        level_id: The level's index among all levels that the run has ever had. It never changes,
            and equals `level_index` until the run is reconfigured.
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


class _ThreadState(threading.local):
    open_rollouts = 0  # how many `with worker.rollout()` blocks this thread is in


class Worker:
    """Draws levels and reports episodes for one rollout process. Get it from `run.worker()`.

    A *lane* is one of its environments, which plays one episode after another:

        with worker.rollout():
            assignment = worker.next_level(lane=0)
            ...  # play assignment.level
            worker.report(assignment, episode_return=10.0, length=57)

    `next_levels` and `report_lanes` do the same for many lanes at once.

    The environments of `seedsched.envs` make these calls for you. Threads may share a worker.
    A worker of a daemon's run can also be pickled or forked; each copy must then keep to lanes of
    its own.

    Attributes:
        number: The worker number that it was opened with.
        lanes: How many lanes it has.
    """

    _shown: Shown | None = None  # the draws that `upcoming` last showed
    _finishing_round: int | None = None  # the round of a `finish_round` that has not returned
    _loaded_round: int | None = None  # the round of a loaded state, until `finish_round` returns
    _drawn_round = -1  # the round of the last draws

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
        self._session = session
        self._epoch = self._link.epoch
        self._ordinals = np.array(ordinals)  # of each lane's next draw
        self._usual = np.zeros_like(self._ordinals)  # each lane's draws in the round before
        self._running = Running(self.lanes)
        self._link.reported_lengths.clear()  # after a load, the same tickets are drawn again

    def _start_process(self, copied: bool = True) -> None:
        """Make the state that belongs to one process."""
        self._lock = threading.RLock()
        self._thread = _ThreadState()
        self._prefetched = Prefetched(self.lanes)
        self._most_draws = tickets.most_draws(np.arange(self.lanes))
        self._is_new_copy = copied  # another copy may have reported on these lanes since
        self._start_session()
        _workers[id(self)] = self

    def _start_session(self) -> None:
        self._outbox = Outbox()
        self._announced = np.zeros(0, bool)  # by level id, whether `draw_for` has told the run
        self._level_cache: dict[int, tuple[Level, int]] = {}  # level id -> level and level index
        self._fetched_catalog: Catalog | None = None  # the catalog as of the last fetch
        self._drop_prefetched()

    def _drop_prefetched(self) -> None:
        self._prefetched.clear()
        self._revision: int | None = None
        self._round_confirmed = False  # whether this rollout has learned the round

    def __getstate__(self) -> dict[str, object]:
        with self._lock:
            return {
                "_link": self._link,
                "number": self.number,
                "lanes": self.lanes,
                "_session": self._session,
                "_epoch": self._epoch,
                "_round": self._round,
                "_ordinals": self._ordinals.tolist(),
                "_usual": self._usual.tolist(),
                "_running": self._running.unfinished(range(self.lanes)),
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = upgrade_pickled_worker(state)
        vars(self).update(state)
        self._ordinals = np.array(state["_ordinals"])
        self._usual = np.array(state["_usual"])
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
            if not (self._round_confirmed and self._thread.open_rollouts):
                self._check_prefetched()
            prefetched = self._prefetched
            ordinal = self._ordinals.item(lane)
            if ordinal >= prefetched.stops.item(lane):
                self._fetch(np.array([lane]), 1)
                ordinal = self._ordinals.item(lane)
            # As `prefetched.take` does, but without arrays, since this runs for every episode.
            position = lane * prefetched.depth + ordinal % prefetched.depth
            draw: Any = prefetched.draws.item(position)  # a `Draw`; NumPy's stubs cannot tell
            if self._shown:
                self._shown.check(np.array([lane]), np.array([ordinal]), np.array([draw], DRAW))
            self._ordinals[lane] = ordinal + 1
            self._running.set(lane, draw)
            return self._assignment(lane, *draw)

    def _assignment(self, lane: int, ticket: int, level_id: int, replay: bool) -> Assignment:
        cached = self._level_cache.get(level_id)
        if cached is None:
            cached = self._announce_and_cache(level_id)
        level, level_index = cached
        if type(level) is Task:
            level = self._link.catalog.played(level, ticket)
        return Assignment(level, ticket, lane, replay, level_index, level_id)

    def next_levels(self, lanes: ArrayLike | None = None) -> Assignments:
        """Draw the levels that these lanes play next, as `next_level` would one by one.

        Args:
            lanes: A list of lanes, or a mask with a boolean for each lane. By default, all.

        Raises:
            InvalidArgumentError: A lane's last episode was neither reported nor abandoned. Or the
                worker looks ahead, and its latest `upcoming` did not show these levels.
        """
        chosen = arguments.LaneChoice(lanes, self.lanes).lanes
        with self._lock:
            unreported = self._running.playing(chosen)
            if len(unreported):
                raise InvalidArgumentError(
                    f"lane {unreported[0]} is still playing an episode, whose report would count "
                    "for the new level. Call report_lanes() or abandon_lanes() before you draw. "
                    "After a resume, go on with the episodes that were running"
                )
            new_tickets, level_ids, replays = self.draw_for(chosen)
            catalog = self._fetched_catalog or self._link.catalog
            start_levels = catalog.start_levels(level_ids, new_tickets)
            return Assignments(start_levels, catalog.indices(level_ids), new_tickets, replays)

    def draw_for(self, lanes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return new tickets, level ids and replay flags, even for lanes that are still playing.

        The environments call this, since they keep each episode's assignment themselves.
        """
        with self._lock:
            self._ensure_prefetched(lanes, 1)
            ordinals = self._ordinals[lanes]
            draws = self._prefetched.take(lanes, ordinals)
            if self._shown:
                self._shown.check(lanes, ordinals, draws)
            self._ordinals[lanes] = ordinals + 1
            new_tickets = draws["ticket"].copy()
            level_ids = draws["level"].astype(np.int64)
            replays = draws["replay"].copy()
            self._running.begin(lanes, new_tickets, level_ids, replays)
            self._announce_new(level_ids)
            return new_tickets, level_ids, replays

    def upcoming(self, count: int, *, indices: bool | None = None) -> np.ndarray:
        """Return the `count` levels that come next on each lane, shaped (lanes, count).

        This draws nothing: `next_levels` then gives these levels, in order. They hold until the
        round ends. Steering changes them too, but not within one `with worker.rollout()` block.
        From now on, this worker refuses a draw that its latest `upcoming` did not show.

        Args:
            count: How many levels for each lane.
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
            catalog = self._fetched_catalog or self._link.catalog
            if indices is None and (catalog.current.has_tasks or len(catalog.current.games) > 1):
                raise InvalidArgumentError(
                    "this run has tasks or several games, so a seed does not say which level it "
                    "is. Pass indices=True for places in run.levels(), and indices=False for the "
                    "seeds"
                )
            self._shown = Shown(self._ordinals.copy(), draws)
        level_ids = draws["level"].astype(np.int64)
        if indices:
            return catalog.indices(level_ids)
        return catalog.start_levels(level_ids, draws["ticket"])

    def peek(self, count: int) -> np.ndarray:
        """Return each lane's next draws as records. Unlike `upcoming`, this restricts no draw.

        The environments call this, to prepare levels that they may play.
        """
        lanes = np.arange(self.lanes)
        with self._lock, self.rollout():
            if count > self._prefetched.depth:
                self._prefetched = Prefetched(self.lanes, count)
            self._ensure_prefetched(lanes, count)
            self._round_confirmed = True
            ordinals = self._ordinals[:, None] + np.arange(count)
            return self._prefetched.take(lanes[:, None], ordinals)

    def running(self, lane: int = 0) -> Assignment:
        """Return the episode that `lane` drew last: for its `level`, or to `abandon` it."""
        lane = arguments.whole("lane", lane, 0, self.lanes - 1)
        with self._lock:
            ticket, level_id, replay = self._running.get(lane)
            if ticket == NOT_DRAWN:
                raise no_episode(lane)
            return self._assignment(lane, ticket, level_id, replay)

    def _announce_new(self, level_ids: np.ndarray) -> None:
        """Tell the run which of these levels this worker starts for the first time."""
        levels_ever = len(self._link.catalog.ever)
        if len(self._announced) < levels_ever:
            self._announced = np.zeros(levels_ever, bool)
        new_ids = level_ids[~self._announced[level_ids]]
        if len(new_ids):
            self._link.begin(self._epoch, new_ids.tolist(), self._outbox.started)
            self._announced[new_ids] = True

    def _announce_and_cache(self, level_id: int) -> tuple[Level, int]:
        """Tell the run that a level starts. Cache and return the level and its level index."""
        self._link.begin(self._epoch, [level_id], self._outbox.started)
        if len(self._level_cache) >= _LEVEL_CACHE_SIZE:
            self._level_cache.clear()
        catalog = self._fetched_catalog or self._link.catalog
        level_index = int(catalog.indices(np.array(level_id))) if catalog.renumbered else level_id
        entry = catalog.ever[level_id], level_index
        self._level_cache[level_id] = entry
        return entry

    def checked_id(self, assignment: Assignment) -> int:
        """Return the id of the assignment's level, or raise if the run has never had that level."""
        level = assignment.level
        level_id = assignment.level_id
        cached = self._level_cache.get(level_id)
        if cached is not None:
            cached_level, _ = cached
            if cached_level is level or cached_level == level:  # `is` is the faster test
                return level_id
        level_id = self._link.catalog.ever.index_of(level)
        if level_id < 0:  # another handle may just have added the level
            level_id = self._link.synced().ever.index_of(level)
        if level_id < 0:
            raise InvalidArgumentError(f"the assignment of {level} is not from this run")
        return level_id

    def resume(self, assignment: Assignment) -> None:
        """Make this the running episode of its lane again. The environments call this."""
        ticket = assignment.ticket
        lane = assignment.lane
        with self._lock:
            level_id = self.checked_id(assignment)
            self._link.begin(self._epoch, [level_id], self._outbox.started)
            self._running.resume(lane, (ticket, level_id, assignment.replay))
            self._skip_past(ticket, lane)

    def _catch_up(self) -> None:
        """Skip the ordinals that other copies of this worker have reported since the copying."""
        if self._epoch == self._link.epoch:  # otherwise the next call says why it is refused
            round, ordinals = self._link.open_worker(self._session)
            own_ordinals = self._ordinals if round == self._round else ordinals
            self._round, self._ordinals = round, np.maximum(own_ordinals, ordinals)
        self._is_new_copy = False

    def _check_prefetched(self) -> None:
        """Drop the prefetched draws, unless the run is known not to have changed since."""
        if self._is_new_copy:
            self._catch_up()
        revision = self._link.revision(self._epoch, self._session)
        if revision is None or revision != self._revision:
            self._prefetched.clear()
        self._revision = revision

    def _ensure_prefetched(self, lanes: np.ndarray, count: int) -> None:
        """Fetch until each of these lanes has its next `count` draws."""
        if not (self._round_confirmed and self._thread.open_rollouts):
            self._check_prefetched()
        while True:
            short_lanes = lanes[self._prefetched.stops[lanes] - self._ordinals[lanes] < count]
            if not len(short_lanes):
                return
            self._fetch(short_lanes, count)

    def _fetch(self, short_lanes: np.ndarray, count: int) -> None:
        """Make one call for the lanes that have fewer than `count` draws, and any that run low."""
        prefetched = self._prefetched
        # Spare draws are of use only in a rollout, or if a revision tells when they go stale.
        can_keep = self._thread.open_rollouts > 0 or self._revision is not None
        fetch_ahead = can_keep and not self._link.live
        firsts = np.maximum(self._ordinals, prefetched.stops)
        if fetch_ahead:
            lanes, counts = self._plan_fetch(short_lanes, count, firsts)
        else:
            lanes, counts = short_lanes, np.ones_like(short_lanes)
        firsts = firsts[lanes]
        assigned = self._link.assign(
            self._epoch, self._session, self._round, lanes, firsts, counts, fetch_ahead
        )
        if assigned.reserved:
            self._outbox.reserving.update(lanes.tolist())
        if self._fetched_catalog is not self._link.catalog:
            self._fetched_catalog = self._link.catalog
            self._level_cache.clear()
        if assigned.round != self._round:  # the draws are then from ordinal 0 of the new round
            self._enter_round(assigned.round)
            firsts[:] = 0
        self._drawn_round = assigned.round
        prefetched.add(assigned, lanes, firsts, counts)
        self._round_confirmed = self._thread.open_rollouts > 0

    def _enter_round(self, round: int) -> None:
        self._round = round
        self._usual = self._ordinals
        self._ordinals = np.zeros_like(self._ordinals)
        self._prefetched.clear()

    def _plan_fetch(
        self, short_lanes: np.ndarray, count: int, firsts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the lanes to fetch for, `short_lanes` first, and how many draws for each.

        `firsts` has each lane's first ordinal that is not yet fetched.
        """
        used = self._ordinals
        prefetched = self._prefetched
        # After a pause the round may be over, and then these draws are the first of the next.
        guesses = used + 1 if prefetched.stops.any() else expected_draws(used)
        limits = np.minimum(self._most_draws - used, prefetched.depth)
        targets = np.minimum(np.maximum(guesses, self._usual - used), limits)
        held = firsts - used
        runs_low = 2 * held < targets
        runs_low[short_lanes] = False  # or they would be listed twice
        targets[short_lanes] = np.maximum(targets[short_lanes], count)
        lanes = np.concatenate([short_lanes, runs_low.nonzero()[0]])
        counts = np.minimum((targets - held)[lanes], MAX_DRAWS_PER_CALL)
        lanes_that_fit = counts.cumsum().searchsorted(MAX_DRAWS_PER_CALL, "right")
        return lanes[:lanes_that_fit], counts[:lanes_that_fit]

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
            assignment: What `next_level` returned for the episode.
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
        metric_values: Sequence[float] = ()
        if metrics:
            metric_values = arguments.checked_metrics(metrics, self._declared_metrics(metrics))
        self._send(assignment, outcome, metric_values)
        length = outcome[0]  # now an int
        self._link.reported_lengths.single.append((assignment.ticket, length))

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

        Arrays are NumPy, torch or JAX. They have an entry for each of `lanes`. If `lanes` is a
        mask, they may have an entry for each lane of the worker instead. Either all the episodes
        are taken, or none.

        Args:
            lanes: A list of lanes, or a mask with a boolean for each lane. None stands for all.
            returns: Each episode's sum of rewards, before any scaling.
            lengths: Each episode's number of steps.
            successes: Whether each level was solved. NaN stands for not known.
            scores: As for `report`.
            metrics: Arrays by the names that the config declares. NaN stands for a missing value.
            start_levels: The seeds that were played. They are checked against the lanes' draws.

        Raises:
            InvalidArgumentError: A number is not finite, or a lane has no running episode.
        """
        chosen = arguments.LaneChoice(lanes, self.lanes)
        declared = self._declared_metrics(metrics or ())
        outcomes = arguments.checked_outcomes(
            chosen, returns, lengths, successes, scores, metrics, declared
        )
        with self._lock:
            self._running.check_unambiguous(chosen.lanes)
            if start_levels is not None:
                played = chosen.column("start_levels", start_levels)
                drawn = self._link.catalog.start_levels(
                    self._running.levels[chosen.lanes], self._running.tickets[chosen.lanes]
                )
                chosen.refuse("start_levels", played, played != drawn, "the lanes' last draws")
            warnings = self._running.finish(chosen.lanes, outcomes)
            warn(self._link.name, warnings)
            self._outbox.extend(outcomes)
            self._link.reported_lengths.extend(outcomes)
            self._deliver_if_due()

    def _declared_metrics(self, reported: Iterable[str]) -> tuple[str, ...]:
        if not set(reported) <= set(self.metrics):  # another handle may just have declared more
            self._link.synced()
        return self.metrics

    def abandon(self, assignment: Assignment) -> None:
        """Give up an episode that will not end. It counts as not played, and gets no score."""
        self._send(assignment, _NO_OUTCOME)

    def abandon_lanes(self, lanes: ArrayLike | None = None) -> None:
        """Give up the running episodes of these lanes, or of all. A lane with none is skipped."""
        chosen = arguments.LaneChoice(lanes, self.lanes).lanes
        with self._lock:
            playing = self._running.playing(chosen)
            outcomes = np.repeat(np.array([(0, 0, *_NO_OUTCOME)], OUTCOME), len(playing))
            self._running.finish(playing, outcomes)
            self._outbox.extend(outcomes)
            self._deliver_if_due()

    def _send(
        self, assignment: Assignment, outcome: Outcome, metrics: Sequence[float] = ()
    ) -> None:
        if type(assignment) is not Assignment:
            raise InvalidArgumentError(f"pass what next_level() returned, got {assignment!r:.60}")
        ticket = assignment.ticket
        lane = assignment.lane
        level_id = self.checked_id(assignment)
        with self._lock:
            if lane < self.lanes:
                is_last_draw = self._running.end(lane, ticket, outcome)
                if not is_last_draw:
                    self._skip_past(ticket, lane)
            self._outbox.add(ticket, level_id, outcome, metrics)
            self._deliver_if_due()

    def _skip_past(self, ticket: int, lane: int) -> None:
        """Make sure that a ticket from before a restore is not handed out again."""
        ordinal = tickets.ordinal(ticket)
        is_ahead = ordinal >= self._ordinals.item(lane)
        if is_ahead and ticket == tickets.pack(self._round, self.number, lane, ordinal):
            self._ordinals[lane] = ordinal + 1

    def _deliver_if_due(self) -> None:
        if not self._thread.open_rollouts:
            self.flush()
        elif self._outbox.size >= REPORTS_PER_CALL:
            self._outbox.deliver(self._report)

    def flush(self) -> None:
        """Send the batched reports. If that fails, they are kept for the next flush."""
        with self._lock:
            try:
                if self._outbox.size:
                    self._outbox.deliver(functools.partial(self._report, last=True))
                self._send_started()
            finally:
                self._round_confirmed = False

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
                round. If it has just ended, the call returns at once, as a resumed worker needs.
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
            if self._finishing_round is None or self._finishing_round < self._drawn_round:
                self._finishing_round = link.progress().round
            round = self._finishing_round
        round = arguments.round_number(round)
        if self._drawn_round > round:
            raise InvalidArgumentError(
                f"worker {self.number} finishes round {round}, but has been playing round "
                f"{self._drawn_round}. If it was resumed, it has played one rollout twice: save "
                "its state after each rollout, and before finish_round()"
            )
        self.flush()
        new_steps = link.steps.of_worker(self.number, self.lanes, round)
        has_loaded = self._loaded_round is not None
        found_trained = not has_loaded and self.view.already_trained_message() is not None
        arrival = Arrival(self.number, self.session_id, round, workers, new_steps, found_trained)
        ended = wait_for_round(link, self._epoch, arrival, episodes, seconds)
        with self._lock:
            # A resumed worker starts the round again from its first draws. So it repeats any
            # tickets that it had reported before it stopped, and those count once.
            if ended.round > self._round or self._loaded_round == round:
                self._enter_round(ended.round)
            self._finishing_round = None
            self._loaded_round = None
        warn(link.name, ended.warnings)
        played = episode_rows(ended, link.catalog) if episodes else []
        return RoundSummary(ended.round, played, ended.warnings)

    def _send_started(self) -> None:
        """Tell the run of started levels and idle lanes that no report has carried."""
        outbox = self._outbox
        if outbox.started or outbox.reserving:
            with contextlib.suppress(FencedError):  # this call holds no report that could be lost
                self._link.report(
                    self._epoch, self._session, Reports(), outbox.started, outbox.reserving
                )
            outbox.started = set()
            outbox.reserving = set()

    def _report(self, reports: Reports, last: bool = False) -> None:
        """Send reports. With the `last` of a rollout, give up the levels held in reserve."""
        outbox = self._outbox
        idle_lanes = outbox.reserving if last else ()
        round, warnings = self._link.report(
            self._epoch, self._session, reports, outbox.started, idle_lanes
        )
        outbox.started.clear()
        if last:
            outbox.reserving.clear()
        if self._round_confirmed and round != self._round and not self._link.live:
            self._drop_prefetched()
            warnings = [*warnings, ADVANCED_IN_ROLLOUT]
        warn(self._link.name, warnings)

    def state_dict(self, lanes: list[int] | None = None) -> dict[str, Any]:
        """Send waiting reports, and return each lane's place in this round and running episode.

        `lanes` limits the state to those lanes. Save the run after this call, so that the run's
        state holds the reports.
        """
        with self._lock:
            self.flush()
            chosen = [self._checked_lane(lane) for lane in lanes or range(self.lanes)]
            ordinals = [[lane, self._ordinals.item(lane)] for lane in chosen]
            return {
                "kind": "worker",
                "version": VERSION,
                "number": self.number,
                "round": self._round,
                "ordinals": ordinals,
                "running": self._running.unfinished(chosen),
            }

    def _checked_lane(self, lane: object) -> int:
        return arguments.whole("lane", lane, 0, self.lanes - 1)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a `state_dict()`. Load the run's state first."""
        round, ordinals, running = self.read_state(state)
        with self._lock:
            if self._epoch != self._link.epoch:
                self._open()
                self._start_session()
            self._drop_prefetched()
            self._is_new_copy = False
            self._loaded_round = round
            self._finishing_round = None
            self._drawn_round = -1
            self._running.load(list(ordinals), running)
            if round > self._round:
                self._round, self._ordinals = round, np.zeros_like(self._ordinals)
            if round == self._round:  # otherwise that round is over, and its ordinals with it
                for lane, ordinal in ordinals.items():
                    self._ordinals[lane] = ordinal

    def read_state(self, state: dict[str, Any]) -> tuple[int, dict[int, int], np.ndarray]:
        """Return a state's round, ordinals by lane and running draws. Raise if it does not fit."""
        arguments.saved_state(state, "worker", VERSION)
        try:
            state = upgrade_worker(state)
            saved_worker = state["number"]
            round = arguments.round_number(state["round"])
            ordinals = {
                self._checked_lane(lane): arguments.whole("ordinal", ordinal)
                for lane, ordinal in state["ordinals"]
            }
            draws = [tuple(draw) for draw in state["running"]]
            running = np.array(draws, DRAW).reshape(len(ordinals))  # raises unless one for each
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise SnapshotError(f"this state does not fit {self!r}: {error}") from None
        if saved_worker != self.number:
            raise SnapshotError(
                f"this state is of worker {saved_worker}, not of worker {self.number}"
            )
        return round, ordinals, running


class _Rollout:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def __enter__(self) -> Worker:
        self._worker._thread.open_rollouts += 1
        return self._worker

    def __exit__(self, *exception: object) -> None:
        thread = self._worker._thread
        thread.open_rollouts -= 1
        if not thread.open_rollouts:
            self._worker.flush()


def holds_reports(link: Link) -> bool:
    """Return whether this thread is in a rollout of the link's run, with unsent reports."""
    return any(worker._thread.open_rollouts and worker._outbox.size for worker in _workers_of(link))


def in_rollout(link: Link) -> bool:
    """Return whether this thread is in a rollout of the link's run."""
    return any(worker._thread.open_rollouts for worker in _workers_of(link))


def flush_workers(link: Link) -> None:
    for worker in _workers_of(link):
        if worker._epoch == link.epoch:
            worker.flush()


def _workers_of(link: Link) -> list[Worker]:
    return [worker for worker in _all_workers() if worker._link is link]


def _all_workers() -> list[Worker]:
    # `valuerefs` makes a copy, so another thread may open a worker meanwhile.
    workers = [reference() for reference in _workers.valuerefs()]
    return [worker for worker in workers if worker is not None]


def _after_fork() -> None:
    # The parent still sends what it had batched, and may have held the lock.
    for worker in _all_workers():
        worker._start_process()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
