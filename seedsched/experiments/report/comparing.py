"""Compares run folders by their last evaluations, for the report and for `report --json`."""

from __future__ import annotations

import os
import shlex
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from seedsched.core.levels import LevelSet, Pool
from seedsched.errors import InvalidArgumentError, SeedschedWarning
from seedsched.experiments.comparison import last_figures
from seedsched.experiments.report import folders
from seedsched.experiments.results import Figures
from seedsched.experiments.run_folder import RunFolder
from seedsched.experiments.statistics import BASELINE, UNBOUNDED, Bounds
from seedsched.experiments.summary import Comparison, compare, possible_returns
from seedsched.experiments.verdict import Verdict, verdicts

_HOW_TO_EVALUATE = (
    "Set train.evaluation, or in your own script call log.evaluation(seedsched.evaluate(...))"
)


@dataclass
class Experiment:
    """The runs on one set of levels."""

    bounds: Bounds = UNBOUNDED
    own_script: bool = False
    evaluated: dict[str, list[tuple[int, Figures]]] = field(default_factory=dict)  # by strategy
    unevaluated: list[Path] = field(default_factory=list)
    strategies: list[str] = field(default_factory=list)

    def summary(self) -> dict[str, Comparison]:
        return compare(self.evaluated, self.bounds)

    def verdicts(self) -> list[Verdict]:
        if not self.evaluated:
            return [Verdict("Unknown.", f"No held-out evaluation was logged. {_HOW_TO_EVALUATE}.")]
        return verdicts(self.summary())

    def next_command(self) -> str:
        """The command that gives these strategies, and uniform, enough seeds or more."""
        others = [name for name in self.strategies if name != BASELINE] or ["frontier"]
        names = shlex.quote(",".join(dict.fromkeys([BASELINE, *others])))
        fewest = min(map(len, self.evaluated.values()), default=0)
        seeds = max(5, 2 * fewest)
        return f"seedsched compare run.yaml --strategies {names} --seeds {seeds} --out runs/compare"


def experiments(paths: Sequence[Path]) -> dict[str, Experiment]:
    """By a description of their levels."""
    found: dict[str, Experiment] = defaultdict(Experiment)
    for path in paths:
        folder = RunFolder(path)
        record = folder.record()
        curriculum = record["config"]["curriculum"]
        levels = LevelSet([Pool(**pool) for pool in curriculum["levels"]])
        experiment = found[folders.levels_label(levels)]
        experiment.bounds = possible_returns(record["config"])
        experiment.own_script = record.get("own_script", False)
        strategy = ":".join(folders.strategy_words(curriculum["strategy"]))
        experiment.strategies.append(strategy)
        if (figures := last_figures(folder)) is None:
            experiment.unevaluated.append(path)
        else:
            strategy += folders.STEERED * bool(folder.steering.read())
            experiment.evaluated.setdefault(strategy, []).append((curriculum["seed"], figures))
    return found


def compare_folders(paths: Sequence[str | os.PathLike[str]]) -> dict[str, Comparison]:
    """Return the figures of `summary.json` for any run folders, by strategy.

    They come from each run's last evaluation. Only runs on the same levels are compared.
    """
    found = experiments(folders.run_folders(paths))
    summaries = {levels: each.summary() for levels, each in found.items() if each.evaluated}
    if unevaluated := [str(path) for each in found.values() for path in each.unevaluated]:
        message = f"no evaluation was logged in {', '.join(unevaluated)}. {_HOW_TO_EVALUATE}"
        if not summaries:
            raise InvalidArgumentError(message)
        warnings.warn(message, SeedschedWarning, stacklevel=2)
    return {
        f"{strategy} on {levels}" if len(summaries) > 1 else strategy: comparison
        for levels, summary in summaries.items()
        for strategy, comparison in summary.items()
    }
