"""`Run`: what a trainer does with a curriculum."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from seedsched.config import Config
from seedsched.config.strategy_classes import adopt_imported
from seedsched.core import snapshot, stored
from seedsched.core.curriculum import mismatches, with_strategy
from seedsched.core.environment import EnvironmentSpec
from seedsched.core.reports import FRAGMENT, Reports
from seedsched.core.steering_commands import DescribeEnvironment
from seedsched.errors import SnapshotError
from seedsched.run import arguments, rows
from seedsched.run.link import Link, warn
from seedsched.run.steerable import Steerable
from seedsched.run.training import RunConfig
from seedsched.run.worker import ADVANCED_IN_ROLLOUT, Assignment, Worker, holds_reports

_BATCH = 1 << 16
_ADVANCED_TWICE = (
    "another handle has advanced this run since this one last did, so a training iteration takes "
    "more than one round. With several ranks, call run.advance(round=iteration) on each"
)


class Run(Steerable):
    """One curriculum in progress. Get it from `Scheduler(config)` or `Client.open_run()`.

    Training goes in *rounds*. Within a round, workers draw levels from a fixed distribution and
    report their episodes. `advance()` ends the round, and the strategy learns from those reports:

        worker = run.worker(0)
        for iteration in range(100):
            assignment = worker.next_level()
            worker.report(assignment, episode_return=10.0, length=57, score=0.4)
            run.advance()

    A call that changes the run applies whole or not at all. If one raises, it can be made again.
    """

    _began: tuple[str, int] | None = None  # the epoch and round that its last `advance` began
    _found_trained: str | None = None  # its epoch, if `open_run` had a config and found rounds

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
        return RunConfig.of_run(self._link.config(), self._link.training)

    def _describe_environment(self, spec: EnvironmentSpec) -> None:
        if spec.to_json() not in self._link.training.environments:
            self._link.steer(DescribeEnvironment(spec.to_json()))
            self._link.synced()

    def _inherits(self) -> bool:
        """Whether this may be a new job that found an old one's run. Loading a state settles it."""
        return self._found_trained == self._link.epoch

    def _inheritance(self) -> str:
        return (
            f"the daemon's run {self.name!r} had been trained before this job opened it. To start "
            "afresh, choose another name, or delete that run with `seedsched runs delete`. To "
            "continue it, load your checkpoint's state, or open it with no config"
        )

    @property
    def round(self) -> int:
        """How many rounds have ended so far."""
        return self._link.round()

    def worker(self, worker: int, lanes: int = 1) -> Worker:
        """Return the handle through which one rollout process draws levels and reports episodes.

        Args:
            worker: Its number, from 0. Give each process its own: opening a number again makes
                the earlier handle raise `FencedError`.
            lanes: How many environments it plays side by side.
        """
        return Worker(self._link, worker, lanes)

    def advance(self, *, episodes: bool = False, round: int | None = None) -> rows.RoundSummary:
        """End the round: the strategy learns from the reports, and later draws follow it.

        Call this once per training iteration, after every `with worker.rollout()` block has ended.

        Args:
            episodes: Whether to list the round's episodes in the result, ordered by ticket.
            round: The round to end, counted from 0. If it has already ended, nothing changes, so
                every rank of a job may make this call once all have finished their rollouts.
                Until the next round ends, each gets the same result.

        Returns:
            The new `round`, the `episodes`, and the `warnings` that were also issued.

        Raises:
            InvalidArgumentError: `round` has not begun yet.
        """
        if round is not None:
            round = arguments.whole("round", round, 0, 2**62)
        if not self._link.live and holds_reports(self._link):
            warn(self.name, [ADVANCED_IN_ROLLOUT])
        if self._began is None and self._inherits():
            logging.getLogger("seedsched").warning("seedsched: %s", self._inheritance())
        result = self._link.advance(episodes, round)
        before, self._began = self._began, (self._link.epoch, result.round)
        if round is None and before and before[0] == self._link.epoch and not self._link.live:
            warn(self.name, [_ADVANCED_TWICE] if result.round > before[1] + 1 else [])
        warn(self.name, result.warnings)
        catalog = self._link.catalog
        played = rows.episodes(result.outcomes, result.round - 1, catalog) if episodes else []
        return rows.RoundSummary(result.round, played, result.warnings)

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
        """`report_score` for many `(ticket, total, steps, first_step)` at once."""
        records = np.array(
            [
                (
                    arguments.whole("ticket", getattr(ticket, "ticket", ticket), 0, 2**63 - 1),
                    arguments.whole("first_step", first_step),
                    arguments.whole("steps", steps, 1),
                    arguments.finite("a score's total", total),
                )
                for ticket, total, steps, first_step in fragments
            ],
            FRAGMENT,
        )
        for start in range(0, len(records), _BATCH):
            reports = Reports(fragments=records[start : start + _BATCH])
            warn(self.name, self._link.report(self._link.epoch, None, reports)[1])

    def levels(self, *, retired: bool = False) -> list[rows.LevelRow]:
        """Every level with its statistics, in the order of the config.

        With `retired`, those follow that were trained on before `reconfigure` took them out.
        """
        return list(self.iter_levels(retired=retired))

    def iter_levels(self, *, retired: bool = False) -> Iterator[rows.LevelRow]:
        """`levels()` a page at a time, for runs too large to hold as objects."""
        for page in self._link.level_rows(retired):
            yield from rows.level_rows(page, rows.Naming.of(self._link.catalog))

    def status(self, top: int = 10) -> rows.RunStatus:
        """Return the run's progress, its workers, its warnings and its `top` likeliest levels."""
        status = self._link.status(arguments.whole("top", top, 0, 10_000))
        return rows.run_status(self.name, status, rows.Naming.of(self._link.catalog))

    def snapshot(self) -> bytes:
        """Return the run's whole state, with the reports that wait for the next `advance()`.

        `Scheduler.restore` and `Client.restore_run` take these bytes. They hold no pickle.
        """
        return self._link.snapshot()

    def state_dict(self) -> dict[str, Any]:
        """Return `snapshot()` in a dict, to put in your checkpoint. Save the environments first."""
        return {"kind": "run", "version": 1, "snapshot": self.snapshot()}

    def load_state_dict(self, state: dict[str, Any], *, any_seed: bool = False) -> None:
        """Roll this run back, or forward, to a `state_dict()` of a run with the same config.

        If either run was reconfigured, it is the configs that they began with that must match.

        Its workers raise `FencedError` until they, or their environments, load their own state.
        Other handles of the run must be opened again, or else load the same state: several ranks
        may each make this call, if all have opened the run and its workers before the first does.

        Args:
            state: What `state_dict()` returned.
            any_seed: Accept a state whose config has another seed, and take that seed.

        Raises:
            SnapshotError: The state is damaged, or its config differs from this run's.
        """
        self._load(state, any_seed)

    def _load(self, state: dict[str, Any], any_seed: bool, or_strategy: str | None = None) -> None:
        """`or_strategy` is accepted in the saved run as well as this run's own."""
        arguments.saved_state(state, "run", 1)
        if "snapshot" not in state:
            raise SnapshotError("this run state is damaged: it has no snapshot")
        tree, _ = snapshot.outline(state["snapshot"])
        origin, current = self._link.catalog.origin, self._link.config().to_dict()
        try:
            saved, saved_origin = tree["config"], stored.history_in(tree).get("origin", "")
            current["seed"] = saved["seed"] if any_seed else current["seed"]
            changes = mismatches(saved, current, saved_origin, origin)
            if or_strategy and not mismatches(
                saved, with_strategy(current, or_strategy), saved_origin
            ):
                changes = []
        except (KeyError, TypeError, AttributeError) as error:
            raise snapshot.damaged(repr(error)) from None
        if changes:
            raise SnapshotError(
                "the saved run has another config (saved -> this run): " + "; ".join(changes)
            )
        adopt_imported(saved.get("strategy"))
        self._link.restore(state["snapshot"])


def run_of(worker: Worker) -> Run:
    """A handle of the run that `worker` belongs to."""
    return Run(worker._link)
