"""A comparison's trials, one for each strategy and seed, and the summary of their results."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from seedsched import files
from seedsched.config.config import ConfigFile, EvaluationConfig, hears_sweeps
from seedsched.errors import ConfigError, RunExistsError
from seedsched.evaluation.results import Evaluation, Figures
from seedsched.experiments.summary import Comparison, compare, possible_returns
from seedsched.logs.run_folder import RunFolder

_RESULT, _SUMMARY = "result.json", "summary.json"


@dataclass(frozen=True)
class Trial:
    strategy: str
    seed: int
    file: ConfigFile
    folder: Path

    def is_finished(self) -> bool:
        """Return whether this very config was already trained to its end, and evaluated there."""
        path = self.folder / _RESULT
        if not path.exists():
            return False
        saved = json.loads(path.read_text())
        at_end = [saved["env_steps"]] == RunFolder(self.folder).steps_logged()[-1:]
        return at_end and ConfigFile.from_dict(saved["config"]) == self.file

    def finish(self, evaluation: Evaluation, env_steps: int) -> None:
        result = {"config": self.file.to_dict(), "env_steps": env_steps, **evaluation.to_dict()}
        files.write_atomically(self.folder / _RESULT, json.dumps(result).encode())

    def check_length(self) -> None:
        steps = RunFolder(self.folder).steps_logged()
        if len(steps) > 1 and self.file.train.is_over(len(steps) - 1, steps[-2]):
            raise RunExistsError(
                f"{self.folder} was trained for {len(steps)} iterations ({steps[-1]:,} steps), "
                "which is longer than the config now says, so it would be no fair comparison. "
                "Restore the length, or choose another --out"
            )


def load_arm(path: Path, strategy: str, seed: int, overrides: Sequence[str] = ()) -> ConfigFile:
    """Load one arm's config. A strategy is a name, then any `:option=value`."""
    base = ConfigFile.load(path, overrides)
    name, *options = strategy.split(":")
    if options and "=" not in options[0]:  # module:Class
        name = f"{name}:{options.pop(0)}"
    changes = [f"curriculum.seed={seed}", f"train.config.seed={seed}"]
    if name != base.curriculum.strategy.name:
        changes.append(f"curriculum.strategy={json.dumps(name)}")
    changes += [f"curriculum.strategy.{option}" for option in options]
    if base.train.sweep and not hears_sweeps(name):  # it would change nothing in this arm
        changes.append("train.sweep=null")
    if base.train.evaluation is None:
        changes.append(f"train.evaluation.every={EvaluationConfig().every}")
    return ConfigFile.load(path, [*overrides, *changes])


def list_trials(
    path: Path, strategies: Sequence[str], seeds: Sequence[int], out: Path, overrides: Sequence[str]
) -> list[Trial]:
    folders = [re.sub(r"[^\w.=-]+", "_", strategy) for strategy in strategies]
    if not strategies or len(set(folders)) < len(folders):
        raise ConfigError("--strategies should list each strategy once, such as uniform,plr")
    trials = [
        Trial(
            strategy,
            seed,
            load_arm(path, strategy, seed, overrides),
            out.absolute() / folder / f"seed_{seed}",
        )
        for seed in seeds
        for strategy, folder in zip(strategies, folders, strict=True)
    ]
    for trial in trials:
        trial.check_length()
    _check_same_defaults(trials)
    _check_own_summary(out / _SUMMARY)
    return trials


def _check_own_summary(path: Path) -> None:
    try:
        is_own = all("returns" in each for each in json.loads(path.read_bytes()).values())
    except (FileNotFoundError, NotADirectoryError):
        return
    except (OSError, ValueError, TypeError, AttributeError):
        is_own = False
    if not is_own:
        raise RunExistsError(f"compare would overwrite your own {path}; choose another --out")


def _check_same_defaults(trials: Sequence[Trial]) -> None:
    """Refuse to mix runs that keep an earlier default with new ones, which would not get it."""
    folders = (RunFolder(trial.folder) for trial in trials)
    kept: list[dict[str, object]] = [
        each.record()["kept_defaults"] if each.holds_run() else {} for each in folders
    ]
    for key, value in max(kept, key=len).items():
        if not all(kept) and key not in trials[0].file.train.config:
            raise ConfigError(
                f"some runs of this study were trained with {key}: {value}, which is no longer the "
                "default. Add that line to train.config, or choose another --out"
            )


def write_summary(trials: Sequence[Trial], out: Path) -> dict[str, Comparison]:
    """Write `summary.json`, once every trial has its result."""
    runs: dict[str, list[tuple[int, Figures]]] = {}
    for trial in trials:
        last = RunFolder(trial.folder).last_evaluation()
        assert last is not None
        runs.setdefault(trial.strategy, []).append((trial.seed, last.figures))
    summary = compare(runs, possible_returns(trials[0].file.to_dict()))
    files.write_atomically(out / _SUMMARY, json.dumps(summary, indent=1).encode())
    return summary
