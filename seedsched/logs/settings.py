"""A run's settings: what its result depends on, apart from its curriculum and its length."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from seedsched.config.config import BOOKKEEPING
from seedsched.core.hashing import fingerprint
from seedsched.core.levels import Level, LevelSet, Pool
from seedsched.repro import fingerprints

_FROM_THE_START = {"iteration": 0, "env_steps": 0}


def settings_history(folder: Path, record: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the `values` of the settings, with the `iteration` and `env_steps` they apply from."""
    if "settings" in record:
        return record["settings"]
    if record.get("own_script"):
        return [_FROM_THE_START | {"values": fingerprints.config_in(folder).get("settings", {})}]
    return [_FROM_THE_START | {"values": settings_of_job(record)}]


def settings_of_job(record: Mapping[str, Any]) -> dict[str, object]:
    """Return the settings of a run of `seedsched train`, given its run.json."""
    train = record["config"]["train"]
    evaluation = train["evaluation"] or {}
    listed = [Pool(**pool) for pool in evaluation.get("levels") or ()]
    left_out = (*BOOKKEEPING, "threads", "sweep", "config")
    return {
        **{key: value for key, value in train.items() if key not in left_out},
        **{key: value for key, value in train["config"].items() if key != "env_config"},
        "evaluation.greedy": evaluation.get("greedy", False),
        "evaluation.levels": levels_fingerprint(LevelSet(listed)) if listed else "held out",
        "from": record.get("started_from"),
    }


def levels_fingerprint(levels: LevelSet) -> str:
    """Return a hash that is the same for the same levels, however the pools list them."""
    seeds = {}
    for game in levels.games:
        seeds_by_pool = [pool.start_levels() for pool in levels.pools if pool.game == game]
        seeds[str(game)] = np.sort(np.concatenate(seeds_by_pool))
    return fingerprint(seeds, [_sorted_json(levels.tasks()), _sorted_json(levels.held_out_tasks())])


def _sorted_json(tasks: Iterable[Level]) -> list[str]:
    return sorted(json.dumps([task.name, task.params], sort_keys=True) for task in tasks)
