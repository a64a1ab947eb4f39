"""`Run`: what a trainer does with a curriculum."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from seedsched.config import Config
from seedsched.config.config import ConfigLike, config_of_run, given_keys
from seedsched.config.imports import adopt_imported
from seedsched.core import games, limits, snapshot
from seedsched.core.commands import Pin, Probe, Reconfigure, SetWeights, Steer, Steps
from seedsched.core.config import mismatches
from seedsched.core.distributions import checked_weights
from seedsched.core.level_ids import Catalog
from seedsched.core.levels import Level, LevelSet
from seedsched.core.reports import FRAGMENT, OUTCOME, Reports, widened
from seedsched.core.run_state import Advanced
from seedsched.core.steering import ALL_LANES
from seedsched.errors import (
    ConfigError,
    InvalidArgumentError,
    RunExistsError,
    SnapshotError,
    suggest,
)
from seedsched.run import arguments, restore, rows
from seedsched.run.link import Link, warn
from seedsched.run.view import RunView
from seedsched.run.worker import (
    ADVANCED_IN_ROLLOUT,
    Assignment,
    Worker,
    flush_workers,
    holds_reports,
    in_rollout,
)

STATE_VERSION = 1  # of `Run.state_dict()`
_MAX_TICKET = 2**63 - 1
_ROWS_AT_ONCE = 1024  # rows are built in batches, since a caller may want only the first few

LevelLike = Level | int | str  # an int is a bare seed, and a string is a task's name

_ADVANCED_TWICE = (
    "another handle has advanced this run since this handle last did, so a training iteration "
    "takes more than one round. With several ranks, call run.advance(round=iteration) on each"
)
_STEERED_IN_ROLLOUT = (
    "the run was steered while a rollout was open, so levels that were fetched ahead may still be "
    "played. Leave every `with worker.rollout()` block first"
)


class Run:
    """One curriculum in progress. Get it from `Scheduler(config)` or `Client.open_run()`.

    Training goes in *rounds*. Within a round, workers draw levels from a fixed distribution and
    report their episodes. `advance()` ends the round, and the strategy learns from those reports:

        worker = run.worker(0)
        for iteration in range(100):
            assignment = worker.next_level()
            worker.report(assignment, episode_return=10.0, length=57, score=0.4)
            run.advance()

    A call that changes the run applies whole or not at all. A call that raises can be repeated.
    Steering holds from the next draw, and goes into snapshots and checkpoints.
    """

    _began: tuple[str, int] | None = None  # the epoch and round that this handle last advanced to
    _own_workers: frozenset[int] = frozenset()  # the worker numbers that this handle has opened

    def __init__(self, link: Link) -> None:
        self._link = link

    def __repr__(self) -> str:
        return f"<seedsched run {self.name!r} of {len(self._link.catalog.current)} levels>"

    @property
    def name(self) -> str:
        """The run's name on its daemon; "local" for a `Scheduler`."""
        return self._link.name

    @property
    def config(self) -> Config:
        """The run's curriculum, with every default filled in.

        It also knows how the run's environments were built, and every level that the run has had,
        so pass this very object to `seedsched.evaluate`.
        """
        self._link.synced()
        return config_of_run(self._link.config(), self._link.training)

    @property
    def view(self) -> RunView:
        """What seedsched's environments, scorers and logs use of the run."""
        return RunView(self._link)

    @property
    def round(self) -> int:
        """How many rounds have ended so far."""
        return self._link.progress().round

    def worker(self, worker: int, lanes: int = 1) -> Worker:
        """Return the handle through which one rollout process draws levels and reports episodes.

        Args:
            worker: The worker number, from 0. Give each process its own: opening a number again
                makes the earlier handle raise `FencedError`.
            lanes: How many environments the worker plays side by side.
        """
        opened = Worker(self._link, worker, lanes)
        self._own_workers |= {opened.number}
        return opened

    def advance(self, *, episodes: bool = False, round: int | None = None) -> rows.RoundSummary:
        """End the round: the strategy learns from the reports, and later draws follow it.

        Call this once per training iteration, after every `with worker.rollout()` block has ended.

        Args:
            episodes: Whether to list the round's episodes in the result, ordered by ticket.
            round: The round to end, counted from 0. If it has already ended, nothing changes, so
                every rank of a job may make this call once all have finished their rollouts.
                Each gets the same episodes.

        Returns:
            The new `round`, the `episodes`, and the `warnings` that were also issued.

        Raises:
            InvalidArgumentError: `round` has not started yet.
            RunExistsError: `open_run` was given a config, but found the run of an earlier job.
        """
        ended = end_round(self, round, episodes=episodes)
        played = rows.episode_rows(ended, self._link.catalog) if episodes else []
        return rows.RoundSummary(ended.round, played, ended.warnings)

    def report_score(
        self, ticket: int | Assignment, total: float, steps: int, first_step: int = 0
    ) -> None:
        """Report a score after the episode, for example from the learner.

        An episode that spans rollouts is reported one piece at a time. Its score is the mean over
        its steps, and applies once the pieces cover all of it. A repeated piece counts once.

        Args:
            ticket: The episode's `Assignment`, or its `ticket`.
            total: The sum of the score over this piece's steps.
            steps: How many steps the piece has.
            first_step: How many steps of the episode came before it.
        """
        self.report_scores([(ticket, total, steps, first_step)])

    def report_scores(self, fragments: Iterable[tuple[int | Assignment, float, int, int]]) -> None:
        """Do `report_score` for many `(ticket, total, steps, first_step)` at once."""
        checked = [
            (
                arguments.whole("ticket", getattr(ticket, "ticket", ticket), 0, _MAX_TICKET),
                arguments.whole("first_step", first_step),
                arguments.whole("steps", steps, 1),
                arguments.finite("a score's total", total),
            )
            for ticket, total, steps, first_step in fragments
        ]
        self.view.report_scores(Reports(fragments=np.array(checked, FRAGMENT)))

    def pin(
        self, worker: int, levels: Iterable[LevelLike] | LevelLike | None, lane: int | None = None
    ) -> None:
        """Have a worker, or one of its lanes, play only these levels, with equal chances.

            run.pin(worker=2, levels=[17])

        Running episodes go on. The strategy still learns from what pinned lanes play.

        Args:
            worker: The worker number. The worker need not be open yet.
            levels: `Level`s, bare seeds or names of tasks. None lifts the pin. Lifting a whole
                worker's pin also lifts the pins of its lanes.
            lane: Only this lane. Its pin wins over its worker's, and both win over `set_weights`.

        Raises:
            InvalidArgumentError: A level is outside the pools, or a bare seed is in several games.
        """
        worker = arguments.whole("worker", worker, 0, limits.MAX_WORKERS - 1)
        lane = ALL_LANES if lane is None else arguments.whole("lane", lane, 0, limits.MAX_LANES - 1)
        if isinstance(levels, Mapping):
            raise InvalidArgumentError(
                "pinned levels are equally likely; to give them weights, call set_weights"
            )
        listed: Iterable[LevelLike]
        if levels is None:
            listed = []
        elif isinstance(levels, str) or not isinstance(levels, Iterable):
            listed = [levels]
        else:
            listed = levels
        level_ids = _level_ids(self._link.synced(), listed)
        if levels is not None and not len(level_ids):
            raise InvalidArgumentError(
                "levels is empty; give at least one, or None to lift the pin"
            )
        self._steer(Pin(worker, lane, level_ids))

    def set_weights(self, weights: Mapping[Any, float] | ArrayLike | None) -> None:
        """Draw levels in proportion to these weights, in place of the strategy's.

            run.set_weights({17: 3.0, 40: 1.0})

        The strategy goes on learning, and takes over again after `set_weights(None)`.

        Args:
            weights: By `Level`, bare seed or task name, where a level that is left out gets 0. Or
                an array in the order of `run.levels()`.

        Raises:
            InvalidArgumentError: A level is outside the pools, a weight is negative or not finite,
                or all are 0.
        """
        catalog = self._link.synced()
        if weights is None:
            level_ids = np.empty(0, np.int64)
            values = np.empty(0)
        elif isinstance(weights, Mapping):
            level_ids = _level_ids(catalog, weights)
            values = np.array([arguments.finite("a weight", weight) for weight in weights.values()])
        else:
            by_index = _weights_by_index(weights, catalog.current)
            level_ids = catalog.ids(np.flatnonzero(by_index))
            values = by_index[by_index > 0]
        if weights is not None and not values.any():
            raise InvalidArgumentError("give some level a weight above 0, or pass None")
        self._steer(SetWeights(level_ids, values))

    def reconfigure(self, config: ConfigLike) -> None:
        """Change the strategy, its options or the pools, and keep what the run has learned.

            run.reconfigure({"strategy": "frontier"})

        Levels that stay keep their statistics, and episodes in flight still count. A level that
        leaves is *retired*: if it was trained on, it counts toward the budget for good.

        Args:
            config: A `Config`, a mapping of its keys, or a file. Keys that are left out keep their
                values, so the budget rises only if you say so. `seed`, `updates` and
                `ticket_rounds` cannot change, and `metrics` can only grow.

        Raises:
            ConfigError: The result is not valid, is over the budget, or retires all of a pin.
        """
        changes = given_keys(config, must_import=self._link.in_process)
        flush_workers(self._link)  # so that they give up the levels that they fetched ahead
        self._steer(Reconfigure(changes))
        self._link.synced()

    def report_probe(
        self,
        level: LevelLike,
        episode_return: float,
        length: int,
        score: float | None = None,
        success: bool | None = None,
        metrics: Mapping[str, float] | None = None,
    ) -> None:
        """Tell the strategy of an episode that was played only to measure, and not trained on.

        A probe applies with the round's other reports. It counts in no episode total, mean,
        coverage or budget. `level` must be in the pools, and the other arguments are as for
        `Worker.report`. `plr` takes only a probe's `score`.
        """
        self.report_probes([(level, episode_return, length, score, success, metrics)])

    def report_probes(self, probes: Iterable[tuple[Any, ...]]) -> None:
        """Do `report_probe` for many at once. Each tuple has that method's arguments, in order."""
        catalog = self._link.synced()
        # Score, success and metrics, the last three of the six arguments, may be left out.
        padded: list[tuple[Any, ...]] = [(*probe, None, None, None)[:6] for probe in probes]
        level_ids = _level_ids(catalog, [probe[0] for probe in padded])
        outcomes = []
        for level_id, probe in zip(level_ids, padded, strict=True):
            _, episode_return, length, score, success, _ = probe
            outcome = arguments.checked_outcome(episode_return, length, score, success)
            outcomes.append((0, level_id, *outcome))  # a probe has no ticket
        records = widened(np.array(outcomes, OUTCOME), len(catalog.metrics))
        for row, (*_, metrics) in enumerate(padded):
            values = arguments.checked_metrics(metrics or {}, catalog.metrics)
            if not all(map(math.isnan, values)):
                records["metrics"][row] = values
        if outcomes:
            warn(self._link.name, self._link.steer(Probe(records)))

    def _steer(self, command: Steer) -> None:
        warnings = list(self._link.steer(command))
        if in_rollout(self._link) and not self._link.live:
            warnings.append(_STEERED_IN_ROLLOUT)
        warn(self._link.name, warnings)

    def levels(self, *, retired: bool = False) -> list[rows.LevelRow]:
        """Return every level with its statistics, in the order of the config.

        With `retired`, the list ends with the levels that were trained on before `reconfigure`
        took them out.
        """
        return list(self.iter_levels(retired=retired))

    def iter_levels(self, *, retired: bool = False) -> Iterator[rows.LevelRow]:
        """Yield `levels()` a page at a time, for runs too large to hold as objects."""
        for page in self._link.level_rows(retired):
            catalog = self._link.catalog  # kept, since the caller may reconfigure within the page
            for start in range(0, len(page), _ROWS_AT_ONCE):
                yield from rows.level_rows(page[start : start + _ROWS_AT_ONCE], catalog)

    def probabilities(self) -> np.ndarray:
        """Return each level's chance in one draw, in the order of `levels()`. Pins are left out."""
        return self._link.probabilities()

    def status(self, top: int = 10) -> rows.RunStatus:
        """Return the run's progress, its workers, its warnings and its `top` likeliest levels."""
        return self._link.status(arguments.whole("top", top, 0, 10_000))

    def snapshot(self) -> bytes:
        """Return the run's whole state, with the reports that wait for the next `advance()`.

        `Scheduler.restore` and `Client.restore_run` take these bytes. They hold no pickle.
        """
        if holds_reports(self._link):
            flush_workers(self._link)
        return self._link.snapshot()

    def state_dict(self) -> dict[str, Any]:
        """Return `snapshot()` in a dict, to put in your checkpoint. Save the environments first."""
        return {"kind": "run", "version": STATE_VERSION, "snapshot": self.snapshot()}

    def load_state_dict(
        self, state: dict[str, Any], *, any_seed: bool = False, any_strategy: bool = False
    ) -> None:
        """Roll this run back, or forward, to a `state_dict()` of a run with the same config.

        If either run was reconfigured, it is the configs that they began with that must match.

        The workers raise `FencedError` until they, or their environments, load their own state.
        Other handles of the run must be opened again, or else load the same state: several ranks
        may each make this call, if all have opened the run and its workers before the first does.

        Args:
            state: What `state_dict()` returned.
            any_seed: Accept a state whose config has another seed, and take that seed.
            any_strategy: Accept a state with another strategy or other options, and take those.

        Raises:
            SnapshotError: The state is damaged, or its config differs from this run's.
        """
        arguments.saved_state(state, "run", STATE_VERSION)
        if "snapshot" not in state:
            raise SnapshotError("this run state is damaged: it has no snapshot")
        tree = restore.read_outline(state["snapshot"])
        origin = self._link.catalog.origin
        current = self._link.config().to_dict()
        try:
            saved = tree["config"]
            saved_origin = tree["catalog"]["origin"]
            if any_seed:
                current["seed"] = saved["seed"]
            if any_strategy:
                current["strategy"] = saved["strategy"]
            changes = mismatches(saved, current, saved_origin, origin)
        except (KeyError, TypeError, AttributeError) as error:
            raise snapshot.damaged(repr(error)) from None
        if changes:
            raise SnapshotError(
                "the saved run has another config (saved -> this run): " + "; ".join(changes)
            )
        adopt_imported(saved.get("strategy"))
        self._link.restore(state["snapshot"])


def end_round(
    run: Run, round: int | None, env_steps: int | None = None, episodes: bool = True
) -> Advanced:
    """Do `run.advance`. If given, `env_steps` replaces the count of the environments."""
    link = run._link
    if round is not None:
        round = arguments.round_number(round)
    elif link.finishes_rounds:
        raise InvalidArgumentError(
            "finish_round() already ends this run's rounds, so this would end one more while other "
            "workers play. To log a round that has ended, call log.advance(round=iteration)"
        )
    if not link.live and holds_reports(link):
        warn(link.name, [ADVANCED_IN_ROLLOUT])
    refuse_inherited_run(run)
    steps = link.steps.so_far(round) if env_steps is None else Steps(env_steps)
    ended = link.advance(episodes, round, steps)
    if round is not None and ended.iteration != round + 1:  # the run has no record of that round
        return Advanced(ended.round, ended.outcomes[:0], [])
    link.steps.follow(ended)
    previous = run._began
    run._began = (link.epoch, ended.round)
    if round is None and previous is not None and not link.live:
        previous_epoch, previous_round = previous
        if previous_epoch == link.epoch and ended.round > previous_round + 1:
            warn(link.name, [_ADVANCED_TWICE])
    if previous != run._began:  # otherwise this handle has already issued that round's warnings
        warn(link.name, ended.warnings)
    return ended


def refuse_inherited_run(run: Run) -> None:
    """Raise if this job has found a run that an earlier job trained.

    A handle that opened only new worker numbers is taken for a late rank of the same job.
    """
    earlier_job = run._link.earlier_job
    message = run.view.already_trained_message()
    if earlier_job is None or message is None:
        return
    is_late_rank = bool(run._own_workers) and run._own_workers.isdisjoint(earlier_job.workers)
    if not is_late_rank:
        raise RunExistsError(message)


def run_of(worker: Worker) -> Run:
    """Return a handle of the run that `worker` belongs to."""
    return Run(worker._link)


def _weights_by_index(weights: ArrayLike, levels: LevelSet) -> np.ndarray:
    if hasattr(weights, "detach"):  # a torch tensor
        weights = weights.detach().cpu()
    try:
        return checked_weights(weights, levels, "the call of set_weights")
    except ConfigError as error:
        raise InvalidArgumentError(str(error)) from None


def _level_ids(catalog: Catalog, levels: Iterable[object]) -> np.ndarray:
    level_indices = [_level_index(catalog.current, level) for level in levels]
    return catalog.ids(np.array(level_indices, np.int64))


def _level_index(levels: LevelSet, given: object) -> int:
    given = getattr(given, "level", given)  # a row, or an assignment
    if isinstance(given, str):
        if given not in levels.task_indices:
            hint = suggest(given, levels.task_indices) if levels.has_tasks else "it has no tasks"
            raise InvalidArgumentError(f"the run's pools have no task named {given!r:.100}; {hint}")
        return levels.task_indices[given]
    if not isinstance(given, Level):
        candidates = [Level(*game, arguments.start_level(given)) for game in levels.games]
    elif given.name is None:
        game = games.resolve(given.env_name, given.distribution_mode)
        candidates = [Level(*game, given.start_level)]
    else:
        candidates = [given]
    matches = [index for index in map(levels.index_of, candidates) if index >= 0]
    if not matches:
        hint = "; name a task by its name" if levels.has_tasks else ""
        raise InvalidArgumentError(f"level {given} is outside the run's pools{hint}")
    if len(matches) > 1:
        raise InvalidArgumentError(
            f"seed {given} is ambiguous: it is {levels[matches[0]]} and {levels[matches[1]]}. "
            "Pass a seedsched.Level"
        )
    return matches[0]
