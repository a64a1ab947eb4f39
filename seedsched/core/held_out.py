"""Which levels count as held out: only levels that have never been in a run's pools."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable

import numpy as np

from seedsched.core.levels import HELD_OUT_START, Level, LevelSet
from seedsched.errors import ConfigError


def default_levels(training: LevelSet, ever: LevelSet, count: int) -> list[Level]:
    """Return `count` held-out levels. The games and modes of `training` take turns.

    `ever` has all the levels that the run has had. An environment with tasks gives its held-out
    tasks in turn, with seeds that training never uses.
    """
    check(training, ever, None)
    sources = list(dict.fromkeys((pool.game, bool(pool.tasks)) for pool in training.pools))
    per_source = math.ceil(count / len(sources))
    by_source = []
    for (env_name, mode), has_tasks in sources:
        if has_tasks:
            by_source.append(_held_out_tasks(training, env_name, per_source))
        else:
            by_source.append(_held_out_seeds(ever, env_name, mode, per_source))
    interleaved = [level for turn in zip(*by_source, strict=True) for level in turn]
    return interleaved[:count]


def _held_out_seeds(ever: LevelSet, env_name: str, mode: str | None, count: int) -> list[Level]:
    """Return levels whose seeds are in no pool of the game, in any mode."""
    used = np.concatenate([pool.start_levels() for pool in ever.pools if pool.env_name == env_name])
    used = used[used >= HELD_OUT_START]
    candidates = np.arange(HELD_OUT_START, HELD_OUT_START + count + len(used))
    unused = candidates[~np.isin(candidates, used)]
    return [Level(env_name, mode, seed) for seed in unused[:count].tolist()]


def _held_out_tasks(training: LevelSet, env_name: str, count: int) -> list[Level]:
    tasks = [task for task in training.held_out_tasks() if task.env_name == env_name]
    return [tasks[i % len(tasks)].seeded(HELD_OUT_START + i) for i in range(count)]


def trained_on(levels: Iterable[Level], ever: LevelSet) -> list[Level]:
    """Return the `levels` that are also in `ever`, without repeats."""
    return [level for level in dict.fromkeys(levels) if ever.index_of(level) >= 0]


def check(training: LevelSet, ever: LevelSet, listed: LevelSet | None) -> None:
    """Raise `ConfigError` unless the `listed` levels, or else the default levels, are held out."""
    if listed is None:
        covered = {pool.env_name for pool in training.pools if pool.held_out_tasks}
        for pool in training.pools:
            if pool.tasks and pool.env_name not in covered:
                raise ConfigError(
                    f"{pool.env_name} has no held_out_tasks, so there is nothing held out to "
                    "evaluate on. List some beside its tasks. To measure the training tasks, "
                    "evaluate on the levels `train`"
                )
    shared = trained_on(training.held_out_tasks() if listed is None else listed, ever)
    if shared:
        raise ConfigError(
            f"{len(shared):,} evaluation level(s), such as {shared[0]}, are or were training "
            "levels, so they are not held out. List others, for example with a start_level past "
            "the training levels; or list none, and get held-out seeds"
        )
    training_tasks = {_parameter_key(task): task for task in ever.tasks() if task.params}
    evaluation_tasks = training.held_out_tasks() if listed is None else listed.tasks()
    for task in evaluation_tasks:
        same = training_tasks.get(_parameter_key(task))
        if same is not None:
            raise ConfigError(
                f"task {task.name!r} has the very parameters of the training task {same.name!r}, "
                "so it is not held out. Give it a parameter that differs, or leave it out"
            )


def _parameter_key(task: Level) -> tuple[str, str]:
    """Return a key that is equal for tasks that build the same environment."""
    return task.env_name, json.dumps(dict(task.params), sort_keys=True)
