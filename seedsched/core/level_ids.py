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


class Catalog:
    """All that a caller needs to make sense of a run's answers. It never changes."""

    def __init__(
        self,
        current: LevelSet,
        seed: int,
        metrics: Sequence[str] = (),
        generation: int = 0,
        origin: str = "",
        pools: Sequence[Pool] = (),
    ) -> None:
        self.current, self.seed, self.metrics = current, seed, tuple(metrics)
        self.generation = generation  # the number of times that the run was reconfigured
        self.origin = origin  # `origin_of` its first config; empty while that is the current one
        self.ever = LevelSet(pools) if pools else current
        self.renumbered = bool(pools)
        if self.renumbered:
            self._ids = self.ever.find(current)
            if self._ids.min() < 0:
                raise ValueError("a level of the config is not in the catalog")
            self._indices = np.full(len(self.ever), -1)
            self._indices[self._ids] = np.arange(len(current))

    def ids(self, indices: np.ndarray) -> np.ndarray:
        return self._ids[indices] if self.renumbered else indices

    def indices(self, ids: np.ndarray) -> np.ndarray:
        """Map level ids to indices in the config. A retired level gives -1."""
        return self._indices[ids] if self.renumbered else ids

    def retired(self) -> np.ndarray:
        return np.flatnonzero(self._indices < 0) if self.renumbered else np.empty(0, np.int64)

    def checked_indices(self, ids: np.ndarray) -> np.ndarray:
        """Raise unless all these levels are in the pools now."""
        if ((ids < 0) | (ids >= len(self.ever))).any():
            raise InvalidArgumentError("a level is not in this run")
        indices = self.indices(ids)
        if (indices < 0).any():
            level = self.ever[int(ids[indices.argmin()])]
            raise InvalidArgumentError(f"{level} is retired, so it is outside the run's pools")
        return indices

    def reset_seed(self, ticket: int) -> int:
        """Return the reset seed of an episode on a task. Evaluations take the seeds above these."""
        return derive_seed(self.seed, "reset", ticket) % HELD_OUT_START

    def start_levels(self, ids: np.ndarray, tickets: np.ndarray | None) -> np.ndarray:
        """Return the seed that the episode of each ticket plays. With none, a task's is 0."""
        seeds = self._start_levels[ids].astype(np.int64)
        if self.ever.has_tasks and tickets is not None:
            of_tasks = np.array([bool(pool.tasks) for pool in self.ever.pools])
            is_task = of_tasks[self.ever.pool_of(ids)]
            seeds[is_task] = [*map(self.reset_seed, tickets[is_task].tolist())]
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
        if len(current) >= len(self.ever) and np.array_equal(
            ids[: len(self.ever)], np.arange(len(self.ever))
        ):
            pools = []
        else:
            pools = _union(self.ever, current)
        generation, origin = self.generation + 1, self.origin or origin
        return Catalog(current, self.seed, metrics, generation, origin, pools)

    def after(self, earlier: Catalog) -> Catalog:
        """Return this new run's catalog plus an earlier run's levels, so none is held out."""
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
                    "statistics are of that. Give the changed task a new name"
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
    pools, ids = [_bare(pool) for pool in first.pools], first.find(second)
    for pool, start in zip(second.pools, second.offsets, strict=False):
        if (new := ids[start : start + pool.size] < 0).any():
            _append(pools, _bare(pool, new))
    _check_size(pools)
    return pools


def _bare(pool: Pool, kept: np.ndarray | None = None) -> Pool:
    """Return some of a pool's levels, with only what an episode that is still in flight needs."""
    fields = pool.to_dict()
    for key in ("name", "columns", "features", "held_out_tasks"):
        fields.pop(key, None)
    if kept is None or kept.all():
        return Pool(**fields)
    if pool.tasks:
        return Pool(**fields | {"tasks": [pool.tasks[i] for i in np.flatnonzero(kept)]})
    return _with_seeds(fields, pool.start_levels()[kept])


def _with_seeds(fields: dict[str, Any], seeds: np.ndarray) -> Pool:
    if (np.diff(seeds) == 1).all():
        chosen = {"seeds": None, "start_level": int(seeds[0]), "num_levels": len(seeds)}
        return Pool(**fields | chosen)
    return Pool(**fields | {"seeds": seeds, "start_level": None, "num_levels": None})


def _append(pools: list[Pool], new: Pool) -> None:
    """Add a pool, joined to the last if it can be, since runs may be reconfigured often."""
    last = pools[-1]
    kinds = [(p.game, p.success_return, p.return_range, bool(p.tasks)) for p in (last, new)]
    if kinds[0] != kinds[1] or last.size + new.size > limits.MAX_POOLS**2:
        pools.append(new)
    elif last.tasks and new.tasks:
        pools[-1] = Pool(**last.to_dict() | {"tasks": last.tasks + new.tasks})
    else:
        pools[-1] = _with_seeds(last.to_dict(), np.r_[last.start_levels(), new.start_levels()])


def _check_size(pools: list[Pool]) -> None:
    fix = "A run remembers its retired levels too, so start a new one"
    if sum(pool.size for pool in pools) > limits.MAX_LEVELS or len(pools) > 16 * limits.MAX_POOLS:
        raise LimitError(f"the run would be past the limit of levels or pools. {fix}")
    try:
        check_tasks([task for pool in pools for task in pool.tasks or ()])
    except ValueError as error:
        raise LimitError(f"{error}. {fix}") from None
