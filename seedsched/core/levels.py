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

    def held_out(self, count: int) -> list[Level]:
        """Levels in no pool of their game, in any mode. Games and modes take turns.

        An environment with tasks gives its held-out ones, or else its training ones, in turn and
        with seeds that training never uses.
        """
        kinds = list(dict.fromkeys((pool.game, bool(pool.tasks)) for pool in self.pools))
        each = -(-count // len(kinds))
        lists = [
            self._held_out_tasks(game[0], each) if named else self._held_out_seeds(game, each)
            for game, named in kinds
        ]
        return [level for turn in zip(*lists, strict=True) for level in turn][:count]

    def _held_out_seeds(self, game: tuple[str, str | None], count: int) -> list[Level]:
        used = np.concatenate([p.start_levels() for p in self.pools if p.env_name == game[0]])
        used = used[used >= HELD_OUT_START]
        candidates = np.arange(HELD_OUT_START, HELD_OUT_START + count + len(used))
        return [Level(*game, n) for n in candidates[~np.isin(candidates, used)][:count].tolist()]

    def _held_out_tasks(self, env_name: str, count: int) -> list[Level]:
        own = LevelSet([pool for pool in self.pools if pool.env_name == env_name])
        tasks = own.held_out_tasks() or own.tasks()
        return [tasks[i % len(tasks)].seeded(HELD_OUT_START + i) for i in range(count)]

    def without_held_out_tasks(self) -> list[str]:
        """The environments that have tasks, but none to evaluate on."""
        covered = {pool.env_name for pool in self.pools if pool.held_out_tasks}
        return sorted({pool.env_name for pool in self.pools if pool.tasks} - covered)
