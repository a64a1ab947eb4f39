"""`seedsched.load_study`: run folders as tidy DataFrames, and the table that a paper needs."""

from __future__ import annotations

import functools
import math
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from seedsched.core.diagnostics import first_few
from seedsched.core.levels import game_label
from seedsched.errors import InvalidArgumentError, SeedschedWarning, missing_extra
from seedsched.evaluation.results import Figures
from seedsched.evaluation.statistics import BASELINE, mean_interval
from seedsched.experiments.grouping import HOW_TO_EVALUATE, Experiment, LoggedRun, experiments
from seedsched.logs.evaluation_log import LastEvaluation
from seedsched.logs.run_folder import RunFolder, runs_in

try:
    import pandas as pd

    from seedsched.experiments import aggregates, frames
    from seedsched.experiments.aggregates import Estimate
except ImportError as error:
    raise missing_extra(f"{error.name}, which studies need,", "report") from None

PathLike = str | os.PathLike[str]
_NAMED = 3  # runs or games in a note


def load_study(path: PathLike | Sequence[PathLike], *, ignore: Sequence[str] = ()) -> Study:
    """Read the run folders of any trainer, at any depth in one folder or in several.

        study = seedsched.load_study("runs/study")
        print(study.table())

    This runs none of the folders' code, and reads none of their training episodes.

    Args:
        path: A run folder, a folder of them, or a list of either.
        ignore: Settings in which runs may differ and still be compared, such as a host's name.
    """
    given = [path] if isinstance(path, str | os.PathLike) else path
    folders = (run for each in map(Path, given) for run in runs_in(each) or [each])
    if not (found := dict.fromkeys(folder.resolve() for folder in folders)):
        raise InvalidArgumentError("give at least one run folder")
    return Study(list(found), [ignore] if isinstance(ignore, str) else ignore)


class Study:
    """Runs of some strategies on some games, from `seedsched.load_study`.

    Each DataFrame of runs begins with the columns `run`, `game`, `strategy` and `seed`. A figure
    that was not measured is NaN. Others are named as in `Evaluation`.
    """

    def __init__(self, paths: Sequence[Path], ignore: Sequence[str] = ()) -> None:
        self.experiments = experiments(paths, ignore)
        self.all_runs = [run for x in self.experiments.values() for run in (*x.runs, *x.repeats)]
        self._base = os.path.commonpath([path.parent for path in paths])
        self._one_mode = len({mode for run in self.all_runs for _, mode in run.levels.games}) == 1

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

        Runs of one `experiment` differ only in strategy and seed. A `repeat` has the strategy and
        seed of another run there, and counts in no table.
        """
        return pd.DataFrame(
            self._labels(run)
            | _figures(run.last)
            | {"experiment": name, "repeat": repeat, "path": str(run.path)}
            for name, experiment in self.experiments.items()
            for repeat, runs in ((False, experiment.runs), (True, experiment.repeats))
            for run in runs
        )

    @functools.cached_property
    def evaluations(self) -> pd.DataFrame:
        """A row for each evaluation of each run: the held-out curves."""
        return self._of_each_run(frames.evaluations)

    @functools.cached_property
    def progress(self) -> pd.DataFrame:
        """A row for each round of each run, with the columns of `progress.csv`."""
        return self._of_each_run(frames.progress)

    @functools.cached_property
    def levels(self) -> pd.DataFrame:
        """A row for each level of each run's last evaluation. `split` is "held_out" or "train"."""
        last = {run.path: run.last.iteration if run.last else -1 for run in self.all_runs}
        episodes = self._of_each_run(lambda x: frames.evaluation_episodes(x, last[x.path]))
        return frames.by_level(episodes)

    @functools.cached_property
    def compared(self) -> dict[str, dict[str, list[LoggedRun]]]:
        """By game and strategy, the runs that the tables compare."""
        by_game: dict[str, dict[str, Experiment]] = defaultdict(dict)
        for name, experiment in self.experiments.items():
            if experiment.evaluated:
                by_game[self.game_of(experiment.runs[0])][name] = experiment
        if not by_game:
            raise InvalidArgumentError(f"no evaluation was logged. {HOW_TO_EVALUATE}")
        return {game: _finished(game, by_game[game]).evaluated for game in sorted(by_game)}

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
        row |= {"std": pd.Series(own[0]).std(), "low": low, "high": high}
        row["normalized"] = _figures(runs[0].last)["normalized"]
        for name, statistic in _AGAINST_UNIFORM.items():
            known = len(uniform[0]) and strategy != BASELINE
            row[name] = float(statistic(own, uniform)) if known else math.nan
        return row

    def table(self) -> pd.DataFrame:
        """Return a row for each strategy, with figures across games. Each game weighs the same.

        `normalized_mean`, `normalized_iqm`, `gap` and `gain` (over uniform) are of normalised
        returns. `probability_of_improvement` is the chance that a run beats one of uniform on a
        random game, and `share_of_uniform` the mean ratio to uniform's return. Each has a 95%
        stratified bootstrap interval, as in `gap_low` and `gap_high`.

        `runs` is the fewest on any game. Each of `notes()` is given as a warning.

        Raises:
            InvalidArgumentError: Runs of one game differ in their levels or settings.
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
        for name, (value, low, high) in estimates.items():
            row |= {name: value, f"{name}_low": low, f"{name}_high": high}
        return row | {"too_few_runs": min(counts) < aggregates.ENOUGH_RUNS}

    def notes(self) -> list[str]:
        """Return what the table leaves out, and whether its intervals hold."""
        return [*self._left_out(), *self._unknown(), *self._too_few_runs()]

    def _left_out(self) -> Iterator[str]:
        counted = {r.path for arms in self.compared.values() for x in arms.values() for r in x}
        repeats = {run.path for each in self.experiments.values() for run in each.repeats}
        reasons = defaultdict(list)
        for run in self.all_runs:
            if run.path in repeats:
                reasons["repeat a strategy and seed"].append(self.name_of(run))
            elif run.last is None:
                reasons["have no evaluation"].append(self.name_of(run))
            elif run.path not in counted:
                reasons["are unfinished, or of another length"].append(self.name_of(run))
        for reason, names in reasons.items():
            yield f"{len(names):,} run(s) are left out, because they {reason}: {_some(names)}"
        if alone := [game for game in self.compared if game not in self.aggregated]:
            yield f"The aggregates leave out {_some(alone)}, where only one strategy ran"

    def _unknown(self) -> Iterator[str]:
        for name in self.strategies:
            if lacking := [game for game in self.aggregated if name not in self.compared[game]]:
                yield f"{name} has no aggregates, because it has no run on {_some(lacking)}"
        games = self.games()
        games = games[games["game"].isin(self.aggregated)]
        unscaled, uniform = games["normalized_return"].isna(), games["strategy"] == BASELINE
        causes = {
            "There is no normalised return without a `return_range` on the pools of": unscaled,
            "There is no gap, because not every run stored one, on": games["gap"].isna(),
            "There is no share of uniform's return, which is not above 0 on": (
                uniform & (games["mean"] <= 0)
            ),
        }
        for text, rows in causes.items():
            if rows.any():
                yield f"{text} {_some([*games['game'][rows].unique()])}"

    def _too_few_runs(self) -> Iterator[str]:
        counts = {
            f"{strategy} on {game} ({len(runs)})": len(runs)
            for game in self.aggregated
            for strategy, runs in self.compared[game].items()
        }
        fewest, most = min(counts.values()), max(counts.values())
        if short := [arm for arm, count in counts.items() if count < most]:
            yield f"These have fewer than {most} runs: {_some(short)}"
        if fewest < 2:
            yield "Too few runs: an interval needs two runs on every game"
        elif fewest < aggregates.ENOUGH_RUNS:
            holds = aggregates.coverage(fewest, len(self.aggregated))
            yield (
                f"Too few runs for the bootstrap intervals to hold: with {fewest} on a game they "
                f"are too narrow, and cover the truth about {holds:.0%} of the time at best. Use "
                f"{aggregates.ENOUGH_RUNS} seeds or more"
            )


_AGAINST_UNIFORM = {
    "probability_of_improvement": aggregates.probability_of_improvement,
    "share_of_uniform": aggregates.share_of_baseline,
}


def _figures(last: LastEvaluation | None) -> dict[str, float]:
    if last is None:
        last = LastEvaluation(0, 0, None, 0, Figures(math.nan, math.nan, {}), math.nan)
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

    def rank(one: Experiment) -> tuple[int, int]:
        strategies = {name for each in as_long_as(one).values() for name in each.evaluated}
        return len(strategies), one.runs[0].steps

    longest = max(found.values(), key=rank)
    if len(rivals := as_long_as(longest)) > 1:
        raise InvalidArgumentError(
            f"the runs of {game} differ in more than their strategy and seed, so they make no one "
            f"table: {'; '.join(rivals)}. Name only the folders of one setting. For a "
            "setting that changes no result, pass --ignore NAME, or ignore=[NAME]"
        )
    return longest


def _some(names: Sequence[str]) -> str:
    return first_few(names, len(names), _NAMED)
