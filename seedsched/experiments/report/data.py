"""Reads a run folder into tables of bounded size."""

from __future__ import annotations

import contextlib
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from seedsched.config.named_function import NamedFunction
from seedsched.core import loading
from seedsched.core.levels import Level, LevelSet, Pool
from seedsched.errors import SnapshotError
from seedsched.experiments import checkpoints
from seedsched.experiments.report import folders
from seedsched.experiments.run_folder import RunFolder
from seedsched.experiments.tables import CsvLog

TIME_BINS = 200
HEAT_ROWS = 200
TABLE_ROWS = 300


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

    @property
    def strategy(self) -> str:
        """The strategy's name, with the options that a user would have to give."""
        return " ".join(folders.strategy_words(self.config["curriculum"]["strategy"]))

    @property
    def games(self) -> str:
        return folders.levels_label(self.levels)


def _read(log: CsvLog, **dtypes: Any) -> pd.DataFrame:
    try:
        data = log.path.read_bytes()
        whole = io.BytesIO(data[: data.rfind(b"\n") + 1])  # a live run may be in mid-line
        types = dict.fromkeys(log.columns, "float64") | dtypes
        return pd.read_csv(
            whole, dtype=types, usecols=log.columns, keep_default_na=False, na_values=[""]
        )
    except (OSError, ValueError) as error:
        raise SnapshotError(f"cannot read {log.path}: {error}") from None


def load(path: Path, name: str) -> RunData:
    folder = RunFolder(path)
    record = folder.record()
    config = record["config"]
    make_env = config["train"].get("make_env")
    levels = LevelSet([Pool(**pool) for pool in config["curriculum"]["levels"]])
    episodes = _read(folder.episodes, env_name="category", distribution_mode="category")
    # One integer for each level groups far faster than three columns.
    names, modes = episodes["env_name"].cat, episodes["distribution_mode"].cat
    keys = (names.codes.to_numpy(np.int64) << 8 | modes.codes.to_numpy(np.int64) + 1) << 32
    episodes["level"] = keys | episodes["start_level"].to_numpy(np.int64)

    def level_of(key: int) -> Level:
        mode = [None, *modes.categories][key >> 32 & 255]
        return Level(names.categories[key >> 40].removeprefix("'"), mode, key & 2**32 - 1)

    rounds = episodes["round"].to_numpy()
    width = max(1, -(-int(rounds.max(initial=0) + 1) // TIME_BINS))
    episodes["bin"] = rounds // width
    episodes["first"] = ~episodes["level"].duplicated()
    curve = episodes.groupby("bin").agg(
        env_steps=("env_steps", "max"), mean_return=("episode_return", "mean"), new=("first", "sum")
    )
    curve["coverage"] = curve["new"].cumsum() / len(levels)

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
    table["probability"] = _probabilities(path, list(table["level"]))

    steps = _read(folder.progress).set_index("iteration")["env_steps"]
    resumed = [int(steps[iteration]) for iteration in folder.resumes() if iteration in steps]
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


def _probabilities(folder: Path, wanted: list[Level]) -> list[float]:
    """At the last checkpoint; NaN if there is none, or if its strategy is not installed here."""
    found: dict[Level, float] = {}
    with contextlib.suppress(SnapshotError, OSError, ValueError):
        state = loading.load(checkpoints.snapshot_in(folder).read_bytes()).state
        indices = np.flatnonzero(
            np.isin(state.levels.start_levels(), [level.start_level for level in wanted])
        )
        found = {state.levels[i]: state.probabilities()[i] for i in indices.tolist()}
    return [found.get(level, np.nan) for level in wanted]
