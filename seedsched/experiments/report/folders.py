"""Finds the run folders that a report covers, and names the experiment that each belongs to."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from seedsched.core.levels import LevelSet, game_label
from seedsched.core.strategies import StrategyConfig
from seedsched.errors import ConfigError, InvalidArgumentError, SeedschedWarning
from seedsched.experiments.run_folder import RunFolder

STEERED = ", then steered"  # such a run is no sample of the strategy that it began with


def _runs_in(folder: Path) -> list[Path]:
    """At any depth, but not those inside another run's folder, or a hidden one."""
    if (folder / "run.json").exists():
        return [folder]
    inside = (path for path in sorted(folder.glob("[!.]*")) if path.is_dir())
    return [run for path in inside for run in _runs_in(path)]


def run_folders(paths: Sequence[str | os.PathLike[str]]) -> list[Path]:
    """A folder that is no run stands for all the runs in it."""
    found = dict.fromkeys(
        run.resolve() for path in map(Path, paths) for run in _runs_in(path) or [path]
    )
    if not found:
        raise InvalidArgumentError("give at least one run folder")
    return list(found)


def warn_of_unlike_runs(paths: Sequence[Path]) -> None:
    if message := unlike_runs(paths):
        warnings.warn(message, SeedschedWarning, stacklevel=2)


def unlike_runs(paths: Sequence[Path]) -> str | None:
    """Runs on the same levels get compared, and a leftover trial among them would skew that."""
    first: dict[str, tuple[Path, dict[str, object], int]] = {}
    seeds: dict[str, Path] = {}
    faults = []
    for path in paths:
        folder = RunFolder(path)
        config, steps = folder.record()["config"], max(folder.steps_logged(), default=0)
        options = config["train"]["config"].get("env_config", {})
        other, its_options, its_steps = first.setdefault(
            str(config["curriculum"]["levels"]), (path, options, steps)
        )
        if options != its_options:
            faults.append(f"{other} and {path} have different env_config")
        if max(steps, its_steps) > 1.25 * min(steps, its_steps):
            faults.append(f"{other} took {its_steps:,} steps, and {path} {steps:,}")
        if (
            twin := seeds.setdefault(str([config["curriculum"], folder.steering.read()]), path)
        ) != path:
            faults.append(f"{twin} and {path} have the same strategy and seed")
    return f"these runs may not be comparable: {'; '.join(faults[:3])}" if faults else None


def strategy_words(full: Mapping[str, object]) -> list[str]:
    """A strategy's name, then `option=value` for each option that a user would have to give."""
    needed, options = full, [key for key in full if key != "name"]
    for option in options * 2:  # twice, because a default may depend on another option
        fewer = {key: value for key, value in needed.items() if key != option}
        with contextlib.suppress(ConfigError):  # a required option, or an unknown strategy
            if StrategyConfig(**fewer).model_dump(mode="json") == full:
                needed = fewer
    return [str(full["name"]), *(f"{k}={v}" for k, v in needed.items() if k != "name")]


def levels_label(levels: LevelSet) -> str:
    kind = "tasks" if all(pool.tasks for pool in levels.pools) else "levels"
    return f"{len(levels):,} {kind} of " + ", ".join(game_label(*game) for game in levels.games)
