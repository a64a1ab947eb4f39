"""Hands what a run has learned to another config: its own next one, or a new run's."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from seedsched.core.budget import Budget
from seedsched.core.config import Curriculum, origin_of
from seedsched.core.levels import LevelSet
from seedsched.core.run_state import RunState
from seedsched.core.strategies import LevelHistory, PreviousStrategy
from seedsched.errors import ConfigError

_FIXED = ("seed", "updates", "ticket_rounds")


def revised_config(config: Curriculum, changes: Mapping[str, Any]) -> Curriculum:
    """Return `config` with the keys of `changes` replaced, so the budget never rises unasked."""
    kept = dict(config) | {key: value for key, value in changes.items() if value is not None}
    new = Curriculum(**kept)
    if new.strategy != config.strategy:
        new.check_playable()
    for key in _FIXED:
        if getattr(new, key) != getattr(config, key):
            raise ConfigError(
                f"{key} cannot change during a run, and this one's is {getattr(config, key)!r}; "
                "leave it out"
            )
    if dropped := [name for name in config.metrics if name not in new.metrics]:
        raise ConfigError(f"metrics can be added, but not removed; keep {', '.join(dropped)}")
    # Reports give metrics by position, so those of before stay first.
    metrics = tuple(dict.fromkeys(config.metrics + new.metrics))
    return new if metrics == new.metrics else new.model_copy(update={"metrics": metrics})


def reconfigure(state: RunState, config: Curriculum, reserved: np.ndarray) -> list[str]:
    """Make `state` follow a `revised_config`. The `reserved` levels may yet be played."""
    if config.to_dict() == state.config.to_dict():
        return []
    old, levels = state.catalog, config.level_set()
    catalog = old.following(levels, config.metrics, origin_of(state.config.to_dict()))
    budget = Budget(len(catalog.ever))
    budget.count(np.flatnonzero(state.budget.started))
    budget.count(np.intersect1d(reserved, catalog.retired()))
    spent = budget.retired(catalog)
    # A run that is already over its budget may still change, if that takes it no further.
    so_far = len(old.current) + len(state.retired())
    allowed = max(config.budget or 0, so_far if so_far > (state.config.budget or 0) else 0)
    if len(levels) + len(spent) > allowed:
        raise ConfigError(
            f"the pools hold {len(levels):,} levels, and the run has trained on {len(spent):,} "
            f"others, such as {catalog.ever[int(spent[0])]}. Together they are over the budget of "
            f"{config.budget:,}; add fewer levels, or raise `budget`"
        )
    steering = state.steering.renumbered(catalog.indices(old.ids(np.arange(len(old.current)))))
    ids = catalog.ids(np.arange(len(levels)))
    past = _past(state, config, np.where(ids < len(old.ever), ids, -1))

    state.statistics = state.statistics.taken(_padded(len(old.ever), len(catalog.ever)))
    state.budget = budget
    state.adopt(config, catalog)
    state.steering = steering
    state.take_over(past)
    added = int(np.count_nonzero(old.current.find(levels) < 0))
    if steering.overrides and added:
        return [f"{added:,} new level(s) get no draws until set_weights is called again"]
    return []


def warm_started_run(old: RunState, config: Curriculum) -> RunState:
    """Return a new run that begins with what `old` knows of the levels that they share."""
    state = RunState.new(config)
    state.adopt(config, state.catalog.after(old.catalog))
    ids = old.catalog.ever.find(state.levels)
    for index in np.flatnonzero(ids >= 0).tolist() if state.levels.has_tasks else ():
        if old.catalog.ever[int(ids[index])].params != state.levels[index].params:
            ids[index] = -1  # another task under the same name
    metrics = [
        old.config.metrics.index(name) if name in old.config.metrics else -1
        for name in config.metrics
    ]
    others = np.full(len(state.catalog.ever) - len(ids), -1)  # they use none of the budget
    state.statistics = old.statistics.taken(np.r_[ids, others], metrics)
    state.budget = Budget(len(state.catalog.ever))
    state.budget.count(np.flatnonzero(state.statistics.episodes))
    state.episodes = int(state.statistics.episodes.sum())
    state.statistics.last_played = (
        state.statistics.last_played + state.episodes - old.episodes
    ).clip(0)
    past = _past(old, config, ids)
    # Stages count rounds and steps, and those of the new run start from 0.
    past = past.alone() if config.strategy.name == "stages" else past
    state.take_over(dataclasses.replace(past, round=0, steps=0))
    state.check_strategy()
    return state


def _padded(old: int, new: int) -> np.ndarray:
    return np.r_[np.arange(old), np.full(new - old, -1)]


def _larger(old: RunState) -> dict[str, Any] | None:
    """Return the blank state of a user's strategy for more levels, if it can be built for those."""
    if old.custom and old.config.strategy.name != "stages":
        with contextlib.suppress(Exception):
            return old.new_strategy(LevelSet([*old.levels.pools, old.levels.pools[0]])).state_dict()
    return None


def _past(old: RunState, config: Curriculum, ids: np.ndarray) -> LevelHistory:
    """Return what `old` knows of the levels of `config`. `ids` has their ids in `old`, or -1."""
    known = ids >= 0
    rows = old.level_rows(ids * known, with_probabilities=False)
    previous = None
    if config.strategy.name == old.config.strategy.name and not old.stands_in:
        learned = copy.deepcopy(old.strategy.state_dict())
        previous = PreviousStrategy(
            old.config.strategy.model_dump(mode="json"),
            old.levels,
            learned,
            old.new_strategy().state_dict(),
            np.where(known, old.catalog.indices(ids * known), -1),
            _larger(old) if len(ids) == len(old.levels) else None,
        )
    return LevelHistory(
        rows["episodes"] * known,
        np.where(known, rows["mean_return"], np.nan),
        np.where(known, rows["success_rate"], np.nan),
        np.where(known, rows["score"], np.nan),
        old.round,
        int(old.statistics.steps.sum()),
        previous,
    )
