"""`RunLog`: writes a run folder for any trainer."""

from __future__ import annotations

import contextlib
import math
import os
import time
import warnings
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import SupportsFloat

from seedsched import files
from seedsched.config.config import Config, ConfigFile, TrainConfig
from seedsched.core.config import mismatches
from seedsched.core.environment import EnvironmentSpec
from seedsched.core.hashing import fingerprint
from seedsched.core.run_state import LogPosition
from seedsched.errors import (
    FencedError,
    InvalidArgumentError,
    RunExistsError,
    RunNotFoundError,
    SeedschedError,
    SeedschedWarning,
    StorageError,
)
from seedsched.evaluation.results import Evaluation
from seedsched.logs import checkpoints
from seedsched.logs.round_writer import (
    RoundWriter,
    check_held_out,
    check_tensorboard,
    round_metrics,
)
from seedsched.logs.run_folder import ASIDE, TENSORBOARD, RunFolder
from seedsched.processes import defer_interrupts
from seedsched.repro import fingerprints
from seedsched.repro.determinism import describe_system
from seedsched.run import arguments, rows
from seedsched.run.rows import Episode, RoundSummary
from seedsched.run.run import Run

_MOST_STEPS = 2**62

_MANY_LEVELS, _MANY_BYTES = 100_000, 4 << 20  # a larger snapshot is too slow to write every round
_SECONDS_BETWEEN_LARGE_SNAPSHOTS = 60
_open: weakref.WeakValueDictionary[Path, ScriptFolder] = weakref.WeakValueDictionary()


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
        check_tensorboard()
        self._folder = ScriptFolder(Path(folder), run, env_config or {}, settings or {})
        self._run, self._view = run, run.view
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
        """Log what `seedsched.evaluate` returned. It replaces an earlier one of the same round.

        Args:
            result: An evaluation on held-out levels. That of the last round is what `report`
                compares.
        """
        if not isinstance(result, Evaluation):
            raise InvalidArgumentError(f"pass what seedsched.evaluate returns, got {result!r:.60}")
        check_held_out(result, self._run)
        with defer_interrupts():
            self._follow_run()
            self._write(self._unlogged(), warn=len(self._run.status(top=0).workers) < 2)
            iteration = self._run.round
            never_logged = not self._position.history and self._folder.progress.last_key() < 0
            if iteration and never_logged and not self._view.live:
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
            if self._folder.is_open and self._view.reachable():
                with contextlib.suppress(FencedError, RunNotFoundError), defer_interrupts():
                    if self._view.unlogged_rounds():
                        self._follow_run()
                        self._write(self._unlogged())
        finally:
            self._writer.close()
            self._folder.close()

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
        self._folder.check_open()
        if self._epoch == self._view.epoch:
            return
        logged, waiting = self._attach(), self._view.unlogged_rounds()
        last = waiting[0].round - 1 if waiting else self._run.round
        self._writer.close_board()
        inheritance = self._view.inheritance()
        if logged.history and inheritance and not self._folder.leads_to(self._run, logged):
            raise RunExistsError(f"{inheritance}. Its log is in another folder")
        if self._epoch and not last:  # this log's own run, back at its start
            self._position = logged
        else:
            self._position = self._folder.find(self._run, logged, last)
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
        is_now = status.round == ended[-1].round or self._view.live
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
        self._view.move_log(self._position)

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


class ScriptFolder(RunFolder):
    """Holds the folder's lock until `close()`, or until this process opens the folder again."""

    def __init__(
        self, path: Path, run: Run, env_config: Mapping[str, object], settings: Mapping[str, object]
    ) -> None:
        super().__init__(path.absolute())
        self._env_config = dict(env_config)
        self._settings, self._kept_at, self._kept_bytes = dict(settings), -math.inf, 0
        self._environments: tuple[str, ...] = ()
        self._counts_steps = True
        if earlier := _open.get(path.resolve()):  # as when a notebook's cell is run again
            earlier.close()
        with contextlib.ExitStack() as stack:
            self.check_own()
            stack.enter_context(self.locked())
            self._check_same(run, any_seed=True)  # a state with its own seed may yet be loaded
            self._release = weakref.finalize(self, stack.pop_all().close)
        _open[path.resolve()] = self

    def holds_run(self) -> bool:
        """Return whether it has rounds. Any checkpoints here are the script's own."""
        self.check_own()
        return self.progress.last_key() > 0

    def _check_same(self, run: Run, *, any_seed: bool) -> None:
        if not self.holds_run():
            return
        record, now = self.record(), run.config.to_dict()
        if not record.get("own_script"):
            raise RunExistsError(f"{self.path} holds a run of `seedsched train`; choose another")
        before = record["config"]["curriculum"] | ({"seed": now["seed"]} if any_seed else {})
        if changes := mismatches(before, now, record.get("origin", ""), run.view.catalog.origin):
            raise RunExistsError(
                f"{self.path} holds a run with another curriculum ({'; '.join(changes)}); "
                "choose another folder"
            )

    @property
    def is_open(self) -> bool:
        return self._release.alive

    def check_open(self) -> None:
        if not self.is_open:
            raise StorageError(f"the log of {self.path} was closed, or replaced by a newer one")

    def find(self, run: Run, position: LogPosition, last: int) -> LogPosition:
        """Make the folder hold the rows that led to the run's state, and drop none.

        `position` is what the run knows of its log. Returns the last row up to iteration `last`.
        """
        self.check_own()
        if not _leads_to(self, run, position, last):
            earlier = [RunFolder(path) for path in self.path.glob(f"{ASIDE}*") if path.is_dir()]
            earlier.sort(key=lambda folder: -folder.path.stat().st_mtime)
            own = next((each for each in earlier if _leads_to(each, run, position, last)), None)
            if own is None:
                self._check_same(run, any_seed=not position.iteration)
            self._make_room(position.iteration, quietly=own is not None)
            if own is not None:
                own.transfer(self.path)
                _remove_if_empty(own.path)
        if not self._record.exists():
            self.continue_from(position.iteration, run)
        self.upgrade()
        with self.progress.reading():
            rows = {int(row["iteration"]): int(row["env_steps"]) for row in self.progress.read()}
        found = max((i for i in rows if position.iteration <= i <= last), default=None)
        if found is None:
            return position
        return LogPosition(found, rows[found], fingerprints.histories_in(self.path).get(found, ""))

    def leads_to(self, run: Run, position: LogPosition) -> bool:
        return _leads_to(self, run, position, position.iteration)

    def _make_room(self, iteration: int, quietly: bool) -> None:
        """Set another run's files aside: a job may have restarted, but the name may be a slip."""
        if not self._record.exists():
            return
        trained, evaluated = self.holds_run(), self.evaluations.means.last_key() >= 0
        if not (trained or evaluated):
            for path in self.own_files():
                if path.parent == self.path:  # headers, and the record of a start that failed
                    path.unlink()
            return
        aside = self.set_aside()
        if trained and not quietly:
            reason = "starts from round 0" if not iteration else "did not come from it"
            warnings.warn(
                f"{self.path} held a run, and this one {reason}, so the old files were moved to "
                f"{aside.name}. They come back when a state of that run is loaded",
                SeedschedWarning,
                stacklevel=5,  # the script's call of `advance` or `evaluation`
            )

    def continue_from(self, iteration: int, run: Run) -> None:
        """Get ready to write the rounds after `iteration`. Later rows are set aside."""
        kept = self.record() if self._record.exists() else {}
        if kept and not self._settings:  # a script that gives none has not changed them
            self._settings = self.script_settings()
        config, origin = run.config, run.view.catalog.origin
        if origin and kept:  # the folder goes on describing the run as it began
            config, origin = Config(**kept["config"]["curriculum"]), kept.get("origin", "")
        training = run.view.training
        if self._env_config and not training.environments:  # they are not seedsched's
            run.view.describe_environment(EnvironmentSpec.of(training.ever, self._env_config))
        specs = [EnvironmentSpec.from_json(text) for text in training.environments]
        options = self._env_config or (specs[0].options if specs else {})
        file = ConfigFile(config, TrainConfig(config={"env_config": options}))
        self.begin(
            file,
            run.name,
            iteration,
            describe_system(),
            script_settings=self._settings,
            facts={"origin": origin} if origin else None,
        )
        self._note_environments(run)
        self._counts_steps = True
        if iteration and kept.get("steps_from_episodes"):
            self.note_steps_from_episodes()

    def note_steps_from_episodes(self) -> None:
        if self._counts_steps:
            self.amend(steps_from_episodes=True)
            self._counts_steps = False

    def _note_environments(self, run: Run) -> None:
        self._environments = run.view.training.environments
        self.amend(environments=list(self._environments))

    def keep(self, run: Run, levels: int) -> None:
        """Store the run's state, for `seedsched levels` and the report."""
        if run.view.training.environments != self._environments:
            self._note_environments(run)
        waited = time.monotonic() - self._kept_at >= _SECONDS_BETWEEN_LARGE_SNAPSHOTS
        if (levels <= _MANY_LEVELS and self._kept_bytes <= _MANY_BYTES) or waited:
            blob = run.snapshot()
            files.write_atomically(self.path / checkpoints.LOOSE_SNAPSHOT, blob)
            self._kept_at, self._kept_bytes = time.monotonic(), len(blob)

    def close(self) -> None:
        self._release()


def _leads_to(folder: RunFolder, run: Run, position: LogPosition, last: int) -> bool:
    """Return whether the run's state comes of this folder's rounds."""
    try:
        histories = fingerprints.histories_in(folder.path)
        seed = folder.record()["config"]["curriculum"]["seed"]
    except SeedschedError:
        return False
    if position.history:
        return histories.get(position.iteration) == position.history
    # A state that was saved with no log does not say which rows are its.
    return 0 < (position.iteration or last) <= max(histories, default=0) and seed == run.config.seed


def _remove_if_empty(folder: Path) -> None:
    for path in (folder / TENSORBOARD, folder):
        with contextlib.suppress(OSError):
            path.rmdir()
