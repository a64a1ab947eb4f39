"""Turns pools as users write them, with files and ranges, into plain lists of seeds."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from seedsched.config.level_file import read_levels
from seedsched.config.seeds import parse_seeds, split_seeds
from seedsched.core import games
from seedsched.core.limits import MAX_LEVELS
from seedsched.errors import ConfigError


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
    return expanded


def _expand(pool: dict[str, Any], folder: Path) -> dict[str, Any]:
    if "file" in pool:
        file, column = pool.pop("file"), pool.pop("column", None)
        if not isinstance(file, str | os.PathLike):
            raise ValueError(f"file should be a path, got {file!r:.60}")
        if pool.keys() & {"seeds", "start_level", "num_levels"}:
            raise ValueError("give either a file, or seeds, or start_level and num_levels")
        if "env_name" not in pool:
            raise ValueError("env_name is required")
        mode = pool.get("distribution_mode")
        game = games.resolve(str(pool["env_name"]), None if mode is None else str(mode))
        path = folder / os.path.expanduser(file)
        if not path.exists() and "\\" in str(file):  # written on Windows
            path = folder / str(file).replace("\\", "/")
        pool["seeds"] = read_levels(path, game, None if column is None else str(column))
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
