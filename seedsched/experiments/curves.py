"""A learning curve, and the mean of several seeds' curves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from seedsched.evaluation.statistics import UNBOUNDED, Bounds, interval_ends

if TYPE_CHECKING:
    import pandas as pd

_MOST_POINTS = 200


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray
    bounds: Bounds = UNBOUNDED  # what is possible
    intervals: np.ndarray | None = None  # a row of two for each value

    @classmethod
    def of(cls, table: pd.DataFrame, column: str, bounds: Bounds) -> Curve:
        steps, values = table["env_steps"].to_numpy(), table[column].to_numpy()
        known = ~np.isnan(values)
        return cls(steps[known], values[known], bounds)

    @classmethod
    def through(cls, points: Sequence[tuple[float, float]]) -> Curve:
        steps, values = np.array(sorted(points), float).reshape(-1, 2).T
        return cls(steps[~np.isnan(values)], values[~np.isnan(values)])


def mean_curve(curves: Sequence[Curve]) -> Curve:
    """Return the mean with Student's 95% interval, over the steps that every run reached."""
    start, end = max(each.steps[0] for each in curves), min(each.steps[-1] for each in curves)
    steps = curves[0].steps[(start <= curves[0].steps) & (curves[0].steps <= end)]
    steps = steps[:: -(len(steps) // _MOST_POINTS + 1)][::-1] if len(steps) else np.array([end])
    values = np.array([np.interp(steps, each.steps, each.values) for each in curves])
    mean, bounds = values.mean(0), curves[0].bounds
    if len(curves) < 2:
        return Curve(steps, mean, bounds)
    error = values.std(0, ddof=1) / len(curves) ** 0.5
    return Curve(steps, mean, bounds, interval_ends(mean, error, len(curves) - 1, bounds))
