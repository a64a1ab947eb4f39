"""The `state_dict()` of an environment's lanes. A save or a load is whole, or changes nothing."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from seedsched.config.config import Inexact
from seedsched.core import games
from seedsched.core.levels import Level, Task
from seedsched.core.validation import differences
from seedsched.envs.engines import selection
from seedsched.envs.engines.base import Engine, EngineSpec
from seedsched.envs.lanes import TORN, Lanes
from seedsched.errors import (
    ConfigError,
    InexactError,
    InvalidArgumentError,
    OtherSettingsError,
    SeedschedWarning,
    SnapshotError,
)
from seedsched.migrations.checkpoints import upgrade_environment
from seedsched.run import arguments
from seedsched.run.worker import Assignment

VERSION = 3
_CURE = 'To carry on all the same, load with inexact="allow"'


def state_of(lanes: Lanes) -> dict[str, Any]:
    if lanes.closed:
        raise InvalidArgumentError("the environment is closed; save its state before close()")
    if lanes.torn:
        raise InexactError(f"{TORN}, and there is no state to save. Keep your last checkpoint")
    slots = [
        {
            **lanes.info(slot),
            **({"params": dict(assignment.level.params)} if assignment.level.name else {}),
            "playing": bool(lanes.playing[slot]),
            "episode_return": float(lanes.returns[slot]),
            "length": int(lanes.lengths[slot]),
            "engine": lanes.engine.save(slot),
        }
        if assignment
        else None
        for slot, assignment in enumerate(lanes.assignments)
    ]
    return {
        "kind": "environment",
        "version": VERSION,
        "engine": str(lanes.engine.spec),
        "settings": dict(lanes.settings),
        "slots": slots,
        "repeats": lanes.level_source.repeats,
        "worker": lanes.worker.state_dict(lanes.numbers) if lanes.worker else None,
    }


def check_settings(changes: Sequence[str], inexact: Inexact | None) -> None:
    """Refuse these `differences` from the saved settings, or warn of them if that is allowed."""
    if inexact not in (None, "refuse", "allow"):
        raise InvalidArgumentError(f'inexact should be "refuse" or "allow", got {inexact!r:.60}')
    if changes:
        problem = f"the state was saved with other settings (saved -> now): {'; '.join(changes)}"
        if inexact != "allow":
            raise OtherSettingsError(problem, f"Restore them. {_CURE}")
        warnings.warn(f"{problem}. Carrying on", SeedschedWarning, stacklevel=2)


class _Episode(NamedTuple):
    assignment: Assignment
    playing: bool
    episode_return: float
    length: int
    engine_state: dict[str, Any]


class Load(contextlib.AbstractContextManager["Load"]):
    """A state that was checked, and put on an engine of its own. Only `commit` changes the lanes.

    Attributes:
        state: The state, in today's format.
        exact: False if the episodes did not replay, and that was allowed.
    """

    def __init__(
        self,
        lanes: Lanes,
        state: dict[str, Any],
        inexact: Inexact | None,
        *,
        run_is_loaded: bool = True,
        numbers: Sequence[int] | None = None,
    ) -> None:
        """Check a state. `numbers` are the worker's lanes to play from now on, if those change."""
        arguments.saved_state(state, "environment", VERSION)
        self.state = upgrade_environment(state)
        self._lanes, self._numbers = lanes, list(numbers or lanes.numbers)
        with contextlib.ExitStack() as stack:
            try:
                self._episodes = self._read(run_is_loaded)
                self._engine = stack.enter_context(contextlib.closing(self._new_engine()))
                for episode in self._episodes.values():
                    self._engine.check(episode.assignment.level, episode.engine_state)
            except (LookupError, TypeError, ValueError, AttributeError, ConfigError) as error:
                reason = f"it lacks {error}" if isinstance(error, KeyError) else error
                raise SnapshotError(
                    f"this state is damaged or of another environment: {reason}"
                ) from None
            saved = self.state["settings"]
            check_settings([] if saved is None else differences(saved, lanes.settings), inexact)
            self.exact = self._replay(inexact)
            self._uncommitted = stack.pop_all()

    def __exit__(self, *exception: object) -> None:
        self._uncommitted.close()

    def _read(self, run_is_loaded: bool) -> dict[int, _Episode]:
        state, worker = self.state, self._lanes.worker
        if len(state["slots"]) != len(self._numbers):
            raise ValueError(f"it has {len(state['slots'])} lanes, not {len(self._numbers)}")
        if worker is not None:
            if state["worker"] is None:
                raise ValueError("it was saved without a worker")
            if [*worker.read_state(state["worker"])[1]] != self._numbers:
                raise ValueError("it is of other lanes")
        episodes = {
            slot: _episode(saved, self._numbers[slot])
            for slot, saved in enumerate(state["slots"])
            if saved is not None
        }
        if worker is not None and run_is_loaded:
            for assignment, *_ in episodes.values():
                try:
                    worker.number_of(assignment)
                except InvalidArgumentError:
                    raise ValueError(f"{assignment.level} is not in this run") from None
        return episodes

    def _new_engine(self) -> Engine:
        """Build the kind of engine that saved the state, unless the user chose another."""
        lanes, saved = self._lanes, EngineSpec.parse(self.state["engine"])
        self._samples = lanes.samples.copy()
        for level in (episode.assignment.level for episode in self._episodes.values()):
            if lanes.worker is not None and level.env_name in games.GAMES:  # `reconfigure` added it
                self._samples.setdefault((level.env_name, level.distribution_mode), level)
        current = lanes.engine.spec.procgen
        wanted = current and (saved.procgen or current)
        engine = lanes.make_engine(wanted, list(self._samples.values()))
        if engine.spec != saved:
            engine.close()
            cure = selection.cure_for(saved.procgen)
            raise ValueError(f"its engine is '{saved}', not '{engine.spec}'{cure}")
        return engine

    def _replay(self, inexact: Inexact | None) -> bool:
        try:
            for slot, episode in self._episodes.items():
                self._engine.load(slot, episode.assignment.level, episode.engine_state)
        except InexactError as error:
            if inexact != "allow":
                raise InexactError(error.reason, _CURE) from None
            warnings.warn(f"{error}, so running episodes start anew", SeedschedWarning, 2)
            return False
        return True

    def commit(self) -> None:
        """Put the state in place. Unless the load is `exact`, the lanes then need a reset."""
        lanes, worker = self._lanes, self._lanes.worker
        if worker is not None:
            worker.load_state_dict(self.state["worker"])
            lanes.torn = True
            lanes.describe(worker.view)  # its state may predate these environments
        old, lanes.engine, lanes.samples = lanes.engine, self._engine, self._samples
        self._uncommitted.pop_all()
        lanes.numbers, lanes.closed = self._numbers, False
        lanes.level_source.repeats = bool(self.state["repeats"])
        lanes.forget_episodes()
        for slot, (assignment, playing, episode_return, length, _) in self._episodes.items():
            if worker is not None:
                worker.resume(assignment)
            if self.exact:
                lanes.set(slot, assignment, playing, episode_return, length)
            elif worker is not None and playing:
                worker.abandon(assignment)
        lanes.torn = False
        old.close()


def _episode(saved: Mapping[str, Any], lane: int) -> _Episode:
    game = games.resolve(saved["env_name"], saved["distribution_mode"])
    seed = arguments.start_level(saved["start_level"])
    level = (
        Task(*game, seed, saved["task"], saved["params"]) if "task" in saved else Level(*game, seed)
    )
    ticket, index = int(saved["ticket"]), int(saved["level_index"])
    return _Episode(
        Assignment(level, ticket, lane, bool(saved["replay"]), index),
        bool(saved["playing"]),
        float(saved["episode_return"]),
        int(saved["length"]),
        saved["engine"],
    )
