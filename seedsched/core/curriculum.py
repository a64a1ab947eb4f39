"""The validated description of a run: its pools, budget and strategy."""

from __future__ import annotations

from typing import Any, Literal

import pydantic

from seedsched.core.levels import LevelSet, Pool
from seedsched.core.limits import MAX_LEVELS, MAX_POOLS, MAX_SNAPSHOT_BYTES
from seedsched.core.model import Model, Whole, differences
from seedsched.core.sizes import BYTES_PER_LEVEL, Size
from seedsched.core.strategies import StrategyConfig
from seedsched.errors import ConfigError


class Curriculum(Model):
    """A curriculum with every level spelled out. `seedsched.Config` adds reading from files."""

    levels: tuple[Pool, ...] = pydantic.Field(description="The pools of training levels.")
    budget: Whole | None = pydantic.Field(
        None, description="The most levels that all pools may hold; their total by default."
    )
    strategy: StrategyConfig = pydantic.Field(
        default_factory=lambda: StrategyConfig(name="plr"),
        description="How levels are chosen: a name, or a mapping with `name` and options.",
    )
    updates: Literal["rounds", "live"] = pydantic.Field(
        "rounds", description="Whether reports wait for advance(), or apply on arrival."
    )
    seed: Whole = pydantic.Field(0, ge=0, lt=2**63, description="Seeds the draws, and RLlib.")
    ticket_rounds: Whole = pydantic.Field(
        1000, ge=1, le=30_000, description="Rounds after which an unreported ticket expires."
    )

    @pydantic.model_validator(mode="after")
    def _check(self) -> Curriculum:
        if not 0 < len(self.levels) <= MAX_POOLS:
            raise ValueError(f"levels: give from 1 to {MAX_POOLS} pools, got {len(self.levels)}")
        total = sum(pool.size for pool in self.levels)
        if total > MAX_LEVELS:
            raise ValueError(f"the pools hold {total:,} levels; the limit is {MAX_LEVELS:,}")
        if self.budget is None:
            self.__dict__["budget"] = total
        elif total > self.budget:
            raise ValueError(
                f"the pools hold {total} levels, over the budget of {self.budget}; "
                "raise budget or remove levels"
            )
        names = [pool.name for pool in self.levels if pool.name is not None]
        if len(set(names)) < len(names):
            raise ValueError(f"two pools are named {max(names, key=names.count)!r}")
        self.level_set().check_distinct()
        try:
            self.strategy.check_pools(self.levels)
        except ConfigError as error:
            raise ValueError(f"strategy: {error}") from None
        if (saved := self.state_size().saved) > MAX_SNAPSHOT_BYTES:
            raise ValueError(
                f"strategy: {self.strategy.name} on {total:,} levels could not be saved: it needs "
                f"{saved:,} bytes, and a snapshot's limit is {MAX_SNAPSHOT_BYTES:,}. Use at most "
                f"{total * MAX_SNAPSHOT_BYTES // saved * 9 // 10:,} levels, or another strategy"
            )
        return self

    def state_size(self) -> Size:
        """The bytes that a run of this curriculum holds once all its levels have been played."""
        levels = sum(pool.size for pool in self.levels)
        listed = sum(len(pool.seeds or ()) for pool in self.levels)
        own = Size(saved=BYTES_PER_LEVEL, derived=12).times(levels)
        seeds = Size(saved=11, derived=48).times(listed)  # as JSON, and as Python's integers
        return own.plus(seeds).plus(self.strategy.parsed().state_size(self.levels))

    def level_set(self) -> LevelSet:
        return LevelSet(self.levels)

    def to_dict(self) -> dict[str, Any]:
        """Plain data with defaults filled in, so that it means the same in later releases."""
        data = self.model_dump(mode="json", exclude={"levels"})
        pools = [pool.model_dump(mode="json", exclude_none=True) for pool in self.levels]
        return {"levels": pools, **data}

    def differences(self, other: Curriculum) -> list[str]:
        return differences(self.to_dict(), other.to_dict())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Curriculum) and self.to_dict() == other.to_dict()

    def __hash__(self) -> int:
        return hash((self.seed, self.budget, self.updates))
