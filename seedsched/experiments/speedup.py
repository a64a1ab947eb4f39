"""The speed-up: uniform's steps divided by a strategy's steps, to reach the same return."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from seedsched.core.hashing import fingerprint
from seedsched.evaluation.statistics import Estimate
from seedsched.experiments.curves import Curve

FEWEST_POINTS = 4  # of each run's curve
# The target return is this share of the way from the first return to the highest. The rest of the
# rise comes so slowly that noise would decide the steps.
TARGET_SHARE = 0.95
_MOST_POINTS = 100
_RESAMPLES = 2000
_LEAST_RISE = 4  # times the noise of the mean curve; a smaller rise is not taken for learning
_MOST_UNKNOWN = 0.05  # if a larger share of the resamples has no speed-up, there is no interval


class Speedup(NamedTuple):
    """A strategy's speed-up over uniform.

    Attributes:
        value: The speed-up, or NaN if it cannot be measured.
        target: The return that both strategies reach.
        resampled: The speed-up of each bootstrap resample. None with a single run.
        counts: Whether this game counts in a mean across games. It does not if uniform learns
            nothing, because no strategy has a speed-up then.
    """

    value: float = math.nan
    target: float = math.nan
    resampled: np.ndarray | None = None
    counts: bool = True

    @classmethod
    def of(cls, curves: Sequence[Curve], baseline: Sequence[Curve]) -> Speedup:
        """Compare the runs of one game."""
        strategy = _AlignedCurves.of(curves)
        uniform = _AlignedCurves.of(baseline)
        if uniform is not None and not uniform.learns():
            return cls(counts=False)
        if strategy is None or uniform is None or not strategy.learns():
            return cls()
        [value], [target] = _compare(strategy.mean(), uniform.mean())
        if math.isnan(value):
            return cls()
        if min(len(curves), len(baseline)) < 2:
            return cls(float(value), float(target))
        # Seeded by the curves, so each game is resampled on its own, and alike in every table.
        rng = np.random.default_rng(int(fingerprint(strategy.values, uniform.values), 16))
        resampled, _ = _compare(strategy.resampled(rng), uniform.resampled(rng))
        return cls(float(value), float(target), resampled)

    @classmethod
    def across(cls, games: Sequence[Speedup]) -> Speedup:
        """Return the geometric mean. It is NaN unless every game that counts has a speed-up."""
        counted = [game for game in games if game.counts]
        if not counted:
            return cls()
        value = float(np.exp(np.log([game.value for game in counted]).mean()))
        resampled = [game.resampled for game in counted if game.resampled is not None]
        if len(resampled) < len(counted):
            return cls(value)
        return cls(value, resampled=np.exp(np.log(resampled).mean(0)))

    def estimate(self) -> Estimate:
        if self.resampled is None or np.isnan(self.resampled).mean() > _MOST_UNKNOWN:
            return Estimate(self.value)
        low, high = np.nanpercentile(self.resampled, [2.5, 97.5]).tolist()
        return Estimate(self.value, low, high)


class _AlignedCurves(NamedTuple):
    """Curves that are interpolated at the same steps. `values` has a row for each curve."""

    steps: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, curves: Sequence[Curve]) -> _AlignedCurves | None:
        """Align the curves. Return None if any has too few points, or they do not overlap."""
        if min((len(curve.steps) for curve in curves), default=0) < FEWEST_POINTS:
            return None
        curves = [_thinned(curve) for curve in curves]
        start = max(curve.steps[0] for curve in curves)
        end = min(curve.steps[-1] for curve in curves)
        if start >= end:
            return None
        steps = np.unique(np.concatenate([curve.steps for curve in curves]).clip(start, end))
        if len(steps) > _MOST_POINTS:
            steps = np.linspace(start, end, _MOST_POINTS)
        values = np.array([np.interp(steps, curve.steps, curve.values) for curve in curves])
        return cls(steps, values)

    def learns(self) -> bool:
        """Return whether the mean curve rises by more than noise alone would make it.

        The check is needed because the running maximum of pure noise rises too. The noise is how
        far the runs fall below their own best, or how far they differ from each other, if less.
        """
        runs = len(self.values)
        mean = self.values.mean(0)
        noise = (np.maximum.accumulate(self.values, axis=1) - self.values).mean()
        if runs > 1:
            noise = min(noise, self.values.var(0, ddof=1).max() ** 0.5)
        return bool(mean.max() - mean[0] > _LEAST_RISE * noise / runs**0.5)

    def mean(self) -> _AlignedCurves:
        """Return one row: the running maximum of the mean curve."""
        return self._running_maximum(self.values.mean(0, keepdims=True))

    def resampled(self, rng: np.random.Generator) -> _AlignedCurves:
        """Return a row like `mean()` for each resample of the runs, drawn with replacement."""
        runs = len(self.values)
        times_drawn = rng.multinomial(runs, np.full(runs, 1 / runs), _RESAMPLES)
        return self._running_maximum(times_drawn @ self.values / runs)

    def _running_maximum(self, values: np.ndarray) -> _AlignedCurves:
        return _AlignedCurves(self.steps, np.maximum.accumulate(values, axis=1))

    def steps_to(self, targets: np.ndarray) -> np.ndarray:
        """Return the step at which each row first reaches its target, by linear interpolation."""
        rows = np.arange(len(targets))
        after = (self.values >= targets[:, None]).argmax(1)
        before = (after - 1).clip(0)
        low, high = self.values[rows, before], self.values[rows, after]
        share = (targets - low) / np.where(high > low, high - low, np.inf)
        return self.steps[before] + share * (self.steps[after] - self.steps[before])


def _thinned(curve: Curve) -> Curve:
    """Average the points of a long curve in groups, so that one lucky round sets no record."""
    points_per_group = math.ceil(len(curve.steps) / _MOST_POINTS)
    groups = np.arange(len(curve.steps)) // points_per_group
    sizes = np.bincount(groups)
    steps = np.bincount(groups, weights=curve.steps) / sizes
    values = np.bincount(groups, weights=curve.values) / sizes
    return Curve(steps, values)


def _compare(strategy: _AlignedCurves, uniform: _AlignedCurves) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's speed-up and target return. A speed-up is NaN unless both curves rise."""
    start = np.minimum(strategy.values[:, 0], uniform.values[:, 0])
    end = np.minimum(strategy.values[:, -1], uniform.values[:, -1])
    targets = start + TARGET_SHARE * (end - start)
    strategy_steps = strategy.steps_to(targets)
    uniform_steps = uniform.steps_to(targets)
    rises = ~np.isclose(end, start, rtol=1e-9, atol=0)
    known = rises & (strategy_steps > 0) & (uniform_steps > 0)
    return uniform_steps / np.where(known, strategy_steps, np.nan), targets
