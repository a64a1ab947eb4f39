"""Which levels count as held out: only those that have never been in a run's pools."""

from __future__ import annotations

import json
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
    kinds = list(dict.fromkeys((pool.game, bool(pool.tasks)) for pool in training.pools))
    each = -(-count // len(kinds))
    lists = [
        _tasks(training, game[0], each) if named else _seeds(ever, game, each)
        for game, named in kinds
    ]
    return [level for turn in zip(*lists, strict=True) for level in turn][:count]


def _seeds(ever: LevelSet, game: tuple[str, str | None], count: int) -> list[Level]:
    """Return seeds that are in no pool of the game, in any mode."""
    used = np.concatenate([pool.start_levels() for pool in ever.pools if pool.env_name == game[0]])
    used = used[used >= HELD_OUT_START]
    candidates = np.arange(HELD_OUT_START, HELD_OUT_START + count + len(used))
    return [Level(*game, seed) for seed in candidates[~np.isin(candidates, used)][:count].tolist()]


def _tasks(training: LevelSet, env_name: str, count: int) -> list[Level]:
    tasks = [task for task in training.held_out_tasks() if task.env_name == env_name]
    return [tasks[i % len(tasks)].seeded(HELD_OUT_START + i) for i in range(count)]


def trained_on(levels: Iterable[Level], ever: LevelSet) -> list[Level]:
    """Return those of `levels` that are in `ever`, each once."""
    return [level for level in dict.fromkeys(levels) if ever.index_of(level) >= 0]


def check(training: LevelSet, ever: LevelSet, listed: LevelSet | None) -> None:
    """Raise `ConfigError` unless the `listed` levels, or else the default ones, are held out."""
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
    trained = {_build_of(task): task for task in ever.tasks() if task.params}
    for task in training.held_out_tasks() if listed is None else listed.tasks():
        if twin := trained.get(_build_of(task)):
            raise ConfigError(
                f"task {task.name!r} has the very parameters of the training task {twin.name!r}, "
                "so it is not held out. Give it a parameter that differs, or leave it out"
            )


def _build_of(task: Level) -> tuple[str, str]:
    return task.env_name, json.dumps(dict(task.params), sort_keys=True)
