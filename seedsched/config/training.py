"""What a config knows of the run that it describes: its levels and environments so far."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from seedsched.core.environment import LIMIT_OPTION, EnvironmentSpec
from seedsched.core.levels import Level, LevelSet
from seedsched.errors import InvalidArgumentError, SeedschedError

if TYPE_CHECKING:
    from seedsched.envs.factory import EnvFactory
    from seedsched.run.link import Link
    from seedsched.run.rows import RunStatus

_parsed = functools.lru_cache(64)(EnvironmentSpec.from_json)  # each cut episode reads `cut_at`


class Surroundings(NamedTuple):
    """What a policy has around seedsched's environment. `EnvironmentSpec` has the same keys."""

    wrappers: Sequence[str] = ()
    recurrent: bool = False
    cut_at: int | None = None


@dataclass(eq=False)
class Training:
    """A link keeps this up to date, so a config that was taken early still knows what followed."""

    ever: LevelSet  # every level that has been in the pools
    environments: tuple[str, ...] = ()  # each an `EnvironmentSpec`, as JSON
    factories: dict[str, EnvFactory] = field(default_factory=dict)  # those built in this process
    trainer: dict[str, object] = field(default_factory=dict)  # its settings, if an adapter knows
    has_log: bool = False  # in this process
    link: Callable[[], Link | None] | None = None  # a weak reference

    @property
    def specs(self) -> list[EnvironmentSpec]:
        return [_parsed(text) for text in self.environments]

    @property
    def cut_at(self) -> int | None:
        """The steps after which a wrapper or a loop has cut the episodes, if one has."""
        return max((spec.cut_at or 0 for spec in self.specs), default=0) or None

    def check_length(self, longest: float, played_in: EnvironmentSpec) -> None:
        """Refuse an episode that outlasts training's, unless the user has given it a limit."""
        not_given = (None, *(spec.options.get(LIMIT_OPTION) for spec in self.specs))
        has_limit = played_in.cut_at or played_in.options.get(LIMIT_OPTION) not in not_given
        if self.cut_at and longest > self.cut_at and not has_limit:
            raise InvalidArgumentError(
                f"in training, a wrapper or a loop cut the episodes after {self.cut_at} steps, and "
                f"a longer one is not comparable. Pass max_episode_steps={self.cut_at}"
            )

    def status(self, top: int) -> RunStatus | None:
        """Catch up with the run and return its status. None if the run has gone."""
        link = self.link() if self.link else None
        if link is not None and link.reachable():
            with contextlib.suppress(SeedschedError):
                link.synced()
                return link.status(top)
        return None

    def __reduce__(self) -> tuple[object, ...]:
        return Training, (self.ever, self.environments)  # a factory may hold lambdas


class HeldOutLevels(list[Level]):
    """A list of levels that knows the pools, and the run, that they are held out from."""

    def __init__(self, levels: Iterable[Level], pools: LevelSet, training: Training | None) -> None:
        super().__init__(levels)
        self.pools, self.training = pools, training

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return (
            HeldOutLevels(found, self.pools, self.training) if isinstance(index, slice) else found
        )
