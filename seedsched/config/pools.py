"""Turns pools as users write them, with files and ranges, into plain lists of seeds or tasks."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from seedsched.config.level_file import parse_seeds, read_levels, split_seeds
from seedsched.config.table import Game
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


def _game(pool: dict[str, Any]) -> Game:
    if "env_name" not in pool:
        raise ValueError("env_name is required")
    mode = pool.get("distribution_mode")
    return games.resolve(str(pool["env_name"]), None if mode is None else str(mode))


def _read_file(pool: dict[str, Any], folder: Path) -> None:
    path, column = _path("file", pool.pop("file"), folder), pool.pop("column", None)
    if pool.keys() & {"seeds", "start_level", "num_levels"}:
        raise ValueError("give either a file, or seeds, or start_level and num_levels")
    spelled_out = isinstance(pool.get("columns"), Mapping)
    wanted = [] if spelled_out else _names(pool.pop("columns", None))
    column = None if column is None else str(column)
    pool["seeds"], columns = read_levels(path, _game(pool), column, wanted)
    if columns:
        pool["columns"] = {name: plain.column(name, cells) for name, cells in columns.items()}


def _read_tasks(pool: dict[str, Any], folder: Path) -> None:
    exported: dict[str, list[object]] = {}
    for key in ("tasks", "held_out_tasks"):
        if f"{key}_file" in pool:
            if key in pool:
                raise ValueError(f"give either {key} or {key}_file, not both")
            path = _path(f"{key}_file", pool.pop(f"{key}_file"), folder)
            pool[key], columns = read_tasks(path, _game(pool))
            if key == "tasks":
                exported = columns
    if exported and pool.get("columns") is None:
        pool["columns"] = exported
    listed = [key for key in ("tasks", "held_out_tasks") if isinstance(pool.get(key), list | tuple)]
    if (wanted := _names(pool.get("columns"))) is None or "tasks" not in listed:
        return
    # These describe a task to the strategy, and do not go to its environment.
    tasks = list(map(plain.task, pool["tasks"]))
    known = {key for task in tasks for key in task} - {"name"} | exported.keys()
    for name in set(wanted) - known:
        raise ValueError(f"no task has {name!r}, which `columns` names; {suggest(name, known)}")
    pool["columns"] = {x: exported.get(x) or [task.get(x) for task in tasks] for x in wanted}
    moved = set(wanted) - exported.keys()
    for key in listed:
        pool[key] = [{k: v for k, v in plain.task(t).items() if k not in moved} for t in pool[key]]


def _expand(pool: dict[str, Any], folder: Path) -> dict[str, Any]:
    if "file" in pool:
        _read_file(pool, folder)
    _read_tasks(pool, folder)
    seeds = pool.get("seeds")
    if isinstance(seeds, str):
        seeds = [seeds]
    if isinstance(seeds, list) and str in set(map(type, seeds)):
        parts: list[Sequence[object]] = []
        for item in seeds:
            if isinstance(item, str):
                parts += map(parse_seeds, split_seeds(item.replace("\n", " ").strip("[]() ")))
            else:
                parts.append([item])
        if sum(map(len, parts)) > MAX_LEVELS:
            raise ValueError(f"a run holds at most {MAX_LEVELS:,} levels")
        pool["seeds"] = [seed for part in parts for seed in part]
    return pool
