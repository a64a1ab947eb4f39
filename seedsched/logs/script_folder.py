"""The run folder of a user's own script, which may restart from any state that it saved."""

from __future__ import annotations

import contextlib
import math
import time
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path

from seedsched import files
from seedsched.core.config import mismatches
from seedsched.core.environment import EnvironmentSpec
from seedsched.core.run_state import Progress
from seedsched.daemon import access
from seedsched.errors import RunExistsError, SeedschedError
from seedsched.evaluation.results import Evaluation
from seedsched.logs import checkpoints
from seedsched.logs.folder_sink import FolderSink
from seedsched.logs.run_folder import ASIDE, TENSORBOARD, RunFolder
from seedsched.logs.sinks import Position, Round, earliest_remembered
from seedsched.repro import fingerprints
from seedsched.repro.determinism import describe_system
from seedsched.run.run import Run, refuse_inherited_run

_SMALL_SNAPSHOT_BYTES = 1 << 18  # small enough to write in every round
_SNAPSHOT_TIME_FRACTION = 0.03  # the most of the script's time that larger snapshots may take
_open_folders: weakref.WeakValueDictionary[Path, ScriptFolder] = weakref.WeakValueDictionary()


class ScriptFolder(FolderSink):
    """Holds the folder's lock until `close()`, or until this process opens the folder again."""

    def __init__(
        self,
        path: Path,
        run: Run,
        env_config: Mapping[str, object],
        settings: Mapping[str, object],
        start_again: bool,
    ) -> None:
        super().__init__(RunFolder(path.absolute()), run, draws_make_env=False)
        self._env_config = dict(env_config)
        self._settings = dict(settings)
        self._start_again = start_again
        self._end: Position | None = None  # of the folder's rows, once this log has written a row
        self._has_written = False
        self._evaluated: set[Position] = set()  # by this log, since the run was loaded
        self._evaluated_until = 0  # in a live run, the last iteration whose evaluations stand
        self._described: tuple[object, ...] = ()  # what run.json last got of the run's training
        self._unsaved_in: str | None = None  # the run's epoch, if the snapshot is out of date
        self._snapshot_due = -math.inf  # by the monotonic clock
        earlier = _open_folders.get(path.resolve())
        if earlier is not None:  # as when a notebook's cell is run again
            earlier._release()
        with contextlib.ExitStack() as stack:
            self.folder.check_own()
            stack.enter_context(self.folder.locked())
            self._check_same_curriculum()
            self._release: weakref.finalize[[], ScriptFolder] = weakref.finalize(
                self, stack.pop_all().close
            )
        _open_folders[path.resolve()] = self

    def _check_same_curriculum(self) -> None:
        """Refuse at once a folder that no state of this run could have come from."""
        if self.folder.progress.last_key() < 1:
            return
        path = self.folder.path
        record = self.folder.record()
        current = self._run.config.to_dict()
        if not record.get("own_script"):
            raise RunExistsError(f"{path} holds a run of `seedsched train`; choose another folder")
        # The seeds are not compared, since loading a state may yet change the run's seed.
        saved = record["config"]["curriculum"] | {"seed": current["seed"]}
        saved_origin = record.get("origin", "")
        changes = mismatches(saved, current, saved_origin, self._run.view.catalog.origin)
        if changes and not self._start_again:
            raise RunExistsError(
                f"{path} holds a run with another curriculum ({'; '.join(changes)}); "
                "choose another folder"
            )

    @property
    def is_open(self) -> bool:
        return self._release.alive

    def find(self, position: Position, now: Progress) -> Position:
        """Make the folder hold the rows that led to the run's state, and drop none.

        `position` is where the run stood when the log was opened, or when a state was loaded.
        """
        folder = self.folder
        view = self._run.view
        folder.check_own()
        source = folder
        shared_rounds = 0
        # For a run at its start, a shared first round would prove nothing: a new job's first round
        # can equal an old job's.
        if position.iteration:
            source, shared_rounds = self._closest_folder(now)
        is_back_at_start = position.iteration == 0 and self._has_written
        if shared_rounds and source is not folder:
            folder.clear()
            source.transfer(folder.path, copy=True)  # so that a crash leaves one folder whole
            _remove(source)
        elif not shared_rounds and not is_back_at_start:
            refuse_inherited_run(self._run)
            self._refuse_used_folder(position)
            folder.clear()
            if not view.in_process:  # the log's process may have stopped before its first row
                position = earliest_remembered(view, position)
        self._end = None
        self._has_written = True
        self._evaluated = set()
        self._evaluated_until = now.round if view.live else 0
        if not folder.has_own_record():
            self._continue_from(position)
        folder.upgrade()
        shared_positions = [
            Position(int(iteration), int(env_steps))
            for iteration, env_steps in folder.progress.points("iteration", "env_steps")
            if iteration <= shared_rounds
        ]
        return max(shared_positions, default=position)

    def _closest_folder(self, now: Progress) -> tuple[RunFolder, int]:
        """Return the folder or set-aside subfolder that shares most rounds with the run.

        Also return how many it shares. A tie goes to the folder itself, and then to the newest.
        """
        paths = [path for path in self.folder.path.glob(f"{ASIDE}*") if path.is_dir()]
        paths.sort(key=lambda path: path.stat().st_mtime, reverse=True)
        candidates = [self.folder, *(RunFolder(path) for path in paths)]
        shared_rounds = {folder: self._shared_rounds(folder, now) for folder in candidates}
        closest = max(candidates, key=lambda folder: shared_rounds[folder])
        return closest, shared_rounds[closest]

    def _shared_rounds(self, folder: RunFolder, now: Progress) -> int:
        """Return the iteration up to which the folder's rounds are the run's; 0 if none are."""
        try:
            histories = fingerprints.histories_in(folder.path)
            same_seed = folder.record()["config"]["curriculum"]["seed"] == self._run.config.seed
        except SeedschedError:
            return 0
        if now.histories and now.histories[-1] in histories.values():
            return now.round
        shared = [iteration for iteration, history in histories.items() if history in now.histories]
        if shared:
            return max(shared)
        # A stored run that is too far ahead to tell, or from a release that kept no history of it.
        view = self._run.view
        last = max(histories, default=0)
        is_unknown = not now.histories or last <= now.round - len(now.histories)
        is_stored = view.loaded or not view.in_process
        if same_seed and is_stored and is_unknown:
            return min(last, now.round)
        return 0

    def _refuse_used_folder(self, position: Position) -> None:
        rounds = self.folder.progress.last_key()
        loaded = self._run.view.loaded
        if rounds < 1 or self._start_again:
            return
        same_seed = self.folder.record()["config"]["curriculum"]["seed"] == self._run.config.seed
        if loaded and same_seed and not position.iteration:  # a state from before its first round
            return
        if loaded:
            cause = "the state that was loaded is of another run"
        else:
            cause = "this script has not loaded that run's state"
        raise RunExistsError(
            f"{self.folder.path} holds {rounds:,} round(s) of a run, and {cause}. To continue it, "
            "restore its checkpoint: with your own loop, load the state_dict() that was saved with "
            "your weights. To start a new run, choose another folder, or pass start_again=True, "
            "which moves the old files to a subfolder"
        )

    def evaluation(self, at: Position, result: Evaluation, name: str) -> None:
        # An evaluation that an earlier job made after its checkpoint is of weights that were lost.
        is_stale = at.env_steps > self._run.view.steps.at_load and at not in self._evaluated
        self.folder.evaluations.add(at.iteration, at.env_steps, result, name, supersedes=is_stale)
        if not name:
            self._evaluated.add(at)
        if self._run.view.live:
            self._evaluated_until = max(self._evaluated_until, at.iteration)

    def _continue_from(self, start: Position) -> None:
        """Get ready to write the rounds after `start`. Later rows are set aside."""
        folder = self.folder
        view = self._run.view
        record = folder.record() if folder.has_own_record() else {}
        curriculum = self._run.config.to_dict()
        origin = view.catalog.origin  # empty unless the run was reconfigured
        if origin and record:  # the folder goes on describing the run as it began
            curriculum = record["config"]["curriculum"]
            origin = record.get("origin", "")
        if self._env_config and not view.training.environments:  # not seedsched's environments
            view.describe_environment(EnvironmentSpec.of(view.training.ever, self._env_config))
        specs = view.training.specs
        options: Mapping[str, object] = self._env_config
        if not options and specs:
            options = specs[0].options
        config = {"curriculum": curriculum, "train": {"config": {"env_config": options}}}
        facts: dict[str, object] = {"own_script": True}
        if origin:
            facts["origin"] = origin
        if not record and "seed" not in self._run.config.model_fields_set:
            facts["unseeded"] = True
        folder.begin(
            config, self._run.name, start.iteration, describe_system(), facts, self._evaluated_until
        )
        self._noted = set()
        self._described = ()
        self._describe(start)

    def _describe(self, start: Position) -> None:
        """Record the environments and the settings, which an adapter may tell of at any time."""
        training = self._run.view.training
        described = (training.environments, training.trainer)
        if described != self._described:
            self.folder.amend(environments=list(training.environments))
            settings = access.redacted_settings({**training.trainer, **self._settings})
            self.folder.log_settings(start.iteration, start.env_steps, settings, partial=True)
            self._described = described

    def rounds(self, start: Position, rounds: Sequence[Round]) -> None:
        if self._end != start:
            self._continue_from(start)
        self._end = None  # so that a write that fails half way is cut off by the next
        self._describe(start)
        super().rounds(start, rounds)
        self._end = rounds[-1].end
        self._unsaved_in = self._run.view.epoch
        if rounds[-1].status and time.monotonic() >= self._snapshot_due:
            self.catch_up()

    def catch_up(self) -> None:
        """Store the run's state too, for `seedsched levels` and the report."""
        super().catch_up()
        if self._unsaved_in == self._run.view.epoch:
            began = time.monotonic()
            blob = self._run.snapshot()
            files.write_atomically(self.folder.path / checkpoints.LOOSE_SNAPSHOT, blob)
            self._unsaved_in = None
            if len(blob) > _SMALL_SNAPSHOT_BYTES:
                seconds = time.monotonic() - began
                self._snapshot_due = began + seconds / _SNAPSHOT_TIME_FRACTION

    def close(self) -> None:
        if self._release.alive:
            super().close()
        self._release()


def _remove(folder: RunFolder) -> None:
    for path in folder.own_files():
        path.unlink()
    for path in (folder.path / TENSORBOARD, folder.path):
        with contextlib.suppress(OSError):  # it holds a file of the user's
            path.rmdir()
