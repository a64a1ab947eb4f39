"""Levels and tasks, the pools that list them, and the set of all levels of a run."""

from __future__ import annotations

import bisect
import copy
import functools
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, ClassVar, cast

import numpy as np
import pydantic
from numpy.typing import ArrayLike

from seedsched.core import games, limits
from seedsched.core.features import Features
from seedsched.core.limits import MAX_LEVELS, MAX_START_LEVEL
from seedsched.core.validation import Float, Int, Model
from seedsched.errors import ConfigError
from seedsched.pickling import pickled_as

_MAX_PARAM_VALUES = 200_000  # in the parameters of one task

Cell = float | str | None
TaskEntry = dict[str, Any]  # `name`, and beside it the parameters

HELD_OUT_START = 1_000_000_000
_TRIAL_TASKS = 100  # training tasks that are built before a run starts, and as many held-out tasks


@pickled_as("seedsched")
@dataclass(frozen=True, slots=True)
class Level:
    """One level, named as Procgen names it: `Level("coinrun", "easy", 17)`.

    Attributes:
        env_name: A Procgen game, or a Gymnasium id.
        distribution_mode: Procgen's "easy", "hard", "extreme" or "memory". None for a Gymnasium id.
        start_level: Procgen's level seed. For a Gymnasium id, the seed that `reset` gets.
        name, params: None and empty, unless the level is a `Task`.
    """

    env_name: str
    distribution_mode: str | None
    start_level: int
    # Without annotations these two are not dataclass fields, so exports and fingerprints omit them.
    name = cast("str | None", None)
    params = cast("Mapping[str, Any]", MappingProxyType({}))

    def __str__(self) -> str:
        return f"{game_label(self.env_name, self.distribution_mode)} {self.start_level}"


@pickled_as("seedsched")
@dataclass(frozen=True, eq=False)
class Task(Level):
    """A level that is a named set of parameters. Each episode on it has a new reset seed.

    Tasks of one environment and name are equal, whatever their seeds.

    Attributes:
        name: The task's name in the config.
        params: The other keys of the task's entry in the config.
        start_level: In an assignment or an episode, that episode's reset seed. Elsewhere, 0.
    """

    name: str = ""
    params: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return type(other) is Task and (self.env_name, self.name) == (other.env_name, other.name)

    def __hash__(self) -> int:
        return hash((self.env_name, self.name))

    def seeded(self, seed: int) -> Task:
        """Return this task with `seed` as its reset seed, and a copy of its parameters."""
        return Task(self.env_name, None, seed, self.name, copy.deepcopy(self.params))


def level_from(fields: Mapping[str, Any]) -> Level:
    """Rebuild a level from what `dataclasses.asdict` gave."""
    return Task(**fields) if "name" in fields else Level(**fields)


def game_label(env_name: str, mode: str | None) -> str:
    return f"{env_name} {mode}" if mode else env_name


def one_of_each_game(levels: Iterable[Level]) -> list[Level]:
    by_game = {(level.env_name, level.distribution_mode): level for level in levels}
    return list(by_game.values())


def checked_name(what: str, value: object) -> str:
    """Return a name that is safe in a line of text, and as a key in a snapshot."""
    text = str(value) if type(value) is int else value
    if not isinstance(text, str):
        raise ValueError(f"{what} should be text, got {value!r:.60}; put it in quotes")
    text = text.strip()
    if not (0 < len(text) <= limits.MAX_NAME_LENGTH and text.isprintable() and text[0] != "$"):
        raise ValueError(
            f"{what} should be 1 to {limits.MAX_NAME_LENGTH} printable characters that do not "
            f"start with $, got {value!r:.60}"
        )
    return text


def checked_task(entry: object) -> TaskEntry:
    """Return a task as a mapping, with its parameters checked. A bare name has none."""
    given = dict(entry) if isinstance(entry, Mapping) else {"name": entry}
    if "name" not in given:
        raise ValueError(f"each task needs a `name`, and {entry!r:.60} has none")
    name = checked_name("a task's name", given.pop("name"))
    try:
        return {"name": name, **_checked_value(given, limits.MAX_PARAM_DEPTH)}
    except ValueError as error:
        raise ValueError(f"task {name!r}: {error}") from None


def _checked_value(value: object, depth: int) -> Any:
    """Return a task's parameter as plain JSON data. `depth` is how much deeper it may nest."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping | list | tuple):
        if depth < 0 or len(value) > _MAX_PARAM_VALUES:
            raise ValueError(
                f"its parameters are past the limit of {limits.MAX_PARAM_DEPTH} nested lists or "
                f"mappings, or of {_MAX_PARAM_VALUES:,} values"
            )
        if isinstance(value, Mapping):
            return {
                checked_name("a key", key): _checked_value(item, depth - 1)
                for key, item in value.items()
            }
        return [_checked_value(item, depth - 1) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"a parameter is {value}, and numbers must be finite")
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise ValueError(
        "parameters are numbers, text, true, false, null, lists and mappings, but one is a "
        f"{type(value).__name__}. Give it a name here, and look that up in make_env"
    )


def check_tasks(tasks: list[TaskEntry]) -> None:
    """Raise if the tasks of one run are together past the limits."""
    text = json.dumps(tasks, separators=(",", ":")).encode()
    most_bytes = limits.MAX_TASK_BYTES + limits.BYTES_PER_TASK * len(tasks)
    if len(tasks) > limits.MAX_TASKS:
        raise ValueError(f"a run's tasks are limited to {limits.MAX_TASKS:,}, not {len(tasks):,}")
    if len(text) > most_bytes:
        raise ValueError(
            f"{len(tasks):,} tasks are limited to {most_bytes:,} bytes of JSON in all, and these "
            f"take {len(text):,} bytes. Keep large data in files, and name those. Give vectors "
            "that a strategy reads as the pool's `features`"
        )


def checked_column(key: str, cells: object) -> tuple[Cell, ...]:
    """Return a column's cells. NaN becomes None, which stands for a blank."""
    if isinstance(cells, str | Mapping) or not isinstance(cells, Iterable):
        raise ValueError(f"column {key!r} should be a list with a value for each level")
    return tuple(_checked_cell(key, cell) for cell in cells)


def _checked_cell(key: str, cell: object) -> Cell:
    cell = cell.item() if isinstance(cell, np.generic) else cell
    if cell is None or isinstance(cell, str):
        return cell
    if not isinstance(cell, int | float) or abs(cell) > limits.MAX_MAGNITUDE:
        raise ValueError(f"column {key!r} holds {cell!r:.60}, which is no finite number or text")
    return None if math.isnan(cell) else float(cell)


def columns_fit(tables: list[dict[str, tuple[Cell, ...]]]) -> bool:
    """Return whether the columns of all pools of one run are within the limits."""
    names = {key for table in tables for key in table}
    return len(names) <= limits.MAX_COLUMNS and len(json.dumps(tables)) <= limits.MAX_COLUMN_BYTES


class Pool(Model):
    """A range or list of levels of one game and mode, or a list of named tasks."""

    refused_keys: ClassVar[Mapping[str, str]] = {
        "use_sequential_levels": "it adds 997 to the seed at each level's end, "
        "which leaves the budget; remove it",
    }

    env_name: str = pydantic.Field(description="A Procgen game, or a Gymnasium id.")
    distribution_mode: str | None = pydantic.Field(
        None, description="easy, hard, extreme or memory. Procgen's default is hard."
    )
    start_level: Int | None = pydantic.Field(None, description="The first seed; 0 by default.")
    num_levels: Int | None = pydantic.Field(None, description="How many consecutive seeds.")
    seeds: tuple[int, ...] | None = pydantic.Field(None, description="A list instead of a range.")
    name: str | None = pydantic.Field(None, description="What `stages` calls this pool.")
    return_range: tuple[Float, Float] | None = pydantic.Field(
        None, description="Lowest and highest return, to compare environments on one scale."
    )
    success_return: Float | None = pydantic.Field(
        None, description="An episode succeeds when its return is at least this."
    )
    tasks: tuple[TaskEntry, ...] | None = pydantic.Field(
        None, description="Instead of seeds: each task's `name`, with its parameters beside it."
    )
    held_out_tasks: tuple[TaskEntry, ...] | None = pydantic.Field(
        None, description="Tasks that only evaluations play."
    )
    columns: dict[str, tuple[Cell, ...]] | None = pydantic.Field(
        None, description="By name, a value for each level, such as a difficulty prior."
    )
    features: Features | None = pydantic.Field(
        None, description="A vector for each level, for strategies to read; or a .npy file of them."
    )

    def __hash__(self) -> int:
        return hash((self.game, self.first_seed, self.size))

    @pydantic.field_validator("tasks", "held_out_tasks", mode="before")
    @classmethod
    def _plain_tasks(cls, tasks: object) -> object:
        if not isinstance(tasks, list | tuple):
            return tasks
        return [checked_task(entry) for entry in tasks]

    @pydantic.field_validator("columns", mode="before")
    @classmethod
    def _plain_columns(cls, columns: object) -> object:
        if not isinstance(columns, Mapping):
            return columns
        if not columns:
            return None
        named = {checked_name("a column's name", key): cells for key, cells in columns.items()}
        return {key: checked_column(key, cells) for key, cells in named.items()}

    @pydantic.field_validator("features", mode="before")
    @classmethod
    def _packed_features(cls, rows: ArrayLike | Features | Mapping[str, object] | None) -> object:
        if rows is None or isinstance(rows, Features | Mapping):
            return rows
        return Features.of(rows)

    @pydantic.field_validator("seeds", mode="before")
    @classmethod
    def _plain_seeds(cls, seeds: object) -> object:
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
        self.__dict__.update(env_name=name, distribution_mode=mode)  # the model is frozen
        if self.tasks is None:
            self._check_seeds()
        else:
            self._check_tasks()
        if self.return_range:
            lowest, highest = self.return_range
            if highest - lowest < 1e-9:
                raise ValueError("return_range should be [lowest, highest], with lowest < highest")
        for key, cells in (self.columns or {}).items():
            if len(cells) != self.size:
                raise ValueError(f"column {key!r} has {len(cells)} values for {self.size} levels")
        if self.features:
            rows = self.features.size // self.features.width
            if rows != self.size:
                raise ValueError(f"features has {rows:,} rows for {self.size:,} levels")
        return self

    def _check_tasks(self) -> None:
        if self.env_name in games.GAMES:
            raise ValueError("Procgen's levels are seeds, so its pools take no tasks")
        if (self.seeds, self.num_levels, self.start_level) != (None, None, None):
            raise ValueError("give either tasks or seeds; each episode on a task gets a new seed")
        if not self.tasks:
            raise ValueError("tasks is empty; list at least one")

    def _check_seeds(self) -> None:
        if self.held_out_tasks is not None:
            raise ValueError("held_out_tasks belongs beside `tasks` or `tasks_file`")
        if self.seeds is None:
            if self.num_levels is None:
                raise ValueError("say which levels: give num_levels, seeds, file or tasks")
            if self.num_levels < 1:
                raise ValueError(
                    f"num_levels is {self.num_levels}, but must be at least 1 "
                    "(to Procgen, 0 means unlimited levels, which leaves the budget)"
                )
            low = self.start_level or 0
            high = low + self.num_levels - 1
            self.__dict__["start_level"] = low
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

    def to_dict(self) -> dict[str, Any]:
        # Not `exclude_none`, which would also drop a task's parameters that are null.
        fields = self.model_dump(mode="json")
        return {key: value for key, value in fields.items() if value is not None}

    @property
    def size(self) -> int:
        if self.seeds:
            return len(self.seeds)
        if self.tasks:
            return len(self.tasks)
        return self.num_levels or 0

    def all_task_entries(self) -> tuple[TaskEntry, ...]:
        """Return the entries of the training tasks, and then those of the held-out tasks."""
        return (self.tasks or ()) + (self.held_out_tasks or ())

    def task(self, entry: TaskEntry) -> Task:
        params = copy.deepcopy(entry)
        return Task(self.env_name, None, 0, params.pop("name"), params)

    @property
    def game(self) -> tuple[str, str | None]:
        return self.env_name, self.distribution_mode

    @property
    def first_seed(self) -> int:
        if self.seeds:
            return self.seeds[0]
        return self.start_level or 0

    def holds(self, level: Level) -> bool:
        """Return whether the pool lists a level, given that the level is of the pool's game.

        Held-out tasks count too.
        """
        if self.tasks or level.name:
            return any(entry["name"] == level.name for entry in self.all_task_entries())
        if self.seeds is not None:
            return level.start_level in self.seeds
        return 0 <= level.start_level - (self.start_level or 0) < self.size

    def start_levels(self) -> np.ndarray:
        """Return each level's seed; 0 for a task."""
        if self.tasks:
            return np.zeros(self.size, np.int32)
        if self.seeds is not None:
            return np.array(self.seeds, dtype=np.int32)
        return np.arange(self.size, dtype=np.int32) + np.int32(self.start_level or 0)

    def returns(self) -> tuple[float, float] | None:
        """Return bounds for comparing returns. Extreme and memory use the bounds of hard."""
        mode = "easy" if self.distribution_mode == "easy" else "hard"
        return self.return_range or games.published_returns(self.env_name, mode)


class LevelSet(Sequence[Level]):
    """The levels of all pools, indexed from 0 in the order of the config."""

    def __init__(self, pools: Sequence[Pool]) -> None:
        self.pools = tuple(pools)
        # The index of each pool's first level, and last the count of all levels.
        self.offsets = [0, *itertools.accumulate(pool.size for pool in pools)]
        self.games = list(dict.fromkeys(pool.game for pool in pools))
        self.has_tasks = any(pool.tasks for pool in pools)
        self.column_names = list(dict.fromkeys(key for p in pools for key in p.columns or ()))
        # By pool number: the pool's seeds in sorted order, and the position of each in the pool.
        self._sorted_seeds: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def __len__(self) -> int:
        return self.offsets[-1]

    def __getitem__(self, index: int) -> Level:  # type: ignore[override]
        if not 0 <= index < self.offsets[-1]:
            raise IndexError(index)
        pool_number = bisect.bisect_right(self.offsets, index) - 1
        pool = self.pools[pool_number]
        position = index - self.offsets[pool_number]
        if pool.tasks:
            return pool.task(pool.tasks[position])
        seed = pool.seeds[position] if pool.seeds else (pool.start_level or 0) + position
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
        """The index of each task, by name."""
        return {
            entry["name"]: offset + position
            for pool, offset in zip(self.pools, self.offsets, strict=False)
            for position, entry in enumerate(pool.tasks or ())
        }

    def index_of(self, level: Level) -> int:
        """Return a level's index, or -1 if it is in no pool."""
        if level.name is not None:
            index = self.task_indices.get(level.name, -1)
            return index if index >= 0 and self[index] == level else -1
        for pool_number, pool in enumerate(self.pools):
            if pool.tasks or pool.game != (level.env_name, level.distribution_mode):
                continue
            position = level.start_level - pool.first_seed
            if pool.seeds:
                position = self._find_seed(pool_number, level.start_level)
            if 0 <= position < pool.size:
                return self.offsets[pool_number] + position
        return -1

    def _find_seed(self, pool_number: int, seed: int) -> int:
        """Return the position at which a pool lists this seed, or -1."""
        if pool_number not in self._sorted_seeds:
            seeds = self.pools[pool_number].start_levels()
            self._sorted_seeds[pool_number] = np.sort(seeds), np.argsort(seeds).astype(np.int32)
        seeds, order = self._sorted_seeds[pool_number]
        nearest = bisect.bisect_left(seeds, seed)
        if nearest < len(seeds) and seeds[nearest] == seed:
            return int(order[nearest])
        return -1

    def find(self, other: LevelSet) -> np.ndarray:
        """Return, for each level of `other`, its index in this set, or -1."""
        # Each level gets an integer key: a code for its game in the high 32 bits, and below that
        # its seed, or for a task a code that is higher than any seed.
        all_games = dict.fromkeys([*self.games, *other.games])
        game_codes = {game: code for code, game in enumerate(all_games)}
        all_names = dict.fromkeys([*self.task_indices, *other.task_indices])
        task_codes = {name: code for code, name in enumerate(all_names, MAX_START_LEVEL + 1)}

        def keys_of(pool: Pool) -> np.ndarray:
            if pool.tasks:
                low_bits = np.array([task_codes[entry["name"]] for entry in pool.tasks], np.int64)
            else:
                low_bits = pool.start_levels().astype(np.int64)
            return (game_codes[pool.game] << 32) | low_bits

        keys = np.concatenate([keys_of(pool) for pool in self.pools])
        wanted = np.concatenate([keys_of(pool) for pool in other.pools])
        order = np.argsort(keys, kind="stable")
        nearest = order[np.searchsorted(keys[order], wanted).clip(max=len(keys) - 1)]
        return np.where(keys[nearest] == wanted, nearest, -1)

    def columns_of(self, index: int) -> dict[str, Cell]:
        pool_number = bisect.bisect_right(self.offsets, index) - 1
        position = index - self.offsets[pool_number]
        columns = self.pools[pool_number].columns or {}
        return {key: cells[position] for key, cells in columns.items()}

    def columns(self) -> dict[str, np.ndarray]:
        """Return each column as floats with NaN for blanks, or else as text with "" for blanks."""
        arrays = {}
        for key in self.column_names:
            cells: list[Cell] = []
            for pool in self.pools:
                blanks = [None] * pool.size
                cells += (pool.columns or {}).get(key, blanks)
            if any(isinstance(cell, str) for cell in cells):
                texts = ["" if cell is None else str(cell) for cell in cells]
                arrays[key] = np.array(texts, object)
            else:
                arrays[key] = np.array(cells, float)
        return arrays

    def features(self) -> np.ndarray | None:
        """Return a row for each level; None if the pools have no features."""
        arrays = [pool.features.array() for pool in self.pools if pool.features]
        return np.concatenate(arrays) if arrays else None

    def samples(self) -> list[Level]:
        """Return one level of each game and mode."""
        return one_of_each_game(self[offset] for offset in self.offsets[:-1])

    def trial_levels(self) -> list[Level]:
        """Return what to build before a run starts, to find a task's wrong parameter early."""
        return [
            *self.samples(),
            *self.tasks()[:_TRIAL_TASKS],
            *self.held_out_tasks()[:_TRIAL_TASKS],
        ]

    def pool_of(self, indices: np.ndarray) -> np.ndarray:
        """Return the number of each level's pool."""
        return np.searchsorted(self.offsets, indices, side="right") - 1

    def start_levels(self) -> np.ndarray:
        return np.concatenate([pool.start_levels() for pool in self.pools])

    def check_distinct(self) -> None:
        """Raise ValueError, naming the first level that is listed twice."""
        names: set[str] = set()
        for pool in self.pools:
            for entry in pool.all_task_entries():
                if entry["name"] in names:
                    raise ValueError(f"two tasks are named {entry['name']!r}; rename or remove one")
                names.add(entry["name"])
        for game in self.games:
            self._check_distinct_seeds(game)

    def _check_distinct_seeds(self, game: tuple[str, str | None]) -> None:
        pools = {
            i: pool for i, pool in enumerate(self.pools) if pool.game == game and not pool.tasks
        }
        if len(pools) <= 1 and not any(pool.seeds for pool in pools.values()):
            return  # a single range has no repeats
        seeds = np.sort(np.concatenate([pool.start_levels() for pool in pools.values()]))
        repeats = seeds[1:][seeds[1:] == seeds[:-1]]
        if not len(repeats):
            return
        level = Level(*game, int(repeats[0]))
        listed_in = [i for i, pool in pools.items() if level.start_level in pool.start_levels()]
        if len(listed_in) == 1:
            raise ValueError(f"levels[{listed_in[0]}] lists {level} twice; remove the duplicate")
        raise ValueError(
            f"levels[{listed_in[0]}] and levels[{listed_in[1]}] overlap: both hold {level}; "
            "a level may be in one pool only"
        )

    @functools.cached_property
    def return_bounds(self) -> np.ndarray | None:
        """Each pool's lowest and highest return, if different games must be put on one scale.

        None if there is only one game, or if any pool's range is unknown.
        """
        bounds = [pool.returns() for pool in self.pools]
        if len({pool.env_name for pool in self.pools}) == 1 or not all(bounds):
            return None
        return np.array(bounds, float)

    def comparable(self, indices: np.ndarray, returns: np.ndarray) -> np.ndarray:
        """Return these levels' returns, normalised if `return_bounds` says that they must be."""
        if self.return_bounds is None:
            return returns
        low, high = self.return_bounds[self.pool_of(indices)].T
        return (returns - low) / (high - low)
