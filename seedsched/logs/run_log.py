"""`RunLog`: writes a run folder for any trainer."""

from __future__ import annotations

import contextlib
import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import SupportsFloat

from seedsched.core.environment import EnvironmentSpec
from seedsched.core.hashing import fingerprint
from seedsched.core.run_state import LogPosition
from seedsched.errors import (
    FencedError,
    InvalidArgumentError,
    RunExistsError,
    RunNotFoundError,
    SeedschedWarning,
)
from seedsched.evaluation.results import Evaluation
from seedsched.logs.folder_status import TOP_LEVELS
from seedsched.logs.round_writer import (
    RoundWriter,
    check_held_out,
    check_tensorboard,
    evaluation_scalars,
    round_metrics,
    round_scalars,
)
from seedsched.logs.script_folder import ScriptFolder
from seedsched.processes import defer_interrupts
from seedsched.run import arguments, rows
from seedsched.run.rows import Episode, RoundSummary
from seedsched.run.run import Run

OnScalars = Callable[[dict[str, float]], object]
_MOST_STEPS = 2**62


class RunLog:
    """Writes the folder that `seedsched report`, `levels` and `diff` read, TensorBoard included.

        log = seedsched.RunLog("runs/mine", run)
        for iteration in range(1, 101):
            ...  # play and learn
            log.advance(env_steps=iteration * 16384)  # in place of run.advance()
        log.evaluation(seedsched.evaluate(policy, config=run.config))

    The log needs no place in your checkpoint: the run's state says how far it had got. Training on
    from an older state replaces the later rows, which are kept in a subfolder. With several
    processes, only one keeps a log.

    Args:
        folder: Where to write. It is made if it does not exist. With None, nothing is written,
            and the figures go to `on_scalars` alone.
        run: The run to describe.
        env_config: The options of environments that are not seedsched's, such as
            `{"use_backgrounds": False}`. Evaluations and the report's pictures use them.
        settings: Your hyperparameters, such as `vars(args)`. `diff` shows where two runs' differ,
            and the report compares only runs in which they are the same. Tokens are left out.
        on_scalars: Your own logger, such as `wandb.log`. It is called with a dict for each round
            and each evaluation, which holds `env_steps` and the figures that TensorBoard gets.

    Raises:
        RunExistsError: The folder holds another curriculum, or a file of yours that the log would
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
    ) -> None:
        if not isinstance(run, Run):
            raise InvalidArgumentError(f"RunLog takes a folder and then a run, got {run!r:.60}")
        if on_scalars is not None and not callable(on_scalars):
            raise InvalidArgumentError(
                f"on_scalars should be a function, such as wandb.log, got {on_scalars!r:.60}"
            )
        self._run, self._view, self._on_scalars = run, run.view, on_scalars
        self._folder: ScriptFolder | None = None
        self._writer: RoundWriter | None = None
        if folder is not None:
            check_tensorboard()
            self._folder = ScriptFolder(Path(folder), run, env_config or {}, settings or {})
            self._writer = RoundWriter(self._folder, run, draws_make_env=False)
        elif on_scalars is None:
            raise InvalidArgumentError("a log needs a folder, on_scalars, or both")
        elif env_config and not run.view.training.environments:  # they are not seedsched's
            run.view.describe_environment(EnvironmentSpec.of(run.view.training.ever, env_config))
        self._position = LogPosition(0, 0, "")  # of the last round that led to the run's state
        self._epoch = ""  # of the run, when `_position` was found; a load changes it
        self._earlier_steps = 0  # an estimate, where `_position` has none
        self._appending = False  # whether the folder has no rows after `_position`
        self._attach()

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
            scalars: More figures to log, such as `{"loss": loss}`.
        """
        # All that can be refused comes first, so that a mistake does not cost the round's rows.
        hashes = {name: fingerprint(value) for name, value in (fingerprints or {}).items()}
        numbers = {name: _number(name, value) for name, value in (scalars or {}).items()}
        with defer_interrupts():
            self._follow_run()
            if round is not None and round < self._position.iteration:  # already written
                self._move_log()
                return self._run.advance(episodes=True, round=round)
            total = self._total_after(env_steps, new_steps)
            summary = self._run.advance(episodes=True, round=round)
            if summary.round == self._position.iteration + 1:
                ended = [summary]
            else:
                ended = [x for x in self._unlogged() if round is None or x.round <= round + 1]
            self._write(ended, total, hashes, numbers, warn=round is None)
        return summary

    def evaluation(self, result: Evaluation) -> None:
        """Log an evaluation. It replaces an earlier one of the same round.

        Args:
            result: A test environment's `evaluation()`, or what `seedsched.evaluate` returned, on
                held-out levels. That of the last round is what `report` compares.
        """
        if not isinstance(result, Evaluation):
            raise InvalidArgumentError(
                "pass the evaluation() of the test environment that was played, or what "
                f"seedsched.evaluate returns; got {result!r:.60}"
            )
        check_held_out(result, self._run)
        with defer_interrupts():
            self._follow_run()
            self._write(self._unlogged(), warn=len(self._run.status(top=0).workers) < 2)
            iteration, env_steps = self._run.round, self._steps_now()
            if self._folder and self._writer:
                never_logged = not self._position.history and self._folder.progress.last_key() < 0
                if iteration and never_logged and not self._view.live:
                    _warn_of_unlogged_rounds("episodes")
                self._writer.evaluation(iteration, env_steps, result)
        self._hand_over(env_steps, evaluation_scalars(result))

    def scalars(self, scalars: Mapping[str, SupportsFloat]) -> None:
        """Log figures of your own, at the steps so far."""
        numbers = {name: _number(name, value) for name, value in scalars.items()}
        self._follow_run()
        if self._writer:
            self._writer.scalars(self._steps_now(), numbers)
        self._hand_over(self._steps_now(), numbers)

    def close(self) -> None:
        """Write any rounds that other processes have ended since, and release the folder."""
        try:
            if (self._folder is None or self._folder.is_open) and self._view.reachable():
                with contextlib.suppress(FencedError, RunNotFoundError), defer_interrupts():
                    if self._view.unlogged_rounds():
                        self._follow_run()
                        self._write(self._unlogged())
        finally:
            if self._folder and self._writer:
                self._writer.close()
                self._folder.close()

    def _hand_over(self, env_steps: int, scalars: Mapping[str, float]) -> None:
        if self._on_scalars is not None:
            known = {name: value for name, value in scalars.items() if math.isfinite(value)}
            self._on_scalars(known | {"env_steps": env_steps})

    def _attach(self) -> LogPosition:
        """Have the run keep its rounds for this log, and return how far the run says it has got."""
        round = self._run.round
        if self._view.log_position is None:
            self._view.move_log(LogPosition(round, 0, ""))
            self._view.refresh()
        assert self._view.log_position is not None
        return self._view.log_position

    def _follow_run(self) -> None:
        """Find the rows that led to the run's state, at the first write and after a load."""
        if self._folder:
            self._folder.check_open()
        if self._epoch == self._view.epoch:
            return
        position, waiting = self._attach(), self._view.unlogged_rounds()
        if self._folder and self._writer:
            last = waiting[0].round - 1 if waiting else self._run.round
            self._writer.close_board()
            inheritance = self._view.inheritance()
            if position.history and inheritance and not self._folder.leads_to(self._run, position):
                raise RunExistsError(f"{inheritance}. Its log is in another folder")
            if last or not self._epoch:  # or else it is this log's own run, back at its start
                position = self._folder.find(self._run, position, last)
        self._position = position
        self._earlier_steps = 0
        if self._position.iteration and not (self._position.history or self._position.env_steps):
            # It was trained with no log, so only its finished episodes tell.
            levels = self._run.iter_levels(retired=True)
            self._earlier_steps = round(sum(x.episodes * (x.mean_length or 0) for x in levels))
        self._epoch, self._appending = self._view.epoch, False

    def _unlogged(self) -> list[RoundSummary]:
        ended = [
            each for each in self._view.unlogged_rounds() if each.round > self._position.iteration
        ]
        catalog = self._view.catalog
        return [
            RoundSummary(round, rows.episode_rows(outcomes, round - 1, catalog), [])
            for round, outcomes, _ in ended
        ]

    def _total_after(self, env_steps: int | None, new_steps: int | None) -> int | None:
        if new_steps is not None:
            if env_steps is not None:
                raise InvalidArgumentError("give either env_steps or new_steps, not both")
            return arguments.whole("new_steps", new_steps, 0, _MOST_STEPS) + self._steps_so_far()
        if env_steps is None:
            return None
        steps = arguments.whole("env_steps", env_steps, 0, _MOST_STEPS)
        if steps <= self._position.env_steps > 0:
            if inheritance := self._view.inheritance():
                raise RunExistsError(f"env_steps fell, and {inheritance}")
            raise InvalidArgumentError(
                f"env_steps was {self._position.env_steps}, and is now {steps}. It counts all "
                "steps so far, so it must rise; for the steps of one round, pass new_steps"
            )
        return steps

    def _steps_so_far(self) -> int:
        return self._position.env_steps or self._earlier_steps

    def _steps_now(self) -> int:
        """Return the steps so far, with any of this round that the log can count."""
        return self._steps_so_far() + self._count_steps(())[0]

    def _count_steps(self, episodes: Sequence[Episode]) -> tuple[int, bool]:
        """Return the steps since the last row, given these episodes, and whether that is exact."""
        return sum(episode.length for episode in episodes), False

    def _write(
        self,
        ended: Sequence[RoundSummary],
        total: int | None = None,
        hashes: Mapping[str, str] | None = None,
        scalars: Mapping[str, float] | None = None,
        warn: bool = False,
    ) -> None:
        """Write these rounds. `total`, `hashes` and `scalars` are those of the last."""
        if not ended:
            return
        lost = ended[0].round > self._position.iteration + 1 and not self._view.live
        missed = len(ended) > (hashes is not None) and not self._view.live
        if self._folder and self._writer and not self._appending:
            self._folder.continue_from(self._position.iteration, self._run)
            self._writer.start_at(self._position.env_steps)
        self._appending = False  # so that a write that fails half way is cut off by the next

        lengths = [sum(episode.length for episode in each.episodes) for each in ended]
        start = self._steps_so_far() if total is None else min(self._steps_so_far(), total)
        if total is None:
            episodes = [episode for each in ended for episode in each.episodes]
            steps, exact = self._count_steps(episodes)
            total = start + steps
            if self._folder and not exact:
                self._folder.note_steps_from_episodes()
        status = self._run.status(top=TOP_LEVELS if self._writer else 0)
        is_now = status.round == ended[-1].round or self._view.live
        figures = []
        for place, each in enumerate(ended, 1):
            is_last = place == len(ended)
            share = sum(lengths[:place]) / max(1, sum(lengths))
            steps = total if is_last else start + round(share * (total - start))
            played = [(e.level, e.episode_return, e.length) for e in each.episodes]
            found = dict(hashes or {}) if is_last else {}
            found.setdefault("levels", fingerprint(played))
            # The run's own figures are known only for the round that ended last.
            metrics = round_metrics(status, each.episodes, is_last and is_now)
            history = fingerprint(self._position.history, found)
            if self._writer:
                self._writer.round(
                    each.round, steps, each.episodes, metrics, status.steering(), found, history
                )
            self._position = LogPosition(each.round, steps, history)
            figures.append((steps, round_scalars(metrics)))
        figures[-1][1].update(scalars or {})
        if self._writer:
            self._writer.scalars(total, scalars or {})
            self._writer.status.round(status)
        self._appending = True
        self._move_log()
        if self._folder:
            self._folder.keep(self._run, status.levels)
        for steps, numbers in figures:  # last, so that a logger that raises costs no rows
            self._hand_over(steps, numbers)
        if lost or (missed and warn):
            _warn_of_unlogged_rounds("episodes" if lost else "train_return")

    def _move_log(self) -> None:
        self._view.move_log(self._position)


def _warn_of_unlogged_rounds(lacking: str) -> None:
    warnings.warn(
        f"rounds ended without the log, so it lacks their {lacking}. "
        "Call log.advance() in place of run.advance()",
        SeedschedWarning,
        stacklevel=3,
    )


def _number(name: str, value: SupportsFloat) -> float:
    try:
        return float(value.detach() if hasattr(value, "detach") else value)
    except (TypeError, ValueError, RuntimeError):
        raise InvalidArgumentError(f"the scalar {name!r} is not a number: {value!r:.60}") from None
