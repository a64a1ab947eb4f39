"""Reads a run folder into tables of bounded size."""

from __future__ import annotations

import contextlib
import csv
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from seedsched.config.named_function import NamedFunction
from seedsched.core import loading
from seedsched.core.levels import Level, LevelSet, Pool, Task
from seedsched.core.state import RunState
from seedsched.errors import SnapshotError
from seedsched.experiments import checkpoints
from seedsched.experiments.report import folders
from seedsched.experiments.run_folder import RunFolder
from seedsched.experiments.tables import CsvLog, text_of
from seedsched.run import rows

TIME_BINS = 200
HEAT_ROWS = 200
TABLE_ROWS = 300
STEERING_ROWS = 20
_TASK = 1 << 62  # set in the key of a level that is a task


@dataclass
class RunData:
    name: str
    config: dict[str, Any]
    make_env: NamedFunction | None
    levels: LevelSet
    episodes: int
    curve: pd.DataFrame  # env_steps, mean_return, coverage
    held_out: pd.DataFrame
    resumed_at: list[int]  # environment steps
    heat: pd.DataFrame  # share of episodes, by level and time
    table: pd.DataFrame
    levels_played: int
    levels_ever: int  # with those that are retired
    own_columns: list[str]  # the user's: each entry of `table["own"]` has a value for each
    steering: list[tuple[int, str]]  # the last changes, by environment steps
    sweep_steps: int

    @property
    def strategy(self) -> str:
        """The strategy's name, with the options that a user would have to give."""
        words = folders.strategy_words(self.config["curriculum"]["strategy"])
        return " ".join(words) + folders.STEERED * bool(self.steering)

    @property
    def games(self) -> str:
        return folders.levels_label(self.levels)


def _read(log: CsvLog, **dtypes: Any) -> pd.DataFrame:
    try:
        data = log.path.read_bytes()
        whole = io.BytesIO(data[: data.rfind(b"\n") + 1])  # a live run may be in mid-line
        types = dict.fromkeys(log.columns, "float64") | dtypes
        header = next(csv.reader([data.partition(b"\n")[0].decode()]), [])
        used = [*log.columns, *(dtypes.keys() & set(header) - set(log.columns))]
        return pd.read_csv(whole, dtype=types, usecols=used, keep_default_na=False, na_values=[""])
    except (OSError, ValueError) as error:
        raise SnapshotError(f"cannot read {log.path}: {error}") from None


def load(path: Path, name: str) -> RunData:
    folder = RunFolder(path)
    record = folder.record()
    config = record["config"]
    make_env = config["train"].get("make_env")
    levels = LevelSet([Pool(**pool) for pool in config["curriculum"]["levels"]])
    state = _last_state(path)
    ever = state.catalog.ever if state else levels
    texts = dict.fromkeys(("env_name", "distribution_mode", "task"), "category")
    episodes = _read(folder.episodes, **texts)
    # One integer for each level groups far faster than three columns.
    names, modes = episodes["env_name"].cat, episodes["distribution_mode"].cat
    keys = (names.codes.to_numpy(np.int64) << 8 | modes.codes.to_numpy(np.int64) + 1) << 32
    episodes["level"] = keys | episodes["start_level"].to_numpy(np.int64)
    if "task" in episodes:
        codes = episodes["task"].cat.codes.to_numpy(np.int64)
        episodes["level"] = np.where(codes >= 0, _TASK | codes, episodes["level"])

    def level_of(key: int) -> Level:
        if key & _TASK:
            task = text_of(episodes["task"].cat.categories[key ^ _TASK])
            known = ever.task_indices.get(task)
            return Task("", None, 0, task) if known is None else ever[known]
        mode = [None, *modes.categories][key >> 32 & 255]
        return Level(names.categories[key >> 40].removeprefix("'"), mode, key & 2**32 - 1)

    rounds = episodes["round"].to_numpy()
    width = max(1, -(-int(rounds.max(initial=0) + 1) // TIME_BINS))
    episodes["bin"] = rounds // width
    episodes["first"] = ~episodes["level"].duplicated()
    curve = episodes.groupby("bin").agg(
        env_steps=("env_steps", "max"), mean_return=("episode_return", "mean"), new=("first", "sum")
    )
    size = len(state.levels) + len(state.retired()) if state else len(levels)
    size = max(size, int(curve["new"].sum()))
    curve["coverage"] = curve["new"].cumsum() / size

    table = episodes.groupby("level").agg(
        episodes=("round", "size"),
        mean_return=("episode_return", "mean"),
        last_return=("episode_return", "last"),
        success=("success", "mean"),
        length=("length", "mean"),
        score=("score", "last"),
    )
    heat = _heat(episodes, table["episodes"].nlargest(HEAT_ROWS).index)
    heat.index = [str(level_of(key)) if key >= 0 else "all other levels" for key in heat.index]
    heat.columns = curve["env_steps"][heat.columns]
    played, table = len(table), _most_telling(table)
    table["level"] = [level_of(key) for key in table.index]
    known = _rows_of(state, list(table["level"]))
    table["probability"] = [row.probability if row else np.nan for row in known]
    own = [*state.config.metrics, *state.levels.column_names] if state else []
    table["own"] = [_own_cells(state, row) for row in known]

    steps = _read(folder.progress).set_index("iteration")["env_steps"]
    resumed = [int(steps[iteration]) for iteration in folder.resumes() if iteration in steps]
    changes = folder.steering.read()
    return RunData(
        name,
        config,
        NamedFunction(make_env, record.get("config_folder")) if make_env else None,
        levels,
        len(episodes),
        curve,
        _read(folder.evaluations),
        resumed,
        heat,
        table,
        played,
        size,
        own,
        [(int(r["env_steps"]), text_of(r["in_force"])) for r in changes[-STEERING_ROWS:]],
        folder.sweep_steps(),
    )


def _heat(episodes: pd.DataFrame, shown: Any) -> pd.DataFrame:
    rows = episodes["level"].where(episodes["level"].isin(shown), -1)
    counts = episodes.groupby([rows, "bin"]).size().unstack(fill_value=0)
    order = [*shown, *([-1] if -1 in counts.index else [])]
    return (counts / counts.sum()).loc[order]


def _most_telling(table: pd.DataFrame) -> pd.DataFrame:
    """All levels if they fit; else the most played, the lowest returns and the highest scores."""
    if len(table) > TABLE_ROWS:
        third = TABLE_ROWS // 3
        picks = (
            table.nlargest(third, "episodes"),
            table.nsmallest(third, "mean_return"),
            table.nlargest(third, "score"),
        )
        table = table.loc[np.unique(np.concatenate([pick.index for pick in picks]))]
    return table.sort_values("episodes", ascending=False, kind="stable")


def _last_state(folder: Path) -> RunState | None:
    """The run at its last checkpoint, if it has one."""
    with contextlib.suppress(SnapshotError, OSError, ValueError):
        return loading.load_to_read(checkpoints.snapshot_in(folder).read_bytes())
    return None


def _rows_of(state: RunState | None, levels: list[Level]) -> list[rows.LevelRow | None]:
    if state is None:
        return [None] * len(levels)
    numbers = np.array([state.catalog.ever.index_of(level) for level in levels], np.int64)
    found = rows.level_rows(state.level_rows(numbers.clip(0)), rows.Naming.of(state.catalog))
    return [row if number >= 0 else None for number, row in zip(numbers, found, strict=True)]


def _own_cells(state: RunState | None, row: rows.LevelRow | None) -> list[float | str]:
    if state is None:
        return []
    metrics, columns = (row.metrics, row.columns) if row else ({}, {})
    cells = [*map(metrics.get, state.config.metrics), *map(columns.get, state.levels.column_names)]
    return [np.nan if cell is None else cell for cell in cells]
