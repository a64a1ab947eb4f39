"""The run folder of a user's own script, whose checkpoints are elsewhere."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
import warnings
import weakref
from collections.abc import Mapping
from pathlib import Path

from seedsched.config.config_file import ConfigFile
from seedsched.config.curriculum import Config
from seedsched.config.train import TrainConfig
from seedsched.core.curriculum import mismatches
from seedsched.core.environment import EnvironmentSpec
from seedsched.errors import RunExistsError, SeedschedWarning, StorageError
from seedsched.experiments import checkpoints
from seedsched.experiments.run_folder import RunFolder
from seedsched.repro.determinism import describe_system
from seedsched.run.handle import Run
from seedsched.storage import atomic

_MANY_LEVELS = 100_000  # a snapshot of more is too slow to write every round
_SECONDS_BETWEEN_LARGE_SNAPSHOTS = 60
_open: weakref.WeakValueDictionary[Path, ScriptFolder] = weakref.WeakValueDictionary()


class ScriptFolder(RunFolder):
    """Holds the folder's lock until `close()`, or until this process opens the folder again."""

    def __init__(
        self, path: Path, run: Run, env_config: Mapping[str, object], settings: Mapping[str, object]
    ) -> None:
        super().__init__(path.absolute())
        self._env_config = dict(env_config)
        self._settings, self._kept_at = dict(settings), -math.inf
        if earlier := _open.get(path.resolve()):  # as when a notebook's cell is run again
            earlier.close()
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.locked())
            self._check_same(run, any_seed=True)  # a state with its own seed may yet be loaded
            self._release = weakref.finalize(self, stack.pop_all().close)
        _open[path.resolve()] = self

    def _check_same(self, run: Run, *, any_seed: bool) -> None:
        if not self.holds_run():
            return
        record, now = self.record(), run.config.to_dict()
        if not record.get("own_script"):
            raise RunExistsError(f"{self.path} holds a run of `seedsched train`; choose another")
        before = record["config"]["curriculum"] | ({"seed": now["seed"]} if any_seed else {})
        if changes := mismatches(before, now, record.get("origin", ""), run._link.catalog.origin):
            raise RunExistsError(
                f"{self.path} holds a run with another curriculum ({'; '.join(changes)}); "
                "choose another folder"
            )

    def check_open(self) -> None:
        if not self._release.alive:
            raise StorageError(f"the log of {self.path} was closed, or replaced by a newer one")

    def continue_from(self, iteration: int, run: Run) -> None:
        self._check_same(run, any_seed=not iteration)
        if not iteration and self.holds_run():
            self._set_aside()
        config, origin = run.config, run._link.catalog.origin
        if origin and self.holds_run():  # the folder goes on describing the run as it began
            record = self.record()
            config, origin = Config(**record["config"]["curriculum"]), record.get("origin", "")
        training = run._link.training
        if self._env_config and not training.environments:  # they are not seedsched's
            run._describe_environment(EnvironmentSpec.of(training.ever, self._env_config))
        specs = [EnvironmentSpec.from_json(text) for text in training.environments]
        options = self._env_config or (specs[0].options if specs else {})
        file = ConfigFile(config, TrainConfig(config={"env_config": options}))
        self.begin(
            file,
            run.name,
            iteration,
            describe_system(),
            script_settings=self._settings,
            lineage={"origin": origin} if origin else None,
        )
        self._note_environments(run)

    def _note_environments(self, run: Run) -> None:
        self._environments = run._link.training.environments
        self.amend(environments=list(self._environments))

    def _set_aside(self) -> None:
        """A job may restart before its first checkpoint. But the name may also be a slip."""
        names = (self.path / f"earlier_{number}" for number in itertools.count(1))
        aside = next(name for name in names if not name.exists())
        aside.mkdir()
        for path in self.own_files():
            path.rename(aside / path.name)
        warnings.warn(
            f"{self.path} held a run, and this one starts from round 0, so the old files were "
            f"moved to {aside.name}. To resume, load the run's state before it plays",
            SeedschedWarning,
            stacklevel=2,
        )

    def keep(self, run: Run, levels: int) -> None:
        if run._link.training.environments != self._environments:
            self._note_environments(run)
        waited = time.monotonic() - self._kept_at >= _SECONDS_BETWEEN_LARGE_SNAPSHOTS
        if levels <= _MANY_LEVELS or waited:
            atomic.write_bytes(self.path / checkpoints.LOOSE_SNAPSHOT, run.snapshot())
            self._kept_at = time.monotonic()

    def close(self) -> None:
        self._release()
