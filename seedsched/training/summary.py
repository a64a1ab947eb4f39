"""Statistics over seeds, after Agarwal et al., 2021."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_RESAMPLES = 10_000


def _interquartile_mean(values: np.ndarray) -> np.ndarray:
    cut = values.shape[-1] // 4
    return np.sort(values)[..., cut : values.shape[-1] - cut].mean(axis=-1)


def _beats(values: np.ndarray, baseline: np.ndarray) -> float:
    """The chance that one run of `values` is above one of `baseline`; a tie counts half."""
    return float(np.sign(values[:, None] - baseline).mean() / 2 + 0.5)


def summarize(returns: Mapping[str, Sequence[float]], baseline: str = "uniform") -> dict[str, Any]:
    """Intervals are 95% percentile bootstrap intervals, which run narrow on few seeds."""
    summary = {}
    for name, listed in returns.items():
        values = np.array(listed, float)
        samples = np.random.RandomState(0).choice(values, (_RESAMPLES, len(values)))
        comparable = baseline in returns and name != baseline
        summary[name] = {
            "returns": values.tolist(),
            "mean": float(values.mean()),
            "mean_interval": np.quantile(samples.mean(axis=1), [0.025, 0.975]).tolist(),
            "iqm": float(_interquartile_mean(values)),
            "iqm_interval": np.quantile(_interquartile_mean(samples), [0.025, 0.975]).tolist(),
            "probability_of_beating_uniform": _beats(values, np.array(returns[baseline]))
            if comparable
            else None,
        }
    return summary
