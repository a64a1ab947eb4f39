"""What one episode is played on: a seeded level, or a named task."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, cast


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
    # With no annotation these are no fields, so they are in no export or fingerprint.
    name = cast("str | None", None)
    params = cast("Mapping[str, Any]", MappingProxyType({}))

    def __str__(self) -> str:
        return f"{game_label(self.env_name, self.distribution_mode)} {self.start_level}"


@dataclass(frozen=True, eq=False)
class Task(Level):
    """A level that is a named set of parameters. Each episode on it has a new reset seed.

    Tasks of one environment and name are equal, whatever their seeds.

    Attributes:
        name: Its name in the config.
        params: The other keys of its entry there.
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
    """The reverse of `dataclasses.asdict`."""
    return Task(**fields) if "name" in fields else Level(**fields)


def game_label(env_name: str, mode: str | None) -> str:
    return f"{env_name} {mode}" if mode else env_name


def one_of_each_game(levels: Iterable[Level]) -> list[Level]:
    return list({(level.env_name, level.distribution_mode): level for level in levels}.values())
