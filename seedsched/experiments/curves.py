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
    """A value, such as a return, over environment steps. Points without a value are left out."""

    steps: np.ndarray
    values: np.ndarray
    bounds: Bounds = UNBOUNDED  # the lowest and highest possible value
    intervals: np.ndarray | None = None  # a row of (low, high) for each value

    @classmethod
    def of(cls, table: pd.DataFrame, column: str, bounds: Bounds) -> Curve:
        steps = table["env_steps"].to_numpy()
        values = table[column].to_numpy()
        known = ~np.isnan(values)
        return cls(steps[known], values[known], bounds)

    @classmethod
    def through(cls, points: Sequence[tuple[float, float]]) -> Curve:
        steps, values = np.array(sorted(points), float).reshape(-1, 2).T
        known = ~np.isnan(values)
        return cls(steps[known], values[known])


def mean_curve(curves: Sequence[Curve]) -> Curve:
    """Return the mean with Student's 95% interval, over the steps that every run reached."""
    first = curves[0]
    start = max(curve.steps[0] for curve in curves)
    end = min(curve.steps[-1] for curve in curves)
    steps = first.steps[(start <= first.steps) & (first.steps <= end)]
    if len(steps):
        stride = len(steps) // _MOST_POINTS + 1
        steps = steps[::-stride][::-1]  # counted from the end, to keep the last point
    else:
        steps = np.array([end])
    values = np.array([np.interp(steps, curve.steps, curve.values) for curve in curves])
    mean = values.mean(0)
    if len(curves) < 2:
        return Curve(steps, mean, first.bounds)
    standard_error = values.std(0, ddof=1) / len(curves) ** 0.5
    intervals = interval_ends(mean, standard_error, len(curves) - 1, first.bounds)
    return Curve(steps, mean, first.bounds, intervals)
