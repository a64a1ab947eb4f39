"""Intervals and statistics over episodes or seeds.

Every interval is at 95% and rests on Student's t, which is wide on few seeds, as it must be. A
bootstrap cannot reach past the values that it was given, and so runs narrow there.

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
    gain: float | None  # its mean less uniform's
    gain_interval: Interval


def interval_ends(
    centre: ArrayLike, error: ArrayLike, freedom: float, bounds: Bounds
) -> np.ndarray:
    """Return Student's low and high end for each centre, cut to what is possible."""
    from scipy import stats

    reach = np.multiply(error, stats.t.ppf(0.975, freedom))
    low, high = np.minimum(bounds[0], centre), np.maximum(bounds[1], centre)
    return np.stack([centre - reach, centre + reach]).clip(low, high).T


def _around(centre: float, error: float, freedom: float, bounds: Bounds) -> Bounds:
    low, high = interval_ends(centre, error, freedom, bounds).tolist()
    return low, high


def _squared_error(values: Values) -> float:
    return float(np.var(values, ddof=1)) / len(values)


def mean_interval(
    values: Values, bounds: Bounds = UNBOUNDED, weights: np.ndarray | None = None
) -> Bounds | None:
    """Return Student's interval for the mean, cut to what is possible. None for a single value."""
    if len(values) < 2:
        return None
    weights = np.ones(len(values)) if weights is None else weights
    count = weights.sum() ** 2 / (weights**2).sum()  # as many equal weights would be as precise
    mean = float(np.average(values, weights=weights))
    variance = np.average((np.asarray(values) - mean) ** 2, weights=weights)
    return _around(mean, (variance / (count - 1)) ** 0.5, count - 1, bounds)


def gain_interval(values: Values, baseline: Values, bounds: Bounds = UNBOUNDED) -> Bounds | None:
    """Return Welch's interval for the difference of two means."""
    if min(len(values), len(baseline)) < 2:
        return None
    own, other = _squared_error(values), _squared_error(baseline)
    spread = own**2 / (len(values) - 1) + other**2 / (len(baseline) - 1)
    freedom, span = (own + other) ** 2 / spread if spread else 1, bounds[1] - bounds[0]
    gain = float(np.mean(values) - np.mean(baseline))
    return _around(gain, (own + other) ** 0.5, freedom, (-span, span))


def _middle_half(values: Values) -> np.ndarray:
    return np.sort(values)[len(values) // 4 : len(values) - len(values) // 4]


def _iqm_interval(values: Values, bounds: Bounds) -> Bounds | None:
    """Return Yuen's interval for a trimmed mean. Below four values it is Student's."""
    kept = _middle_half(values)
    if len(kept) < 2:
        return None
    scatter = np.var(np.clip(values, kept[0], kept[-1])) * len(values)
    error = (scatter / len(kept) / (len(kept) - 1)) ** 0.5
    return _around(kept.mean(), error, len(kept) - 1, bounds)


def listed(interval: Bounds | None) -> Interval:
    return [*(interval or (None, None))]


def beats(values: Values, baseline: Values) -> np.ndarray:
    """Return the chance that one run of `values` is above one of `baseline`; a tie counts half.

    The runs are on the last axis.
    """
    from scipy import stats

    count, others = np.shape(values)[-1], np.shape(baseline)[-1]
    ranks = stats.rankdata(np.concatenate([values, baseline], -1), axis=-1)
    return (ranks[..., :count].sum(-1) - count * (count + 1) / 2) / (count * others)


def summarize(
    returns: Mapping[str, Sequence[float]], baseline: str = BASELINE, bounds: Bounds = UNBOUNDED
) -> dict[str, Summary]:
    """Summarise each strategy's returns. `bounds` are the lowest and highest that are possible."""
    summary = {}
    for name, values in returns.items():
        others = returns.get(baseline, ()) if name != baseline else ()
        summary[name] = Summary(
            returns=[*map(float, values)],
            mean=float(np.mean(values)),
            mean_interval=listed(mean_interval(values, bounds)),
            iqm=float(_middle_half(values).mean()),
            iqm_interval=listed(_iqm_interval(values, bounds)),
            probability_of_beating_uniform=float(beats(values, others)) if len(others) else None,
            gain=float(np.mean(values) - np.mean(others)) if len(others) else None,
            gain_interval=listed(gain_interval(values, others, bounds)),
        )
    return summary
