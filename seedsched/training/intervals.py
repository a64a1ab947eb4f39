"""Confidence intervals."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np


def mean_interval(values: Sequence[float] | np.ndarray) -> tuple[float, float] | None:
    """Student's 95% interval for the mean; None for a single value."""
    from scipy.special import stdtrit

    if len(values) < 2:
        return None
    mean = float(np.mean(values))
    half = float(stdtrit(len(values) - 1, 0.975) * np.std(values, ddof=1) / math.sqrt(len(values)))
    return mean - half, mean + half
