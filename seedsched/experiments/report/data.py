"""Sums a run folder up in tables of bounded size."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from seedsched.core.environment import EnvironmentSpec
from seedsched.core.levels import Level, LevelSet, Pool, Task, game_label
from seedsched.core.run_host import RunHost
from seedsched.core.run_state import RunState
from seedsched.errors import SnapshotError
from seedsched.experiments import frames
from seedsched.logs import checkpoints
from seedsched.logs.csv_log import CsvLog, text_of
from seedsched.logs.run_folder import RunFolder
from seedsched.run import restore, rows
from seedsched.run.rows import status_of

TIME_BINS = 200
HEAT_ROWS = 200
TABLE_ROWS = 300
STEERING_ROWS = 20

_TASK = 1 << 62  # set in the key of a level that is a task

GROUPS = NEVER_SOLVED, BEING_LEARNED, MASTERED = ("never solved", "being learned", "mastered")
RECENT, TO_MASTER = 5, 4  # a level is mastered while it wins this many of so many episodes


@dataclass
class RunCurves:
    """What the charts need of a run. It takes none of the training episodes to read."""

    name: str
    strategy: str
    config: dict[str, Any]
    path: Path
    drawable: bool  # false if the environment takes the user's own code to build
    levels: LevelSet
    levels_ever: int  # with those that are retired
    curve: pd.DataFrame  # env_steps, train_return, coverage, by time bin
    progress: pd.DataFrame
    held_out: pd.DataFrame
    resumed_at: list[int]  # environment steps


@dataclass
class RunData(RunCurves):
    episodes: int
    judged: bool  # whether episodes say if they succeeded
    heat: pd.DataFrame  # share of episodes, by level and time
    groups: pd.DataFrame  # levels in each of `GROUPS`, by pool and time bin
    pools: pd.DataFrame  # name, levels, share of the episodes, and the groups at the end
    table: pd.DataFrame
    levels_played: int
    own_columns: list[str]  # the user's: each entry of `table["own"]` has a value for each
    scores: np.ndarray | None  # those that the strategy last drew by; None if it uses none
    probabilities: np.ndarray
    warnings: list[str]
    steering: list[tuple[int, str]]  # the last changes, by environment steps
    sweep_steps: int


def load_curves(path: Path, name: str, strategy: str) -> RunCurves:
    """Return a run's curves. Only a folder that logged no training return is read in full."""
    folder = RunFolder(path)
    progress = frames.progress(folder)
    if progress["train_return"].isna().all():
        return load(path, name, strategy)
    return _curves(folder, progress, name, strategy)


def _curves(folder: RunFolder, progress: pd.DataFrame, name: str, strategy: str) -> RunCurves:
    record, every = folder.record(), len(progress) // TIME_BINS + 1
    config, steps = record["config"], progress.set_index("iteration")["env_steps"]
    environments = map(EnvironmentSpec.from_json, record.get("environments", ()))
    own_code = any(spec.make_env or spec.opaque for spec in environments)
    thinned = progress.dropna(subset="effective_levels").iloc[::-every][::-1]
    return RunCurves(
        name=name,
        strategy=strategy,
        config=config,
        path=folder.path,
        drawable=not (own_code or config["train"].get("make_env")),
        levels=LevelSet([Pool(**pool) for pool in config["curriculum"]["levels"]]),
        levels_ever=len(folder.levels()),
        curve=thinned,
        progress=thinned,
        held_out=frames.evaluations(folder).query("name == ''"),
        resumed_at=[int(steps[number]) for number in folder.resumes() if number in steps],
    )


def load(path: Path, name: str, strategy: str) -> RunData:
    folder, state = RunFolder(path), _last_state(path)
    run = _curves(folder, progress := frames.progress(folder), name, strategy)
    current, ever = (state.levels, state.catalog.ever) if state else (run.levels, run.levels)

    log = Episodes(folder.episodes)
    episodes = log.table
    width = max(1, -(-int(episodes["round"].to_numpy().max(initial=0) + 1) // TIME_BINS))
    episodes["bin"], episodes["pool"] = episodes["round"] // width, log.pools(current)
    _add_groups(episodes)
    table, curve, groups = _by_level(episodes), _by_time(episodes), _groups_over_time(episodes)
    played = len(table)
    run.levels_ever = max(played, len(current) + (len(state.retired()) if state else 0))
    curve["coverage"] = curve["new"].cumsum() / run.levels_ever
    logged = progress["train_return"].groupby((progress["iteration"] - 1) // width).last()
    curve["train_return"] = logged.reindex(curve.index).fillna(_train_return(episodes, current))
    run.curve = curve

    heat = _heat(episodes, table["episodes"].nlargest(HEAT_ROWS).index)
    heat.index = [str(log.level_of(k, ever)) if k >= 0 else "all other levels" for k in heat.index]
    heat.columns = curve["env_steps"][heat.columns]
    table = _most_telling(table)
    table["level"] = [log.level_of(key, ever) for key in table.index]
    known = _rows_of(state, list(table["level"]))
    table["probability"] = [row.probability if row else np.nan for row in known]
    table["score"] = [row.score if row and row.scored else np.nan for row in known]
    table["own"] = [_own_cells(state, row) for row in known]

    changes = folder.steering.read()[-STEERING_ROWS:]
    return RunData(
        **vars(run),
        episodes=len(episodes),
        judged=bool(episodes["success"].notna().any()),
        heat=heat,
        groups=groups,
        pools=_by_pool(episodes, groups, current),
        table=table,
        levels_played=played,
        own_columns=[*state.config.metrics, *state.levels.column_names] if state else [],
        scores=_scores(state),
        probabilities=np.nan_to_num(state.probabilities()) if state else np.empty(0),
        warnings=_warnings(state),
        steering=[(int(row["env_steps"]), text_of(row["in_force"])) for row in changes],
        sweep_steps=folder.sweep_steps(),
    )


def _by_time(episodes: pd.DataFrame) -> pd.DataFrame:
    by_bin = episodes.assign(first=~episodes["level"].duplicated()).groupby("bin")
    return by_bin.agg(env_steps=("env_steps", "max"), new=("first", "sum"))


def _train_return(episodes: pd.DataFrame, levels: LevelSet) -> pd.Series:
    """Return the mean of each level's latest returns, by time bin, where the log has none."""
    kept = episodes[episodes["pool"] < len(levels.pools)]
    in_pool = np.array(levels.offsets)[kept["pool"]]
    returns = pd.Series(levels.comparable(in_pool, kept["episode_return"].to_numpy()), kept.index)
    latest = returns.groupby([kept["level"], kept["bin"]]).mean()
    before = latest.groupby("level").shift()
    total = (latest - before.fillna(0)).groupby("bin").sum().cumsum()
    return total / before.isna().groupby("bin").sum().cumsum()


def _by_level(episodes: pd.DataFrame) -> pd.DataFrame:
    return episodes.groupby("level").agg(
        episodes=("round", "size"),
        mean_return=("episode_return", "mean"),
        last_return=("episode_return", "last"),
        success=("success", "mean"),
        length=("length", "mean"),
        group=("group", "last"),
        recent_wins=("recent_wins", "last"),
    )


def _by_pool(episodes: pd.DataFrame, groups: pd.DataFrame, levels: LevelSet) -> pd.DataFrame:
    names = [pool.name or game_label(*pool.game) for pool in levels.pools]
    names = [
        f"{name} (pool {i})" if names.count(name) > 1 else name for i, name in enumerate(names)
    ]
    pools = pd.DataFrame({"name": names, "levels": [pool.size for pool in levels.pools]})
    if retired := episodes["level"][episodes["pool"] == len(names)].nunique():
        pools.loc[len(names)] = "retired levels", retired
    pools["share"] = episodes["pool"].value_counts(normalize=True)
    return pools.join(groups.groupby("pool").last()).fillna(0)


def _heat(episodes: pd.DataFrame, shown: pd.Index) -> pd.DataFrame:
    rows = episodes["level"].where(episodes["level"].isin(shown), -1)
    counts = episodes.groupby([rows, "bin"]).size().unstack(fill_value=0)
    order = [*shown, *([-1] if -1 in counts.index else [])]
    return (counts / counts.sum()).loc[order]


def _most_telling(table: pd.DataFrame) -> pd.DataFrame:
    """Return all levels if they fit; else the most played of each group, and the lowest returns."""
    table = table.sort_values("episodes", ascending=False, kind="stable")
    if len(table) <= TABLE_ROWS:
        return table
    quarter = TABLE_ROWS // 4
    picks = table.groupby("group").head(quarter), table.nsmallest(quarter, "mean_return")
    return table[table.index.isin(np.concatenate([pick.index for pick in picks]))]


def _last_state(folder: Path) -> RunState | None:
    """Return the run at its last checkpoint, if it has one."""
    with contextlib.suppress(SnapshotError, OSError, ValueError):
        return restore.load_to_read(checkpoints.snapshot_in(folder).read_bytes())
    return None


def _scores(state: RunState | None) -> np.ndarray | None:
    if state is None:
        return None
    if state.strategy.level_scores() is None and "score" not in state.strategy.signals():
        return None
    ids = state.catalog.ids(np.arange(len(state.levels)))
    scores = state.level_rows(ids, with_probabilities=False)["score"]
    return scores[~np.isnan(scores)]


def _warnings(state: RunState | None) -> list[str]:
    if state is None or state.stands_in:
        return []
    # A snapshot does not say how long a problem has lasted.
    findings = [
        each for each in state.findings(however_new=True) if each.grace_rounds <= state.round
    ]
    return status_of(RunHost("", state, ""), 0, findings).warnings


def _rows_of(state: RunState | None, levels: list[Level]) -> list[rows.LevelRow | None]:
    if state is None:
        return [None] * len(levels)
    ids = np.array([state.catalog.ever.index_of(level) for level in levels], np.int64)
    found = rows.level_rows(state.level_rows(ids.clip(0)), state.catalog)
    return [row if number >= 0 else None for number, row in zip(ids, found, strict=True)]


def _own_cells(state: RunState | None, row: rows.LevelRow | None) -> list[float | str]:
    if state is None:
        return []
    metrics, columns = (row.metrics, row.columns) if row else ({}, {})
    cells = [*map(metrics.get, state.config.metrics), *map(columns.get, state.levels.column_names)]
    return [np.nan if cell is None else cell for cell in cells]


class Episodes:
    """A run's episodes. `table` has one key for each level, which groups far faster."""

    def __init__(self, log: CsvLog) -> None:
        texts = dict.fromkeys(("env_name", "distribution_mode", "task"), "category")
        self.table = table = frames.read(log, None, **texts)
        self._games, self._modes, self._tasks = (
            [*map(text_of, table[column].cat.categories)] if column in table else []
            for column in texts
        )
        games, modes = (table[column].cat.codes.to_numpy(np.int64) for column in [*texts][:2])
        table["level"] = _level_key(games, modes, table["start_level"].to_numpy(np.int64))
        if "task" in table:
            codes = table["task"].cat.codes.to_numpy(np.int64)
            table["level"] = np.where(codes >= 0, _TASK | codes, table["level"])

    def level_of(self, key: int, known: LevelSet) -> Level:
        if key & _TASK:
            task = self._tasks[key ^ _TASK]
            index = known.task_indices.get(task)
            return Task("", None, 0, task) if index is None else known[index]
        return Level(self._games[key >> 40], [None, *self._modes][key >> 32 & 255], key & 2**32 - 1)

    def pools(self, levels: LevelSet) -> np.ndarray:
        """Return each episode's pool. It is one past the last for a retired level."""
        indices = np.full(len(self.table), len(levels.pools))
        for index, pool in enumerate(levels.pools):
            indices[self.table["level"].isin(self._keys_of(pool))] = index
        return indices

    def _keys_of(self, pool: Pool) -> np.ndarray:
        if pool.tasks:
            return _TASK | np.flatnonzero(pd.Index(self._tasks).isin(t["name"] for t in pool.tasks))
        game = pd.Index(self._games).get_indexer([pool.env_name])
        mode = pd.Index(self._modes).get_indexer([pool.distribution_mode])
        return _level_key(game, mode, pool.start_levels())


def _level_key(games: np.ndarray, modes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Pack a level into one integer. A mode of -1 stands for none."""
    return (games << 8 | modes + 1) << 32 | seeds


def _add_groups(episodes: pd.DataFrame) -> None:
    """Give each episode its level's `recent_wins`, and its `group` as a place in `GROUPS`."""
    levels = episodes["level"]
    wins = episodes["success"].fillna(0).groupby(levels).cumsum()
    recent_wins = wins - wins.groupby(levels).shift(RECENT, fill_value=0)
    episodes["recent_wins"] = recent_wins
    episodes["group"] = np.where(recent_wins >= TO_MASTER, 2, np.where(wins > 0, 1, 0))


def _groups_over_time(episodes: pd.DataFrame) -> pd.DataFrame:
    """Return how many levels each group has, by pool and time bin.

    The episodes have their `group`.
    """
    before = episodes.groupby("level")["group"].shift(fill_value=-1)
    moves = pd.DataFrame(
        {
            name: (episodes["group"] == index).astype(int) - (before == index)
            for index, name in enumerate(GROUPS)
        }
    )
    keys = ["pool", "bin"]
    every = pd.MultiIndex.from_product([np.unique(episodes[key]) for key in keys], names=keys)
    totals = moves.groupby([episodes[key] for key in keys]).sum().reindex(every, fill_value=0)
    return totals.groupby("pool").cumsum()
