"""Turns the rounds that have ended into rows and figures, and hands them to the sinks."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence

from seedsched.core.run_state import Advanced
from seedsched.errors import FencedError, RunNotFoundError
from seedsched.evaluation.results import Evaluation
from seedsched.logs.folder_status import TOP_LEVELS
from seedsched.logs.sinks import Position, Round, Sink, round_metrics
from seedsched.processes import defer_interrupts
from seedsched.run.rows import RunStatus
from seedsched.run.run import Run

# A status takes a pass over the levels, so a run with more levels gets a status every few rounds.
_LEVELS_PER_ROUND = 1 << 16


class LogWriter:
    """Hands rounds that have ended to a list of sinks. `seedsched train` needs no more of a log."""

    def __init__(self, sinks: Sequence[Sink], run: Run, start: Position) -> None:
        self._sinks = sinks
        self._run = run
        self._view = run.view
        self._position = start  # of the last round that led to the run's state
        self._rounds_to_status = 0

    def __enter__(self) -> LogWriter:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def write(
        self,
        ended: Sequence[Advanced],
        fingerprints: Mapping[str, str] = {},
        scalars: Mapping[str, float] = {},
        iteration: int | None = None,
    ) -> None:
        """Write these rounds. `fingerprints` and `scalars` belong to the last round.

        `iteration` is a trainer's own number for a round, where the run may count otherwise.
        """
        if not ended:
            return
        several_games = self._view.catalog.current.return_bounds is not None
        rounds = []
        for round, env_steps in zip(ended, self._steps_after(ended)[1:], strict=True):
            is_last = round is ended[-1]
            status = self._status_if_due(ended) if is_last else None
            rounds.append(
                Round(
                    end=Position(iteration or round.iteration, env_steps),
                    ended=round,
                    status=status,
                    metrics=round_metrics(round.outcomes, status, several_games),
                    fingerprints=fingerprints if is_last else {},
                    scalars=scalars if is_last else {},
                )
            )
        start = self._position
        for sink in self._sinks:
            sink.rounds(start, rounds)
            # Once the first sink has the rounds, they are not sent again, even if another fails.
            self._position = rounds[-1].end

    def _status_if_due(self, ended: Sequence[Advanced]) -> RunStatus | None:
        """Return the run's status, unless it is not due or the run has gone on since."""
        self._rounds_to_status -= 1
        if self._rounds_to_status > 0 and not any(round.steered for round in ended):
            return None
        status = self._run.status(top=TOP_LEVELS)
        if status.round > ended[-1].iteration and not self._view.live:
            return None
        self._rounds_to_status = math.ceil(status.levels / _LEVELS_PER_ROUND)
        return status

    def write_evaluation(self, at: Position, result: Evaluation, name: str = "") -> None:
        for sink in self._sinks:
            sink.evaluation(at, result, name)
            sink.catch_up()  # many scripts end here, and never close their log

    def write_scalars(self, env_steps: int, scalars: Mapping[str, float]) -> None:
        for sink in self._sinks:
            sink.scalars(env_steps, scalars)

    def _steps_after(self, rounds: Sequence[Advanced]) -> list[int]:
        """Return the steps at the log's position, and after each of these rounds."""
        totals = [self._position.env_steps]
        for round in rounds:
            if round.exact:
                totals.append(round.steps)
            else:
                totals.append(totals[-1] + round.steps - round.steps_before)
        return [min(total, totals[-1]) for total in totals]  # an estimate may pass a later count

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for sink in self._sinks:
                stack.callback(sink.close)
            if all(sink.is_open for sink in self._sinks) and self._view.reachable():
                with contextlib.suppress(FencedError, RunNotFoundError), defer_interrupts():
                    self._finish()

    def _finish(self) -> None:
        """Make the last writes, before the sinks close."""
        for sink in self._sinks:
            sink.catch_up()
