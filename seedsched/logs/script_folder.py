"""The run folder of a user's own script, which may restart from any state that it saved."""

from __future__ import annotations

import contextlib
import math
import time
import warnings
import weakref
from collections.abc import Mapping
from pathlib import Path

from seedsched import files
from seedsched.config.config import Config, ConfigFile, TrainConfig
from seedsched.core.config import mismatches
from seedsched.core.environment import EnvironmentSpec
from seedsched.core.run_state import LogPosition
from seedsched.errors import RunExistsError, SeedschedError, SeedschedWarning, StorageError
from seedsched.logs import checkpoints
from seedsched.logs.run_folder import ASIDE, TENSORBOARD, RunFolder
from seedsched.repro import fingerprints
from seedsched.repro.determinism import describe_system
from seedsched.run.run import Run

_MANY_LEVELS, _MANY_BYTES = 100_000, 4 << 20  # a larger snapshot is too slow to write every round
_SECONDS_BETWEEN_LARGE_SNAPSHOTS = 60
_open: weakref.WeakValueDictionary[Path, ScriptFolder] = weakref.WeakValueDictionary()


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
