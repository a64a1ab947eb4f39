"""The levels on which all of a game's runs did worst, from their last evaluations."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from seedsched.core.levels import Level, LevelSet, Task
from seedsched.experiments.logged_run import LoggedRun
from seedsched.experiments.study import Study
from seedsched.logs.evaluation_log import HELD_OUT, TRAIN

_SHOWN = 6
_TITLES = {TRAIN: "Training levels", HELD_OUT: "Held-out levels"}
_LEVEL = ["env_name", "distribution_mode", "start_level", "task"]


class HardLevel(NamedTuple):
    level: Level
    returns: dict[str, float]  # the mean over seeds, by strategy
    solved_by: int | None  # runs; None if the episodes do not tell


class HardLevels(NamedTuple):
    title: str
    runs: int
    levels: int
    never_solved: int | None
    hardest: list[HardLevel]


def hard_levels(study: Study) -> dict[str, list[HardLevels]]:
    """Return the hardest levels of each split, for each game that has several runs."""
    by_game = dict(iter(study.levels.groupby("game")))
    found = {}
    for game, arms in study.compared.items():
        runs = [run for each in arms.values() for run in each]
        if len(runs) > 1 and game in by_game:
            rows = by_game[game][by_game[game]["run"].isin(map(study.name_of, runs))]
            found[game] = [*_of_each_split(rows, runs[0])]
    return found


def _of_each_split(rows: pd.DataFrame, run: LoggedRun) -> Iterator[HardLevels]:
    rows = rows.fillna(dict.fromkeys(("distribution_mode", "task"), ""))
    rows = rows.assign(solved=rows["success_rate"] > 0)
    for split, played in sorted(rows.groupby("split"), key=lambda each: each[0] != TRAIN):
        judged = played["success_rate"].notna().any()
        levels = played.groupby(_LEVEL).agg(mean=("mean_return", "mean"), solved=("solved", "sum"))
        by_strategy = played.groupby([*_LEVEL, "strategy"])["mean_return"].mean().unstack()
        # Ranked within each game, since the returns of several have no common scale.
        ranks = levels["mean"].groupby("env_name").rank(method="first", pct=True)
        hardest = [
            HardLevel(
                _level(run.levels, *key),
                by_strategy.loc[key].to_dict(),
                int(levels["solved"][key]) if judged else None,
            )
            for key in ranks.nsmallest(_SHOWN).index
        ]
        never = int((levels["solved"] == 0).sum()) if judged else None
        yield HardLevels(_TITLES[split], played["run"].nunique(), len(levels), never, hardest)


def _level(known: LevelSet, env_name: str, mode: str, start_level: int, task: str) -> Level:
    if not task:
        return Level(env_name, mode or None, int(start_level))
    tasks = (each for each in (*known.tasks(), *known.held_out_tasks()) if each.name == task)
    return next(tasks, Task(env_name, None, 0, task))
