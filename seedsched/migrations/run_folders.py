"""Upgrades run folders: in memory for reading, and on disk before rows are added.

Versions:
    2 adds pools.csv, steering.csv, sweeps.csv, and the columns of tasks and metrics. It applies
      RLlib's obsolete keys, which version 1 ignored.
    5 spells out every option of the config. It adds pictures.npz, evaluation_episodes.csv,
      run_status.json, the column `train_return`, and those of evaluations.csv from `normalized` on.
      Before version 5, an evaluation could be of training levels, average several games' raw
      returns, or be in result.json alone.
    6 lets the description of an environment list its wrappers. It adds `id` and `settings` to
      run.json, and the columns from `look_alikes` on to the evaluations' tables.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from seedsched import files
from seedsched.core import held_out
from seedsched.core.levels import Level, LevelSet, Pool, level_from
from seedsched.errors import ConfigError
from seedsched.migrations import refuse_unreleased
from seedsched.migrations.rllib_keys import renamed
from seedsched.migrations.snapshots import origin_without_columns, upgrade_curriculum

Record = dict[str, Any]
Row = dict[str, str]
TRAINED_ON = "training levels"  # in the column `listed`, for a row that is not held out
_REWRITTEN_TABLES = ("evaluations.csv", "evaluation_episodes.csv", "pools.csv", "progress.csv")


def upgrade_record(record: Record) -> Record:
    """Upgrade run.json. Its `version` stays, because that is also the version of the tables."""
    version = record["version"]
    config = record["config"]
    refuse_unreleased("the run folder", version, (3, 4))
    # The RLlib defaults that the run trained with, and that a new run no longer gets. A folder that
    # was upgraded on disk to version 5 has recorded them.
    old_defaults = record.pop("kept_defaults", {})
    if version < 5:
        config["curriculum"] = upgrade_curriculum(config["curriculum"])
        record = {"place": None} | record
        if config["train"].get("algorithm", "").lower() == "ppo":
            old_defaults = {"vf_clip_param": 10.0}
    if version < 6 and "config" in config["train"]:
        were_applied = record.pop("applies_retired_keys", version > 1)
        config["train"]["config"] = old_defaults | renamed(config["train"]["config"], were_applied)
    if version < 2:
        record["origin"] = origin_without_columns(config["curriculum"])
    return record


def keep_original_tables(folder: Path, version: int) -> None:
    """Copy the tables that an upgrade on disk rewrites, to names that end in their version."""
    for name in _REWRITTEN_TABLES:
        table = folder / name
        original = folder / f"{name}.v{version}"
        if table.exists() and not original.exists():
            files.write_atomically(original, table.read_bytes())


def upgrade_evaluations(rows: list[Row], record: Record, columns: Sequence[str]) -> list[Row]:
    """Upgrade the rows of evaluations.csv. What was not stored is blank."""
    return [dict.fromkeys(columns, "") | row for row in _as_version_5(rows, record)]


def _as_version_5(rows: list[Row], record: Record) -> list[Row]:
    if "listed" in rows[0]:  # the column came with version 5
        return rows
    pools, is_held_out = _evaluated_pools(record)
    added = {"normalized": "0", "listed": "" if is_held_out else TRAINED_ON}
    if pools.return_bounds is None:
        return [row | added for row in rows]
    # The run mixes games, so its normalised return replaces the mean of its raw returns.
    added |= {"normalized": "1", "low": "", "high": ""}
    return [row | added | {"mean": row["normalized_return"] or "nan"} for row in rows]


class LooseResult(NamedTuple):
    """An evaluation that is in result.json, and in no table."""

    env_steps: int
    episodes: list[tuple[Level, float, int, bool | None]]  # level, return, length and success
    pools: LevelSet


def loose_result(folder: Path, record: Record) -> LooseResult | None:
    """Return the evaluation of a result.json, if it is of held-out levels."""
    path = folder / "result.json"
    if record["version"] > 2 or not path.exists():
        return None
    pools, is_held_out = _evaluated_pools(record)
    if not is_held_out:
        return None
    saved = json.loads(path.read_text())
    levels = map(level_from, saved["levels"])
    episodes = zip(levels, saved["returns"], saved["lengths"], saved["successes"], strict=True)
    return LooseResult(saved["env_steps"], list(episodes), pools)


def _evaluated_pools(record: Record) -> tuple[LevelSet, bool]:
    """Return the pools of the config's evaluation, and whether its levels are held out."""
    config = record["config"]
    training = LevelSet([Pool(**pool) for pool in config["curriculum"]["levels"]])
    evaluation = config["train"].get("evaluation") or {}
    listed = LevelSet([Pool(**pool) for pool in evaluation.get("levels") or ()])
    pools = LevelSet([*listed.pools, *training.pools])
    try:
        held_out.check(training, training, listed or None)
    except ConfigError:
        return pools, False
    return pools, True
