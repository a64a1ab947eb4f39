"""What `run.config` knows beyond the config itself: how that run has been trained."""

from __future__ import annotations

import os
from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import pydantic

from seedsched.config import Config
from seedsched.core import held_out
from seedsched.core.curriculum import Curriculum
from seedsched.core.levels import Level, LevelSet
from seedsched.errors import InvalidArgumentError

if TYPE_CHECKING:
    from seedsched.envs.recipe import Recipe


@dataclass(eq=False)
class Training:
    """A link keeps this up to date, so a config that was taken early still knows what followed."""

    ever: LevelSet  # every level that has been in the pools
    environments: tuple[str, ...] = ()  # each an `EnvironmentSpec`, as JSON
    recipes: dict[str, Recipe] = field(default_factory=dict)  # of those that this process built
    given: object = None  # the config, mapping or path that the user opened the run with

    def opened_with(self, given: object) -> None:
        if given is not None:
            self.given = given
            _opened.append(self)

    def __reduce__(self) -> tuple[object, ...]:
        return Training, (self.ever, self.environments)  # a recipe may hold lambdas


# These outlive their runs, since a script may evaluate after its training function has returned.
_opened: deque[Training] = deque(maxlen=64)


class RunConfig(Config):
    """The `Config` of a run in progress."""

    _training: Training | None = pydantic.PrivateAttr(None)

    @classmethod
    def of_run(cls, config: Curriculum, training: Training) -> RunConfig:
        twin = cls.model_construct(config.model_fields_set, **dict(config))
        twin._training = training
        return twin

    def held_out(self, count: int = 100) -> list[Level]:
        return held_out.default_levels(self.level_set(), training_of(self).ever, count)


def training_of(config: Config) -> Training:
    """Of a config that is from no run, only the levels are known."""
    known = config._training if isinstance(config, RunConfig) else None
    return known or Training(config.level_set())


def training_opened_with(given: object) -> Training | None:
    """Users take the config that they wrote for `run.config`, so it stands for its run."""
    found = [each for each in list(_opened) if _is_same(each.given, given)]
    if len({(each.environments, len(each.ever)) for each in found if each.environments}) > 1:
        raise InvalidArgumentError(
            "several runs were opened with this config, and their environments or levels differ. "
            "Pass config=run.config"
        )
    return max(found, key=lambda each: len(each.environments), default=None)


def _is_same(one: object, other: object) -> bool:
    if isinstance(one, str | os.PathLike) and isinstance(other, str | os.PathLike):
        return os.path.abspath(one) == os.path.abspath(other)
    return one is other
