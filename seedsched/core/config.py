"""The validated description of a run: its pools, budget and strategy."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Iterator
from typing import Any, Literal

import pydantic

from seedsched.core import limits
from seedsched.core.features import check_features
from seedsched.core.hashing import fingerprint
from seedsched.core.levels import LevelSet, Pool, TaskEntry, check_tasks, checked_name, columns_fit
from seedsched.core.limits import MAX_LEVELS, MAX_POOLS, MAX_SNAPSHOT_BYTES
from seedsched.core.registry import StrategyConfig, shortest_form
from seedsched.core.size import SMALL_SAMPLE, Size, size_of_run
from seedsched.core.validation import BadValue, Int, Model, differences
from seedsched.errors import ConfigError

DEFAULT_STRATEGY = "frontier"


class Curriculum(Model):
    """A curriculum with every level spelled out. `seedsched.Config` adds reading from files."""

    levels: tuple[Pool, ...] = pydantic.Field(description="The pools of training levels.")
    budget: Int | None = pydantic.Field(
        None, description="The most levels that all pools may hold; their total by default."
    )
    strategy: StrategyConfig = pydantic.Field(
        default_factory=lambda: StrategyConfig(name=DEFAULT_STRATEGY),
        description="How levels are chosen: a name, or a mapping with `name` and options.",
    )
    updates: Literal["rounds", "live"] = pydantic.Field(
        "rounds", description="Whether reports wait for advance(), or apply on arrival."
    )
    seed: Int = pydantic.Field(0, ge=0, lt=2**63, description="Seeds the draws, and RLlib.")
    ticket_rounds: Int = pydantic.Field(
        1000,
        ge=1,
        le=30_000,
        description="Rounds after which an episode that its lane left unreported expires.",
    )
    metrics: tuple[str, ...] = pydantic.Field(
        (), description="Figures that episodes report: keys of an environment's last info."
    )

    @pydantic.field_validator("metrics", mode="before")
    @classmethod
    def _plain_metrics(cls, names: Any) -> Any:
        names = [names] if isinstance(names, str) else names or ()
        if not isinstance(names, list | tuple):
            return names
        names = [checked_name("a metric's name", name) for name in names]
        if len(set(names)) < len(names) or len(names) > limits.MAX_METRICS:
            raise ValueError(f"name each metric once, and at most {limits.MAX_METRICS}")
        return names

    @pydantic.model_validator(mode="after")
    def _check(self) -> Curriculum:
        if not 0 < len(self.levels) <= MAX_POOLS:
            raise BadValue(f"give from 1 to {MAX_POOLS} pools, got {len(self.levels)}", "levels")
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
        check_tasks(self._tasks())
        check_features([pool.features for pool in self.levels])
        if not columns_fit([pool.columns for pool in self.levels if pool.columns]):
            raise ValueError(
                f"a run's pools may have {limits.MAX_COLUMNS} columns, with "
                f"{limits.MAX_COLUMN_BYTES >> 20} MiB of JSON in all; name fewer under `columns`"
            )
        self.level_set().check_distinct()
        try:
            self.strategy.check_pools(self.levels)
        except ConfigError as error:
            raise BadValue(str(error), "strategy") from None
        saved = self.size(MAX_SNAPSHOT_BYTES).saved if total > SMALL_SAMPLE else 0
        if saved > MAX_SNAPSHOT_BYTES:
            raise BadValue(
                f"{self.strategy.name} on {total:,} levels could not be saved: it needs "
                f"{saved:,} bytes, and a snapshot's limit is {MAX_SNAPSHOT_BYTES:,}. Use at most "
                f"{total * MAX_SNAPSHOT_BYTES // saved * 9 // 10:,} levels, or another strategy",
                "strategy",
            )
        return self

    def _tasks(self) -> list[TaskEntry]:
        return [t for pool in self.levels for t in (pool.tasks or ()) + (pool.held_out_tasks or ())]

    def size(self, closely_above: int) -> Size:
        """Return the bytes of a run's arrays, as `size_of_run` finds them."""
        return size_of_run(self.levels, self.strategy, len(self.metrics), closely_above)

    def check_playable(self) -> None:
        """Raise `ConfigError` if no new run should have this config. A stored one still opens."""
        self.strategy.parsed().check_playable()

    def why_slow(self) -> str | None:
        """Return the cause and the fix, if the strategy's options are slow on so many levels."""
        return self.strategy.parsed().why_slow(self.levels, self.updates == "live")

    def level_set(self) -> LevelSet:
        return LevelSet(self.levels)

    def to_dict(self) -> dict[str, Any]:
        """Return plain data with defaults filled in, so that later releases read it alike."""
        data = self.model_dump(mode="json", exclude={"levels"})
        return {"levels": [pool.to_dict() for pool in self.levels], **data}

    def differences(self, other: Curriculum) -> list[str]:
        return differences(self.to_dict(), other.to_dict())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Curriculum) and not self.differences(other)

    def __hash__(self) -> int:
        return hash((self.seed, self.budget, self.updates))


def plr_options(strategy: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield a stored strategy if it is a PLR, or else those of its stages that are."""
    if strategy["name"] in ("plr", "robust_plr"):
        yield strategy
    elif strategy["name"] == "stages":
        for stage in strategy["stages"]:
            yield from plr_options(stage["strategy"])


def origin_of(config: dict[str, Any]) -> str:
    """Return the hash by which a reconfigured run knows the config that it began with.

    It leaves out the seed and the columns. Runs store it, so it must never change: a new key is
    left out here while it has its default, as `metrics` and `score_unfinished` are.
    """
    pools = [{k: v for k, v in pool.items() if k != "columns"} for pool in config["levels"]]
    strategy = copy.deepcopy(config["strategy"])
    hashed = config | {"levels": pools, "seed": 0, "strategy": strategy}
    if not hashed["metrics"]:
        del hashed["metrics"]
    for options in plr_options(strategy):
        if not options["score_unfinished"]:
            del options["score_unfinished"]
    return fingerprint(json.dumps(hashed, sort_keys=True))


def mismatches(
    saved: dict[str, Any], given: dict[str, Any], saved_origin: str = "", given_origin: str = ""
) -> list[str]:
    """Return how two configs differ, unless one run has had them in turn.

    If the strategies differ, the last entry has the line that asks for the saved one.
    """
    if saved_origin or given_origin:
        began_with = saved_origin or origin_of(saved)
        if began_with == (given_origin or origin_of(given)):  # which leaves the seed out
            return differences(saved["seed"], given["seed"], "seed")
    if saved["strategy"]["name"] == given["strategy"]["name"]:
        changes = differences(saved, given)
    else:  # then all their options differ too
        old, new = (x | {"strategy": {"name": x["strategy"]["name"]}} for x in (saved, given))
        changes = differences(old, new)
    if saved["strategy"] != given["strategy"] and saved_origin in ("", origin_of(saved)):
        changes.append(_line_to_add(shortest_form(saved["strategy"])))
    return changes


def _line_to_add(strategy: dict[str, object]) -> str:
    text = json.dumps(strategy if len(strategy) > 1 else strategy["name"])
    as_yaml = re.sub(r'"([a-z_]\w+)"', r"\1", text)
    return f"to go on as before, give the curriculum the line `strategy: {as_yaml}`"
