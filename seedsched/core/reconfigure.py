"""Carries what a run has learned over to another config, of the same run or of a new run."""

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

_FIXED_KEYS = ("seed", "updates", "ticket_rounds")


def revised_config(config: Curriculum, changes: Mapping[str, Any]) -> Curriculum:
    """Return `config` with the keys of `changes` replaced. The budget stays unless it is given."""
    given = {key: value for key, value in changes.items() if value is not None}
    new = Curriculum(**(dict(config) | given))
    if new.strategy != config.strategy:
        new.check_playable()
    for key in _FIXED_KEYS:
        if getattr(new, key) != getattr(config, key):
            raise ConfigError(
                f"{key} cannot change during a run, and this run's is {getattr(config, key)!r}; "
                "leave it out"
            )
    dropped = [name for name in config.metrics if name not in new.metrics]
    if dropped:
        raise ConfigError(f"metrics can be added, but not removed; keep {', '.join(dropped)}")
    # Reports give metrics by position, so the old metrics stay first.
    metrics = tuple(dict.fromkeys(config.metrics + new.metrics))
    return new if metrics == new.metrics else new.model_copy(update={"metrics": metrics})


def reconfigure(state: RunState, config: Curriculum, reserved: np.ndarray) -> list[str]:
    """Switch `state` to a `revised_config`, and return warnings.

    `reserved` has the ids of the levels that workers have fetched ahead, and may yet play.
    """
    if config.to_dict() == state.config.to_dict():
        return []
    old_catalog = state.catalog
    levels = config.level_set()
    catalog = old_catalog.following(levels, config.metrics, origin_of(state.config.to_dict()))
    budget = Budget(len(catalog.ever))
    budget.count(np.flatnonzero(state.budget.started))
    budget.count(np.intersect1d(reserved, catalog.retired()))
    retired = budget.retired(catalog)
    allowed = config.budget or 0
    counted_so_far = len(old_catalog.current) + len(state.retired())
    if counted_so_far > (state.config.budget or 0):
        # A run that is already over its budget may still change, if it goes no further over.
        allowed = max(allowed, counted_so_far)
    if len(levels) + len(retired) > allowed:
        raise ConfigError(
            f"the pools hold {len(levels):,} levels, and the run has trained on {len(retired):,} "
            f"others, such as {catalog.ever[int(retired[0])]}. Together they are over the budget "
            f"of {config.budget:,}; add fewer levels, or raise `budget`"
        )
    new_indices = catalog.indices(
        old_catalog.ids(np.arange(len(old_catalog.current)))
    )  # by old index
    steering = state.steering.renumbered(new_indices)
    ids = catalog.ids(np.arange(len(levels)))
    history = _level_history(state, config, np.where(ids < len(old_catalog.ever), ids, -1))

    state.statistics = state.statistics.taken(
        _same_ids_then_new(len(old_catalog.ever), len(catalog.ever))
    )
    state.budget = budget
    state.adopt(config, catalog)
    state.steering = steering
    state.take_over(history)
    added = int(np.count_nonzero(old_catalog.current.find(levels) < 0))
    if steering.overrides and added:
        return [f"{added:,} new level(s) get no draws until set_weights is called again"]
    return []


def warm_started_run(old: RunState, config: Curriculum) -> RunState:
    """Return a new run that begins with what `old` knows of the levels that they share."""
    state = RunState.new(config)
    state.adopt(config, state.catalog.after(old.catalog))
    old_ids = old.catalog.ever.find(state.levels)
    if state.levels.has_tasks:
        for index in np.flatnonzero(old_ids >= 0).tolist():
            if old.catalog.ever[int(old_ids[index])].params != state.levels[index].params:
                old_ids[index] = -1  # another task under the same name
    metrics = [
        old.config.metrics.index(name) if name in old.config.metrics else -1
        for name in config.metrics
    ]
    # The levels that only the old run had get no statistics, and so use none of the budget.
    only_old = np.full(len(state.catalog.ever) - len(old_ids), -1)
    state.statistics = old.statistics.taken(np.r_[old_ids, only_old], metrics)
    state.budget = Budget(len(state.catalog.ever))
    state.budget.count(np.flatnonzero(state.statistics.episodes))
    state.episodes = int(state.statistics.episodes.sum())
    # Time is counted in episodes, and the new run has only the episodes of the shared levels.
    last_played = state.statistics.last_played + state.episodes - old.episodes
    state.statistics.last_played = last_played.clip(0)
    history = _level_history(old, config, old_ids)
    if config.strategy.name == "stages":
        history = (
            history.without_previous()
        )  # stages count rounds and steps, which start again from 0
    state.take_over(dataclasses.replace(history, round=0, steps=0))
    state.check_strategy()
    return state


def _same_ids_then_new(old_count: int, new_count: int) -> np.ndarray:
    """Return each level's old id, or -1 for a new level."""
    return np.r_[np.arange(old_count), np.full(new_count - old_count, -1)]


def _larger_blank_state(old: RunState) -> dict[str, Any] | None:
    """Return the state of a user's strategy when new and given more levels; None if that fails."""
    if old.custom and old.config.strategy.name != "stages":
        with contextlib.suppress(Exception):
            more_levels = LevelSet([*old.levels.pools, old.levels.pools[0]])
            return old.new_strategy(more_levels).state_dict()
    return None


def _level_history(old: RunState, config: Curriculum, ids: np.ndarray) -> LevelHistory:
    """Return what `old` knows of the levels of `config`. `ids` has their ids in `old`, or -1."""
    known = ids >= 0
    valid_ids = np.where(known, ids, 0)  # what is read for an unknown level is masked below
    rows = old.level_rows(valid_ids, with_probabilities=False)
    previous = None
    if config.strategy.name == old.config.strategy.name and not old.stands_in:
        learned = copy.deepcopy(old.strategy.state_dict())
        previous = PreviousStrategy(
            options=old.config.strategy.model_dump(mode="json"),
            levels=old.levels,
            state=learned,
            blank=old.new_strategy().state_dict(),
            places=np.where(known, old.catalog.indices(valid_ids), -1),
            larger=_larger_blank_state(old) if len(ids) == len(old.levels) else None,
        )
    return LevelHistory(
        episodes=np.where(known, rows["episodes"], 0),
        mean_returns=np.where(known, rows["mean_return"], np.nan),
        success_rates=np.where(known, rows["success_rate"], np.nan),
        scores=np.where(known, rows["score"], np.nan),
        round=old.round,
        steps=int(old.statistics.steps.sum()),
        previous=previous,
    )
