"""A run folder's tables as DataFrames."""

from __future__ import annotations

import csv
import io

import numpy as np
import pandas as pd

from seedsched.errors import SnapshotError
from seedsched.logs.csv_log import CsvLog, text_of
from seedsched.logs.evaluation_log import LastEvaluation
from seedsched.logs.run_folder import RunFolder

_OF_EVALUATIONS = (
    *("iteration", "env_steps", "episodes", "mean", "low", "high"),
    *("train_mean", "gap", "normalized_return", "normalized_gap"),
)
_TEXTS = ("split", "env_name", "distribution_mode", "task")


def read(log: CsvLog, key: int | None = None, **dtypes: str) -> pd.DataFrame:
    """Return all rows, or those that start with `key`. Columns without a dtype are floats."""
    try:
        data = log.content(key)
        if key is not None and not data:  # an earlier release's folder has no such table
            data = ",".join(log.columns).encode()
        header = next(csv.reader([data.partition(b"\n")[0].decode()]))
        types = dict.fromkeys(log.columns, "float64") | dtypes
        optional = ("train_return", "number", *dtypes.keys() - set(log.columns))
        used = [name for name in types if name in header or name not in optional]
        table = pd.read_csv(
            io.BytesIO(data), dtype=types, usecols=used, keep_default_na=False, na_values=[""]
        )
        return table.assign(**{name: np.nan for name in log.columns if name not in table})
    except (OSError, ValueError) as error:
        raise SnapshotError(f"cannot read {log.path}: {error}") from None


def progress(folder: RunFolder) -> pd.DataFrame:
    return read(folder.progress, iteration="int64", env_steps="int64")


def evaluations(folder: RunFolder) -> pd.DataFrame:
    log = folder.evaluations
    rows = [(name, row) for name in ["", *sorted(log.names())] for row in log.rows(name)]
    with log.means.reading():
        numbers = [[float(row[key] or "nan") for key in _OF_EVALUATIONS] for _, row in rows]
    table = pd.DataFrame(numbers, columns=_OF_EVALUATIONS, dtype=float)
    table["name"] = pd.Series([name for name, _ in rows], dtype=object)
    return table.astype(dict.fromkeys(_OF_EVALUATIONS[:3], "int64"))


def evaluation_episodes(folder: RunFolder, last: LastEvaluation | None) -> pd.DataFrame:
    types = dict.fromkeys(_TEXTS, "object") | {"start_level": "int64"}
    table = read(folder.evaluations.episodes, last.iteration if last else -1, **types)
    own = table["number"].fillna(0) == (last.number if last else 0)
    return table[own].drop(columns=["iteration", "number"])


def by_level(episodes: pd.DataFrame) -> pd.DataFrame:
    """Sum up the rows of `evaluation_episodes`, after any columns that label them."""
    keys = [*episodes.columns[: episodes.columns.get_loc("episode_return")]]
    one_seed = episodes["start_level"].where(episodes["task"].isna(), 0)  # a task is one level
    groups = episodes.assign(start_level=one_seed).groupby(keys, dropna=False, sort=False)
    levels = groups.agg(
        episodes=("episode_return", "size"),
        mean_return=("episode_return", "mean"),
        mean_length=("length", "mean"),
        success_rate=("success", "mean"),
    ).reset_index()
    for column in ("env_name", "task"):
        texts = {cell: text_of(cell) for cell in levels[column].dropna().unique()}
        levels[column] = levels[column].map(texts)
    return levels
