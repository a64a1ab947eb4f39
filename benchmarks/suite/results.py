"""The suite's runs, kept in a CSV file, and the table that compares them with uniform."""

import csv
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

BASELINE = "uniform"
_COLUMNS = ["task", "strategy", "seed", "quarter_1", "quarter_2", "quarter_3", "quarter_4"]


class Trial(NamedTuple):
    task: str
    strategy: str
    seed: int


Curves = dict[Trial, list[float]]  # the held-out return after each quarter of training


def read(path: Path) -> Curves:
    if not path.exists():
        return {}
    with path.open(newline="") as file:
        _, *rows = csv.reader(file)
    return {Trial(task, name, int(seed)): [*map(float, curve)] for task, name, seed, *curve in rows}


def append(path: Path, trial: Trial, curve: Sequence[float]) -> None:
    header = [] if path.exists() else [_COLUMNS]
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([*header, [*trial, *curve]])


class Ratio(NamedTuple):
    value: float
    relative_error: float  # the standard error, as a share of the value

    @classmethod
    def of(cls, returns: Sequence[float], baseline: Sequence[float]) -> "Ratio":
        errors = [
            np.std(x, ddof=1) / np.sqrt(len(x)) / abs(np.mean(x)) if len(x) > 1 else np.nan
            for x in (returns, baseline)
        ]
        return cls(np.mean(returns) / np.mean(baseline), np.hypot(*errors))

    @classmethod
    def geometric_mean(cls, ratios: Iterable["Ratio"]) -> "Ratio":
        values, errors = np.array(list(ratios)).T
        return cls(np.exp(np.log(values).mean()), np.linalg.norm(errors) / len(errors))

    def __str__(self) -> str:
        error = self.value * self.relative_error
        return f"{self.value:.2f}" + (f" ± {error:.2f}" if np.isfinite(error) else "")


@np.errstate(all="ignore")  # a short trial may have no return at all
def table(curves: Curves) -> str:
    """Markdown: uniform's final return on each task, and each other strategy's ratio to it."""
    finals = defaultdict(list)
    for trial, curve in curves.items():
        finals[trial.task, trial.strategy].append(curve[-1])
    tasks = [task for task, name in finals if name == BASELINE]
    ratios = {
        name: {t: Ratio.of(finals[t, name], finals[t, BASELINE]) for t in tasks if finals[t, name]}
        for name in dict.fromkeys(trial.strategy for trial in curves)
        if name != BASELINE
    }
    rows = [["Task", f"`{BASELINE}`'s return", *(f"`{name}`" for name in ratios)]]
    for task in tasks:
        others = (str(found.get(task, "")) for found in ratios.values())
        rows.append([task, f"{np.mean(finals[task, BASELINE]):.2f}", *others])
    means = (
        str(Ratio.geometric_mean(found.values())) if len(found) == len(tasks) else ""
        for found in ratios.values()
    )
    rows.append(["geometric mean", "", *means])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)
