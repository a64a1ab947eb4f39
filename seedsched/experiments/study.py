"""`seedsched.load_study`: run folders as tidy DataFrames, and the table that a paper needs."""

from __future__ import annotations

import functools
import math
import os
import shlex
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from seedsched.core.levels import game_label
from seedsched.core.phrases import first_few
from seedsched.errors import InvalidArgumentError, SeedschedWarning, missing_extra, suggest
from seedsched.evaluation.statistics import BASELINE, ENOUGH_RUNS, Estimate, mean_interval
from seedsched.experiments import labels, methods
from seedsched.experiments.grouping import (
    HOW_TO_EVALUATE,
    Experiment,
    differing_settings,
    experiments,
)
from seedsched.experiments.logged_run import LoggedRun
from seedsched.experiments.ranking import SPEEDUPS, UNEVALUATED, Against, Standing, rank
from seedsched.logs.evaluation_log import LastEvaluation
from seedsched.logs.run_folder import RunFolder, runs_in

try:
    import pandas as pd

    from seedsched.experiments import aggregates, frames, notes
except ImportError as error:
    raise missing_extra(f"{error.name}, which studies need,", "report") from None

PathLike = str | os.PathLike[str]
_NAMED = 6  # experiments in a refusal


def load_study(
    path: PathLike | Sequence[PathLike],
    *,
    ignore: Sequence[str] = (),
    evaluation: str | None = None,
) -> Study:
    """Read the run folders of any trainer, at any depth in one folder or in several.

        study = seedsched.load_study("runs/study")
        print(study.table())

    This runs none of the folders' code, and reads none of their training episodes.

    Args:
        path: A run folder, a folder of them, or a list of either.
        ignore: Settings in which runs may differ and still be compared, such as a host's name.
            With "seed", runs of one strategy and seed all count.
        evaluation: The name of the evaluations to compare, such as "best". By default, each run's
            last one that has no name.
    """
    given = [path] if isinstance(path, str | os.PathLike) else path
    folders = (run for each in map(Path, given) for run in runs_in(each) or [each])
    if not (found := dict.fromkeys(folder.resolve() for folder in folders)):
        raise InvalidArgumentError("give at least one run folder")
    return Study(list(found), [ignore] if isinstance(ignore, str) else ignore, evaluation or "")


class Study:
    """Runs of some strategies on some games, from `seedsched.load_study`.

    Each DataFrame of runs begins with the columns `run`, `game`, `strategy` and `seed`. A figure
    that was not measured is NaN. Others are named as in `Evaluation`.
    """

    def __init__(
        self, paths: Sequence[Path], ignore: Sequence[str] = (), evaluation: str = ""
    ) -> None:
        self.experiments = experiments(paths, ignore, evaluation)
        self.all_runs = [run for x in self.experiments.values() for run in (*x.runs, *x.copies)]
        self.places = labels.places(run.strategy for run in self.all_runs)
        self.evaluation = evaluation
        if evaluation and not any(run.last for run in self.all_runs):
            hint = (
                suggest(evaluation, names)
                if (names := self.evaluation_names())
                else "none has a name"
            )
            raise InvalidArgumentError(f"no run has an evaluation named {evaluation!r}; {hint}")
        self._base = os.path.commonpath([path.parent for path in paths])
        self._one_mode = len({mode for run in self.all_runs for _, mode in run.levels.games}) == 1

    def evaluation_names(self) -> set[str]:
        """Return the names that `load_study` takes as `evaluation`."""
        return {name for run in self.all_runs for name in RunFolder(run.path).evaluations.names()}

    def __repr__(self) -> str:
        games = {*map(self.game_of, self.all_runs)}
        return f"<seedsched study of {len(self.all_runs)} run(s) on {len(games)} game(s)>"

    def name_of(self, run: LoggedRun) -> str:
        """Name a run by its path within the study."""
        return os.path.relpath(run.path, self._base)

    def game_of(self, run: LoggedRun) -> str:
        """Name a run's game or games, with the mode if the study has several."""
        games = run.levels.games
        return ", ".join(name if self._one_mode else game_label(name, mode) for name, mode in games)

    def _labels(self, run: LoggedRun) -> dict[str, object]:
        named = {"run": self.name_of(run), "game": self.game_of(run), "strategy": run.strategy}
        return named | {"seed": run.seed}

    def _of_each_run(self, read: Callable[[RunFolder], pd.DataFrame]) -> pd.DataFrame:
        tables = [read(RunFolder(run.path)) for run in self.all_runs]
        labels = pd.DataFrame([*map(self._labels, self.all_runs)])
        repeated = labels.loc[labels.index.repeat([*map(len, tables)])].reset_index(drop=True)
        filled = [table for table in tables if len(table)] or tables[:1]
        return repeated.join(pd.concat(filled, ignore_index=True))

    @functools.cached_property
    def runs(self) -> pd.DataFrame:
        """A row for each run, with its last evaluation.

        Runs of one `experiment` differ only in strategy and seed. A `repeat` is a copy of
        another folder, and counts in no table. `options` is the strategy with all its options.
        """
        return pd.DataFrame(
            self._labels(run)
            | _figures(run.last)
            | {"experiment": name, "repeat": repeat, "path": str(run.path)}
            | {"options": run.spelled_out, "id": run.record.get("id")}
            for name, experiment in self.experiments.items()
            for repeat, runs in ((False, experiment.runs), (True, experiment.copies))
            for run in runs
        )

    @functools.cached_property
    def evaluations(self) -> pd.DataFrame:
        """A row for each evaluation of each run. Those whose `name` is "" make the curves."""
        return self._of_each_run(frames.evaluations)

    @functools.cached_property
    def progress(self) -> pd.DataFrame:
        """A row for each round of each run, with the columns of `progress.csv`."""
        return self._of_each_run(frames.progress)

    @functools.cached_property
    def levels(self) -> pd.DataFrame:
        """A row for each level of each run's last evaluation. `split` is "held_out" or "train"."""
        last = {run.path: run.last for run in self.all_runs}
        episodes = self._of_each_run(lambda x: frames.evaluation_episodes(x, last[x.path]))
        return frames.by_level(episodes)

    @functools.cached_property
    def compared(self) -> dict[str, dict[str, list[LoggedRun]]]:
        """By game and strategy, the runs that the tables compare."""
        by_game: dict[str, dict[str, Experiment]] = defaultdict(dict)
        for name, experiment in self.experiments.items():
            if experiment.arms:
                by_game[self.game_of(experiment.runs[0])][name] = experiment
        if not by_game:
            raise InvalidArgumentError(". ".join(notes.left_out_runs(self, set())))
        found = {game: _finished(game, by_game[game]).arms for game in sorted(by_game)}
        if not any(run.last for run in self.all_runs) and max(map(len, found.values())) < 2:
            raise InvalidArgumentError(f"no evaluation was logged. {HOW_TO_EVALUATE}")
        return found

    @functools.cached_property
    def _standings(self) -> dict[str, Standing]:
        return rank(
            {
                game: {name: [x.result for x in runs] for name, runs in self.compared[game].items()}
                for game in self.aggregated
            }
        )

    @property
    def strategies(self) -> list[str]:
        """The names of the strategies that are compared, with uniform first."""
        names = {name for arms in self.compared.values() for name in arms}
        return sorted(names, key=lambda name: (name != BASELINE, name))

    @property
    def aggregated(self) -> list[str]:
        """The games of `table()`: those on which strategies can be compared, if there are any."""
        return [game for game, arms in self.compared.items() if len(arms) > 1] or [*self.compared]

    def scores(self, strategy: str, figure: str, games: Sequence[str] = ()) -> list[np.ndarray]:
        """Return, for each game of `table()`, a column of `runs` over this strategy's seeds."""
        return [
            np.array([_figures(run.last)[figure] for run in self.compared[game].get(strategy, ())])
            for game in games or self.aggregated
        ]

    def games(self) -> pd.DataFrame:
        """Return a row for each game and strategy, with means over its runs.

        `std` is the standard deviation of `mean` over the runs, and `low` and `high` are the ends
        of Student's 95% interval.
        """
        return pd.DataFrame(
            self._game_row(game, strategy)
            for game, arms in self.compared.items()
            for strategy in self.strategies
            if strategy in arms
        )

    def _game_row(self, game: str, strategy: str) -> dict[str, object]:
        runs = self.compared[game][strategy]
        averaged = ("env_steps", "mean", "train_mean", "gap", "normalized_return", "normalized_gap")
        own, uniform = (self.scores(name, "mean", [game]) for name in (strategy, BASELINE))
        low, high = mean_interval(own[0], runs[0].bounds) or (math.nan, math.nan)
        row = {"game": game, "strategy": strategy, "runs": len(runs)}
        row |= {name: self.scores(strategy, name, [game])[0].mean() for name in averaged}
        if runs[0].last is None:
            row["env_steps"] = np.mean([run.steps for run in runs])
        row |= {"std": pd.Series(own[0]).std(), "low": low, "high": high}
        row["normalized"] = _figures(runs[0].last)["normalized"]
        for name, statistic in _AGAINST_UNIFORM.items():
            known = len(uniform[0]) and strategy != BASELINE and runs[0].last
            row[name] = float(statistic(own, uniform)) if known else math.nan
        standing = self._standings.get(strategy)
        return row | _columns(_speedups(standing and standing.games.get(game)))

    def table(self) -> pd.DataFrame:
        """Return a row for each strategy, with figures across games. Each game weighs the same.

        `normalized_mean`, `normalized_iqm`, `gap` and `gain` (over uniform) are of normalised
        returns. `probability_of_improvement` is the chance that a run beats one of uniform on a
        random game, and `share_of_uniform` the mean ratio to uniform's return. `speedup` is
        uniform's steps over the strategy's, to the same held-out return; `train_speedup` is that
        for the training return, and needs no evaluation. Each has a 95% stratified bootstrap
        interval, as in `gap_low` and `gap_high`.

        `runs` is the fewest on any game, and `rank` is from 1. Each of `notes()` is given as a
        warning.

        Raises:
            InvalidArgumentError: Runs of one game differ in their levels or settings, or two
                different runs have the same strategy and seed.
        """
        for note in self.notes():
            warnings.warn(note, SeedschedWarning, stacklevel=2)
        return self.aggregate.copy()

    @functools.cached_property
    def aggregate(self) -> pd.DataFrame:
        """`table()`, with no warnings."""
        return pd.DataFrame(map(self._aggregate_row, self.strategies))

    def _aggregate_row(self, strategy: str) -> dict[str, object]:
        scaled, raw = (self.scores(strategy, name) for name in ("normalized_return", "mean"))
        uniform_scaled, uniform = (self.scores(BASELINE, x) for x in ("normalized_return", "mean"))
        estimates = {
            "normalized_mean": aggregates.estimate(aggregates.mean, scaled),
            "normalized_iqm": aggregates.estimate(aggregates.interquartile_mean, scaled),
            "gap": aggregates.estimate(aggregates.mean, self.scores(strategy, "normalized_gap")),
            **dict.fromkeys(("gain", *_AGAINST_UNIFORM), Estimate()),
        }
        if strategy != BASELINE:
            estimates["gain"] = aggregates.estimate(aggregates.gain, scaled, uniform_scaled)
            for name, statistic in _AGAINST_UNIFORM.items():
                estimates[name] = aggregates.estimate(statistic, raw, uniform)
        counts = [*map(len, raw)]
        row = {"strategy": strategy, "games": np.count_nonzero(counts), "runs": min(counts)}
        standing = self._standings.get(strategy)
        row |= _columns(estimates | _speedups(standing and standing.overall))
        row["rank"] = standing.rank if standing and min(counts) else math.nan
        return row | {"too_few_runs": min(counts) < ENOUGH_RUNS}

    def methods(self) -> str:
        """Return a paragraph for a paper: the levels, rules, options, evaluation and version."""
        return methods.paragraph(self.compared, self.aggregate[[*SPEEDUPS]].notna().any(axis=None))

    def notes(self) -> list[str]:
        """Return what the table leaves out, and whether its intervals hold."""
        return notes.of(self)


_AGAINST_UNIFORM = {
    "probability_of_improvement": aggregates.probability_of_improvement,
    "share_of_uniform": aggregates.share_of_baseline,
}


def _speedups(against: Against | None) -> dict[str, Estimate]:
    return {name: getattr(against, name).estimate() if against else Estimate() for name in SPEEDUPS}


def _columns(estimates: dict[str, Estimate]) -> dict[str, float]:
    return {
        name + end: value
        for name, estimate in estimates.items()
        for end, value in zip(("", "_low", "_high"), estimate, strict=True)
    }


def _figures(last: LastEvaluation | None) -> dict[str, float]:
    if last is None:
        last = LastEvaluation(0, 0, None, 0, UNEVALUATED, math.nan)
    return {
        "env_steps": last.env_steps,
        "episodes": last.episodes,
        "mean": last.figures.mean,
        "train_mean": last.train_mean,
        "gap": last.train_mean - last.figures.mean,
        "worst_tenth": last.figures.worst_tenth,
        "normalized_return": last.normalized_return,
        "normalized_gap": last.normalized_gap,
        "normalized": last.figures.normalized,
    }


def _finished(game: str, found: dict[str, Experiment]) -> Experiment:
    """Return the longest experiment, of those lengths that most strategies have reached."""

    def as_long_as(one: Experiment) -> dict[str, Experiment]:
        return {name: x for name, x in found.items() if x.runs[0].as_long_as(one.runs[0])}

    def reach(one: Experiment) -> tuple[int, int]:
        strategies = {name for each in as_long_as(one).values() for name in each.arms}
        return len(strategies), one.runs[0].steps

    longest = max(found.values(), key=reach)
    if len(rivals := as_long_as(longest)) > 1:
        differing = differing_settings([each.runs[0] for each in rivals.values()])
        fix = (
            f", or if that changes no result, pass --ignore {shlex.quote(','.join(differing))}, "
            f"or ignore={differing}"
        )
        raise InvalidArgumentError(
            f"the runs of {game} differ in more than their strategy and seed, so they make no one "
            f"table: {first_few(rivals, len(rivals), _NAMED, '; ')}. Name only the folders of "
            f"one setting{fix if differing else ''}"
        )
    longest.check()
    return longest
