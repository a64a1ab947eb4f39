"""Ranks strategies against uniform, by return and by speed. Every table and command uses this."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from seedsched.evaluation.results import Figures
from seedsched.evaluation.statistics import BASELINE
from seedsched.experiments.curves import Curve
from seedsched.experiments.speedup import Speedup
from seedsched.logs.run_folder import RunFolder

SPEEDUPS = ("speedup", "train_speedup")
UNEVALUATED = Figures(math.nan, math.nan, {})


class Result(NamedTuple):
    """What a run is compared by."""

    seed: int
    figures: Figures  # of the run's last evaluation
    held_out: Curve
    training: Curve

    @classmethod
    def read(cls, folder: RunFolder, seed: int, figures: Figures) -> Result:
        with folder.evaluations.means.reading():
            rows = folder.evaluations.rows()
            held_out = [(float(row["env_steps"]), float(row["mean"])) for row in rows]
        training = folder.progress.points("env_steps", "train_return")
        return cls(seed, figures, Curve.through(held_out), Curve.through(training))


class Ratio(NamedTuple):
    """A strategy's mean return divided by uniform's. NaN unless uniform's is above 0."""

    value: float
    error: float  # the standard error over seeds

    @classmethod
    def of(cls, returns: Sequence[float], baseline: Sequence[float]) -> Ratio:
        baseline_mean = float(np.mean(baseline)) if baseline else math.nan
        if math.isnan(baseline_mean) or baseline_mean <= 0:
            return cls(math.nan, math.nan)
        value = float(np.mean(returns)) / baseline_mean
        error = math.hypot(_standard_error(returns), value * _standard_error(baseline))
        return cls(value, error / baseline_mean)

    @classmethod
    def geometric_mean(cls, ratios: Sequence[Ratio]) -> Ratio:
        """Return the mean over games.

        Games on which uniform got nothing are left out, since no strategy has a ratio there.
        """
        known = [ratio for ratio in ratios if not math.isnan(ratio.value)]
        if not known:
            return cls(math.nan, math.nan)
        values, errors = np.array(known).T
        if values.min() <= 0:
            return cls(0.0, math.nan)
        mean = float(np.exp(np.log(values).mean()))
        return cls(mean, mean * float(np.linalg.norm(errors / values)) / len(values))

    def __str__(self) -> str:
        if math.isnan(self.value):
            return "-"
        if math.isnan(self.error):
            return f"{self.value:.2f}"
        return f"{self.value:.2f} ± {self.error:.2f}"


class VersusUniform(NamedTuple):
    """A strategy against uniform, on one game or across several."""

    ratio: Ratio  # of the held-out returns
    speedup: Speedup = Speedup()
    train_speedup: Speedup = Speedup()


class Standing(NamedTuple):
    rank: int  # from 1
    overall: VersusUniform
    games: dict[str, VersusUniform]


def _standard_error(values: Sequence[float]) -> float:
    if len(values) < 2:
        return math.nan
    return float(np.std(values, ddof=1)) / math.sqrt(len(values))


def _returns(runs: Sequence[Result]) -> list[float]:
    return [run.figures.mean for run in runs]


def _against_uniform(strategy: str, arms: Mapping[str, Sequence[Result]]) -> VersusUniform:
    runs = arms[strategy]
    uniform_runs = arms.get(BASELINE, ())
    ratio = Ratio.of(_returns(runs), _returns(uniform_runs))
    if strategy == BASELINE:
        return VersusUniform(ratio._replace(error=math.nan))
    return VersusUniform(
        ratio,
        Speedup.of([run.held_out for run in runs], [run.held_out for run in uniform_runs]),
        Speedup.of([run.training for run in runs], [run.training for run in uniform_runs]),
    )


def _across(games: Collection[VersusUniform]) -> VersusUniform:
    return VersusUniform(
        Ratio.geometric_mean([game.ratio for game in games]),
        Speedup.across([game.speedup for game in games]),
        Speedup.across([game.train_speedup for game in games]),
    )


def rank(results: Mapping[str, Mapping[str, Sequence[Result]]]) -> dict[str, Standing]:
    """Rank the strategies, given their runs by game and strategy. The best comes first.

    The order is by the geometric mean of a strategy's returns over uniform's. Where that is
    unknown, it is by how many strategies it beats on each game, and then by `train_speedup`.
    """
    by_game = {}
    overall = {}
    sort_keys = {}
    for name in dict.fromkeys(name for arms in results.values() for name in arms):
        games = {
            game: _against_uniform(name, arms) for game, arms in results.items() if name in arms
        }
        by_game[name] = games
        if len(games) == len(results):
            overall[name] = _across(games.values())
        else:
            overall[name] = VersusUniform(Ratio(math.nan, math.nan))
        ratio = np.nan_to_num(overall[name].ratio.value, nan=-np.inf)
        beaten = sum(
            np.mean(_returns(results[game][name])) > np.mean(_returns(runs))
            for game in games
            for runs in results[game].values()
        )
        train_speedup = np.nan_to_num(overall[name].train_speedup.value, nan=1)
        sort_keys[name] = (ratio, beaten, train_speedup)
    best_first = sorted(sort_keys, key=lambda name: sort_keys[name], reverse=True)
    return {
        name: Standing(place, overall[name], by_game[name])
        for place, name in enumerate(best_first, 1)
    }
