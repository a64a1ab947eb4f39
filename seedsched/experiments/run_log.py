"""`RunLog`: writes a run folder for any trainer."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import SupportsFloat

from seedsched import interrupts
from seedsched.core.digest import fingerprint
from seedsched.core.log_position import LogPosition
from seedsched.core.steering_commands import MoveLog
from seedsched.errors import (
    FencedError,
    InvalidArgumentError,
    RunExistsError,
    RunNotFoundError,
    SeedschedWarning,
)
from seedsched.experiments.metrics import round_metrics
from seedsched.experiments.results import Evaluation
from seedsched.experiments.round_writer import RoundWriter, check_held_out
from seedsched.experiments.script_folder import ScriptFolder
from seedsched.run import arguments, rows
from seedsched.run.handle import Run
from seedsched.run.rows import Episode, RoundSummary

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
        folder: Where to write. It is made if it does not exist.
        run: The run to describe.
        env_config: The options of environments that are not seedsched's, such as
            `{"use_backgrounds": False}`. Evaluations and the report's pictures use them.
        settings: Your hyperparameters, such as `vars(args)`. `diff` shows where two runs' differ,
            and the report compares only runs in which they are the same. Tokens are left out.

    Raises:
        RunExistsError: The folder holds another curriculum, or a file of yours that the log would
            overwrite; or another process is writing to it.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        run: Run,
        *,
        env_config: Mapping[str, object] | None = None,
        settings: Mapping[str, object] | None = None,
    ) -> None:
        if not isinstance(run, Run):
            raise InvalidArgumentError(f"RunLog takes a folder and then a run, got {run!r:.60}")
        self._folder = ScriptFolder(Path(folder), run, env_config or {}, settings or {})
        self._run, self._link = run, run._link
        self._writer = RoundWriter(self._folder, run, draws_make_env=False)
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
            scalars: More figures for TensorBoard, such as `{"loss": loss}`.
        """
        # All that can be refused comes first, so that a mistake does not cost the round's rows.
        hashes = {name: fingerprint(value) for name, value in (fingerprints or {}).items()}
        numbers = {name: _number(name, value) for name, value in (scalars or {}).items()}
        with interrupts.deferred():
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
        """Log what `seedsched.evaluate` returned. It replaces an earlier one of the same round.

        Args:
            result: An evaluation on held-out levels. That of the last round is what `report`
                compares.
        """
        if not isinstance(result, Evaluation):
            raise InvalidArgumentError(f"pass what seedsched.evaluate returns, got {result!r:.60}")
        check_held_out(result, self._run)
        with interrupts.deferred():
            self._follow_run()
            self._write(self._unlogged(), warn=len(self._run.status(top=0).workers) < 2)
            iteration = self._run.round
            never_logged = not self._position.history and self._folder.progress.last_key() < 0
            if iteration and never_logged and not self._link.live:
                self._warn_of_lost_rounds()
            self._writer.evaluation(iteration, self._steps_so_far(), result)

    def scalars(self, scalars: Mapping[str, SupportsFloat]) -> None:
        """Write figures to TensorBoard, at the steps of the last round that was logged."""
        numbers = {name: _number(name, value) for name, value in scalars.items()}
        self._follow_run()
        self._writer.scalars(self._steps_so_far(), numbers)

    def close(self) -> None:
        """Write any rounds that other processes have ended since, and release the folder."""
        try:
            if self._folder.is_open and self._link.reachable():
                with contextlib.suppress(FencedError, RunNotFoundError), interrupts.deferred():
                    if self._link.unlogged():
                        self._follow_run()
                        self._write(self._unlogged())
        finally:
            self._writer.close()
            self._folder.close()

    def _attach(self) -> LogPosition:
        """Have the run keep its rounds for this log, and return how far the run says it has got."""
        round = self._run.round
        if self._link.logged is None:
            self._link.steer(MoveLog(LogPosition(round, 0, "").to_json()))
            self._link.synced()
        assert self._link.logged is not None
        return self._link.logged

    def _follow_run(self) -> None:
        """At the first write, and after a state was loaded, find the rows that led to it."""
        self._folder.check_open()
        if self._epoch == self._link.epoch:
            return
        logged, waiting = self._attach(), self._link.unlogged()
        last = waiting[0].round - 1 if waiting else self._run.round
        self._writer.close_board()
        if (
            logged.history
            and self._run._inherits()
            and not self._folder.leads_to(self._run, logged)
        ):
            raise RunExistsError(f"{self._run._inheritance()}. Its log is in another folder")
        if self._epoch and not last:  # this log's own run, back at its start
            self._position = logged
        else:
            self._position = self._folder.find(self._run, logged, last)
        self._earlier_steps = 0
        if self._position.iteration and not (self._position.history or self._position.env_steps):
            # It was trained with no log, so only its finished episodes tell.
            levels = self._run.iter_levels(retired=True)
            self._earlier_steps = round(sum(x.episodes * (x.mean_length or 0) for x in levels))
        self._epoch, self._appending = self._link.epoch, False

    def _unlogged(self) -> list[RoundSummary]:
        ended = [each for each in self._link.unlogged() if each.round > self._position.iteration]
        catalog = self._link.catalog
        return [
            RoundSummary(round, rows.episodes(outcomes, round - 1, catalog), [])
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
            if self._run._inherits():
                raise RunExistsError(f"env_steps fell, and {self._run._inheritance()}")
            raise InvalidArgumentError(
                f"env_steps was {self._position.env_steps}, and is now {steps}. It counts all "
                "steps so far, so it must rise; for the steps of one round, pass new_steps"
            )
        return steps

    def _steps_so_far(self) -> int:
        return self._position.env_steps or self._earlier_steps

    def _count_steps(self, episodes: Sequence[Episode]) -> tuple[int, bool]:
        """The steps since the last row, given these episodes, and whether that is exact."""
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
        lost = ended[0].round > self._position.iteration + 1 and not self._link.live
        missed = len(ended) > (hashes is not None) and not self._link.live
        if not self._appending:
            self._folder.continue_from(self._position.iteration, self._run)
            self._writer.start_at(self._position.env_steps)
        self._appending = False  # so that a write that fails half way is cut off by the next

        lengths = [sum(episode.length for episode in each.episodes) for each in ended]
        start = self._steps_so_far() if total is None else min(self._steps_so_far(), total)
        if total is None:
            episodes = [episode for each in ended for episode in each.episodes]
            steps, exact = self._count_steps(episodes)
            total = start + steps
            if not exact:
                self._folder.note_steps_from_episodes()
        status = self._run.status(top=0)
        is_now = status.round == ended[-1].round or self._link.live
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
            self._writer.round(
                each.round, steps, each.episodes, metrics, status.steering(), found, history
            )
            self._position = LogPosition(each.round, steps, history)
        self._writer.scalars(total, scalars or {})
        self._appending = True
        self._move_log()
        self._folder.keep(self._run, status.levels)
        if lost:
            self._warn_of_lost_rounds()
        elif missed and warn:
            warnings.warn(
                f"rounds ended without the log, so {self._folder.path} lacks their train_return. "
                "Call log.advance() in place of run.advance()",
                SeedschedWarning,
                stacklevel=3,
            )

    def _move_log(self) -> None:
        self._link.steer(MoveLog(self._position.to_json()))

    def _warn_of_lost_rounds(self) -> None:
        warnings.warn(
            f"rounds ended without the log, so {self._folder.path} lacks their episodes. "
            "Call log.advance() in place of run.advance()",
            SeedschedWarning,
            stacklevel=3,
        )


def _number(name: str, value: SupportsFloat) -> float:
    try:
        return float(value.detach() if hasattr(value, "detach") else value)
    except (TypeError, ValueError, RuntimeError):
        raise InvalidArgumentError(f"the scalar {name!r} is not a number: {value!r:.60}") from None
