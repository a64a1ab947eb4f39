"""Reads the `state_dict()` of lanes, and puts its episodes on an engine of their own."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from seedsched.config.config import Inexact
from seedsched.core import games
from seedsched.core.levels import Level, Task
from seedsched.envs.engines import selection
from seedsched.envs.engines.base import Engine, EngineSpec
from seedsched.envs.factory import EnvFactory
from seedsched.errors import (
    ConfigError,
    InexactError,
    InvalidArgumentError,
    OtherSettingsError,
    SeedschedWarning,
    SnapshotError,
)
from seedsched.run import arguments
from seedsched.run.worker import Assignment, Worker

State = dict[str, Any]
KIND, VERSION = "environment", 4
_FIX = 'To carry on all the same, load with inexact="allow"'


class SavedEpisode(NamedTuple):
    assignment: Assignment
    playing: bool
    rewards: float  # their sum
    length: int
    engine_state: State


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Raise `SnapshotError` for whatever goes wrong with a state within the block."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ConfigError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise SnapshotError(f"this state is damaged or of another environment: {reason}") from None


def check_settings(changes: Sequence[str], inexact: Inexact | None) -> None:
    """Refuse these `differences` from the saved settings, or warn of them if that is allowed."""
    if inexact not in (None, "refuse", "allow"):
        raise InvalidArgumentError(f'inexact should be "refuse" or "allow", got {inexact!r:.60}')
    if changes:
        problem = f"the state was saved with other settings (saved -> now): {'; '.join(changes)}"
        if inexact != "allow":
            raise OtherSettingsError(problem, f"Restore them. {_FIX}")
        warnings.warn(f"{problem}. Carrying on", SeedschedWarning, stacklevel=2)


def episodes_in(
    state: State, worker: Worker | None, numbers: Sequence[int], run_is_loaded: bool
) -> dict[int, SavedEpisode]:
    """Return the episodes by slot. Raise unless they are of these lanes of the worker."""
    if len(state["slots"]) != len(numbers):
        raise ValueError(f"it has {len(state['slots'])} lanes, not {len(numbers)}")
    episodes = {
        slot: _episode(saved, numbers[slot])
        for slot, saved in enumerate(state["slots"])
        if saved is not None
    }
    if worker is None:
        return episodes
    if state["worker"] is None:
        raise ValueError("it was saved without a worker")
    if [*worker.read_state(state["worker"])[1]] != numbers:
        raise ValueError("it is of other lanes")
    if run_is_loaded:
        for episode in episodes.values():
            worker.checked_id(episode.assignment)  # raises for a level that the run lacks
    return episodes


def _episode(saved: Mapping[str, Any], lane: int) -> SavedEpisode:
    game = games.resolve(saved["env_name"], saved["distribution_mode"])
    seed = arguments.start_level(saved["start_level"])
    level = (
        Task(*game, seed, saved["task"], saved["params"]) if "task" in saved else Level(*game, seed)
    )
    ticket, index = int(saved["ticket"]), int(saved["level_index"])
    return SavedEpisode(
        Assignment(level, ticket, lane, bool(saved["replay"]), index),
        bool(saved["playing"]),
        float(saved["episode_return"]),
        int(saved["length"]),
        saved["engine"],
    )


def engine_for(state: State, factory: EnvFactory, samples: Sequence[Level]) -> Engine:
    """Build the kind of engine that saved the state. Raise if the user has chosen another."""
    saved = EngineSpec(state["engine"], state["procgen_engine"])
    factory = dataclasses.replace(factory, preferred=saved.procgen or factory.preferred)
    engine = factory.engine(samples, len(state["slots"]))
    if engine.spec.label != saved.label:
        engine.close()
        fix = selection.fix_for(saved.procgen)
        raise ValueError(f"its engine is '{saved.label}', not '{engine.spec.label}'{fix}")
    return engine


def replay(engine: Engine, episodes: Mapping[int, SavedEpisode], inexact: Inexact | None) -> bool:
    """Put the episodes on the engine. Returns False if they did not replay, and that is allowed."""
    try:
        for slot, episode in episodes.items():
            engine.load(slot, episode.assignment.level, episode.engine_state)
    except InexactError as error:
        if inexact != "allow":
            raise InexactError(error.reason, _FIX) from None
        warnings.warn(f"{error}, so running episodes start anew", SeedschedWarning, 2)
        return False
    return True
