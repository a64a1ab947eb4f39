"""Intervals and statistics over episodes or seeds.

Every interval is at 95% and rests on Student's t, which is wide on few seeds, as it must be. A
bootstrap cannot reach past the values that it was given, so on few seeds it would be too narrow.

SciPy takes a second to import, so each function imports it when it is called.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import ArrayLike

Values = Sequence[float] | np.ndarray
Bounds = tuple[float, float]
Interval = list[float | None]  # as in JSON; both ends are None if there are too few values
UNBOUNDED = (-math.inf, math.inf)
BASELINE = "uniform"
ENOUGH_RUNS = 10  # on each game; Agarwal et al. find bootstrap intervals too narrow with fewer


class Estimate(NamedTuple):
    """A figure and its 95% interval. NaN stands for what is not known."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan


class Summary(TypedDict):
    """One strategy's held-out returns, one for each seed, and their statistics."""

    returns: list[float]
    mean: float
    mean_interval: Interval
    iqm: float
    iqm_interval: Interval
    probability_of_beating_uniform: float | None
    gain: float | None  # the strategy's mean minus uniform's
    gain_interval: Interval


def interval_ends(
    centre: ArrayLike, error: ArrayLike, freedom: float, bounds: Bounds
) -> np.ndarray:
    """Return the low and high end of Student's interval for each centre, clipped to `bounds`.

    `error` is the standard error, and `freedom` the degrees of freedom.
    """
    from scipy import stats

    half_width = np.multiply(error, stats.t.ppf(0.975, freedom))
    lowest = np.minimum(bounds[0], centre)
    highest = np.maximum(bounds[1], centre)
    return np.stack([centre - half_width, centre + half_width]).clip(lowest, highest).T


def _t_interval(centre: float, error: float, freedom: float, bounds: Bounds) -> Bounds:
    low, high = interval_ends(centre, error, freedom, bounds).tolist()
    return low, high


def _variance_of_mean(values: Values) -> float:
    return float(np.var(values, ddof=1)) / len(values)


def mean_interval(
    values: Values, bounds: Bounds = UNBOUNDED, weights: np.ndarray | None = None
) -> Bounds | None:
    """Return Student's interval for the mean, clipped to `bounds`. None for a single value."""
    if len(values) < 2:
        return None
    if weights is None:
        weights = np.ones(len(values))
    effective_size = weights.sum() ** 2 / (weights**2).sum()
    freedom = effective_size - 1
    mean = float(np.average(values, weights=weights))
    variance = np.average((np.asarray(values) - mean) ** 2, weights=weights)
    return _t_interval(mean, (variance / freedom) ** 0.5, freedom, bounds)


def gain_interval(values: Values, baseline: Values, bounds: Bounds = UNBOUNDED) -> Bounds | None:
    """Return Welch's interval for the difference of two means."""
    if min(len(values), len(baseline)) < 2:
        return None
    values_variance = _variance_of_mean(values)
    baseline_variance = _variance_of_mean(baseline)
    gain_variance = values_variance + baseline_variance
    # The degrees of freedom are from the Welch–Satterthwaite equation.
    divisor = values_variance**2 / (len(values) - 1) + baseline_variance**2 / (len(baseline) - 1)
    freedom = gain_variance**2 / divisor if divisor else 1
    gain = float(np.mean(values) - np.mean(baseline))
    largest_gain = bounds[1] - bounds[0]
    return _t_interval(gain, gain_variance**0.5, freedom, (-largest_gain, largest_gain))


def _middle_half(values: Values) -> np.ndarray:
    return np.sort(values)[len(values) // 4 : len(values) - len(values) // 4]


def _iqm_interval(values: Values, bounds: Bounds) -> Bounds | None:
    """Return Yuen's interval for a trimmed mean. Below four values it is Student's."""
    kept = _middle_half(values)
    if len(kept) < 2:
        return None
    winsorized = np.clip(values, kept[0], kept[-1])
    sum_of_squares = np.var(winsorized) * len(values)
    error = (sum_of_squares / len(kept) / (len(kept) - 1)) ** 0.5
    return _t_interval(kept.mean(), error, len(kept) - 1, bounds)


def listed(interval: Bounds | None) -> Interval:
    """Return the interval as JSON stores it."""
    return [None, None] if interval is None else list(interval)


def beats(values: Values, baseline: Values) -> np.ndarray:
    """Return the chance that a run of `values` is above a run of `baseline`; a tie counts half.

    The runs are on the last axis.
    """
    from scipy import stats

    runs = np.shape(values)[-1]
    baseline_runs = np.shape(baseline)[-1]
    ranks = stats.rankdata(np.concatenate([values, baseline], -1), axis=-1)
    pairs_won = ranks[..., :runs].sum(-1) - runs * (runs + 1) / 2  # Mann and Whitney's U
    return pairs_won / (runs * baseline_runs)


def summarize(
    returns: Mapping[str, Sequence[float]], baseline: str = BASELINE, bounds: Bounds = UNBOUNDED
) -> dict[str, Summary]:
    """Summarise each strategy's returns. `bounds` are the lowest and highest possible return."""
    summary = {}
    for name, values in returns.items():
        baseline_values = () if name == baseline else returns.get(baseline, ())
        chance_of_beating = None
        gain = None
        if len(baseline_values):
            chance_of_beating = float(beats(values, baseline_values))
            gain = float(np.mean(values) - np.mean(baseline_values))
        summary[name] = Summary(
            returns=[float(value) for value in values],
            mean=float(np.mean(values)),
            mean_interval=listed(mean_interval(values, bounds)),
            iqm=float(_middle_half(values).mean()),
            iqm_interval=listed(_iqm_interval(values, bounds)),
            probability_of_beating_uniform=chance_of_beating,
            gain=gain,
            gain_interval=listed(gain_interval(values, baseline_values, bounds)),
        )
    return summary
