"""The run folder of a user's own RLlib script, or of a Tune trial."""

from __future__ import annotations

import dataclasses
import warnings
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from seedsched.core.levels import LevelSet
from seedsched.errors import InvalidArgumentError, RunExistsError, SeedschedWarning, StorageError
from seedsched.evaluation.results import (
    Evaluation,
    Played,
    PlayOptions,
    list_fingerprint,
)
from seedsched.evaluation.setup import EvaluationSetup
from seedsched.logs import checkpoints
from seedsched.logs.run_folder import RunFolder
from seedsched.logs.run_log import RunLog
from seedsched.rllib.job import TuneTrial
from seedsched.rllib.plan import CurriculumOptions
from seedsched.run.run import Run


class JobLog:
    """A job's `RunLog`. It opens at the first iteration, so loading a checkpoint writes nothing."""

    def __init__(self, options: CurriculumOptions, trial: TuneTrial | None) -> None:
        self._folder = _folder_for(options.out, trial)
        self._from_checkpoint = options.from_checkpoint
        # Tune may restart a trial, or give it another trial's checkpoint.
        self._start_again = options.start_again or trial is not None
        self._log: RunLog | None = None
        self._evaluation: Evaluation | None = None  # waiting to be written
        self._evaluations_at: Counter[int] = Counter()  # by environment steps
        self._has_warned = False

    def open(self, run: Run) -> None:
        if self._log is not None or self._folder is None:
            return
        if self._from_checkpoint and not _can_continue(RunFolder(self._folder)):
            _warn(f"the run folder {self._folder} is in use or gone, so this algorithm writes none")
            self._folder = None
            return
        self._log = RunLog(self._folder, run, start_again=self._start_again)

    def write_round(
        self, round: int, fingerprints: Mapping[str, str], scalars: Mapping[str, float]
    ) -> None:
        if self._log is not None:
            self._log.advance(round=round, fingerprints=fingerprints, scalars=scalars)

    def keep_evaluation(
        self, played: list[Played], setup: EvaluationSetup, config: AlgorithmConfig
    ) -> None:
        """Keep what RLlib has just evaluated, since its round may not have ended yet."""
        if not played or self._log is None:
            return
        overrides = config.evaluation_config or {}
        changes = [
            key
            for key, value in (overrides.get("env_config") or {}).items()
            if repr(value) != repr(config.env_config.get(key))
        ]
        if changes:
            if not self._has_warned:
                _warn(
                    f"evaluation_config changes {', '.join(map(repr, changes))} in env_config, so "
                    "its returns are only in RLlib's results. The run folder records an evaluation "
                    "only if it plays the environment that training uses"
                )
            self._has_warned = True
            return
        shares = setup.held_out_shares([episode.level for episode in played])
        self._evaluation = dataclasses.replace(
            Evaluation.of(played, LevelSet(setup.pools), shares),
            environment=setup.environment,
            options=PlayOptions(greedy=not overrides.get("explore", config.explore)),
            listed=list_fingerprint(setup.evaluation) if setup.evaluation else None,
        )

    def write_evaluation(self, env_steps: int) -> None:
        evaluation, self._evaluation = self._evaluation, None
        if self._log and evaluation:
            self._evaluations_at[env_steps] += 1
            count = self._evaluations_at[env_steps]
            # The first one stays in the curve. An RLlib script has no way to name the others.
            name = f"number {count}" if count > 1 else None
            try:
                self._log.evaluation(evaluation, name=name)
            except InvalidArgumentError as error:  # no reason to stop training
                _warn(f"not logged: {error}")

    def close(self) -> None:
        log, self._log = self._log, None
        self._evaluations_at.clear()
        if log is not None:
            log.close()


def _folder_for(out: str | None, trial: TuneTrial | None) -> Path | None:
    if out is not None:
        return Path(out, trial.name) if trial else Path(out)
    if trial is not None and trial.folder is not None:
        return trial.folder / checkpoints.TRIAL_LOG
    return None


def _can_continue(folder: RunFolder) -> bool:
    """Return whether the folder holds a run that no other process is writing."""
    if not folder.holds_run():
        return False
    try:
        with folder.locked():
            return True
    except (RunExistsError, StorageError):
        return False


def _warn(message: str) -> None:
    warnings.warn(message, SeedschedWarning, stacklevel=2)
