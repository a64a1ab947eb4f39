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
    def _plain_metrics(cls, given: object) -> object:
        listed = [given] if isinstance(given, str) else given or ()
        if not isinstance(listed, list | tuple):
            return listed  # pydantic refuses it
        names = [checked_name("a metric's name", name) for name in listed]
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
            self.__dict__["budget"] = total  # the model is frozen
        elif total > self.budget:
            raise ValueError(
                f"the pools hold {total} levels, over the budget of {self.budget}; "
                "raise budget or remove levels"
            )
        names = [pool.name for pool in self.levels if pool.name is not None]
        if len(set(names)) < len(names):
            repeated = max(names, key=names.count)
            raise ValueError(f"two pools are named {repeated!r}")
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
        if total > SMALL_SAMPLE:
            self._check_snapshot_size(total)
        return self

    def _check_snapshot_size(self, levels: int) -> None:
        saved = self.size(refine_above=MAX_SNAPSHOT_BYTES).saved
        if saved > MAX_SNAPSHOT_BYTES:
            levels_that_fit = levels * MAX_SNAPSHOT_BYTES // saved
            advised = levels_that_fit * 9 // 10  # with a margin, since the size is an estimate
            raise BadValue(
                f"{self.strategy.name} on {levels:,} levels could not be saved: it needs "
                f"{saved:,} bytes, and a snapshot's limit is {MAX_SNAPSHOT_BYTES:,}. Use at most "
                f"{advised:,} levels, or another strategy",
                "strategy",
            )

    def _tasks(self) -> list[TaskEntry]:
        return [entry for pool in self.levels for entry in pool.all_task_entries()]

    def size(self, refine_above: int) -> Size:
        """Return the bytes of a run's arrays, as `size_of_run` estimates them."""
        return size_of_run(self.levels, self.strategy, len(self.metrics), refine_above)

    def check_playable(self) -> None:
        """Raise `ConfigError` if no new run should have this config. A stored run still opens."""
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
    """Yield the options of each PLR in a stored strategy: the strategy itself, or its stages."""
    if strategy["name"] in ("plr", "robust_plr"):
        yield strategy
    elif strategy["name"] == "stages":
        for stage in strategy["stages"]:
            yield from plr_options(stage["strategy"])


def origin_of(config: dict[str, Any]) -> str:
    """Return the hash by which a reconfigured run recognises its first config.

    The hash leaves out the seed and the columns. Runs store the hash, so it must never change:
    leave out any new key while the key has its default, as for `metrics` and `score_unfinished`.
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
    """Return a line for each difference between two configs.

    If a reconfigured run has had both configs, only their seeds are compared. If the strategies
    differ, the last line says how to ask for the saved strategy.
    """
    if saved_origin or given_origin:
        saved_first = saved_origin or origin_of(saved)
        given_first = given_origin or origin_of(given)
        if saved_first == given_first:  # an origin leaves the seed out
            return differences(saved["seed"], given["seed"], "seed")
    if saved["strategy"]["name"] == given["strategy"]["name"]:
        changes = differences(saved, given)
    else:  # all the options differ too, and listing them would not help
        changes = differences(_without_strategy_options(saved), _without_strategy_options(given))
    if saved["strategy"] != given["strategy"] and saved_origin in ("", origin_of(saved)):
        changes.append(_line_to_add(shortest_form(saved["strategy"])))
    return changes


def _without_strategy_options(config: dict[str, Any]) -> dict[str, Any]:
    return config | {"strategy": {"name": config["strategy"]["name"]}}


def _line_to_add(strategy: dict[str, object]) -> str:
    has_options = len(strategy) > 1
    text = json.dumps(strategy if has_options else strategy["name"])
    as_yaml = re.sub(r'"([a-z_]\w+)"', r"\1", text)  # plain words need no quotes
    return f"to go on as before, give the curriculum the line `strategy: {as_yaml}`"
