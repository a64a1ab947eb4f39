"""Writes a run's rounds and evaluations to its folder and to TensorBoard, for any trainer."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from seedsched.core import held_out
from seedsched.core.environment import EnvironmentSpec
from seedsched.errors import InvalidArgumentError
from seedsched.experiments import board
from seedsched.experiments.pictures import PictureStore
from seedsched.experiments.results import Evaluation
from seedsched.experiments.run_folder import PICTURES, RunFolder
from seedsched.run.handle import Run
from seedsched.run.rows import Episode


class RoundWriter:
    """Iterations count from 1. Rows are on disk when a method returns."""

    def __init__(self, folder: RunFolder, run: Run, *, draws_make_env: bool) -> None:
        self._folder, self._run = folder, run
        self._board: board.Board | None = None
        self._pictures = PictureStore(folder.path / PICTURES, run, draws_make_env)

    def start_at(self, env_steps: int) -> None:
        """Training goes on from here, so TensorBoard hides what was logged later."""
        self.close_board()
        self._board = board.Board(self._folder.path / board.FOLDER, env_steps + 1)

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
        """`metrics` are those of `round_metrics`, and `fingerprints` are already hashed."""
        self._folder.log_episodes(iteration - 1, env_steps, episodes)
        self._folder.log_steering(iteration, env_steps, steering)
        self._folder.fingerprints.write(iteration, fingerprints, history)
        self._folder.log_progress(iteration, env_steps, metrics)  # last: it says the round is whole
        self.scalars(env_steps, {f"curriculum/{name}": x for name, x in metrics.items()})
        self._pictures.note(episodes)

    def evaluation(self, iteration: int, env_steps: int, result: Evaluation) -> None:
        self._folder.evaluations.write(iteration, env_steps, result)
        name = "normalized_return" if result.normalized else "mean_return"
        self.scalars(env_steps, {f"evaluation/{name}": result.mean})

    def scalars(self, env_steps: int, scalars: Mapping[str, float]) -> None:
        if self._board is None:
            self._board = board.Board(self._folder.path / board.FOLDER, None)
        self._board.log(env_steps, {tag: x for tag, x in scalars.items() if math.isfinite(x)})

    def close_board(self) -> None:
        if self._board is not None:
            self._board.close()
            self._board = None

    def close(self) -> None:
        self.close_board()
        self._pictures.finish()


def check_held_out(result: Evaluation, run: Run) -> None:
    run._link.synced()
    training = run._link.training
    cure = "the report would take it for held-out return. Log it with log.scalars({...})"
    if shared := held_out.trained_on(result.levels, training.ever):
        raise InvalidArgumentError(
            f"this evaluation played {len(shared):,} training levels, such as {shared[0]}, "
            f"and {cure}"
        )
    specs = [EnvironmentSpec.from_json(text) for text in training.environments]
    if specs and result.environment:
        played = EnvironmentSpec.from_json(result.environment)
        if not any(map(played.repeats, specs)):
            raise InvalidArgumentError(
                f"this evaluation's environment has {played}, but the run's has {specs[0]}, and "
                f"{cure}, or evaluate with config=run.config alone"
            )
