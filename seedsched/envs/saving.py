"""Reads a `Lanes.state_dict()`, and loads its episodes into a new engine."""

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
KIND = "environment"
VERSION = 4
_FIX = 'To carry on all the same, load with inexact="allow"'


class SavedEpisode(NamedTuple):
    """The episode of one slot, as a state holds it."""

    assignment: Assignment
    playing: bool
    reward_sum: float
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
    state: State, worker: Worker | None, lane_numbers: Sequence[int], run_is_loaded: bool
) -> dict[int, SavedEpisode]:
    """Return the episodes by slot. Raise unless they were saved on these lanes of the worker."""
    if len(state["slots"]) != len(lane_numbers):
        raise ValueError(f"it has {len(state['slots'])} lanes, not {len(lane_numbers)}")
    episodes = {
        slot: _episode(saved, lane_numbers[slot])
        for slot, saved in enumerate(state["slots"])
        if saved is not None
    }
    if worker is None:
        return episodes
    if state["worker"] is None:
        raise ValueError("it was saved without a worker")
    _, ordinals_by_lane, _ = worker.read_state(state["worker"])
    if list(ordinals_by_lane) != lane_numbers:
        raise ValueError("it is of other lanes")
    if run_is_loaded:
        for episode in episodes.values():
            worker.checked_id(episode.assignment)  # raises for a level that the run lacks
    return episodes


def _episode(saved: State, lane: int) -> SavedEpisode:
    game = games.resolve(saved["env_name"], saved["distribution_mode"])
    seed = arguments.start_level(saved["start_level"])
    if "task" in saved:
        level: Level = Task(*game, seed, saved["task"], saved["params"])
    else:
        level = Level(*game, seed)
    ticket = int(saved["ticket"])
    level_index = int(saved["level_index"])
    return SavedEpisode(
        assignment=Assignment(level, ticket, lane, bool(saved["replay"]), level_index),
        playing=bool(saved["playing"]),
        reward_sum=float(saved["episode_return"]),
        length=int(saved["length"]),
        engine_state=saved["engine"],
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
    """Load the episodes into the engine, and return whether they all replayed exactly.

    An episode that does not replay is an error, unless `inexact` is "allow".
    """
    try:
        for slot, episode in episodes.items():
            engine.load(slot, episode.assignment.level, episode.engine_state)
    except InexactError as error:
        if inexact != "allow":
            raise InexactError(error.reason, _FIX) from None
        warnings.warn(f"{error}, so running episodes start anew", SeedschedWarning, stacklevel=2)
        return False
    return True
