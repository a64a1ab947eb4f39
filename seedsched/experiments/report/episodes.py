"""Reads a run folder's logs as tables, with one integer for each level."""

from __future__ import annotations

import csv
import io

import numpy as np
import pandas as pd

from seedsched.core.levels import Level, LevelSet, Pool, Task
from seedsched.errors import SnapshotError
from seedsched.experiments.tables import CsvLog, text_of

_TASK = 1 << 62  # set in the key of a level that is a task


def read(log: CsvLog, **dtypes: str) -> pd.DataFrame:
    try:
        data = log.path.read_bytes()
        whole = io.BytesIO(data[: data.rfind(b"\n") + 1])  # a live run may be in mid-line
        types = dict.fromkeys(log.columns, "float64") | dtypes
        header = next(csv.reader([data.partition(b"\n")[0].decode()]), [])
        optional = ("train_return", *dtypes.keys() - set(log.columns))
        used = [name for name in types if name in header or name not in optional]
        table = pd.read_csv(whole, dtype=types, usecols=used, keep_default_na=False, na_values=[""])
        return table.assign(**{name: np.nan for name in log.columns if name not in table})
    except (OSError, ValueError) as error:
        raise SnapshotError(f"cannot read {log.path}: {error}") from None


class Episodes:
    """`table` has a key in its column `level`, which groups far faster than three columns."""

    def __init__(self, log: CsvLog) -> None:
        texts = dict.fromkeys(("env_name", "distribution_mode", "task"), "category")
        self.table = table = read(log, **texts)
        self._games, self._modes, self._tasks = (
            [*map(text_of, table[column].cat.categories)] if column in table else []
            for column in texts
        )
        games, modes = (table[column].cat.codes.to_numpy(np.int64) for column in [*texts][:2])
        table["level"] = _key(games, modes, table["start_level"].to_numpy(np.int64))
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
        """For each episode, its pool's place. It is one past the last for a retired level."""
        places = np.full(len(self.table), len(levels.pools))
        for place, pool in enumerate(levels.pools):
            places[self.table["level"].isin(self._keys_of(pool))] = place
        return places

    def _keys_of(self, pool: Pool) -> np.ndarray:
        if pool.tasks:
            return _TASK | np.flatnonzero(pd.Index(self._tasks).isin(t["name"] for t in pool.tasks))
        game = pd.Index(self._games).get_indexer([pool.env_name])
        mode = pd.Index(self._modes).get_indexer([pool.distribution_mode])
        return _key(game, mode, pool.start_levels())


def _key(games: np.ndarray, modes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """A mode of -1 stands for none."""
    return (games << 8 | modes + 1) << 32 | seeds
