"""`RunLog`: writes a run folder for any trainer."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import SupportsFloat

from seedsched.core import held_out
from seedsched.core.environment import EnvironmentSpec
from seedsched.core.hashing import fingerprint
from seedsched.core.levels import game_label
from seedsched.core.limits import MAX_NAME_LENGTH, MAX_RUN_STEPS
from seedsched.core.run_state import Advanced, Progress
from seedsched.errors import (
    InvalidArgumentError,
    RunExistsError,
    SeedschedWarning,
    StorageError,
)
from seedsched.evaluation.results import Evaluation
from seedsched.logs.log_writer import LogWriter
from seedsched.logs.run_folder import TENSORBOARD
from seedsched.logs.script_folder import ScriptFolder
from seedsched.logs.sinks import (
    FunctionSink,
    OnScalars,
    Position,
    Sink,
    TensorBoardSink,
    earliest_remembered,
)
from seedsched.processes import defer_interrupts
from seedsched.run import arguments
from seedsched.run.rows import LazySummary, RoundSummary
from seedsched.run.run import Run, end_round


class RunLog(LogWriter):
    """Writes the folder that `seedsched report`, `levels` and `diff` read, TensorBoard included.

        log = seedsched.RunLog("runs/mine", run)
        for iteration in range(1, 101):
            ...  # play and learn
            log.advance()  # in place of run.advance()
        log.evaluation(seedsched.evaluate(policy, config=run.config))

    The log needs no place in your checkpoint: it finds the rows that led to the run's state.
    Training on from an older state replaces the later rows, which are kept in a subfolder. With
    several processes, only one process keeps a log.

    Args:
        folder: Where to write. It is made if it does not exist. With None, nothing is written,
            and the figures go to `on_scalars` alone.
        run: The run to describe.
        env_config: The options of environments that are not seedsched's, such as
            `{"use_backgrounds": False}`. Evaluations and the report's pictures use them.
        settings: Your hyperparameters, such as `vars(args)`. `diff` shows where they differ
            between two runs, and the report compares only runs with the same settings.
            Credentials are left out.
        on_scalars: Your own logger. It is called with a dict for each round and each evaluation,
            which holds `env_steps` and the figures that TensorBoard gets.
        start_again: If the folder holds a run whose state was not loaded, move its files to a
            subfolder. Without this, the first write is refused.

    Raises:
        RunExistsError: The folder holds another run, or a file of yours that the log would
            overwrite; or another process is writing to it.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None,
        run: Run,
        *,
        env_config: Mapping[str, object] | None = None,
        settings: Mapping[str, object] | None = None,
        on_scalars: OnScalars | None = None,
        start_again: bool = False,
    ) -> None:
        if not isinstance(run, Run):
            raise InvalidArgumentError(f"RunLog takes a folder and then a run, got {run!r:.60}")
        if on_scalars is not None and not callable(on_scalars):
            raise InvalidArgumentError(f"on_scalars should be a function, got {on_scalars!r:.60}")
        sinks: list[Sink] = []
        if folder is not None:
            board = TensorBoardSink(Path(folder).absolute() / TENSORBOARD)
            tables = ScriptFolder(Path(folder), run, env_config or {}, settings or {}, start_again)
            sinks += [tables, board]
        elif on_scalars is None:
            raise InvalidArgumentError("a log needs a folder, on_scalars, or both")
        elif env_config and not run.view.training.environments:  # not seedsched's environments
            run.view.describe_environment(EnvironmentSpec.of(run.view.training.ever, env_config))
        if on_scalars is not None:
            sinks.append(FunctionSink(on_scalars))  # last, so that no row is lost if it raises
        now = run.view.progress()
        run.view.training.has_log = True
        super().__init__(sinks, run, Position(now.round, now.steps))
        self._epoch = run.view.epoch  # a load changes the epoch
        self._is_found = False  # whether the sinks have found their position in this epoch
        self._written_by_evaluation = 0  # the last iteration whose rows `evaluation` wrote
        self._joined_at = now.round  # nobody could call this log for the earlier rounds

    def __enter__(self) -> RunLog:
        return self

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
            env_steps: The environment steps so far, of all workers. seedsched's environments in
                this process count their own. For other environments, the log otherwise knows only
                the lengths of the episodes that have ended.
            new_steps: Or the steps of this round alone.
            round: The round to end, as for `run.advance`.
            fingerprints: What `seedsched diff` compares besides the episodes, by name: arrays,
                tensors, or objects with `state_dict()`, such as `{"weights": network}`.
            scalars: More figures to log, such as `{"loss": loss}`.
        """
        # All that can be refused comes first, so that a mistake does not cost the round's rows.
        hashes = {name: fingerprint(value) for name, value in (fingerprints or {}).items()}
        numbers = {name: _number(name, value) for name, value in (scalars or {}).items()}
        with defer_interrupts():
            now = self._follow_run()
            written = self._position.iteration
            if round is not None and arguments.round_number(round) < written:
                has_steps = env_steps is not None or new_steps is not None
                has_figures = has_steps or bool(hashes) or bool(numbers)
                if has_figures and round + 1 == self._written_by_evaluation:
                    raise InvalidArgumentError(
                        f"round {round} had ended, so log.evaluation() has written it without "
                        "these figures. Call log.advance() before log.evaluation()"
                    )
                return LazySummary(end_round(self._run, round), self._view.catalog)
            ended_before = now.round if round is None else min(round, now.round)
            missed = self._view.rounds_between(written + 1, ended_before)
            total = self._total_steps(env_steps, new_steps, missed)
            ended = end_round(self._run, round, total)
            if total is not None:
                ended = ended._replace(steps=total, exact=True)
            rounds = list(missed)
            if ended.iteration:  # it is 0 if the run has forgotten the round
                rounds.append(ended)
            self.write(rounds, hashes, numbers)
            self._warn_of_gaps(written, missed, ended_before, by_others=round is not None)
        return LazySummary(ended, self._view.catalog)

    def evaluation(self, result: Evaluation, *, name: str | None = None) -> None:
        """Log an evaluation. No evaluation ever replaces another.

        Args:
            result: A test environment's `evaluation()`, or what `seedsched.evaluate` returned, on
                held-out levels.
            name: Such as "best", for an evaluation that stands apart. Evaluations without a name
                make the held-out curve, and the last of them is what `report` compares.
        """
        if not isinstance(result, Evaluation):
            raise InvalidArgumentError(
                "pass the evaluation() of the test environment that was played, or what "
                f"seedsched.evaluate returns; got {result!r:.60}"
            )
        is_text = isinstance(name, str) and name.isprintable() and 0 < len(name) <= MAX_NAME_LENGTH
        if name is not None and not is_text:
            raise InvalidArgumentError(f'name should be a short text, such as "best": {name!r:.60}')
        check_held_out(result, self._run)
        with defer_interrupts():
            now = self._follow_run()
            written = self._position.iteration
            missed = self._view.rounds_between(written + 1, now.round)
            self.write(missed)
            if missed:
                self._written_by_evaluation = now.round
            self._warn_of_gaps(written, missed, now.round, by_others=now.workers > 1)
            self.write_evaluation(Position(now.round, self._steps_now(now)), result, name or "")

    def scalars(self, scalars: Mapping[str, SupportsFloat]) -> None:
        """Log figures of your own, at the steps so far."""
        numbers = {name: _number(name, value) for name, value in scalars.items()}
        self.write_scalars(self._steps_now(self._follow_run()), numbers)

    def close(self) -> None:
        """Store the run's final state, with any rounds that others ended; release the folder."""
        super().close()

    def _finish(self) -> None:
        round = self._view.progress().round
        written = self._position.iteration if self._epoch == self._view.epoch else 0
        has_unwritten_round = written < round and bool(self._view.rounds_between(round, round))
        if has_unwritten_round:
            self._follow_run()
            self.write(self._view.rounds_between(self._position.iteration + 1, round))
        super()._finish()

    def _follow_run(self) -> Progress:
        """Find the rows that led to the run's state, at the first write and after a load."""
        if not all(sink.is_open for sink in self._sinks):
            raise StorageError("this log was closed, or replaced by a newer log of its folder")
        now = self._view.progress()
        if self._epoch != self._view.epoch:
            # Some rounds may have ended since the load.
            self._position = earliest_remembered(self._view, Position(now.round, now.steps))
            self._is_found = False
            self._epoch = self._view.epoch
        if not self._is_found:
            self._joined_at = self._position.iteration
            self._written_by_evaluation = 0
            for sink in reversed(self._sinks):  # TensorBoard closes its file before files move
                self._position = sink.find(self._position, now)
            iteration, env_steps = self._position
            # The run may have been saved before a log told it the steps of its last round.
            if iteration == now.round and env_steps != now.steps:
                self._view.recount(iteration, env_steps)
            self._rounds_to_status = 0
            self._is_found = True
        return now

    def _total_steps(
        self, env_steps: int | None, new_steps: int | None, missed: Sequence[Advanced]
    ) -> int | None:
        """Return the steps so far as the caller gave them; None if the caller gave none."""
        if new_steps is not None:
            if env_steps is not None:
                raise InvalidArgumentError("give either env_steps or new_steps, not both")
            new_steps = arguments.whole("new_steps", new_steps, 0, MAX_RUN_STEPS)
            return self._steps_after(missed)[-1] + new_steps
        if env_steps is None:
            return None
        steps = arguments.whole("env_steps", env_steps, 0, MAX_RUN_STEPS)
        last_steps = self._position.env_steps
        if last_steps > 0 and steps <= last_steps:
            already_trained = self._view.already_trained_message()
            if already_trained:
                raise RunExistsError(f"env_steps fell, and {already_trained}")
            raise InvalidArgumentError(
                f"env_steps was {last_steps}, and is now {steps}. It counts all "
                "steps so far, so it must rise; for the steps of one round, pass new_steps"
            )
        return steps

    def _steps_now(self, now: Progress) -> int:
        """Return the steps so far, with this round's if the environments count them all."""
        counted = self._view.steps.so_far()
        if counted.total is None or counted.lanes < now.lanes:
            return self._position.env_steps
        return max(self._position.env_steps, counted.total)

    def _warn_of_gaps(
        self, written: int, missed: Sequence[Advanced], last: int, by_others: bool
    ) -> None:
        """Warn of the rounds after `written`, up to `last`, which ended without this log.

        `missed` are those that the run still remembers. With `by_others`, other ranks are expected
        to end rounds, so only a forgotten round is worth a warning.
        """
        lost = len(missed) < last - written
        bypassed = not by_others and any(round.iteration > self._joined_at for round in missed)
        if not self._view.live and (lost or bypassed):
            lacking = "episodes" if lost else "train_return"
            warnings.warn(
                f"rounds ended without the log, so it lacks their {lacking}. "
                "Call log.advance() in place of run.advance(), or pass log= to CurriculumCallback",
                SeedschedWarning,
                stacklevel=3,
            )


def check_held_out(result: Evaluation, run: Run) -> None:
    """Raise unless the evaluation played held-out levels, in an environment like the run's."""
    run.view.refresh()
    training = run.view.training
    fix = "the report would take it for held-out return. Log it with log.scalars({...})"
    shared = held_out.trained_on(result.levels, training.ever)
    if shared:
        raise InvalidArgumentError(
            f"this evaluation played {len(shared):,} training levels, such as {shared[0]}, "
            f"and {fix}"
        )
    played_games = {(level.env_name, level.distribution_mode) for level in result.levels}
    other_games = played_games - set(training.ever.games)
    if other_games and not result.listed:
        raise InvalidArgumentError(
            f"this evaluation played {game_label(*other_games.pop())}, which the run does not "
            f"train on, and {fix}"
        )
    if training.specs and result.environment:
        played = EnvironmentSpec.from_json(result.environment)
        longest = max(result.lengths)
        training.check_length(longest, played)
        is_cut = played.cut_at == longest and not training.cut_at
        if is_cut or not any(played.repeats(spec) for spec in training.specs):
            limit = f" and cuts episodes at {longest} steps" if is_cut else ""
            raise InvalidArgumentError(
                f"this evaluation's environment has {played}{limit}, but the run's has "
                f"{training.specs[0]}, and {fix}, or build it as the run's is"
            )


def _number(name: str, value: SupportsFloat) -> float:
    try:
        return float(value.detach() if hasattr(value, "detach") else value)
    except (TypeError, ValueError, RuntimeError):
        raise InvalidArgumentError(f"the scalar {name!r} is not a number: {value!r:.60}") from None
