"""The levels of a list of pools, in order."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from seedsched.core import plain
from seedsched.core.level import Level, Task, game_label, one_of_each_game
from seedsched.core.limits import MAX_START_LEVEL
from seedsched.core.pool import Pool

__all__ = ["HELD_OUT_START", "Level", "LevelSet", "Pool", "Task", "game_label", "one_of_each_game"]

HELD_OUT_START = 1_000_000_000
_TRIED = 100  # tasks


class LevelSet(Sequence[Level]):
    """The levels of all pools, numbered from 0 in the order of the config."""

    def __init__(self, pools: Sequence[Pool]) -> None:
        self.pools = tuple(pools)
        self.offsets = [0, *itertools.accumulate(pool.size for pool in pools)]
        self.games = list(dict.fromkeys(pool.game for pool in pools))
        self.has_tasks = any(pool.tasks for pool in pools)
        self.column_names = list(dict.fromkeys(key for p in pools for key in p.columns or ()))
        self._listed: dict[int, dict[int, int]] = {}  # by pool, the place of each of its seeds

    def __len__(self) -> int:
        return self.offsets[-1]

    def __getitem__(self, index: int) -> Level:  # type: ignore[override]
        if not 0 <= index < self.offsets[-1]:
            raise IndexError(index)
        number = bisect.bisect_right(self.offsets, index) - 1
        pool, place = self.pools[number], index - self.offsets[number]
        if pool.tasks:
            return pool.task(pool.tasks[place])
        seed = pool.seeds[place] if pool.seeds else (pool.start_level or 0) + place
        return Level(pool.env_name, pool.distribution_mode, seed)

    def __iter__(self) -> Iterator[Level]:
        for pool in self.pools:
            if pool.tasks:
                yield from map(pool.task, pool.tasks)
            else:
                yield from (Level(*pool.game, seed) for seed in pool.start_levels().tolist())

    def tasks(self) -> list[Task]:
        return [pool.task(entry) for pool in self.pools for entry in pool.tasks or ()]

    def held_out_tasks(self) -> list[Task]:
        return [pool.task(entry) for pool in self.pools for entry in pool.held_out_tasks or ()]

    @functools.cached_property
    def task_indices(self) -> dict[str, int]:
        """By name."""
        return {
            entry["name"]: offset + place
            for pool, offset in zip(self.pools, self.offsets, strict=False)
            for place, entry in enumerate(pool.tasks or ())
        }

    def index_of(self, level: Level) -> int:
        """-1 if it is in no pool."""
        if level.name is not None:
            index = self.task_indices.get(level.name, -1)
            return index if index >= 0 and self[index] == level else -1
        for number, pool in enumerate(self.pools):
            if pool.tasks or pool.game != (level.env_name, level.distribution_mode):
                continue
            place = level.start_level - pool.first_seed
            if pool.seeds:
                if number not in self._listed:
                    self._listed[number] = {seed: i for i, seed in enumerate(pool.seeds)}
                place = self._listed[number].get(level.start_level, -1)
            if 0 <= place < pool.size:
                return self.offsets[number] + place
        return -1

    def find(self, other: LevelSet) -> np.ndarray:
        """`index_of` for every level of `other`."""
        games = {game: n for n, game in enumerate(dict.fromkeys([*self.games, *other.games]))}
        names = dict.fromkeys([*self.task_indices, *other.task_indices])
        tasks = {name: n for n, name in enumerate(names, MAX_START_LEVEL + 1)}

        def keys(pool: Pool) -> np.ndarray:
            own = [tasks[entry["name"]] for entry in pool.tasks or ()] or pool.start_levels()
            return games[pool.game] << 32 | np.array(own, np.int64)

        mine, theirs = (np.concatenate([*map(keys, each.pools)]) for each in (self, other))
        order = np.argsort(mine, kind="stable")
        nearest = order[np.searchsorted(mine[order], theirs).clip(max=len(mine) - 1)]
        return np.where(mine[nearest] == theirs, nearest, -1)

    def columns_of(self, index: int) -> dict[str, plain.Cell]:
        number = bisect.bisect_right(self.offsets, index) - 1
        place = index - self.offsets[number]
        return {key: cells[place] for key, cells in (self.pools[number].columns or {}).items()}

    def columns(self) -> dict[str, np.ndarray]:
        """Floats with NaN for blanks, or else text with "" for blanks."""
        arrays = {}
        for key in self.column_names:
            cells = [x for p in self.pools for x in (p.columns or {}).get(key, [None] * p.size)]
            if any(isinstance(cell, str) for cell in cells):
                arrays[key] = np.array(
                    ["" if cell is None else str(cell) for cell in cells], object
                )
            else:
                arrays[key] = np.array(cells, float)
        return arrays

    def samples(self) -> list[Level]:
        """One level of each game and mode."""
        return one_of_each_game(self[offset] for offset in self.offsets[:-1])

    def trial_levels(self) -> list[Level]:
        """What to build before a run starts, so that a task's wrong parameter is found then."""
        return [*self.samples(), *self.tasks()[:_TRIED], *self.held_out_tasks()[:_TRIED]]

    def pool_of(self, indices: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.offsets, indices, side="right") - 1

    def start_levels(self) -> np.ndarray:
        return np.concatenate([pool.start_levels() for pool in self.pools])

    def check_distinct(self) -> None:
        """Raise ValueError, naming the first level that is listed twice."""
        names: set[str] = set()
        for pool in self.pools:
            for entry in (*(pool.tasks or ()), *(pool.held_out_tasks or ())):
                if entry["name"] in names:
                    raise ValueError(f"two tasks are named {entry['name']!r}; rename or remove one")
                names.add(entry["name"])
        for game in self.games:
            members = {i: p for i, p in enumerate(self.pools) if p.game == game and not p.tasks}
            if len(members) <= 1 and not any(pool.seeds for pool in members.values()):
                continue
            seeds = np.sort(np.concatenate([p.start_levels() for p in members.values()]))
            repeats = seeds[1:][seeds[1:] == seeds[:-1]]
            if len(repeats):
                level = Level(*game, int(repeats[0]))
                homes = [i for i, p in members.items() if level.start_level in p.start_levels()]
                if len(homes) == 1:
                    raise ValueError(
                        f"levels[{homes[0]}] lists {level} twice; remove the duplicate"
                    )
                raise ValueError(
                    f"levels[{homes[0]}] and levels[{homes[1]}] overlap: both hold {level}; "
                    "a level may be in one pool only"
                )

    @functools.cached_property
    def return_bounds(self) -> np.ndarray | None:
        """Each pool's lowest and highest return, if different games must be put on one scale.

        None for one game, and for environments of which none has a known range.
        """
        bounds = [pool.returns() for pool in self.pools]
        if len({pool.env_name for pool in self.pools}) == 1 or not any(bounds):
            return None
        return np.array([each or (0.0, 1.0) for each in bounds], float)

    def comparable(self, indices: np.ndarray, returns: np.ndarray) -> np.ndarray:
        """These levels' returns, normalised if `return_bounds` says that they must be."""
        if self.return_bounds is None:
            return returns
        low, high = self.return_bounds[self.pool_of(indices)].T
        return (returns - low) / (high - low)
