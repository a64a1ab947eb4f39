"""Turns pools as users write them, with files and ranges, into plain lists of seeds or tasks."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from seedsched.config.cells import check_one_kind, typed
from seedsched.config.level_file import read_table
from seedsched.config.level_table import column_name
from seedsched.config.seeds import parse_seeds, split_seeds
from seedsched.config.task_file import read_tasks
from seedsched.core import games, plain
from seedsched.core.limits import MAX_LEVELS
from seedsched.errors import ConfigError, SeedschedWarning, suggest


def expand_pools(pools: Any, folder: Path) -> Any:
    """Pools with their files read and their written ranges spelled out."""
    if isinstance(pools, Mapping):
        pools = [pools]
    if not isinstance(pools, list | tuple):
        return pools
    expanded = []
    for number, pool in enumerate(pools):
        try:
            expanded.append(_expand(dict(pool), folder) if isinstance(pool, Mapping) else pool)
        except (ConfigError, ValueError) as error:
            raise ConfigError(f"levels[{number}]: {error}") from None
    unasked = [
        new
        for old, new in zip(pools, expanded, strict=True)
        if isinstance(new, dict) and "columns" in new and "columns" not in old
    ]
    if not plain.columns_fit([pool["columns"] for pool in unasked]):
        message = "the level files' other columns are too large to keep; name a few under `columns`"
        warnings.warn(message, SeedschedWarning, stacklevel=2)
        for pool in unasked:
            del pool["columns"]
    return expanded


def _path(key: str, file: object, folder: Path) -> Path:
    if not isinstance(file, str | os.PathLike):
        raise ValueError(f"{key} should be a path, got {file!r:.60}")
    path = folder / os.path.expanduser(file)
    if not path.exists() and "\\" in str(file):  # written on Windows
        return folder / str(file).replace("\\", "/")
    return path


def _names(columns: object) -> list[str] | None:
    """The columns that a pool asks for by name; None if it spells them out, or says nothing."""
    columns = [columns] if isinstance(columns, str) else columns
    return list(map(str, columns)) if isinstance(columns, list | tuple) else None


def _read_file(pool: dict[str, Any], folder: Path) -> None:
    path, column = _path("file", pool.pop("file"), folder), pool.pop("column", None)
    if pool.keys() & {"seeds", "start_level", "num_levels"}:
        raise ValueError("give either a file, or seeds, or start_level and num_levels")
    if "env_name" not in pool:
        raise ValueError("env_name is required")
    mode = pool.get("distribution_mode")
    game = games.resolve(str(pool["env_name"]), None if mode is None else str(mode))
    pool["seeds"], rows, delimiter = read_table(path, game, None if column is None else str(column))
    if isinstance(pool.get("columns"), Mapping):
        return
    wanted, present = _names(pool.pop("columns", None)), dict.fromkeys(k for r in rows for k in r)
    for name in present if wanted is None else map(column_name, wanted):
        if name not in present:
            raise ValueError(f"{path} has no column {name!r}; {suggest(name, present)}")
        cells = [row.get(name, "") for row in rows]
        try:
            values = plain.column(plain.name("a column", name), typed(name, cells, delimiter))
            if wanted is not None:
                check_one_kind(name, values)
        except ValueError as error:
            if wanted is not None:
                raise ValueError(f"{path}: {error}") from None
            continue  # nobody asked for it, and the levels are still of use
        if any(value is not None for value in values) or wanted is not None:
            pool.setdefault("columns", {})[name] = values


def _read_tasks(pool: dict[str, Any], folder: Path) -> None:
    for key in ("tasks", "held_out_tasks"):
        if f"{key}_file" in pool:
            if key in pool:
                raise ValueError(f"give either {key} or {key}_file, not both")
            pool[key] = read_tasks(_path(f"{key}_file", pool.pop(f"{key}_file"), folder))
    listed = [key for key in ("tasks", "held_out_tasks") if isinstance(pool.get(key), list | tuple)]
    if (wanted := _names(pool.get("columns"))) is None or "tasks" not in listed:
        return
    # These describe a task to the strategy, and do not go to its environment.
    tasks = list(map(plain.task, pool["tasks"]))
    known = {key for task in tasks for key in task} - {"name"}
    for name in set(wanted) - known:
        raise ValueError(f"no task has {name!r}, which `columns` names; {suggest(name, known)}")
    pool["columns"] = {name: [task.get(name) for task in tasks] for name in wanted}
    for key in listed:
        pool[key] = [{k: v for k, v in plain.task(t).items() if k not in wanted} for t in pool[key]]


def _expand(pool: dict[str, Any], folder: Path) -> dict[str, Any]:
    if "file" in pool:
        _read_file(pool, folder)
    _read_tasks(pool, folder)
    seeds = pool.get("seeds")
    if isinstance(seeds, str):
        seeds = [seeds]
    if isinstance(seeds, list) and str in set(map(type, seeds)):
        items = [item for s in seeds for item in (split_seeds(s) if isinstance(s, str) else [s])]
        parts = [parse_seeds(item) if isinstance(item, str) else [item] for item in items]
        if sum(map(len, parts)) > MAX_LEVELS:
            raise ValueError(f"a run holds at most {MAX_LEVELS:,} levels")
        pool["seeds"] = [seed for part in parts for seed in part]
    return pool
