"""`Run`: what a trainer does with a curriculum."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from seedsched.config import Config
from seedsched.core import snapshot
from seedsched.core.model import differences
from seedsched.core.reports import FRAGMENT, Reports
from seedsched.errors import SnapshotError
from seedsched.run import arguments, rows
from seedsched.run.link import Link, warn
from seedsched.run.worker import ADVANCED_IN_ROLLOUT, Assignment, Worker, holds_reports

_BATCH = 1 << 16


class Run:
    """One curriculum. Get it from `Scheduler(config)` or `Client.open_run(name, config)`."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def __repr__(self) -> str:
        return f"<seedsched run {self.name!r} of {len(self._link.levels)} levels>"

    @property
    def name(self) -> str:
        return self._link.name

    @property
    def config(self) -> Config:
        return Config.of(self._link.config())

    @property
    def round(self) -> int:
        return self._link.round()

    def worker(self, worker: int, lanes: int = 1) -> Worker:
        """Open a worker number. An earlier handle of that number is fenced off."""
        return Worker(self._link, worker, lanes)

    def advance(self, *, episodes: bool = False) -> rows.RoundSummary:
        """Fold in the reports and begin the next round. Call it with no rollout open.

        With `episodes=True`, the summary lists the episodes that were folded in, by ticket.
        """
        if not self._link.live and holds_reports(self._link):
            warn(self.name, [ADVANCED_IN_ROLLOUT])
        result = self._link.advance(episodes)
        warn(self.name, result.warnings)
        played = (
            rows.episodes(result.outcomes, result.round - 1, self._link.levels) if episodes else []
        )
        return rows.RoundSummary(result.round, played, result.warnings)

    def report_score(
        self, ticket: int | Assignment, total: float, steps: int, first_step: int = 0
    ) -> None:
        """Report the sum of a per-step score over `steps` steps of an episode.

        Each (ticket, first_step) counts once. The episode's score is the mean over its steps,
        and applies when the fragments cover the finished episode.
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

    def levels(self) -> list[rows.LevelRow]:
        """Every level with its statistics, in the order of the config."""
        return list(self.iter_levels())

    def iter_levels(self) -> Iterator[rows.LevelRow]:
        """`levels()` a page at a time, for runs too large to hold as objects."""
        for page in self._link.level_rows():
            yield from rows.level_rows(page, self._link.levels)

    def status(self, top: int = 10) -> rows.RunStatus:
        status = self._link.status(arguments.whole("top", top, 0, 10_000))
        return rows.run_status(self.name, status, self._link.levels)

    def snapshot(self) -> bytes:
        """The run's whole state, with the reports that wait for the next `advance()`."""
        return self._link.snapshot()

    def state_dict(self) -> dict[str, Any]:
        return {"kind": "run", "version": 1, "snapshot": self.snapshot()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Roll this run back, or forward, to a `state_dict()` of a run with the same config.

        Older handles are fenced off. This handle's workers rejoin when they, or their
        environments, load their own state.
        """
        arguments.saved_state(state, "run", 1)
        if "snapshot" not in state:
            raise SnapshotError("this run state is damaged: it has no snapshot")
        saved = snapshot.decode(state["snapshot"]).get("config")
        if changes := differences(saved, self._link.config().to_dict()):
            raise SnapshotError(
                "the saved run has another config (saved -> this run): " + "; ".join(changes)
            )
        self._link.restore(state["snapshot"])
