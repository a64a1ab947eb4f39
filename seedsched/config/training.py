"""What a config knows of the run that it describes: its levels and environments so far."""

from __future__ import annotations

import os
import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from seedsched.core.level_ids import Catalog
from seedsched.core.levels import LevelSet
from seedsched.errors import InvalidArgumentError

if TYPE_CHECKING:
    from seedsched.envs.factory import EnvFactory


@dataclass(eq=False)
class Training:
    """A link keeps this up to date, so a config that was taken early still knows what followed."""

    ever: LevelSet  # every level that has been in the pools
    environments: tuple[str, ...] = ()  # each an `EnvironmentSpec`, as JSON
    factories: dict[str, EnvFactory] = field(default_factory=dict)  # those built in this process
    given: object = None  # the config, mapping or path that the user opened the run with

    def opened_with(self, given: object) -> None:
        self.given = given
        _opened[self] = None

    def follow(self, catalog: Catalog, environments: tuple[str, ...]) -> None:
        self.ever, self.environments = catalog.ever, environments
        if self.given is not None and (environments or catalog.generation or catalog.renumbered):
            _outliving.add(self)

    def __reduce__(self) -> tuple[object, ...]:
        return Training, (self.ever, self.environments)  # a factory may hold lambdas


_opened: weakref.WeakKeyDictionary[Training, None] = weakref.WeakKeyDictionary()
# Those that know more than their config. A script may evaluate after its run has gone.
_outliving: set[Training] = set()


def training_opened_with(given: object) -> Training | None:
    """Return the `Training` of the run that was opened with this config, mapping or path."""
    opened = (reference() for reference in _opened.keyrefs())
    found = [each for each in opened if each and _is_same(each.given, given)]
    if len({(each.environments, len(each.ever)) for each in found if each.environments}) > 1:
        raise InvalidArgumentError(
            "several runs were opened with this config, and their environments or levels differ. "
            "Pass config=run.config"
        )
    return max(found, key=lambda each: (len(each.environments), len(each.ever)), default=None)


def _is_same(one: object, other: object) -> bool:
    if isinstance(one, str | os.PathLike) and isinstance(other, str | os.PathLike):
        return os.path.abspath(one) == os.path.abspath(other)
    return one is other
