"""Gives each level an id that it keeps for the life of the run, whatever `reconfigure` does.

A level's *index* is its position in the current config, which strategies and users see. Its *id* is
its position among all the levels that the run has ever had, which reports and statistics use. The
two are equal until levels are retired or reordered. The proto calls an id the level's number.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from seedsched.core import limits
from seedsched.core.hashing import derive_seed
from seedsched.core.levels import HELD_OUT_START, Level, LevelSet, Pool, Task, check_tasks
from seedsched.errors import ConfigError, InvalidArgumentError, LimitError

# Limits on the pools that list all the levels that a run has ever had.
_MOST_POOLS_EVER = 16 * limits.MAX_POOLS
_MOST_JOINED_LEVELS = limits.MAX_POOLS**2  # in a pool that was joined from several


class Catalog:
    """Translates between a run's level ids, level indices and levels. A catalog never changes.

    `current` has the levels of the config, by index. `ever` has all that the run has had, by id.
    `pools` gives the pools of `ever`, and is empty while ids and indices are equal.
    """

    def __init__(
        self,
        current: LevelSet,
        seed: int,
        metrics: Sequence[str] = (),
        generation: int = 0,
        origin: str = "",
        pools: Sequence[Pool] = (),
    ) -> None:
        self.current = current
        self.seed = seed
        self.metrics = tuple(metrics)
        self.generation = generation  # the number of times that the run was reconfigured
        self.origin = origin  # `origin_of` the run's first config; empty until it is reconfigured
        self.ever = LevelSet(pools) if pools else current
        self.renumbered = bool(pools)  # whether ids and indices differ
        if self.renumbered:
            self._ids = self.ever.find(current)
            if self._ids.min() < 0:
                raise ValueError("a level of the config is not in the catalog")
            self._indices = np.full(len(self.ever), -1)
            self._indices[self._ids] = np.arange(len(current))

    def ids(self, indices: np.ndarray) -> np.ndarray:
        """Map indices in the config to level ids."""
        return self._ids[indices] if self.renumbered else indices

    def indices(self, ids: np.ndarray) -> np.ndarray:
        """Map level ids to indices in the config. A retired level gives -1."""
        return self._indices[ids] if self.renumbered else ids

    def retired(self) -> np.ndarray:
        """Return the ids of the levels that have left the pools."""
        return np.flatnonzero(self._indices < 0) if self.renumbered else np.empty(0, np.int64)

    def checked_indices(self, ids: np.ndarray) -> np.ndarray:
        """Map level ids to indices, and raise unless all these levels are in the pools now."""
        if ((ids < 0) | (ids >= len(self.ever))).any():
            raise InvalidArgumentError("a level is not in this run")
        indices = self.indices(ids)
        if (indices < 0).any():
            level = self.ever[int(ids[indices.argmin()])]
            raise InvalidArgumentError(f"{level} is retired, so it is outside the run's pools")
        return indices

    def reset_seed(self, ticket: int) -> int:
        """Return the reset seed of an episode on a task. It is below all held-out seeds."""
        return derive_seed(self.seed, "reset", ticket) % HELD_OUT_START

    def start_levels(self, ids: np.ndarray, tickets: np.ndarray | None) -> np.ndarray:
        """Return the seed that each ticket's episode plays. Without tickets, a task's seed is 0."""
        seeds = self._start_levels[ids].astype(np.int64)
        if self.ever.has_tasks and tickets is not None:
            pool_has_tasks = np.array([bool(pool.tasks) for pool in self.ever.pools])
            is_task = pool_has_tasks[self.ever.pool_of(ids)]
            seeds[is_task] = [self.reset_seed(ticket) for ticket in tickets[is_task].tolist()]
        return seeds

    @functools.cached_property
    def _start_levels(self) -> np.ndarray:
        return self.ever.start_levels()

    def played(self, level: Level, ticket: int) -> Level:
        """Return the level as the episode of this ticket plays it."""
        return level.seeded(self.reset_seed(ticket)) if type(level) is Task else level

    def following(self, current: LevelSet, metrics: Sequence[str], origin: str) -> Catalog:
        """Return the catalog of the next config. New levels get the next ids."""
        self._check_tasks(current)
        ids = self.ever.find(current)
        known = len(self.ever)
        only_appends = len(current) >= known and np.array_equal(ids[:known], np.arange(known))
        return Catalog(
            current,
            self.seed,
            metrics,
            generation=self.generation + 1,
            origin=self.origin or origin,
            pools=[] if only_appends else _union(self.ever, current),
        )

    def after(self, earlier: Catalog) -> Catalog:
        """Add an earlier run's levels to a new run's catalog, so they never count as held out."""
        if self.ever.find(earlier.ever).min() >= 0:
            return self
        return Catalog(self.current, self.seed, self.metrics, pools=_union(self.ever, earlier.ever))

    def _check_tasks(self, current: LevelSet) -> None:
        known = {task.name: task for task in self.ever.tasks()}
        for task in current.tasks():
            old = known.get(task.name, task)
            if (old.env_name, old.params) != (task.env_name, task.params):
                raise ConfigError(
                    f"task {task.name!r} was {old.env_name} with {old.params!r:.200}, and its "
                    "statistics describe that task. Give the changed task a new name"
                )
        for task in current.held_out_tasks():
            if task.name in known:
                raise ConfigError(f"task {task.name!r} was a training task, so it is not held out")

    def history(self) -> dict[str, Any]:
        """Return, as JSON, what `of` needs besides the config."""
        pools = [pool.to_dict() for pool in self.ever.pools] if self.renumbered else []
        return {"generation": self.generation, "origin": self.origin, "pools": pools}

    @classmethod
    def of(cls, config: dict[str, Any], levels: LevelSet, history: dict[str, Any]) -> Catalog:
        return cls(
            levels,
            config["seed"],
            config["metrics"],
            generation=int(history["generation"]),
            origin=str(history["origin"]),
            pools=[Pool(**pool) for pool in history["pools"]],
        )


def _union(first: LevelSet, second: LevelSet) -> list[Pool]:
    """Return the levels of `first` in their order, and then those that only `second` has."""
    pools = [_bare(pool) for pool in first.pools]
    is_new = first.find(second) < 0
    for pool, start in zip(second.pools, second.offsets, strict=False):
        new_in_pool = is_new[start : start + pool.size]
        if new_in_pool.any():
            _append(pools, _bare(pool, new_in_pool))
    _check_size(pools)
    return pools


def _bare(pool: Pool, kept: np.ndarray | None = None) -> Pool:
    """Return a pool of the `kept` levels, with only the keys that a running episode still needs."""
    fields = pool.to_dict()
    for key in ("name", "columns", "features", "held_out_tasks"):
        fields.pop(key, None)
    if kept is None or kept.all():
        return Pool(**fields)
    if pool.tasks:
        fields["tasks"] = [pool.tasks[i] for i in np.flatnonzero(kept)]
        return Pool(**fields)
    return _with_seeds(fields, pool.start_levels()[kept])


def _with_seeds(fields: dict[str, Any], seeds: np.ndarray) -> Pool:
    """Return a pool with these fields and seeds. Consecutive seeds become a range."""
    if (np.diff(seeds) == 1).all():
        as_range = {"seeds": None, "start_level": int(seeds[0]), "num_levels": len(seeds)}
        return Pool(**(fields | as_range))
    as_list = {"seeds": seeds, "start_level": None, "num_levels": None}
    return Pool(**(fields | as_list))


def _can_join(first: Pool, second: Pool) -> bool:
    return (
        first.game == second.game
        and first.success_return == second.success_return
        and first.return_range == second.return_range
        and bool(first.tasks) == bool(second.tasks)
        and first.size + second.size <= _MOST_JOINED_LEVELS
    )


def _append(pools: list[Pool], new: Pool) -> None:
    """Add a pool, and join it to the last pool if possible, since runs may reconfigure often."""
    last = pools[-1]
    if not _can_join(last, new):
        pools.append(new)
    elif last.tasks and new.tasks:
        pools[-1] = Pool(**(last.to_dict() | {"tasks": last.tasks + new.tasks}))
    else:
        pools[-1] = _with_seeds(last.to_dict(), np.r_[last.start_levels(), new.start_levels()])


def _check_size(pools: list[Pool]) -> None:
    fix = "A run remembers its retired levels too, so start a new one"
    if sum(pool.size for pool in pools) > limits.MAX_LEVELS or len(pools) > _MOST_POOLS_EVER:
        raise LimitError(f"the run would be past the limit of levels or pools. {fix}")
    try:
        check_tasks([task for pool in pools for task in pool.tasks or ()])
    except ValueError as error:
        raise LimitError(f"{error}. {fix}") from None
