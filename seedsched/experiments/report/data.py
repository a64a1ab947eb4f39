"""Summarises a run folder for the report, in tables of bounded size.

Rounds are grouped into at most `TIME_BINS` time bins. In the tables, a level is one integer, its
level key, which `Episodes` packs and unpacks.
"""

from __future__ import annotations

import contextlib
import math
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

# A level key is (game * _MODE_CODES + mode + 1) * _SEEDS + seed, where the game and the mode are
# indices among those of the log. A task's key is _FIRST_TASK_KEY plus the task's index.
_SEEDS = 2**32
_MODE_CODES = 2**8
_FIRST_TASK_KEY = 2**62
_OTHER_LEVELS = -1  # the key of the heat map's last row

NEVER_SOLVED = "never solved"
BEING_LEARNED = "being learned"
MASTERED = "mastered"
GROUPS = (NEVER_SOLVED, BEING_LEARNED, MASTERED)
# A level is mastered while at least TO_MASTER of its last RECENT episodes succeeded.
RECENT = 5
TO_MASTER = 4


@dataclass
class RunCurves:
    """What the charts need of a run. All of this can be read without the training episodes."""

    name: str
    strategy: str
    config: dict[str, Any]
    path: Path
    drawable: bool  # false if building the environment needs the user's own code
    knows_environment: bool  # if false, the pools' env_name may be only a label
    levels: LevelSet
    levels_ever: int  # counts the retired levels too
    curve: pd.DataFrame  # env_steps, train_return, coverage, by time bin
    progress: pd.DataFrame
    held_out: pd.DataFrame
    resumed_at: list[int]  # environment steps


@dataclass
class RunData(RunCurves):
    """What the page needs to show a run in detail."""

    episodes: int
    judged: bool  # whether episodes say if they succeeded
    heat: pd.DataFrame  # share of episodes, by level and time
    groups: pd.DataFrame  # levels in each of `GROUPS`, by pool and time bin
    pools: pd.DataFrame  # name, levels, share of the episodes, and the groups at the end
    table: pd.DataFrame  # a row for each level that is listed, by level key
    levels_played: int
    user_columns: list[str]  # the titles of the values in each entry of `table["user_cells"]`
    scores: np.ndarray | None  # the levels' last scores; None if the strategy uses no scores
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
    record = folder.record()
    config = record["config"]
    steps = progress.set_index("iteration")["env_steps"]
    environments = map(EnvironmentSpec.from_json, record.get("environments", ()))
    needs_user_code = any(spec.make_env or spec.opaque for spec in environments)
    stride = len(progress) // TIME_BINS + 1
    # Counted from the end, to keep the last round.
    thinned = progress.dropna(subset="effective_levels").iloc[::-stride][::-1]
    return RunCurves(
        name=name,
        strategy=strategy,
        config=config,
        path=folder.path,
        drawable=not (needs_user_code or config["train"].get("make_env")),
        knows_environment=bool(record.get("environments")),
        levels=LevelSet([Pool(**pool) for pool in config["curriculum"]["levels"]]),
        levels_ever=len(folder.levels()),
        curve=thinned,
        progress=thinned,
        held_out=frames.evaluations(folder).query("name == ''"),
        resumed_at=[int(steps[iteration]) for iteration in folder.resumes() if iteration in steps],
    )


def load(path: Path, name: str, strategy: str) -> RunData:
    """Read a run folder in full, with its training episodes and its last checkpoint."""
    folder = RunFolder(path)
    state = _last_state(path)
    progress = frames.progress(folder)
    run = _curves(folder, progress, name, strategy)
    current_levels = state.levels if state else run.levels
    all_levels = state.catalog.ever if state else run.levels
    retired_count = len(state.retired()) if state else 0

    log = Episodes(folder.episodes)
    episodes = log.table
    rounds = int(episodes["round"].to_numpy().max(initial=0)) + 1
    rounds_per_bin = math.ceil(rounds / TIME_BINS)
    episodes["bin"] = episodes["round"] // rounds_per_bin
    episodes["pool"] = log.pools(current_levels)
    _add_groups(episodes)
    groups = _groups_over_time(episodes)
    played_levels = _by_level(episodes)
    run.levels_ever = max(len(played_levels), len(current_levels) + retired_count)

    curve = _by_time(episodes)
    curve["coverage"] = curve["new_levels"].cumsum() / run.levels_ever
    logged = progress["train_return"].groupby((progress["iteration"] - 1) // rounds_per_bin).last()
    from_episodes = _train_return(episodes, current_levels)
    curve["train_return"] = logged.reindex(curve.index).fillna(from_episodes)
    run.curve = curve

    heat = _heat(episodes, played_levels["episodes"].nlargest(HEAT_ROWS).index)
    heat.index = [
        "all other levels" if key == _OTHER_LEVELS else str(log.level_of(key, all_levels))
        for key in heat.index
    ]
    heat.columns = curve["env_steps"][heat.columns]

    table = _levels_to_list(played_levels)
    table["level"] = [log.level_of(key, all_levels) for key in table.index]
    level_rows = _rows_of(state, list(table["level"]))
    table["probability"] = [row.probability if row else np.nan for row in level_rows]
    table["score"] = [row.score if row and row.scored else np.nan for row in level_rows]
    table["user_cells"] = [_user_cells(state, row) for row in level_rows]

    changes = folder.steering.read()[-STEERING_ROWS:]
    return RunData(
        **vars(run),  # every field of the base class
        episodes=len(episodes),
        judged=bool(episodes["success"].notna().any()),
        heat=heat,
        groups=groups,
        pools=_by_pool(episodes, groups, current_levels),
        table=table,
        levels_played=len(played_levels),
        user_columns=[*state.config.metrics, *state.levels.column_names] if state else [],
        scores=_scores(state),
        probabilities=np.nan_to_num(state.probabilities()) if state else np.empty(0),
        warnings=_warnings(state),
        steering=[(int(row["env_steps"]), text_of(row["in_force"])) for row in changes],
        sweep_steps=folder.sweep_steps(),
    )


def _by_time(episodes: pd.DataFrame) -> pd.DataFrame:
    by_bin = episodes.assign(is_first_visit=~episodes["level"].duplicated()).groupby("bin")
    return by_bin.agg(env_steps=("env_steps", "max"), new_levels=("is_first_visit", "sum"))


def _train_return(episodes: pd.DataFrame, levels: LevelSet) -> pd.Series:
    """Return, by time bin, the mean of each level's latest returns.

    This stands in for the training return where progress.csv has none.
    """
    current = episodes[episodes["pool"] < len(levels.pools)]  # without the retired levels
    # A return's scale depends only on the pool, so the pool's first level stands for all.
    level_indices = np.array(levels.offsets)[current["pool"]]
    scaled = levels.comparable(level_indices, current["episode_return"].to_numpy())
    means = pd.Series(scaled, current.index).groupby([current["level"], current["bin"]]).mean()
    # The sum over levels is kept up to date by adding each change of a level's mean.
    previous_means = means.groupby("level").shift()
    total = (means - previous_means.fillna(0)).groupby("bin").sum().cumsum()
    levels_seen = previous_means.isna().groupby("bin").sum().cumsum()
    return total / levels_seen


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
    retired_pool = len(names)  # as `Episodes.pools` numbers it
    retired_count = episodes["level"][episodes["pool"] == retired_pool].nunique()
    if retired_count:
        pools.loc[retired_pool] = "retired levels", retired_count
    pools["share"] = episodes["pool"].value_counts(normalize=True)
    return pools.join(groups.groupby("pool").last()).fillna(0)


def _heat(episodes: pd.DataFrame, shown_keys: pd.Index) -> pd.DataFrame:
    """Return each level's share of each time bin's episodes. Levels not shown share one row."""
    row_keys = episodes["level"].where(episodes["level"].isin(shown_keys), _OTHER_LEVELS)
    counts = episodes.groupby([row_keys, "bin"]).size().unstack(fill_value=0)
    order = list(shown_keys)
    if _OTHER_LEVELS in counts.index:
        order.append(_OTHER_LEVELS)
    return (counts / counts.sum()).loc[order]


def _levels_to_list(table: pd.DataFrame) -> pd.DataFrame:
    """Return all levels if they fit; else the most played of each group, and the lowest returns."""
    table = table.sort_values("episodes", ascending=False, kind="stable")
    if len(table) <= TABLE_ROWS:
        return table
    quarter = TABLE_ROWS // 4  # for each of the three groups, and for the lowest returns
    most_played = table.groupby("group").head(quarter)
    lowest_returns = table.nsmallest(quarter, "mean_return")
    return table[table.index.isin(most_played.index) | table.index.isin(lowest_returns.index)]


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
    level_ids = state.catalog.ids(np.arange(len(state.levels)))
    scores = state.level_rows(level_ids, with_probabilities=False)["score"]
    return scores[~np.isnan(scores)]


def _warnings(state: RunState | None) -> list[str]:
    if state is None or state.stands_in:
        return []
    # A snapshot does not say how long a problem has lasted.
    findings = [
        finding
        for finding in state.findings(however_new=True)
        if finding.grace_rounds <= state.round
    ]
    return status_of(RunHost("", state, ""), 0, findings).warnings


def _rows_of(state: RunState | None, levels: list[Level]) -> list[rows.LevelRow | None]:
    """Return each level's row at the checkpoint, or None for a level that the checkpoint lacks."""
    if state is None:
        return [None] * len(levels)
    level_ids = np.array([state.catalog.ever.index_of(level) for level in levels], np.int64)
    # An unknown level's id is negative. Level 0 is read in its place, and that row is dropped.
    level_rows = rows.level_rows(state.level_rows(level_ids.clip(0)), state.catalog)
    return [
        row if level_id >= 0 else None for level_id, row in zip(level_ids, level_rows, strict=True)
    ]


def _user_cells(state: RunState | None, row: rows.LevelRow | None) -> list[float | str]:
    """Return a level's values of the user's own metrics and columns, with NaN where unknown."""
    if state is None:
        return []
    metrics = row.metrics if row else {}
    columns = row.columns if row else {}
    cells = [*map(metrics.get, state.config.metrics), *map(columns.get, state.levels.column_names)]
    return [np.nan if cell is None else cell for cell in cells]


class Episodes:
    """A run's episodes.

    The column `level` of `table` has the level keys. One integer groups far faster than the
    columns of game, mode, seed and task.
    """

    def __init__(self, log: CsvLog) -> None:
        self.table = frames.read(
            log, None, env_name="category", distribution_mode="category", task="category"
        )
        self._games = self._categories("env_name")
        self._modes = self._categories("distribution_mode")
        self._tasks = self._categories("task")
        seeds = self.table["start_level"].to_numpy(np.int64)
        keys = _level_key(self._codes("env_name"), self._codes("distribution_mode"), seeds)
        if "task" in self.table:
            tasks = self._codes("task")
            keys = np.where(tasks >= 0, _FIRST_TASK_KEY + tasks, keys)
        self.table["level"] = keys

    def _categories(self, column: str) -> list[str]:
        if column not in self.table:
            return []
        return [text_of(cell) for cell in self.table[column].cat.categories]

    def _codes(self, column: str) -> np.ndarray:
        """Return each episode's index among the column's categories, or -1 for an empty cell."""
        return self.table[column].cat.codes.to_numpy(np.int64)

    def level_of(self, key: int, known: LevelSet) -> Level:
        """Unpack a level key. A task gets its parameters from `known`, if it is there."""
        if key >= _FIRST_TASK_KEY:
            task = self._tasks[key - _FIRST_TASK_KEY]
            index = known.task_indices.get(task)
            return Task("", None, 0, task) if index is None else known[index]
        game_and_mode, seed = divmod(key, _SEEDS)
        game, mode_code = divmod(game_and_mode, _MODE_CODES)
        mode = self._modes[mode_code - 1] if mode_code else None
        return Level(self._games[game], mode, seed)

    def pools(self, levels: LevelSet) -> np.ndarray:
        """Return the index of each episode's pool. A retired level gets `len(levels.pools)`."""
        indices = np.full(len(self.table), len(levels.pools))
        for index, pool in enumerate(levels.pools):
            indices[self.table["level"].isin(self._keys_of(pool))] = index
        return indices

    def _keys_of(self, pool: Pool) -> np.ndarray:
        if pool.tasks:
            in_pool = pd.Index(self._tasks).isin([task["name"] for task in pool.tasks])
            return _FIRST_TASK_KEY + np.flatnonzero(in_pool)
        game = pd.Index(self._games).get_indexer([pool.env_name])
        mode = pd.Index(self._modes).get_indexer([pool.distribution_mode])
        return _level_key(game, mode, pool.start_levels())


def _level_key(games: np.ndarray, modes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Pack each level into one integer. A mode of -1 stands for no mode."""
    return (games * _MODE_CODES + modes + 1) * _SEEDS + seeds


def _add_groups(episodes: pd.DataFrame) -> None:
    """Give each episode its level's `recent_wins`, and its `group` as an index into `GROUPS`."""
    levels = episodes["level"]
    wins = episodes["success"].fillna(0).groupby(levels).cumsum()
    recent_wins = wins - wins.groupby(levels).shift(RECENT, fill_value=0)
    episodes["recent_wins"] = recent_wins
    episodes["group"] = np.select(
        [recent_wins >= TO_MASTER, wins > 0],
        [GROUPS.index(MASTERED), GROUPS.index(BEING_LEARNED)],
        default=GROUPS.index(NEVER_SOLVED),
    )


def _groups_over_time(episodes: pd.DataFrame) -> pd.DataFrame:
    """Return how many levels each group has, by pool and time bin. Call `_add_groups` first."""
    previous_group = episodes.groupby("level")["group"].shift(fill_value=-1)
    # For each episode and group: 1 if the level enters the group, and -1 if it leaves.
    changes = pd.DataFrame(
        {
            name: (episodes["group"] == group).astype(int) - (previous_group == group).astype(int)
            for group, name in enumerate(GROUPS)
        }
    )
    keys = ["pool", "bin"]
    grid = pd.MultiIndex.from_product([np.unique(episodes[key]) for key in keys], names=keys)
    totals = changes.groupby([episodes[key] for key in keys]).sum().reindex(grid, fill_value=0)
    return totals.groupby("pool").cumsum()
