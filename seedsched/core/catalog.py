"""Gives each level a number that it keeps for the life of the run, whatever `reconfigure` does.

A level's *place* is its index in the current config, which strategies and users see. Its *number*
is its index among all the levels that the run has ever had, which reports and statistics use. The
two are equal until levels are retired or reordered.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from seedsched.core import limits, plain, sequence
from seedsched.core.level import Level, Task
from seedsched.core.levels import HELD_OUT_START, LevelSet, Pool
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
        self.generation = generation  # how often the run was reconfigured
        self.origin = origin  # if it was: the fingerprint of its first config
        self.ever = LevelSet(pools) if pools else current
        self.renumbered = bool(pools)
        if self.renumbered:
            self._numbers = self.ever.find(current)
            if self._numbers.min() < 0:
                raise ValueError("a level of the config is not in the catalog")
            self._places = np.full(len(self.ever), -1)
            self._places[self._numbers] = np.arange(len(current))

    def numbers(self, places: np.ndarray) -> np.ndarray:
        return self._numbers[places] if self.renumbered else places

    def places(self, numbers: np.ndarray) -> np.ndarray:
        """-1 for a level that is retired."""
        return self._places[numbers] if self.renumbered else numbers

    def retired(self) -> np.ndarray:
        return np.flatnonzero(self._places < 0) if self.renumbered else np.empty(0, np.int64)

    def checked_places(self, numbers: np.ndarray) -> np.ndarray:
        """Raise unless all these levels are in the pools now."""
        if ((numbers < 0) | (numbers >= len(self.ever))).any():
            raise InvalidArgumentError("a level is not in this run")
        places = self.places(numbers)
        if (places < 0).any():
            level = self.ever[int(numbers[places.argmin()])]
            raise InvalidArgumentError(f"{level} is retired, so it is outside the run's pools")
        return places

    def reset_seed(self, ticket: int) -> int:
        """Of an episode on a task. Evaluations take the seeds above these."""
        return sequence.derive(self.seed, "reset", ticket) % HELD_OUT_START

    def played(self, level: Level, ticket: int) -> Level:
        """The level as the episode of this ticket plays it."""
        return level.seeded(self.reset_seed(ticket)) if type(level) is Task else level

    def following(self, current: LevelSet, metrics: Sequence[str], origin: str) -> Catalog:
        """The catalog of the next config. Levels that are new get the next numbers."""
        self._check_tasks(current)
        numbers = self.ever.find(current)
        if len(current) >= len(self.ever) and np.array_equal(
            numbers[: len(self.ever)], np.arange(len(self.ever))
        ):
            pools = []
        else:
            pools = _union(self.ever, current)
        generation, origin = self.generation + 1, self.origin or origin
        return Catalog(current, self.seed, metrics, generation, origin, pools)

    def after(self, earlier: Catalog) -> Catalog:
        """This new run's catalog, with an earlier run's levels too, so that none is held out."""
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
        """As JSON, what `of` needs besides the config. Empty if that is nothing."""
        if not (self.generation or self.renumbered):
            return {}
        pools = [pool.to_dict() for pool in self.ever.pools] if self.renumbered else []
        return {"generation": self.generation, "origin": self.origin, "pools": pools}

    @classmethod
    def of(cls, config: dict[str, Any], levels: LevelSet, history: dict[str, Any]) -> Catalog:
        return cls(
            levels,
            config["seed"],
            config.get("metrics", ()),
            generation=int(history.get("generation", 0)),
            origin=str(history.get("origin", "")),
            pools=[Pool(**pool) for pool in history.get("pools", ())],
        )


def _union(first: LevelSet, second: LevelSet) -> list[Pool]:
    """The levels of `first` in their order, and then those that only `second` has."""
    pools, numbers = [_bare(pool) for pool in first.pools], first.find(second)
    for pool, start in zip(second.pools, second.offsets, strict=False):
        if (new := numbers[start : start + pool.size] < 0).any():
            _append(pools, _bare(pool, new))
    _check_size(pools)
    return pools


def _bare(pool: Pool, kept: np.ndarray | None = None) -> Pool:
    """Some of a pool's levels, with only what an episode that is still in flight needs."""
    fields = pool.to_dict()
    for key in ("name", "columns", "held_out_tasks"):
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
    """Joins it to the last pool if it can, so that a run may be reconfigured in every round."""
    last = pools[-1]
    kinds = [(p.game, p.success_return, p.return_range, bool(p.tasks)) for p in (last, new)]
    if kinds[0] != kinds[1] or last.size + new.size > limits.MAX_POOLS**2:
        pools.append(new)
    elif last.tasks and new.tasks:
        pools[-1] = Pool(**last.to_dict() | {"tasks": last.tasks + new.tasks})
    else:
        pools[-1] = _with_seeds(last.to_dict(), np.r_[last.start_levels(), new.start_levels()])


def _check_size(pools: list[Pool]) -> None:
    cure = "A run remembers its retired levels too, so start a new one"
    if sum(pool.size for pool in pools) > limits.MAX_LEVELS or len(pools) > 16 * limits.MAX_POOLS:
        raise LimitError(f"the run would be past the limit of levels or pools. {cure}")
    try:
        plain.check_tasks([task for pool in pools for task in pool.tasks or ()])
    except ValueError as error:
        raise LimitError(f"{error}. {cure}") from None
