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

_FEW_BYTES = 1 << 18  # a snapshot that is small enough to write in every round
_SNAPSHOT_SHARE = 0.03  # of the script's time, at most, for larger ones
_open: weakref.WeakValueDictionary[Path, ScriptFolder] = weakref.WeakValueDictionary()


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
        self._env_config, self._settings = dict(env_config), dict(settings)
        self._start_again = start_again
        self._end: Position | None = None  # of the folder's rows, once this log has written one
        self._has_written = False
        self._evaluated: set[Position] = set()  # by this log, since the run was loaded
        self._evaluated_until = 0  # in a live run, the last iteration whose evaluations stand
        self._described: tuple[object, ...] = ()  # what run.json last got of the run's training
        self._unsaved_in: str | None = None  # the run's epoch, if the snapshot is out of date
        self._snapshot_due = -math.inf  # by the monotonic clock
        if earlier := _open.get(path.resolve()):  # as when a notebook's cell is run again
            earlier._release()
        with contextlib.ExitStack() as stack:
            self.folder.check_own()
            stack.enter_context(self.folder.locked())
            self._check_same_curriculum()
            self._release: weakref.finalize[[], ScriptFolder] = weakref.finalize(
                self, stack.pop_all().close
            )
        _open[path.resolve()] = self

    def _check_same_curriculum(self) -> None:
        """Refuse at once a folder that no state of this run could have come from."""
        if self.folder.progress.last_key() < 1:
            return
        path, record, now = self.folder.path, self.folder.record(), self._run.config.to_dict()
        if not record.get("own_script"):
            raise RunExistsError(f"{path} holds a run of `seedsched train`; choose another")
        before = record["config"]["curriculum"] | {"seed": now["seed"]}  # a load may change that
        changes = mismatches(before, now, record.get("origin", ""), self._run.view.catalog.origin)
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
        folder, view = self.folder, self._run.view
        folder.check_own()
        earlier = [RunFolder(path) for path in folder.path.glob(f"{ASIDE}*") if path.is_dir()]
        earlier.sort(key=lambda each: -each.path.stat().st_mtime)
        # A new job's first round can equal an old one's, so it tells nothing.
        found = {x: self._shared_rounds(x, now) for x in [folder, *earlier] if position.iteration}
        own, shared = max(found.items(), key=lambda item: item[1], default=(folder, 0))
        if shared and own is not folder:
            folder.clear()
            own.transfer(folder.path, copy=True)  # so that a crash leaves one of them whole
            _remove(own)
        elif not shared and (position.iteration or not self._has_written):  # else back at its start
            refuse_inherited_run(self._run)
            self._refuse_used_folder(position)
            folder.clear()
            if not view.in_process:  # the log's process may have stopped before its first row
                position = earliest_remembered(view, position)
        self._end, self._has_written = None, True
        self._evaluated, self._evaluated_until = set(), now.round if view.live else 0
        if not folder.has_own_record():
            self._continue_from(position)
        folder.upgrade()
        steps = folder.progress.points("iteration", "env_steps")
        return max((Position(int(n), int(x)) for n, x in steps if n <= shared), default=position)

    def _shared_rounds(self, folder: RunFolder, now: Progress) -> int:
        """Return the iteration up to which the folder's rounds are the run's; 0 if none are."""
        try:
            histories = fingerprints.histories_in(folder.path)
            same_seed = folder.record()["config"]["curriculum"]["seed"] == self._run.config.seed
        except SeedschedError:
            return 0
        if now.histories and now.histories[-1] in histories.values():
            return now.round
        if shared := [n for n, history in histories.items() if history in now.histories]:
            return max(shared)
        # A stored run that is too far ahead to tell, or from a release that kept no history of it.
        view, last = self._run.view, max(histories, default=0)
        is_unknown = not now.histories or last <= now.round - len(now.histories)
        is_stored = view.loaded or not view.in_process
        return min(last, now.round) if same_seed and is_stored and is_unknown else 0

    def _refuse_used_folder(self, position: Position) -> None:
        rounds, loaded = self.folder.progress.last_key(), self._run.view.loaded
        if rounds < 1 or self._start_again:
            return
        same_seed = self.folder.record()["config"]["curriculum"]["seed"] == self._run.config.seed
        if loaded and same_seed and not position.iteration:  # a state from before its first round
            return
        cause = (
            "the state that was loaded is another's"
            if loaded
            else "this script has not loaded that run's state"
        )
        raise RunExistsError(
            f"{self.folder.path} holds {rounds:,} round(s) of a run, and {cause}. To continue it, "
            "restore its checkpoint: with your own loop, load the state_dict() that was saved with "
            "your weights. To start a new run, choose another folder, or pass start_again=True, "
            "which moves the old files to a subfolder"
        )

    def evaluation(self, at: Position, result: Evaluation, name: str) -> None:
        # One that an earlier job made after its checkpoint is of weights that were lost.
        is_stale = at.env_steps > self._run.view.steps.at_load and at not in self._evaluated
        self.folder.evaluations.add(*at, result, name, supersedes=is_stale)
        if not name:
            self._evaluated.add(at)
        if self._run.view.live:
            self._evaluated_until = max(self._evaluated_until, at.iteration)

    def _continue_from(self, start: Position) -> None:
        """Get ready to write the rounds after `start`. Later rows are set aside."""
        folder, view = self.folder, self._run.view
        kept = folder.record() if folder.has_own_record() else {}
        curriculum, origin = self._run.config.to_dict(), view.catalog.origin
        if origin and kept:  # the folder goes on describing the run as it began
            curriculum, origin = kept["config"]["curriculum"], kept.get("origin", "")
        if self._env_config and not view.training.environments:  # they are not seedsched's
            view.describe_environment(EnvironmentSpec.of(view.training.ever, self._env_config))
        specs = view.training.specs
        options = self._env_config or (specs[0].options if specs else {})
        config = {"curriculum": curriculum, "train": {"config": {"env_config": options}}}
        facts = {"own_script": True} | ({"origin": origin} if origin else {})
        if not kept and "seed" not in self._run.config.model_fields_set:
            facts["unseeded"] = True
        folder.begin(
            config, self._run.name, start.iteration, describe_system(), facts, self._evaluated_until
        )
        self._noted, self._described = set(), ()
        self._describe(start)

    def _describe(self, start: Position) -> None:
        """Record the environments and the settings, which an adapter may tell of at any time."""
        training = self._run.view.training
        if (described := (training.environments, training.trainer)) != self._described:
            self.folder.amend(environments=list(training.environments))
            given = access.redacted_settings({**training.trainer, **self._settings})
            self.folder.log_settings(*start, given, partial=True)
            self._described = described

    def rounds(self, start: Position, rounds: Sequence[Round]) -> None:
        if self._end != start:
            self._continue_from(start)
        self._end = None  # so that a write that fails half way is cut off by the next
        self._describe(start)
        super().rounds(start, rounds)
        self._end, self._unsaved_in = rounds[-1].end, self._run.view.epoch
        if rounds[-1].status and time.monotonic() >= self._snapshot_due:
            self.catch_up()

    def catch_up(self) -> None:
        """Store the run's state too, for `seedsched levels` and the report."""
        super().catch_up()
        if self._unsaved_in == self._run.view.epoch:
            began, blob = time.monotonic(), self._run.snapshot()
            files.write_atomically(self.folder.path / checkpoints.LOOSE_SNAPSHOT, blob)
            self._unsaved_in = None
            if len(blob) > _FEW_BYTES:
                self._snapshot_due = began + (time.monotonic() - began) / _SNAPSHOT_SHARE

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
