"""A comparison's trials, one for each strategy and seed, and the summary of their results."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from seedsched.config.config_file import ConfigFile
from seedsched.config.train import EvaluationConfig, hears_sweeps
from seedsched.core.level import level_from
from seedsched.core.levels import LevelSet, Pool
from seedsched.errors import ConfigError
from seedsched.experiments.results import Evaluation, Figures, Played
from seedsched.experiments.run_folder import RunFolder
from seedsched.experiments.summary import Comparison, compare, possible_returns
from seedsched.storage import atomic

_RESULT = "result.json"


@dataclass(frozen=True)
class Trial:
    strategy: str
    seed: int
    file: ConfigFile
    folder: Path

    def result(self) -> Evaluation | None:
        """The last held-out evaluation, if this very config was already trained to its end."""
        return _result(self.folder, self.file)

    def finish(self, evaluation: Evaluation, env_steps: int) -> None:
        result = {"config": self.file.to_dict(), "env_steps": env_steps, **evaluation.to_dict()}
        atomic.write_bytes(self.folder / _RESULT, json.dumps(result).encode())


def _result(folder: Path, file: ConfigFile | None) -> Evaluation | None:
    """What `Trial.finish` stored, unless that was for a config other than `file`."""
    if not (folder / _RESULT).exists():
        return None
    saved = json.loads((folder / _RESULT).read_text())
    if file is not None and ConfigFile.from_dict(saved["config"]) != file:
        return None
    # Summed up anew, because a version 1 folder has the episodes but not every figure.
    levels = map(level_from, saved["levels"])
    episodes = zip(levels, saved["returns"], saved["lengths"], saved["successes"], strict=True)
    chosen = (saved["config"]["train"]["evaluation"] or {}).get("levels") or []
    pools = [Pool(**pool) for pool in (*chosen, *saved["config"]["curriculum"]["levels"])]
    return Evaluation.of([Played(n, *each) for n, each in enumerate(episodes)], LevelSet(pools))


def last_figures(folder: RunFolder) -> Figures | None:
    """A finished trial's result, or else the last evaluation that the folder's logs have."""
    path = folder.path / _RESULT
    steps = json.loads(path.read_text())["env_steps"] if path.exists() else -1
    if steps >= max(folder.steps_logged(), default=0) and (found := _result(folder.path, None)):
        return Figures(found.mean, found.worst_tenth, found.pools)
    return folder.last_evaluation()


def load_arm(path: Path, strategy: str, seed: int, overrides: Sequence[str] = ()) -> ConfigFile:
    """A strategy is a name, then any `:option=value`. The file's own keeps the file's options."""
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
    return [
        Trial(
            strategy,
            seed,
            load_arm(path, strategy, seed, overrides),
            out.absolute() / folder / f"seed_{seed}",
        )
        for seed in seeds
        for strategy, folder in zip(strategies, folders, strict=True)
    ]


def write_summary(trials: Sequence[Trial], out: Path) -> dict[str, Comparison]:
    """Write `summary.json`, once every trial has its result."""
    runs: dict[str, list[tuple[int, Figures]]] = {}
    for trial in trials:
        figures = last_figures(RunFolder(trial.folder))
        assert figures is not None
        runs.setdefault(trial.strategy, []).append((trial.seed, figures))
    summary = compare(runs, possible_returns(trials[0].file.to_dict()))
    atomic.write_bytes(out / "summary.json", json.dumps(summary, indent=1).encode())
    return summary
