"""The levels on which all of a game's runs did worst, from their last evaluations."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from seedsched.core.levels import Level, LevelSet, Task
from seedsched.experiments.logged_run import LoggedRun
from seedsched.experiments.study import Study
from seedsched.logs.evaluation_log import HELD_OUT, TRAIN

_LEVELS_SHOWN = 6
_TITLES = {TRAIN: "Training levels", HELD_OUT: "Held-out levels"}
_LEVEL_COLUMNS = ["env_name", "distribution_mode", "start_level", "task"]


class HardLevel(NamedTuple):
    level: Level
    returns: dict[str, float]  # the mean over seeds, by strategy
    solved_by: int | None  # a number of runs; None if the episodes do not say if they succeeded


class HardLevels(NamedTuple):
    """The hardest levels of one split: the training levels, or the held-out levels."""

    title: str
    runs: int
    levels: int
    never_solved: int | None
    hardest: list[HardLevel]


def hard_levels(study: Study) -> dict[str, list[HardLevels]]:
    """Return the hardest levels of each split, for each game that has several runs."""
    by_game = dict(iter(study.levels.groupby("game")))
    splits = {}
    for game, arms in study.compared.items():
        runs = [run for arm in arms.values() for run in arm]
        if len(runs) > 1 and game in by_game:
            rows = by_game[game]
            is_compared = rows["run"].isin([study.name_of(run) for run in runs])
            splits[game] = list(_of_each_split(rows[is_compared], runs[0]))
    return splits


def _of_each_split(rows: pd.DataFrame, run: LoggedRun) -> Iterator[HardLevels]:
    rows = rows.fillna(dict.fromkeys(("distribution_mode", "task"), ""))
    rows = rows.assign(solved=rows["success_rate"] > 0)
    by_split = dict(iter(rows.groupby("split")))
    for split in sorted(by_split, key=lambda split: split != TRAIN):
        played = by_split[split]
        judged = played["success_rate"].notna().any()
        levels = played.groupby(_LEVEL_COLUMNS).agg(
            mean=("mean_return", "mean"), solved=("solved", "sum")
        )
        by_strategy = played.groupby([*_LEVEL_COLUMNS, "strategy"])["mean_return"].mean().unstack()
        # Ranked within each game, since the returns of different games have no common scale.
        ranks = levels["mean"].groupby("env_name").rank(method="first", pct=True)
        hardest = [
            HardLevel(
                _level(run.levels, *key),
                by_strategy.loc[key].to_dict(),
                int(levels["solved"][key]) if judged else None,
            )
            for key in ranks.nsmallest(_LEVELS_SHOWN).index
        ]
        never_solved = int((levels["solved"] == 0).sum()) if judged else None
        yield HardLevels(
            _TITLES[split], played["run"].nunique(), len(levels), never_solved, hardest
        )


def _level(known: LevelSet, env_name: str, mode: str, start_level: int, task: str) -> Level:
    if not task:
        return Level(env_name, mode or None, int(start_level))
    tasks = (*known.tasks(), *known.held_out_tasks())
    for candidate in tasks:
        if candidate.name == task:
            return candidate
    return Task(env_name, None, 0, task)
