"""Sinks, the places that a `RunLog` writes to: their interface, a function and TensorBoard."""

from __future__ import annotations

import importlib.util
import math
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from seedsched.core.run_state import Advanced, Progress
from seedsched.errors import missing_extra
from seedsched.evaluation.results import Evaluation
from seedsched.run.rows import RunStatus
from seedsched.run.view import RunView

OnScalars = Callable[[dict[str, float]], object]


class Position(NamedTuple):
    """The end of a round. Iterations count from 1, so 0 is the start of the run."""

    iteration: int
    env_steps: int


def earliest_remembered(run: RunView, position: Position) -> Position:
    """Return the start of the rounds up to `position` that the run still remembers."""
    rounds = run.rounds_between(1, position.iteration)
    if not rounds:
        return position
    return Position(rounds[0].iteration - 1, rounds[0].steps_before)


class Round(NamedTuple):
    """All that a log writes of one round."""

    end: Position
    ended: Advanced
    status: RunStatus | None  # None if it was not taken as this round ended
    metrics: dict[str, float]  # from `round_metrics`
    fingerprints: Mapping[str, str]  # the trainer's, already hashed
    scalars: Mapping[str, float]  # the trainer's


class Sink:
    """A place that a log writes to. By default, it passes everything on to `scalars`."""

    @property
    def is_open(self) -> bool:
        return True

    def find(self, position: Position, now: Progress) -> Position:
        """Return where the log stands, at its first write and after a load."""
        return position

    def rounds(self, start: Position, rounds: Sequence[Round]) -> None:
        """Write the rounds that follow `start`, in place of any written there before."""
        for round in rounds:
            metrics = {f"curriculum/{name}": value for name, value in round.metrics.items()}
            self.scalars(round.end.env_steps, metrics | dict(round.scalars))

    def evaluation(self, at: Position, result: Evaluation, name: str) -> None:
        mean_key = "normalized_return" if result.normalized else "mean_return"
        figures = {
            mean_key: result.mean,
            "worst_tenth": result.worst_tenth,
            "train_mean": result.train_mean,
            "gap": result.gap,
        }
        prefix = f"evaluation/{name}/" if name else "evaluation/"
        measured = {prefix + key: value for key, value in figures.items() if value is not None}
        self.scalars(at.env_steps, measured)

    def scalars(self, env_steps: int, scalars: Mapping[str, float]) -> None:
        """Write figures. A figure that is not known is NaN."""

    def catch_up(self) -> None:
        """Write what costs too much to write in every round."""

    def close(self) -> None:
        """Finish writing."""


class FunctionSink(Sink):
    def __init__(self, function: OnScalars) -> None:
        self._function = function

    def scalars(self, env_steps: int, scalars: Mapping[str, float]) -> None:
        self._function(_finite(scalars) | {"env_steps": env_steps})


class TensorBoardSink(Sink):
    """Writes in the caller's thread, so that a full disk raises there.

    tensorboardX's own writer has a thread, which prints a traceback and then blocks its caller.
    Its `RecordWriter` waits for the disk at each flush, which costs more than the rest of a call.
    tensorboardX is imported late, because it imports torch if it can.
    """

    def __init__(self, folder: Path) -> None:
        if importlib.util.find_spec("tensorboardX") is None:
            raise missing_extra("tensorboardX, which logs need,", "logs")
        self._folder = folder
        self._file: BinaryIO | None = None
        self._end: Position | None = None  # of the last round in that file

    def find(self, position: Position, now: Progress) -> Position:
        self.close()  # the file may be about to move
        return position

    def rounds(self, start: Position, rounds: Sequence[Round]) -> None:
        from tensorboardX.proto.event_pb2 import SessionLog

        if self._end != start:  # TensorBoard then hides what earlier files logged from here on
            self.close()
            self._write(step=start.env_steps + 1, session_log=SessionLog(status=SessionLog.START))
        self._end = None
        super().rounds(start, rounds)
        self._end = rounds[-1].end

    def scalars(self, env_steps: int, scalars: Mapping[str, float]) -> None:
        from tensorboardX.summary import scalar

        for tag, value in _finite(scalars).items():
            self._write(step=env_steps, summary=scalar(tag, value))
        if self._file is not None:
            self._file.flush()

    def _write(self, **fields: object) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import masked_crc32c

        if self._file is None:
            self._folder.mkdir(parents=True, exist_ok=True)
            name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
            self._file = (self._folder / name).open("wb")
            self._write(file_version="brain.Event:2")
        event = Event(wall_time=time.time(), **fields).SerializeToString()
        for part in (len(event).to_bytes(8, "little"), event):  # a TFRecord
            self._file.write(part + masked_crc32c(part).to_bytes(4, "little"))

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file = None
        self._end = None


def _finite(scalars: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in scalars.items() if math.isfinite(value)}


def round_metrics(
    outcomes: np.ndarray, status: RunStatus | None, several_games: bool
) -> dict[str, float]:
    """Return the figures of a round, and of the whole run if there is a `status`."""
    scores = outcomes["score"][~np.isnan(outcomes["score"])]
    has_mean = len(outcomes) > 0 and not several_games  # games have no common raw mean
    played = {
        "episodes": len(outcomes),
        "distinct_levels": len(np.unique(outcomes["level"])),
        "mean_return": float(outcomes["episode_return"].mean()) if has_mean else math.nan,
        "mean_score": float(scores.mean()) if len(scores) else math.nan,
    }
    if status is None:
        return played
    return played | {
        "round": status.round,
        "episodes_lifetime": status.episodes,
        "train_return": math.nan if status.train_return is None else status.train_return,
        "levels_seen": status.levels_seen,
        "coverage": status.coverage,
        "effective_levels": status.effective_levels,
        "top_probability": status.top_probability,
        "stage": status.stage,
    }
