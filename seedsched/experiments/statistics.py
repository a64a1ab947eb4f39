"""Intervals over episodes, and statistics over seeds after Agarwal et al., 2021.

SciPy takes a second to import, so each function imports it when it is called.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypedDict

import numpy as np

_RESAMPLES = 10_000


class Summary(TypedDict):
    """One strategy's held-out returns, one for each seed, and their statistics."""

    returns: list[float]
    mean: float
    mean_interval: list[float]
    iqm: float
    iqm_interval: list[float]
    probability_of_beating_uniform: float | None


def mean_interval(values: Sequence[float] | np.ndarray) -> tuple[float, float] | None:
    """Student's 95% interval for the mean; None for a single value."""
    from scipy import stats

    if len(values) < 2:
        return None
    # Scaled here, because SciPy gives NaN for a scale of zero, as when every episode fails.
    low, high = np.mean(values) + stats.sem(values) * np.array(
        stats.t.interval(0.95, len(values) - 1)
    )
    return float(low), float(high)


def _interquartile_mean(values: np.ndarray, axis: int = -1) -> np.ndarray:
    from scipy import stats

    return stats.trim_mean(values, 0.25, axis=axis)


def bootstrap_interval(values: np.ndarray, statistic: Callable[..., np.ndarray]) -> list[float]:
    from scipy import stats

    if len(values) < 2:
        return [float(values[0])] * 2
    found = stats.bootstrap(
        (values,),
        statistic,
        n_resamples=_RESAMPLES,
        method="percentile",
        random_state=np.random.RandomState(0),
    )
    return [float(bound) for bound in found.confidence_interval]


def _beats(values: np.ndarray, baseline: Sequence[float]) -> float:
    """The chance that one run of `values` is above one of `baseline`; a tie counts half."""
    return float(np.sign(values[:, None] - np.array(baseline)).mean() / 2 + 0.5)


def summarize(
    returns: Mapping[str, Sequence[float]], baseline: str = "uniform"
) -> dict[str, Summary]:
    """Intervals are 95% percentile bootstrap intervals, which run narrow on few seeds."""
    summary = {}
    for name, listed in returns.items():
        values = np.array(listed, float)
        comparable = baseline in returns and name != baseline
        summary[name] = Summary(
            returns=values.tolist(),
            mean=float(values.mean()),
            mean_interval=bootstrap_interval(values, np.mean),
            iqm=float(_interquartile_mean(values)),
            iqm_interval=bootstrap_interval(values, _interquartile_mean),
            probability_of_beating_uniform=(
                _beats(values, returns[baseline]) if comparable else None
            ),
        )
    return summary
