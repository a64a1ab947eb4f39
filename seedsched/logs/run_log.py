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
    several processes, only one keeps a log.

    Args:
        folder: Where to write. It is made if it does not exist. With None, nothing is written,
            and the figures go to `on_scalars` alone.
        run: The run to describe.
        env_config: The options of environments that are not seedsched's, such as
            `{"use_backgrounds": False}`. Evaluations and the report's pictures use them.
        settings: Your hyperparameters, such as `vars(args)`. `diff` shows where two runs' differ,
            and the report compares only runs in which they are the same. Credentials are left out.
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
            own = ScriptFolder(Path(folder), run, env_config or {}, settings or {}, start_again)
            sinks += [own, board]
        elif on_scalars is None:
            raise InvalidArgumentError("a log needs a folder, on_scalars, or both")
        elif env_config and not run.view.training.environments:  # they are not seedsched's
            run.view.describe_environment(EnvironmentSpec.of(run.view.training.ever, env_config))
        if on_scalars is not None:
            sinks.append(FunctionSink(on_scalars))  # last, so that one that raises costs no rows
        now, run.view.training.has_log = run.view.progress(), True
        super().__init__(sinks, run, Position(now.round, now.steps))
        self._epoch, self._is_found = run.view.epoch, False  # a load changes the epoch
        self._written_by_evaluation = 0  # an iteration
        self._joined_at = now.round  # nobody could call this log for the rounds before that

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
                this process count their own. Of any others, the log otherwise knows only the
                lengths of the episodes that have ended.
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
            now, written = self._follow_run(), self._position.iteration
            if round is not None and arguments.whole("round", round, 0, 2**62) < written:
                given = env_steps is not None or new_steps is not None or hashes or numbers
                if given and round + 1 == self._written_by_evaluation:
                    raise InvalidArgumentError(
                        f"round {round} had ended, so log.evaluation() has written it without "
                        "these figures. Call log.advance() before log.evaluation()"
                    )
                return LazySummary(end_round(self._run, round), self._view.catalog)
            before = now.round if round is None else min(round, now.round)
            missed = self._view.rounds_between(written + 1, before)
            total = self._total(env_steps, new_steps, missed)
            ended = end_round(self._run, round, total)
            if total is not None:
                ended = ended._replace(steps=total, exact=True)
            self.write([*missed, ended] if ended.iteration else missed, hashes, numbers)
            self._warn_of_gaps(written, missed, before, by_others=round is not None)
        return LazySummary(ended, self._view.catalog)

    def evaluation(self, result: Evaluation, *, name: str | None = None) -> None:
        """Log an evaluation. None ever replaces another.

        Args:
            result: A test environment's `evaluation()`, or what `seedsched.evaluate` returned, on
                held-out levels.
            name: Such as "best", for one that stands apart. Those without a name make the
                held-out curve, and the last of them is what `report` compares.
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
            now, written = self._follow_run(), self._position.iteration
            missed = self._view.rounds_between(written + 1, now.round)
            self.write(missed)
            self._written_by_evaluation = now.round if missed else self._written_by_evaluation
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
        if self._view.rounds_between(max(written + 1, round), round):
            self._follow_run()
            self.write(self._view.rounds_between(self._position.iteration + 1, round))
        super()._finish()

    def _follow_run(self) -> Progress:
        """Find the rows that led to the run's state, at the first write and after a load."""
        if not all(sink.is_open for sink in self._sinks):
            raise StorageError("this log was closed, or replaced by a newer one of its folder")
        now = self._view.progress()
        if self._epoch != self._view.epoch:
            # Some rounds may have ended since the load.
            self._position = earliest_remembered(self._view, Position(now.round, now.steps))
            self._epoch, self._is_found = self._view.epoch, False
        if not self._is_found:
            self._joined_at, self._written_by_evaluation = self._position.iteration, 0
            for sink in reversed(self._sinks):
                self._position = sink.find(self._position, now)
            iteration, env_steps = self._position
            if iteration == now.round and env_steps != now.steps:  # saved before it was told
                self._view.recount(iteration, env_steps)
            self._is_found, self._rounds_to_status = True, 0
        return now

    def _total(
        self, env_steps: int | None, new_steps: int | None, missed: Sequence[Advanced]
    ) -> int | None:
        if new_steps is not None:
            if env_steps is not None:
                raise InvalidArgumentError("give either env_steps or new_steps, not both")
            return (
                arguments.whole("new_steps", new_steps, 0, MAX_RUN_STEPS) + self._ends(missed)[-1]
            )
        if env_steps is None:
            return None
        steps = arguments.whole("env_steps", env_steps, 0, MAX_RUN_STEPS)
        if steps <= self._position.env_steps > 0:
            if already_trained_message := self._view.already_trained_message():
                raise RunExistsError(f"env_steps fell, and {already_trained_message}")
            raise InvalidArgumentError(
                f"env_steps was {self._position.env_steps}, and is now {steps}. It counts all "
                "steps so far, so it must rise; for the steps of one round, pass new_steps"
            )
        return steps

    def _steps_now(self, now: Progress) -> int:
        """Return the steps so far, with those of this round if the environments count them all."""
        counted = self._view.steps.so_far()
        if counted.total is None or counted.lanes < now.lanes:
            return self._position.env_steps
        return max(self._position.env_steps, counted.total)

    def _warn_of_gaps(
        self, written: int, missed: Sequence[Advanced], last: int, by_others: bool
    ) -> None:
        """Warn of the rounds after `written`, up to `last`, which ended without this log."""
        lost = len(missed) < last - written
        bypassed = not by_others and any(each.iteration > self._joined_at for each in missed)
        if not self._view.live and (lost or bypassed):
            warnings.warn(
                "rounds ended without the log, so it lacks their "
                f"{'episodes' if lost else 'train_return'}. "
                "Call log.advance() in place of run.advance()",
                SeedschedWarning,
                stacklevel=3,
            )


def check_held_out(result: Evaluation, run: Run) -> None:
    run.view.refresh()
    training = run.view.training
    fix = "the report would take it for held-out return. Log it with log.scalars({...})"
    if shared := held_out.trained_on(result.levels, training.ever):
        raise InvalidArgumentError(
            f"this evaluation played {len(shared):,} training levels, such as {shared[0]}, "
            f"and {fix}"
        )
    others = {(x.env_name, x.distribution_mode) for x in result.levels} - {*training.ever.games}
    if others and not result.listed:
        raise InvalidArgumentError(
            f"this evaluation played {game_label(*others.pop())}, which the run does not train "
            f"on, and {fix}"
        )
    if training.specs and result.environment:
        played, longest = EnvironmentSpec.from_json(result.environment), max(result.lengths)
        training.check_length(longest, played)
        is_cut = played.cut_at == longest and not training.cut_at
        if is_cut or not any(map(played.repeats, training.specs)):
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
