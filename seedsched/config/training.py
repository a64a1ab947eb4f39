"""What a config knows of the run that it describes: its levels and environments so far."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, SupportsIndex, overload

from seedsched.core.environment import LIMIT_OPTION, EnvironmentSpec
from seedsched.core.levels import Level, LevelSet
from seedsched.errors import InvalidArgumentError, SeedschedError

if TYPE_CHECKING:
    from seedsched.envs.factory import EnvFactory
    from seedsched.run.link import Link
    from seedsched.run.rows import RunStatus

# Cached, because every truncated episode reads `Training.cut_at`.
_parse_spec = functools.lru_cache(64)(EnvironmentSpec.from_json)


class Surroundings(NamedTuple):
    """What lies between a policy and our environment. `EnvironmentSpec` has the same keys."""

    wrappers: Sequence[str] = ()
    recurrent: bool = False
    cut_at: int | None = None


@dataclass(eq=False)
class Training:
    """How a run has been trained so far.

    The run's link keeps this object up to date, so a `run.config` that was taken before training
    still knows what happened later.
    """

    ever: LevelSet  # every level that has been in the pools
    environments: tuple[str, ...] = ()  # each an `EnvironmentSpec`, as JSON
    factories: dict[str, EnvFactory] = field(default_factory=dict)  # built in this process
    trainer: dict[str, object] = field(default_factory=dict)  # settings, if an adapter knows them
    has_log: bool = False  # whether this process has a `RunLog` of the run
    link: Callable[[], Link | None] | None = None  # a weak reference

    @property
    def specs(self) -> list[EnvironmentSpec]:
        return [_parse_spec(text) for text in self.environments]

    @property
    def cut_at(self) -> int | None:
        """The steps after which a wrapper or a loop has cut the episodes, or None."""
        return max((spec.cut_at or 0 for spec in self.specs), default=0) or None

    def check_length(self, longest: float, played_in: EnvironmentSpec) -> None:
        """Refuse an episode longer than training allowed, unless the user chose a step limit."""
        limit = played_in.options.get(LIMIT_OPTION)
        training_limits = [spec.options.get(LIMIT_OPTION) for spec in self.specs]
        has_new_limit = limit is not None and limit not in training_limits
        user_chose_limit = played_in.cut_at or has_new_limit
        if self.cut_at and longest > self.cut_at and not user_chose_limit:
            raise InvalidArgumentError(
                f"in training, a wrapper or a loop cut the episodes after {self.cut_at} steps, and "
                f"a longer episode is not comparable. Pass max_episode_steps={self.cut_at}"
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
    """A list of levels that remembers the pools and the run that the levels are held out from."""

    def __init__(self, levels: Iterable[Level], pools: LevelSet, training: Training | None) -> None:
        super().__init__(levels)
        self.pools = pools
        self.training = training

    @overload
    def __getitem__(self, index: SupportsIndex) -> Level: ...

    @overload
    def __getitem__(self, index: slice) -> HeldOutLevels: ...

    def __getitem__(self, index: SupportsIndex | slice) -> Level | HeldOutLevels:
        if isinstance(index, slice):
            return HeldOutLevels(super().__getitem__(index), self.pools, self.training)
        return super().__getitem__(index)
