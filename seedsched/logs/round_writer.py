"""Writes a run's rounds and evaluations to its folder and to TensorBoard, for any trainer."""

from __future__ import annotations

import importlib.util
import math
import socket
import statistics
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from seedsched.core import held_out
from seedsched.core.environment import EnvironmentSpec
from seedsched.core.levels import game_label
from seedsched.errors import InvalidArgumentError, missing_extra
from seedsched.evaluation.results import Evaluation
from seedsched.logs.folder_status import StatusWriter
from seedsched.logs.pictures import PictureStore
from seedsched.logs.run_folder import PICTURES, TENSORBOARD, RunFolder
from seedsched.run.rows import Episode, RunStatus
from seedsched.run.run import Run


class RoundWriter:
    """Iterations count from 1. Rows are on disk when a method returns."""

    def __init__(self, folder: RunFolder, run: Run, *, draws_make_env: bool) -> None:
        self._folder, self._run = folder, run
        self._board: TensorBoardWriter | None = None
        self._pictures = PictureStore(folder.path / PICTURES, run, draws_make_env)
        self.status = StatusWriter(folder.path)

    def start_at(self, env_steps: int) -> None:
        """Have TensorBoard hide what was logged after `env_steps`, from where training goes on."""
        self.close_board()
        self._board = TensorBoardWriter(self._folder.path / TENSORBOARD, env_steps + 1)

    def round(
        self,
        iteration: int,
        env_steps: int,
        episodes: Sequence[Episode],
        metrics: Mapping[str, float],
        steering: Sequence[str],
        fingerprints: dict[str, str],
        history: str = "",
    ) -> None:
        """Write a round.

        `metrics` are from `round_metrics`, and `fingerprints` are already hashed.
        """
        self._folder.log_episodes(iteration - 1, env_steps, episodes)
        self._folder.log_steering(iteration, env_steps, steering)
        self._folder.fingerprints.write(iteration, fingerprints, history)
        self._folder.log_progress(iteration, env_steps, metrics)  # last: it says the round is whole
        self.scalars(env_steps, round_scalars(metrics))
        self._pictures.note(episodes)

    def evaluation(self, iteration: int, env_steps: int, result: Evaluation) -> None:
        self._folder.evaluations.write(iteration, env_steps, result)
        self.scalars(env_steps, evaluation_scalars(result))

    def scalars(self, env_steps: int, scalars: Mapping[str, float]) -> None:
        if self._board is None:
            self._board = TensorBoardWriter(self._folder.path / TENSORBOARD, None)
        self._board.log(env_steps, {tag: x for tag, x in scalars.items() if math.isfinite(x)})

    def close_board(self) -> None:
        if self._board is not None:
            self._board.close()
            self._board = None

    def close(self) -> None:
        self.close_board()
        self.status.close()
        self._pictures.finish()


def check_held_out(result: Evaluation, run: Run) -> None:
    run.view.refresh()
    training = run.view.training
    cure = "the report would take it for held-out return. Log it with log.scalars({...})"
    if shared := held_out.trained_on(result.levels, training.ever):
        raise InvalidArgumentError(
            f"this evaluation played {len(shared):,} training levels, such as {shared[0]}, "
            f"and {cure}"
        )
    others = {(x.env_name, x.distribution_mode) for x in result.levels} - {*training.ever.games}
    if others and not result.listed:
        raise InvalidArgumentError(
            f"this evaluation played {game_label(*others.pop())}, which the run does not train "
            f"on, and {cure}"
        )
    if training.specs and result.environment:
        played, longest = EnvironmentSpec.from_json(result.environment), max(result.lengths)
        training.check_length(longest, played)
        is_cut = played.cut_at == longest and not training.cut_at
        if is_cut or not any(map(played.repeats, training.specs)):
            limit = f" and cuts episodes at {longest} steps" if is_cut else ""
            raise InvalidArgumentError(
                f"this evaluation's environment has {played}{limit}, but the run's has "
                f"{training.specs[0]}, and {cure}, or build it as the run's is"
            )


def round_metrics(
    status: RunStatus, episodes: Sequence[Episode], just_ended: bool = True
) -> dict[str, float]:
    """Return the figures of a round in which `episodes` ended. A mean of nothing is NaN.

    Unless the round has `just_ended`, `status` is of a later one, and its figures are left out.
    """
    returns = [episode.episode_return for episode in episodes]
    scores = [episode.score for episode in episodes if episode.score is not None]
    played = {
        "episodes": len(episodes),
        "distinct_levels": len({episode.level for episode in episodes}),
        # Of the episodes that the curriculum chose. Different games have no common raw mean.
        "mean_return": statistics.fmean(returns) if returns and not status.normalized else math.nan,
        "mean_score": statistics.fmean(scores) if scores else math.nan,
    }
    if not just_ended:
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


def round_scalars(metrics: Mapping[str, float]) -> dict[str, float]:
    return {f"curriculum/{name}": value for name, value in metrics.items()}


def evaluation_scalars(result: Evaluation) -> dict[str, float]:
    figures = {
        "normalized_return" if result.normalized else "mean_return": result.mean,
        "worst_tenth": result.worst_tenth,
        "train_mean": result.train_mean,
        "gap": result.gap,
    }
    return {f"evaluation/{name}": value for name, value in figures.items() if value is not None}


def check_tensorboard() -> None:
    if importlib.util.find_spec("tensorboardX") is None:
        raise missing_extra("tensorboardX, which logs need,", "logs")


class TensorBoardWriter:
    """Writes in the caller's thread, so that a full disk raises there.

    tensorboardX's own writer has a thread, which prints a traceback and then blocks its caller.
    """

    def __init__(self, folder: Path, first_step: int | None) -> None:
        """Start a file.

        TensorBoard hides what earlier ones logged from `first_step` on, if given.
        """
        # Imported here, because tensorboardX imports torch if it can.
        from tensorboardX.proto.event_pb2 import SessionLog
        from tensorboardX.record_writer import RecordWriter

        folder.mkdir(parents=True, exist_ok=True)
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
        self._file = RecordWriter(str(folder / name))
        self._write(file_version="brain.Event:2")
        if first_step is not None:
            self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def _write(self, **fields: object) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._file.write(Event(wall_time=time.time(), **fields).SerializeToString())

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        from tensorboardX.summary import scalar

        for tag, value in scalars.items():
            self._write(step=step, summary=scalar(tag, value))
        self._file.flush()

    def close(self) -> None:
        self._file.close()
