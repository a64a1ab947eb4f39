"""`RunLog`: writes a run folder for any trainer."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import SupportsFloat

from seedsched.core import held_out
from seedsched.core.digest import fingerprint
from seedsched.core.environment import EnvironmentSpec
from seedsched.errors import InvalidArgumentError, SeedschedWarning
from seedsched.experiments.board import Board
from seedsched.experiments.metrics import round_metrics
from seedsched.experiments.results import Evaluation
from seedsched.experiments.run_folder import RunFolder
from seedsched.experiments.script_folder import ScriptFolder
from seedsched.run import arguments
from seedsched.run.handle import Run
from seedsched.run.pickling import PicklesNoToken
from seedsched.run.rows import Episode, RoundSummary, RunStatus

_MOST_STEPS = 2**62


class RunLog(PicklesNoToken):
    """Writes the folder that `seedsched report`, `levels` and `diff` read, TensorBoard included.

        log = seedsched.RunLog("runs/mine", run)
        for iteration in range(1, 101):
            ...  # play and learn
            log.advance(env_steps=iteration * 16384)  # in place of run.advance()
        log.evaluation(seedsched.evaluate(policy, config=run.config))

    The log needs no place in your checkpoint. Once the run's state is loaded, the next write drops
    the rows that are later than that state. If the run starts again from round 0, the folder's
    old files move to a subfolder, with a warning. With several ranks, only one keeps a log.

    Args:
        folder: Where to write. It is made if it does not exist.
        run: The run to describe.
        env_config: The options of environments that are not seedsched's, such as
            `{"use_backgrounds": False}`. Evaluations and the report's pictures use them.
        settings: Your hyperparameters, such as `vars(args)`. `diff` shows where two runs' differ,
            and the report compares only runs in which they are the same.

    Raises:
        RunExistsError: The folder holds another curriculum, or another process is writing to it.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | RunFolder,
        run: Run,
        *,
        env_config: Mapping[str, object] | None = None,
        settings: Mapping[str, object] | None = None,
    ) -> None:
        if not isinstance(run, Run):
            raise InvalidArgumentError(f"RunLog takes a folder and then a run, got {run!r:.60}")
        if not isinstance(folder, RunFolder):
            folder = ScriptFolder(Path(folder), run, env_config or {}, settings or {})
        self._folder, self._run = folder, run
        self._board: Board | None = None
        self._iteration = -1  # the last one written
        self._total = 0  # environment steps
        self._counts_steps = True  # or else takes them from the episodes

    def __enter__(self) -> RunLog:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def advance(
        self,
        env_steps: int | None = None,
        *,
        new_steps: int | None = None,
        round: int | None = None,
        fingerprints: Mapping[str, object] | None = None,
        scalars: Mapping[str, SupportsFloat] | None = None,
    ) -> RoundSummary:
        """End the round as `run.advance(episodes=True)` does, and write its rows.

        Args:
            env_steps: The environment steps so far, of all workers.
            new_steps: Or the steps of this round alone. With neither, the lengths of the round's
                episodes are counted.
            round: The round to end, as for `run.advance`.
            fingerprints: What `seedsched diff` compares besides the episodes, by name: arrays,
                tensors, or objects with `state_dict()`, such as `{"weights": network}`.
            scalars: More figures for TensorBoard, such as `{"loss": loss}`.
        """
        current = self._run.round
        if round is not None and round + 1 == self._iteration == current:  # already written
            return self._run.advance(episodes=True, round=round)
        if round is not None and not current - 1 <= round <= current:  # long over, or refused
            return self._run.advance(round=round)
        # All that can be refused comes first, so that a mistake does not cost the round's rows.
        hashes = {name: fingerprint(value) for name, value in (fingerprints or {}).items()}
        numbers = {name: _number(name, value) for name, value in (scalars or {}).items()}
        self._warn_of_gap(current if round is None else round)
        self._continue_from(current if round is None else round)
        total = self._total_after(env_steps, new_steps)

        summary = self._run.advance(episodes=True, round=round)
        if total is None:
            total = self._total + sum(episode.length for episode in summary.episodes)
            if self._counts_steps:
                self._folder.amend(steps_from_episodes=True)
                self._counts_steps = False
        played = [(e.level, e.episode_return, e.length) for e in summary.episodes]
        hashes.setdefault("levels", fingerprint(played))
        status = self._run.status(top=0)
        metrics = round_metrics(status, summary.episodes)
        self.write(summary.round, total, summary.episodes, metrics, hashes, numbers, status)
        self._folder.keep(self._run, status.levels)
        return summary

    def _total_after(self, env_steps: int | None, new_steps: int | None) -> int | None:
        if new_steps is not None:
            if env_steps is not None:
                raise InvalidArgumentError("give either env_steps or new_steps, not both")
            return self._total + arguments.whole("new_steps", new_steps, 0, _MOST_STEPS)
        if env_steps is None:
            return None
        steps = arguments.whole("env_steps", env_steps, 0, _MOST_STEPS)
        if self._total and steps <= self._total:
            raise InvalidArgumentError(
                f"env_steps was {self._total}, and is now {steps}. It counts all steps so far, so "
                "it must rise; for the steps of one round, pass new_steps"
            )
        return steps

    def write(
        self,
        iteration: int,
        env_steps: int,
        episodes: Sequence[Episode],
        metrics: Mapping[str, float],
        fingerprints: dict[str, str],
        scalars: Mapping[str, float],
        status: RunStatus | None = None,
    ) -> None:
        """Write one iteration's rows. This is for an adapter whose trainer ends rounds by itself.

        Iterations count from 1. `metrics` are those of `experiments.metrics.round_metrics`, and
        `fingerprints` are already hashed.
        """
        board = self._continue_from(iteration - 1)
        self._folder.log_episodes(iteration - 1, env_steps, episodes)
        self._folder.log_progress(iteration, env_steps, metrics)
        self._folder.log_steering(iteration, env_steps, (status or self._run.status(0)).steering())
        self._folder.fingerprints.write(iteration, fingerprints)
        figures = {f"curriculum/{name}": value for name, value in metrics.items()} | dict(scalars)
        board.log(env_steps, {tag: x for tag, x in figures.items() if math.isfinite(x)})
        self._iteration, self._total = iteration, env_steps

    def evaluation(self, result: Evaluation, *, iteration: int | None = None) -> None:
        """Log what `seedsched.evaluate` returned. It replaces an earlier one of the same round.

        Args:
            result: An evaluation on held-out levels. The last one is what `report` compares.
            iteration: Only for those who call `write`. By default, the rounds that have ended.
        """
        if not isinstance(result, Evaluation):
            raise InvalidArgumentError(f"pass what seedsched.evaluate returns, got {result!r:.60}")
        _check_held_out(result, self._run)
        if iteration is None:
            iteration = self._run.round
            self._warn_of_gap(iteration, unwritten=not self._folder.steps_logged())
        board = self._continue_from(iteration)
        self._folder.evaluations.write(iteration, self._total, result)
        name = "normalized_return" if result.normalized else "mean_return"
        board.log(self._total, {f"evaluation/{name}": result.mean})

    def scalars(self, scalars: Mapping[str, SupportsFloat], iteration: int | None = None) -> None:
        """Write figures to TensorBoard, at the steps of the last round that ended.

        `iteration` is only for those who call `write`.
        """
        numbers = {name: _number(name, value) for name, value in scalars.items()}
        board = self._continue_from(self._run.round if iteration is None else iteration)
        board.log(self._total, {tag: x for tag, x in numbers.items() if math.isfinite(x)})

    def _warn_of_gap(self, round: int, unwritten: bool = False) -> None:
        missed = round > max(self._iteration, 0) and (unwritten or self._board is not None)
        if missed and not self._run._link.live:  # a live run also turns rounds by itself
            warnings.warn(
                f"rounds ended without the log, so {self._folder.path} lacks their episodes. "
                "Call log.advance() in place of run.advance()",
                SeedschedWarning,
                stacklevel=3,
            )

    def _continue_from(self, iteration: int) -> Board:
        """At the first write, and after the run was rolled back, drop the rows of later rounds."""
        self._folder.check_open()
        if self._board is None or iteration < self._iteration:
            self._close_board()
            self._folder.continue_from(iteration, self._run)
            self._iteration, self._total = iteration, [0, *self._folder.steps_logged()][-1]
            self._counts_steps = True
            self._board = Board(self._folder.path / "tensorboard", self._total + 1)
        return self._board

    def _close_board(self) -> None:
        if self._board is not None:
            self._board.close()
            self._board = None

    def close(self) -> None:
        """Let another process write to the folder. Every row is already on disk."""
        self._close_board()
        self._folder.close()


def _check_held_out(result: Evaluation, run: Run) -> None:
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


def _number(name: str, value: SupportsFloat) -> float:
    try:
        return float(value.detach() if hasattr(value, "detach") else value)
    except (TypeError, ValueError, RuntimeError):
        raise InvalidArgumentError(f"the scalar {name!r} is not a number: {value!r:.60}") from None
