"""Ranks strategies by their held-out return as a multiple of uniform's."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from seedsched.evaluation.statistics import BASELINE
from seedsched.suite.training import Trial


class Ratio(NamedTuple):
    value: float
    error: float  # the standard error over seeds

    @classmethod
    def of(cls, returns: Sequence[float], baseline: Sequence[float]) -> Ratio:
        if (theirs := float(np.mean(baseline))) <= 0:
            return cls(math.nan, math.nan)
        value = float(np.mean(returns)) / theirs
        return cls(value, math.hypot(_error(returns), value * _error(baseline)) / theirs)

    @classmethod
    def geometric_mean(cls, ratios: Sequence[Ratio]) -> Ratio:
        """Leave out the tasks on which uniform got nothing, since no strategy has a ratio there."""
        if not (known := [ratio for ratio in ratios if not math.isnan(ratio.value)]):
            return cls(math.nan, math.nan)
        values, errors = np.array(known).T
        if values.min() <= 0:
            return cls(0.0, math.nan)
        mean = float(np.exp(np.log(values).mean()))
        return cls(mean, mean * float(np.linalg.norm(errors / values)) / len(values))

    def __str__(self) -> str:
        if math.isnan(self.value):
            return "-"
        return f"{self.value:.2f}" + ("" if math.isnan(self.error) else f" ± {self.error:.2f}")


class Standing(NamedTuple):
    strategy: str
    overall: Ratio
    ratios: dict[str, Ratio]  # by task
    returns: dict[str, list[float]]  # by task, one for each seed


def _error(values: Sequence[float]) -> float:
    return float(np.std(values, ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else math.nan


def rank(results: Mapping[Trial, float]) -> list[Standing]:
    """Return the strategies, best first."""
    returns: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for trial, value in results.items():
        returns[trial.strategy][trial.task].append(value)
    standings = []
    for strategy, own in returns.items():
        ratios = {task: Ratio.of(values, returns[BASELINE][task]) for task, values in own.items()}
        if strategy == BASELINE:
            ratios = dict.fromkeys(own, Ratio(1.0, math.nan))
        standings.append(
            Standing(strategy, Ratio.geometric_mean([*ratios.values()]), ratios, dict(own))
        )
    return sorted(standings, key=lambda each: -np.nan_to_num(each.overall.value))
