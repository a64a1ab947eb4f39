"""Figures across games, with the stratified bootstrap intervals of Agarwal et al. (2021).

`Scores` has one array for each game. The last axis of an array is that game's runs.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence

import numpy as np
from scipy import stats

from seedsched.evaluation.statistics import Estimate, beats

Scores = Sequence[np.ndarray]
_RESAMPLES = 10_000
_VALUES_AT_ONCE = 2**21  # bounds the memory that a batch of resamples takes


def mean(scores: Scores) -> np.ndarray:
    return np.mean([runs.mean(-1) for runs in scores], axis=0)


def interquartile_mean(scores: Scores) -> np.ndarray:
    """Return the mean of the middle half of all runs. Each game weighs the same."""
    values = np.concatenate(scores, axis=-1)
    sizes = np.array([runs.shape[-1] for runs in scores])
    order = values.argsort(-1)
    weights = np.repeat(1 / sizes / len(sizes), sizes)[order]
    cut = sizes.sum() // 4 / sizes.sum()  # whole runs, as `scipy.stats.trim_mean` cuts
    # In sorted order, the runs' weights tile 0 to 1. Each run keeps its part between the two cuts.
    ends = weights.cumsum(-1)
    starts = ends - weights
    kept_weights = ends.clip(cut, 1 - cut) - starts.clip(cut, 1 - cut)
    return np.average(np.take_along_axis(values, order, -1), axis=-1, weights=kept_weights)


def gain(scores: Scores, baseline: Scores) -> np.ndarray:
    return mean(scores) - mean(baseline)


def probability_of_improvement(scores: Scores, baseline: Scores) -> np.ndarray:
    """Return the chance that a run beats a baseline run on a random game. A tie counts half."""
    return np.mean([beats(*pair) for pair in zip(scores, baseline, strict=True)], axis=0)


def share_of_baseline(scores: Scores, baseline: Scores) -> np.ndarray:
    """Return the mean over games of the ratio of mean returns; NaN unless the baseline's is > 0."""
    means = np.array([runs.mean(-1) for runs in scores])
    baseline_means = np.array([runs.mean(-1) for runs in baseline])
    return (means / np.where(baseline_means > 0, baseline_means, np.nan)).mean(0)


def estimate(statistic: Callable[..., np.ndarray], *arms: Scores) -> Estimate:
    """Return `statistic(*arms)` with its interval. Each game's runs are resampled on their own."""
    samples = [runs for arm in arms for runs in arm]  # SciPy takes one flat list
    games = len(arms[0])
    if not samples or not all(len(runs) and np.isfinite(runs).all() for runs in samples):
        return Estimate()
    value = float(statistic(*arms))
    if math.isnan(value) or min(map(len, samples)) < 2:
        return Estimate(value)

    def of_resamples(*drawn: np.ndarray, axis: int) -> np.ndarray:
        drawn_arms = [drawn[start : start + games] for start in range(0, len(drawn), games)]
        return statistic(*drawn_arms)

    batch = max(1, _VALUES_AT_ONCE // sum(map(len, samples)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", stats.DegenerateDataWarning)  # the interval is then NaN
        bootstrap = stats.bootstrap(
            samples, of_resamples, n_resamples=_RESAMPLES, batch=batch, method="percentile", rng=0
        )
    low, high = bootstrap.confidence_interval
    return Estimate(value, float(low), float(high))


def coverage(runs: int, games: int) -> float:
    """Return about how often a mean's interval covers the truth, if the games' runs vary alike.

    The bootstrap shrinks the variance by (runs - 1) / runs, and treats that variance as known.
    """
    half_width = stats.norm.ppf(0.975) * math.sqrt((runs - 1) / runs)
    return float(2 * stats.t.cdf(half_width, games * (runs - 1)) - 1)
