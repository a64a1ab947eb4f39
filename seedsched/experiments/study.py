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
from seedsched.experiments.ranking import SPEEDUPS, UNEVALUATED, Standing, VersusUniform, rank
from seedsched.logs.evaluation_log import LastEvaluation
from seedsched.logs.run_folder import RunFolder, runs_in

try:
    import pandas as pd

    from seedsched.experiments import aggregates, frames, notes
except ImportError as error:
    raise missing_extra(f"{error.name}, which studies need,", "report") from None

PathLike = str | os.PathLike[str]
_MOST_NAMED = 6  # experiments in an error message
# The columns of `Study.games()` that are plain means over the runs.
_AVERAGED = ("env_steps", "mean", "train_mean", "gap", "normalized_return", "normalized_gap")
_AGAINST_UNIFORM = {
    "probability_of_improvement": aggregates.probability_of_improvement,
    "share_of_uniform": aggregates.share_of_baseline,
}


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
            last unnamed evaluation is compared.
    """
    given = [path] if isinstance(path, str | os.PathLike) else path
    folders: list[Path] = []
    for top in map(Path, given):
        # A folder with no runs is kept, so that reading it gives the error that names it.
        folders += runs_in(top) or [top]
    if not folders:
        raise InvalidArgumentError("give at least one run folder")
    if isinstance(ignore, str):
        ignore = [ignore]
    distinct_folders = list(dict.fromkeys(folder.resolve() for folder in folders))
    return Study(distinct_folders, ignore, evaluation or "")


class Study:
    """Runs of some strategies on some games, from `seedsched.load_study`.

    Each DataFrame of runs begins with the columns `run`, `game`, `strategy` and `seed`. A figure
    that was not measured is NaN. The figures are named as in `Evaluation`.
    """

    def __init__(
        self, paths: Sequence[Path], ignore: Sequence[str] = (), evaluation: str = ""
    ) -> None:
        self.experiments = experiments(paths, ignore, evaluation)
        self.all_runs = [
            run
            for experiment in self.experiments.values()
            for run in (*experiment.runs, *experiment.copies)
        ]
        self.places = labels.places(run.strategy for run in self.all_runs)
        self.evaluation = evaluation
        if evaluation and not any(run.last for run in self.all_runs):
            names = self.evaluation_names()
            hint = suggest(evaluation, names) if names else "no evaluation has a name"
            raise InvalidArgumentError(f"no run has an evaluation named {evaluation!r}; {hint}")
        self._common_folder = os.path.commonpath([path.parent for path in paths])
        modes = {mode for run in self.all_runs for _, mode in run.levels.games}
        self._one_mode = len(modes) == 1

    def evaluation_names(self) -> set[str]:
        """Return the names that `load_study` takes as `evaluation`."""
        return {name for run in self.all_runs for name in RunFolder(run.path).evaluations.names()}

    def __repr__(self) -> str:
        games = {self.game_of(run) for run in self.all_runs}
        return f"<seedsched study of {len(self.all_runs)} run(s) on {len(games)} game(s)>"

    def name_of(self, run: LoggedRun) -> str:
        """Name a run by its path within the study."""
        return os.path.relpath(run.path, self._common_folder)

    def game_of(self, run: LoggedRun) -> str:
        """Name a run's game or games, with the mode if the study has several."""
        games = run.levels.games
        return ", ".join(name if self._one_mode else game_label(name, mode) for name, mode in games)

    def _labels(self, run: LoggedRun) -> dict[str, object]:
        return {
            "run": self.name_of(run),
            "game": self.game_of(run),
            "strategy": run.strategy,
            "seed": run.seed,
        }

    def _of_each_run(self, read: Callable[[RunFolder], pd.DataFrame]) -> pd.DataFrame:
        """Read a table from each run's folder, and stack the tables behind their runs' labels."""
        tables = [read(RunFolder(run.path)) for run in self.all_runs]
        run_labels = pd.DataFrame([self._labels(run) for run in self.all_runs])
        run_of_row = run_labels.index.repeat([len(table) for table in tables])
        row_labels = run_labels.loc[run_of_row].reset_index(drop=True)
        stacked = [table for table in tables if len(table)]
        if not stacked:
            stacked = tables[:1]  # an empty table still gives the columns
        return row_labels.join(pd.concat(stacked, ignore_index=True))

    @functools.cached_property
    def runs(self) -> pd.DataFrame:
        """A row for each run, with its last evaluation.

        Runs of one `experiment` differ only in strategy and seed. A `repeat` is a copy of
        another folder, and counts in no table. `options` is the strategy with all its options.
        """
        return pd.DataFrame(
            {
                **self._labels(run),
                **_figures(run.last),
                "experiment": name,
                "repeat": run in experiment.copies,
                "path": str(run.path),
                "options": run.spelled_out,
                "id": run.record.get("id"),
            }
            for name, experiment in self.experiments.items()
            for run in (*experiment.runs, *experiment.copies)
        )

    @functools.cached_property
    def evaluations(self) -> pd.DataFrame:
        """A row for each evaluation of each run. The curves use the rows whose `name` is ""."""
        return self._of_each_run(frames.evaluations)

    @functools.cached_property
    def progress(self) -> pd.DataFrame:
        """A row for each round of each run, with the columns of `progress.csv`."""
        return self._of_each_run(frames.progress)

    @functools.cached_property
    def levels(self) -> pd.DataFrame:
        """A row for each level of each run's last evaluation. `split` is "held_out" or "train"."""
        last = {run.path: run.last for run in self.all_runs}
        episodes = self._of_each_run(
            lambda folder: frames.evaluation_episodes(folder, last[folder.path])
        )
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
        compared = {game: _finished(game, by_game[game]).arms for game in sorted(by_game)}
        # With no evaluation, the only figure is a training speed-up, which needs two strategies.
        most_strategies = max(len(arms) for arms in compared.values())
        if not any(run.last for run in self.all_runs) and most_strategies < 2:
            raise InvalidArgumentError(f"no evaluation was logged. {HOW_TO_EVALUATE}")
        return compared

    @functools.cached_property
    def _standings(self) -> dict[str, Standing]:
        results = {}
        for game in self.aggregated:
            arms = self.compared[game]
            results[game] = {name: [run.result for run in runs] for name, runs in arms.items()}
        return rank(results)

    @property
    def strategies(self) -> list[str]:
        """The names of the strategies that are compared, with uniform first."""
        names = {name for arms in self.compared.values() for name in arms}
        return sorted(names, key=lambda name: (name != BASELINE, name))

    @property
    def aggregated(self) -> list[str]:
        """The games of `table()`: those on which several strategies ran, or else all games."""
        with_several = [game for game, arms in self.compared.items() if len(arms) > 1]
        return with_several or list(self.compared)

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
        [returns] = self.scores(strategy, "mean", [game])
        [uniform_returns] = self.scores(BASELINE, "mean", [game])

        row: dict[str, object] = {"game": game, "strategy": strategy, "runs": len(runs)}
        for column in _AVERAGED:
            [values] = self.scores(strategy, column, [game])
            row[column] = values.mean()
        if runs[0].last is None:
            row["env_steps"] = np.mean([run.steps for run in runs])
        row["std"] = pd.Series(returns).std()
        row["low"], row["high"] = mean_interval(returns, runs[0].bounds) or (math.nan, math.nan)
        row["normalized"] = _figures(runs[0].last)["normalized"]

        is_comparable = len(uniform_returns) and strategy != BASELINE and runs[0].last
        for column, statistic in _AGAINST_UNIFORM.items():
            row[column] = math.nan
            if is_comparable:
                row[column] = float(statistic([returns], [uniform_returns]))
        standing = self._standings.get(strategy)
        against = standing.games.get(game) if standing else None
        return row | _columns(_speedups(against))

    def table(self) -> pd.DataFrame:
        """Return a row for each strategy, with figures across games. Each game weighs the same.

        `normalized_mean`, `normalized_iqm`, `gap` and `gain` (over uniform) are of normalised
        returns. `probability_of_improvement` is the chance that a run beats a run of uniform on a
        random game, and `share_of_uniform` the mean ratio to uniform's return. `speedup` is
        uniform's steps divided by the strategy's, to reach the same held-out return.
        `train_speedup` is the same ratio for the training return, and needs no evaluation. Each
        figure has a 95% stratified bootstrap interval, as in `gap_low` and `gap_high`.

        `runs` is the fewest runs on any game, and `rank` starts at 1. Each of `notes()` is given as
        a warning.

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
        returns = self.scores(strategy, "mean")
        normalized = self.scores(strategy, "normalized_return")
        estimates = {
            "normalized_mean": aggregates.estimate(aggregates.mean, normalized),
            "normalized_iqm": aggregates.estimate(aggregates.interquartile_mean, normalized),
            "gap": aggregates.estimate(aggregates.mean, self.scores(strategy, "normalized_gap")),
        }
        if strategy == BASELINE:
            estimates |= dict.fromkeys(("gain", *_AGAINST_UNIFORM), Estimate())
        else:
            uniform_returns = self.scores(BASELINE, "mean")
            uniform_normalized = self.scores(BASELINE, "normalized_return")
            estimates["gain"] = aggregates.estimate(aggregates.gain, normalized, uniform_normalized)
            for column, statistic in _AGAINST_UNIFORM.items():
                estimates[column] = aggregates.estimate(statistic, returns, uniform_returns)
        standing = self._standings.get(strategy)
        estimates |= _speedups(standing.overall if standing else None)

        runs_by_game = [len(runs) for runs in returns]
        fewest_runs = min(runs_by_game)
        return {
            "strategy": strategy,
            "games": np.count_nonzero(runs_by_game),
            "runs": fewest_runs,
            **_columns(estimates),
            "rank": standing.rank if standing and fewest_runs else math.nan,
            "too_few_runs": fewest_runs < ENOUGH_RUNS,
        }

    def methods(self) -> str:
        """Return a paragraph for a paper: the levels, rules, options, evaluation and version."""
        has_speedup = self.aggregate[list(SPEEDUPS)].notna().any(axis=None)
        return methods.paragraph(self.compared, has_speedup)

    def notes(self) -> list[str]:
        """Return what the table leaves out, and whether its intervals hold."""
        return notes.of(self)


def _speedups(against: VersusUniform | None) -> dict[str, Estimate]:
    if against is None:
        return dict.fromkeys(SPEEDUPS, Estimate())
    return {
        "speedup": against.speedup.estimate(),
        "train_speedup": against.train_speedup.estimate(),
    }


def _columns(estimates: dict[str, Estimate]) -> dict[str, float]:
    columns = {}
    for name, estimate in estimates.items():
        columns[name] = estimate.value
        columns[f"{name}_low"] = estimate.low
        columns[f"{name}_high"] = estimate.high
    return columns


def _figures(last: LastEvaluation | None) -> dict[str, float]:
    if last is None:
        last = LastEvaluation(
            iteration=0,
            env_steps=0,
            listed=None,
            episodes=0,
            figures=UNEVALUATED,
            normalized_return=math.nan,
        )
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


def _finished(game: str, candidates: dict[str, Experiment]) -> Experiment:
    """Choose which of a game's experiments the tables compare.

    It has the length that the most strategies have reached, and the longest if lengths tie.
    """

    def of_same_length(experiment: Experiment) -> dict[str, Experiment]:
        return {
            name: candidate
            for name, candidate in candidates.items()
            if candidate.runs[0].as_long_as(experiment.runs[0])
        }

    def strategies_and_steps(experiment: Experiment) -> tuple[int, int]:
        strategies = {name for peer in of_same_length(experiment).values() for name in peer.arms}
        return len(strategies), experiment.runs[0].steps

    chosen = max(candidates.values(), key=strategies_and_steps)
    peers = of_same_length(chosen)
    if len(peers) > 1:
        message = (
            f"the runs of {game} differ in more than their strategy and seed, so they cannot share "
            f"a table: {first_few(peers, len(peers), _MOST_NAMED, '; ')}. Name only the folders of "
            "one setting"
        )
        differing = differing_settings([peer.runs[0] for peer in peers.values()])
        if differing:
            message += (
                ", or if the difference changes no result, pass "
                f"--ignore {shlex.quote(','.join(differing))}, or ignore={differing}"
            )
        raise InvalidArgumentError(message)
    chosen.check()
    return chosen
