"""Turns the rounds that have ended into rows and figures, and hands them to the sinks."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

from seedsched.core.run_state import Advanced
from seedsched.errors import (
    FencedError,
    RunNotFoundError,
)
from seedsched.evaluation.results import Evaluation
from seedsched.logs.folder_status import TOP_LEVELS
from seedsched.logs.sinks import (
    Position,
    Round,
    Sink,
    round_metrics,
)
from seedsched.processes import defer_interrupts
from seedsched.run.rows import RunStatus
from seedsched.run.run import Run

# A status takes a pass over the levels, so a run with more has one only every few rounds.
_LEVELS_PER_ROUND = 1 << 16


class LogWriter:
    """Hands rounds that have ended to a list of sinks. `seedsched train` needs no more of a log."""

    def __init__(self, sinks: Sequence[Sink], run: Run, start: Position) -> None:
        self._sinks, self._run, self._view = sinks, run, run.view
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
        """Write these rounds. `fingerprints` and `scalars` are those of the last.

        `iteration` is a trainer's own number for a round, where the run may count otherwise.
        """
        if not ended:
            return
        several_games = self._view.catalog.current.return_bounds is not None
        rounds = []
        for each, steps in zip(ended, self._ends(ended)[1:], strict=True):
            is_last = each is ended[-1]
            status = self._status_if_due(ended) if is_last else None
            metrics = round_metrics(each.outcomes, status, several_games)
            own = (fingerprints, scalars) if is_last else ({}, {})
            end = Position(iteration or each.iteration, steps)
            rounds.append(Round(end, each, status, metrics, *own))
        start = self._position
        for sink in self._sinks:
            sink.rounds(start, rounds)
            self._position = rounds[-1].end  # unless the first has failed, they are not sent again

    def _status_if_due(self, ended: Sequence[Advanced]) -> RunStatus | None:
        """Return the run's status, unless it is not due or the run has gone on since."""
        self._rounds_to_status -= 1
        if self._rounds_to_status > 0 and not any(each.steered for each in ended):
            return None
        status = self._run.status(top=TOP_LEVELS)
        if status.round > ended[-1].iteration and not self._view.live:
            return None
        self._rounds_to_status = -(-status.levels // _LEVELS_PER_ROUND)
        return status

    def write_evaluation(self, at: Position, result: Evaluation, name: str = "") -> None:
        for sink in self._sinks:
            sink.evaluation(at, result, name)
            sink.catch_up()  # many scripts end here, and never close their log

    def write_scalars(self, env_steps: int, scalars: Mapping[str, float]) -> None:
        for sink in self._sinks:
            sink.scalars(env_steps, scalars)

    def _ends(self, rounds: Sequence[Advanced]) -> list[int]:
        """Return the steps at the log's position, and after each of these rounds."""
        ends = [self._position.env_steps]
        for each in rounds:
            ends.append(each.steps if each.exact else ends[-1] + each.steps - each.steps_before)
        return [min(end, ends[-1]) for end in ends]  # an estimate may pass a later count

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for sink in self._sinks:
                stack.callback(sink.close)
            if all(sink.is_open for sink in self._sinks) and self._view.reachable():
                with contextlib.suppress(FencedError, RunNotFoundError), defer_interrupts():
                    self._finish()

    def _finish(self) -> None:
        for sink in self._sinks:
            sink.catch_up()
