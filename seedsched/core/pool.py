"""A pool: some levels of one environment, as a config lists them."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import pydantic

from seedsched.core import games, plain
from seedsched.core.level import Level, Task
from seedsched.core.limits import MAX_LEVELS, MAX_START_LEVEL
from seedsched.core.model import Model, Real, Whole
from seedsched.errors import ConfigError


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
    tasks: tuple[plain.TaskEntry, ...] | None = pydantic.Field(
        None, description="Instead of seeds: each task's `name`, with its parameters beside it."
    )
    held_out_tasks: tuple[plain.TaskEntry, ...] | None = pydantic.Field(
        None, description="Tasks that only evaluations play."
    )
    columns: dict[str, tuple[plain.Cell, ...]] | None = pydantic.Field(
        None, description="By name, a value for each level, such as a difficulty prior."
    )

    def __hash__(self) -> int:
        return hash((self.game, self.first_seed, self.size))

    @pydantic.field_validator("tasks", "held_out_tasks", mode="before")
    @classmethod
    def _plain_tasks(cls, tasks: Any) -> Any:
        return list(map(plain.task, tasks)) if isinstance(tasks, list | tuple) else tasks

    @pydantic.field_validator("columns", mode="before")
    @classmethod
    def _plain_columns(cls, columns: Any) -> Any:
        if not isinstance(columns, Mapping):
            return columns
        named = {plain.name("a column's name", key): cells for key, cells in columns.items()}
        return {key: plain.column(key, cells) for key, cells in named.items()} or None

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
        if self.tasks is None:
            self._check_seeds()
        else:
            self._check_tasks()
        if self.return_range and not self.return_range[1] - self.return_range[0] >= 1e-9:
            raise ValueError("return_range should be [lowest, highest], with lowest < highest")
        for key, cells in (self.columns or {}).items():
            if len(cells) != self.size:
                raise ValueError(f"column {key!r} has {len(cells)} values for {self.size} levels")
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

    def to_dict(self) -> dict[str, Any]:
        # Not `exclude_none`, which would also drop a task's parameters that are null.
        return {key: x for key, x in self.model_dump(mode="json").items() if x is not None}

    @property
    def size(self) -> int:
        return len(self.seeds or self.tasks or ()) or self.num_levels or 0

    def task(self, entry: plain.TaskEntry) -> Task:
        params = copy.deepcopy(entry)
        return Task(self.env_name, None, 0, params.pop("name"), params)

    @property
    def game(self) -> tuple[str, str | None]:
        return self.env_name, self.distribution_mode

    @property
    def first_seed(self) -> int:
        return self.seeds[0] if self.seeds else self.start_level or 0

    def holds(self, level: Level) -> bool:
        """Given a level of its game. Its held-out tasks count too."""
        if self.tasks or level.name:
            entries = (*(self.tasks or ()), *(self.held_out_tasks or ()))
            return any(entry["name"] == level.name for entry in entries)
        if self.seeds is not None:
            return level.start_level in self.seeds
        return 0 <= level.start_level - (self.start_level or 0) < self.size

    def start_levels(self) -> np.ndarray:
        """0 for a task."""
        if self.tasks:
            return np.zeros(self.size, np.int32)
        if self.seeds is not None:
            return np.array(self.seeds, dtype=np.int32)
        return np.arange(self.size, dtype=np.int32) + np.int32(self.start_level or 0)

    def returns(self) -> tuple[float, float] | None:
        """Bounds for comparing returns. Extreme and memory borrow those of hard."""
        mode = "easy" if self.distribution_mode == "easy" else "hard"
        return self.return_range or games.published_returns(self.env_name, mode)
