"""How many times as many steps uniform takes as a strategy, to reach the same return."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from seedsched.core.hashing import fingerprint
from seedsched.evaluation.statistics import Estimate
from seedsched.experiments.curves import Curve

FEWEST_POINTS = 4  # of each run's curve
NEARLY = 0.95  # of the rise. The last of it comes so slowly that noise would decide the steps
_MOST_POINTS, _RESAMPLES = 100, 2000
_LEAST_RISE = 4  # times the noise
_MOST_UNKNOWN = 0.05  # of the resamples, for an interval to be given


class Speedup(NamedTuple):
    value: float = math.nan
    target: float = math.nan  # the return that both reach
    resampled: np.ndarray | None = None  # None with a single run
    counts: bool = True  # across games. Where uniform learns nothing, no strategy has a speed-up

    @classmethod
    def of(cls, curves: Sequence[Curve], baseline: Sequence[Curve]) -> Speedup:
        """Compare the runs of one game."""
        own, other = _Runs.of(curves), _Runs.of(baseline)
        if other is not None and not other.learns():
            return cls(counts=False)
        if own is None or other is None or not own.learns():
            return cls()
        [value], [target] = _compare(own.mean(), other.mean())
        if math.isnan(value):
            return cls()
        if min(len(curves), len(baseline)) < 2:
            return cls(float(value), float(target))
        # Each game is resampled on its own, and alike in every table that it is in.
        rng = np.random.default_rng(int(fingerprint(own.values, other.values), 16))
        resampled, _ = _compare(own.resampled(rng), other.resampled(rng))
        return cls(float(value), float(target), resampled)

    @classmethod
    def across(cls, games: Sequence[Speedup]) -> Speedup:
        """Return the geometric mean. It is unknown unless every game that counts has one."""
        if not (games := [each for each in games if each.counts]):
            return cls()
        value = float(np.exp(np.log([each.value for each in games]).mean()))
        resampled = [each.resampled for each in games if each.resampled is not None]
        if len(resampled) < len(games):
            return cls(value)
        return cls(value, resampled=np.exp(np.log(resampled).mean(0)))

    def estimate(self) -> Estimate:
        if self.resampled is None or np.isnan(self.resampled).mean() > _MOST_UNKNOWN:
            return Estimate(self.value)
        return Estimate(self.value, *np.nanpercentile(self.resampled, [2.5, 97.5]).tolist())


class _Runs(NamedTuple):
    """Curves at the same steps, with a row of `values` for each."""

    steps: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, curves: Sequence[Curve]) -> _Runs | None:
        if min((len(each.steps) for each in curves), default=0) < FEWEST_POINTS:
            return None
        curves = [*map(_thinned, curves)]
        start, end = max(x.steps[0] for x in curves), min(x.steps[-1] for x in curves)
        if start >= end:
            return None
        steps = np.unique(np.concatenate([each.steps for each in curves]).clip(start, end))
        if len(steps) > _MOST_POINTS:
            steps = np.linspace(start, end, _MOST_POINTS)
        return cls(steps, np.array([np.interp(steps, x.steps, x.values) for x in curves]))

    def learns(self) -> bool:
        """Return whether the mean rises by more than noise, whose running maximum rises too.

        The noise is how far the runs fall below their own best, or how far they differ if less.
        """
        count, mean = len(self.values), self.values.mean(0)
        noise = (np.maximum.accumulate(self.values, axis=1) - self.values).mean()
        if count > 1:
            noise = min(noise, self.values.var(0, ddof=1).max() ** 0.5)
        return bool(mean.max() - mean[0] > _LEAST_RISE * noise / count**0.5)

    def mean(self) -> _Runs:
        return self._rising(self.values.mean(0, keepdims=True))

    def resampled(self, rng: np.random.Generator) -> _Runs:
        """Return the mean curves of runs that are drawn with replacement."""
        count = len(self.values)
        times_drawn = rng.multinomial(count, np.full(count, 1 / count), _RESAMPLES)
        return self._rising(times_drawn @ self.values / count)

    def _rising(self, values: np.ndarray) -> _Runs:
        return _Runs(self.steps, np.maximum.accumulate(values, axis=1))

    def steps_to(self, targets: np.ndarray) -> np.ndarray:
        """Return where each row first reaches its target, between the points on either side."""
        rows, after = np.arange(len(targets)), (self.values >= targets[:, None]).argmax(1)
        before = (after - 1).clip(0)
        low, high = self.values[rows, before], self.values[rows, after]
        share = (targets - low) / np.where(high > low, high - low, np.inf)
        return self.steps[before] + share * (self.steps[after] - self.steps[before])


def _thinned(curve: Curve) -> Curve:
    """Average the points of a long curve in groups, so that one lucky round sets no record."""
    groups = np.arange(len(curve.steps)) // -(-len(curve.steps) // _MOST_POINTS)
    steps, values = (
        np.bincount(groups, x) / np.bincount(groups) for x in (curve.steps, curve.values)
    )
    return Curve(steps, values)


def _compare(own: _Runs, other: _Runs) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's speed-up, which is NaN unless both curves rise, and its target."""
    start, end = (np.minimum(own.values[:, n], other.values[:, n]) for n in (0, -1))
    targets = start + NEARLY * (end - start)
    ours, theirs = own.steps_to(targets), other.steps_to(targets)
    known = ~np.isclose(end, start, rtol=1e-9, atol=0) & (ours > 0) & (theirs > 0)
    return theirs / np.where(known, ours, np.nan), targets
