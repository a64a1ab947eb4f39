"""`seedsched report --json`: the figures of `summary.json`, from any run folders."""

from __future__ import annotations

import os
import warnings
from collections import defaultdict
from collections.abc import Sequence

from seedsched.core.levels import LevelSet, Pool
from seedsched.errors import InvalidArgumentError, SeedschedWarning
from seedsched.experiments.comparison import last_figures
from seedsched.experiments.report import folders
from seedsched.experiments.results import Figures
from seedsched.experiments.run_folder import RunFolder
from seedsched.experiments.summary import Comparison, compare


def compare_folders(paths: Sequence[str | os.PathLike[str]]) -> dict[str, Comparison]:
    """By strategy, from each run's last evaluation. Only runs on the same levels are compared."""
    experiments: dict[str, dict[str, list[tuple[int, Figures]]]] = defaultdict(dict)
    unevaluated = []
    for path in folders.run_folders(paths):
        folder = RunFolder(path)
        curriculum = folder.record()["config"]["curriculum"]
        if (figures := last_figures(folder)) is None:
            unevaluated.append(str(path))
            continue
        levels = folders.levels_label(LevelSet([Pool(**pool) for pool in curriculum["levels"]]))
        strategy = ":".join(folders.strategy_words(curriculum["strategy"]))
        strategy += folders.STEERED * bool(folder.steering.read())
        experiments[levels].setdefault(strategy, []).append((curriculum["seed"], figures))
    if unevaluated:
        message = (
            f"no evaluation was logged in {', '.join(unevaluated)}. Set train.evaluation, or in "
            "your own script call log.evaluation(seedsched.evaluate(...))"
        )
        if not experiments:
            raise InvalidArgumentError(message)
        warnings.warn(message, SeedschedWarning, stacklevel=2)
    return {
        f"{strategy} on {levels}" if len(experiments) > 1 else strategy: found
        for levels, runs in experiments.items()
        for strategy, found in compare(runs).items()
    }
