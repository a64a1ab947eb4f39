"""Ranks strategies against uniform, by return and by speed. Every table and command uses this."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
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
    figures: Figures  # of its last evaluation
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
    value: float
    error: float  # the standard error over seeds

    @classmethod
    def of(cls, returns: Sequence[float], baseline: Sequence[float]) -> Ratio:
        if not baseline or not (theirs := float(np.mean(baseline))) > 0:
            return cls(math.nan, math.nan)
        value = float(np.mean(returns)) / theirs
        return cls(value, math.hypot(_error(returns), value * _error(baseline)) / theirs)

    @classmethod
    def geometric_mean(cls, ratios: Sequence[Ratio]) -> Ratio:
        """Leave out the games on which uniform got nothing, since no strategy has a ratio there."""
        if not (known := [ratio for ratio in ratios if not math.isnan(ratio.value)]):
            return cls(math.nan, math.nan)
        values, errors = np.array(known).T
        if values.min() <= 0:
            return cls(0.0, math.nan)
        mean = float(np.exp(np.log(values).mean()))
        return cls(mean, mean * float(np.linalg.norm(errors / values)) / len(values))

    def __str__(self) -> str:
        if math.isnan(self.value):
            return "-"
        return f"{self.value:.2f}" + ("" if math.isnan(self.error) else f" ± {self.error:.2f}")


class Against(NamedTuple):
    """A strategy against uniform, on one game or across several."""

    ratio: Ratio  # of the held-out returns
    speedup: Speedup = Speedup()
    train_speedup: Speedup = Speedup()


class Standing(NamedTuple):
    rank: int  # from 1
    overall: Against
    games: dict[str, Against]


def _error(values: Sequence[float]) -> float:
    return float(np.std(values, ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else math.nan


def _returns(runs: Sequence[Result]) -> list[float]:
    return [run.figures.mean for run in runs]


def _against_uniform(strategy: str, arms: Mapping[str, Sequence[Result]]) -> Against:
    own, uniform = arms[strategy], arms.get(BASELINE, ())
    ratio = Ratio.of(_returns(own), _returns(uniform))
    if strategy == BASELINE:
        return Against(ratio._replace(error=math.nan))
    return Against(
        ratio,
        Speedup.of([x.held_out for x in own], [x.held_out for x in uniform]),
        Speedup.of([x.training for x in own], [x.training for x in uniform]),
    )


def rank(results: Mapping[str, Mapping[str, Sequence[Result]]]) -> dict[str, Standing]:
    """Rank the strategies, given their runs by game and strategy. The best comes first.

    They go by the geometric mean of their returns over uniform's. Where that is unknown, they go
    by how many others they beat on each game, and then by `train_speedup`.
    """
    found, keys = {}, {}
    for name in dict.fromkeys(name for arms in results.values() for name in arms):
        games = {game: _against_uniform(name, x) for game, x in results.items() if name in x}
        overall = Against(Ratio(math.nan, math.nan))
        if len(games) == len(results):
            overall = Against(
                Ratio.geometric_mean([each.ratio for each in games.values()]),
                Speedup.across([each.speedup for each in games.values()]),
                Speedup.across([each.train_speedup for each in games.values()]),
            )
        beaten = sum(
            np.mean(_returns(results[game][name])) > np.mean(_returns(runs))
            for game in games
            for runs in results[game].values()
        )
        faster = np.nan_to_num(overall.train_speedup.value, nan=1)
        found[name] = overall, games
        keys[name] = np.nan_to_num(overall.ratio.value, nan=-np.inf), beaten, faster
    best_first = sorted(found, key=keys.__getitem__, reverse=True)
    return {name: Standing(place, *found[name]) for place, name in enumerate(best_first, 1)}
