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

_COUNT_COLUMNS = ("iteration", "env_steps", "episodes")
_RETURN_COLUMNS = (
    "mean",
    "low",
    "high",
    "train_mean",
    "gap",
    "normalized_return",
    "normalized_gap",
)
_TEXT_COLUMNS = ("split", "env_name", "distribution_mode", "task")


def read(log: CsvLog, key: int | None = None, **dtypes: str) -> pd.DataFrame:
    """Return all rows, or the rows whose first cell is `key`. The default dtype is float."""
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
    columns = (*_COUNT_COLUMNS, *_RETURN_COLUMNS)
    rows = [(name, row) for name in ["", *sorted(log.names())] for row in log.rows(name)]
    with log.means.reading():
        values = [[float(row[column] or "nan") for column in columns] for _, row in rows]
    table = pd.DataFrame(values, columns=columns, dtype=float)
    table["name"] = pd.Series([name for name, _ in rows], dtype=object)
    return table.astype(dict.fromkeys(_COUNT_COLUMNS, "int64"))


def evaluation_episodes(folder: RunFolder, last: LastEvaluation | None) -> pd.DataFrame:
    """Return the episodes of the evaluation `last`. The table is empty if that is None."""
    iteration = last.iteration if last else -1
    number = last.number if last else 0  # tells apart the evaluations of one iteration
    types = dict.fromkeys(_TEXT_COLUMNS, "object") | {"start_level": "int64"}
    table = read(folder.evaluations.episodes, iteration, **types)
    is_of_last = table["number"].fillna(0) == number
    return table[is_of_last].drop(columns=["iteration", "number"])


def by_level(episodes: pd.DataFrame) -> pd.DataFrame:
    """Summarise rows of `evaluation_episodes`, grouped by the columns before `episode_return`."""
    keys = list(episodes.columns[: episodes.columns.get_loc("episode_return")])
    seeds = episodes["start_level"].where(episodes["task"].isna(), 0)  # a task is one level
    groups = episodes.assign(start_level=seeds).groupby(keys, dropna=False, sort=False)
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
