"""Levels, pools, and the numbering of all levels in a run."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pydantic

from seedsched.core import games
from seedsched.core.limits import MAX_LEVELS, MAX_START_LEVEL
from seedsched.core.model import Model, Real, Whole
from seedsched.errors import ConfigError

HELD_OUT_START = 1_000_000_000


@dataclass(frozen=True, slots=True)
class Level:
    """One level, named as Procgen names it: `Level("coinrun", "easy", 17)`.

    Attributes:
        env_name: A Procgen game, or a Gymnasium id.
        distribution_mode: Procgen's "easy", "hard", "extreme" or "memory". None for a Gymnasium id.
        start_level: Procgen's level seed. For a Gymnasium id, the seed that `reset` gets.
    """

    env_name: str
    distribution_mode: str | None
    start_level: int

    def __str__(self) -> str:
        return f"{game_label(self.env_name, self.distribution_mode)} {self.start_level}"


def game_label(env_name: str, mode: str | None) -> str:
    return f"{env_name} {mode}" if mode else env_name


def one_of_each_game(levels: Iterable[Level]) -> list[Level]:
    return list({(level.env_name, level.distribution_mode): level for level in levels}.values())


class Pool(Model):
    """A range or list of levels of one game and mode."""

    refused_keys: ClassVar[Mapping[str, str]] = {
        "use_sequential_levels": "it adds 997 to the seed at each level's end, "
        "which leaves the budget; remove it",
    }

    env_name: str = pydantic.Field(description="A Procgen game, or a Gymnasium id.")
    distribution_mode: str | None = pydantic.Field(
        None, description="easy, hard, extreme or memory. Procgen's default is hard."
    )
    start_level: Whole | None = pydantic.Field(None, description="The first seed; 0 by default.")
    num_levels: Whole | None = pydantic.Field(None, description="How many consecutive seeds.")
    seeds: tuple[int, ...] | None = pydantic.Field(None, description="A list instead of a range.")
    name: str | None = pydantic.Field(None, description="What `stages` calls this pool.")
    return_range: tuple[Real, Real] | None = pydantic.Field(
        None, description="Lowest and highest return, to compare environments on one scale."
    )
    success_return: Real | None = pydantic.Field(
        None, description="An episode succeeds when its return is at least this."
    )

    @pydantic.field_validator("seeds", mode="before")
    @classmethod
    def _plain_seeds(cls, seeds: Any) -> Any:
        if isinstance(seeds, np.ndarray):
            seeds = seeds.tolist()
        if isinstance(seeds, list | tuple | range):
            if len(seeds) > MAX_LEVELS:
                raise ValueError(f"a run holds at most {MAX_LEVELS:,} levels")
            if bool in set(map(type, seeds)):
                raise ValueError("should be whole numbers, not true or false")
        return sorted(seeds) if isinstance(seeds, set | frozenset) else seeds

    @pydantic.model_validator(mode="after")
    def _check(self) -> Pool:
        try:
            name, mode = games.resolve(self.env_name, self.distribution_mode)
        except ConfigError as error:
            raise ValueError(str(error)) from None
        self.__dict__.update(env_name=name, distribution_mode=mode)
        if self.seeds is None:
            if self.num_levels is None:
                raise ValueError("say which levels: give num_levels, seeds or file")
            if self.num_levels < 1:
                raise ValueError(
                    f"num_levels is {self.num_levels}, but must be at least 1 "
                    "(to Procgen, 0 means unlimited levels, which leaves the budget)"
                )
            self.__dict__["start_level"] = low = self.start_level or 0
            high = low + self.num_levels - 1
        else:
            if self.num_levels is not None or self.start_level is not None:
                raise ValueError("give either seeds or start_level and num_levels, not both")
            if not self.seeds:
                raise ValueError("seeds is empty; list at least one level")
            low, high = min(self.seeds), max(self.seeds)
        if low < 0 or high > MAX_START_LEVEL:
            raise ValueError(
                f"level {low if low < 0 else high} is out of range: "
                f"a start_level is from 0 to {MAX_START_LEVEL}"
            )
        if self.return_range and not self.return_range[1] - self.return_range[0] >= 1e-9:
            raise ValueError("return_range should be [lowest, highest], with lowest < highest")
        return self

    @property
    def size(self) -> int:
        return len(self.seeds) if self.seeds is not None else self.num_levels or 0

    @property
    def game(self) -> tuple[str, str | None]:
        return self.env_name, self.distribution_mode

    @property
    def first_seed(self) -> int:
        return self.seeds[0] if self.seeds else self.start_level or 0

    def holds(self, start_level: int) -> bool:
        if self.seeds is not None:
            return start_level in self.seeds
        return 0 <= start_level - (self.start_level or 0) < self.size

    def start_levels(self) -> np.ndarray:
        if self.seeds is not None:
            return np.array(self.seeds, dtype=np.int32)
        return np.arange(self.size, dtype=np.int32) + np.int32(self.start_level or 0)

    def returns(self) -> tuple[float, float] | None:
        """Bounds for comparing returns. Extreme and memory borrow those of hard."""
        mode = "easy" if self.distribution_mode == "easy" else "hard"
        return self.return_range or games.published_returns(self.env_name, mode)


class LevelSet(Sequence[Level]):
    """The levels of all pools, numbered from 0 in the order of the config."""

    def __init__(self, pools: Sequence[Pool]) -> None:
        self.pools = tuple(pools)
        self.offsets = [0, *itertools.accumulate(pool.size for pool in pools)]
        self.games = list(dict.fromkeys(pool.game for pool in pools))

    def __len__(self) -> int:
        return self.offsets[-1]

    def __getitem__(self, index: int) -> Level:  # type: ignore[override]
        if not 0 <= index < self.offsets[-1]:
            raise IndexError(index)
        number = bisect.bisect_right(self.offsets, index) - 1
        pool, place = self.pools[number], index - self.offsets[number]
        seed = pool.seeds[place] if pool.seeds else (pool.start_level or 0) + place
        return Level(pool.env_name, pool.distribution_mode, seed)

    def __iter__(self) -> Iterator[Level]:
        for pool in self.pools:
            for seed in pool.start_levels().tolist():
                yield Level(pool.env_name, pool.distribution_mode, seed)

    def samples(self) -> list[Level]:
        """One level of each game and mode."""
        return one_of_each_game(self[offset] for offset in self.offsets[:-1])

    def pool_of(self, indices: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.offsets, indices, side="right") - 1

    def start_levels(self) -> np.ndarray:
        return np.concatenate([pool.start_levels() for pool in self.pools])

    def check_distinct(self) -> None:
        """Raise ValueError, naming the first level that is listed twice."""
        for game in self.games:
            members = {i: p for i, p in enumerate(self.pools) if p.game == game}
            if len(members) == 1 and next(iter(members.values())).seeds is None:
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
        """Levels in no pool of their game, in any mode. Games and modes take turns."""
        each = -(-count // len(self.games))
        free = {}
        for name in {name for name, _ in self.games}:
            used = np.concatenate([p.start_levels() for p in self.pools if p.env_name == name])
            used = used[used >= HELD_OUT_START]
            candidates = np.arange(HELD_OUT_START, HELD_OUT_START + each + len(used))
            free[name] = candidates[~np.isin(candidates, used)].tolist()
        turns = itertools.product(range(each), self.games)
        return [Level(*game, free[game[0]][i]) for i, game in itertools.islice(turns, count)]
