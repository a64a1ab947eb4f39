"""Finds the run folders that a report covers, and compares them by their last evaluations."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from pathlib import Path

from seedsched.errors import InvalidArgumentError, SeedschedWarning
from seedsched.experiments.grouping import HOW_TO_EVALUATE, experiments
from seedsched.experiments.summary import Comparison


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


def compare_folders(paths: Sequence[str | os.PathLike[str]]) -> dict[str, Comparison]:
    """Return the figures of `summary.json` for any run folders, by strategy.

    They come from each run's last evaluation. Runs that differ in levels, length or settings are
    compared only among themselves, and each key then names its experiment too.
    """
    found = experiments(run_folders(paths))
    summaries = {name: each.summary() for name, each in found.items() if each.evaluated}
    runs = (run for each in found.values() for run in each.runs)
    if unevaluated := [str(run.path) for run in runs if run.figures is None]:
        message = f"no evaluation was logged in {', '.join(unevaluated)}. {HOW_TO_EVALUATE}"
        if not summaries:
            raise InvalidArgumentError(message)
        warnings.warn(message, SeedschedWarning, stacklevel=2)
    return {
        f"{strategy} on {name}" if len(summaries) > 1 else strategy: comparison
        for name, summary in summaries.items()
        for strategy, comparison in summary.items()
    }
