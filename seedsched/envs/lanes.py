"""An episode's life on each lane: ask for a level, play it, report the outcome."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from seedsched.core import games
from seedsched.core.levels import Level
from seedsched.core.reports import UNKNOWN
from seedsched.envs.choice import Choice
from seedsched.envs.engines import registry, selection
from seedsched.envs.engines.protocol import Engine, Step
from seedsched.errors import ConfigError, InvalidArgumentError, SeedschedError, SnapshotError
from seedsched.run import arguments
from seedsched.run.pickling import PicklesNoToken
from seedsched.run.worker import Assignment, Worker

STATE_VERSION = 2  # version 1 lacks a vector environment's `steps`
NO_TICKET = -1
_FACTS = {
    "env_name": object,
    "distribution_mode": object,
    "start_level": np.int64,
    "ticket": np.int64,
    "level_index": np.int64,
    "replay": bool,
}


class ResetNeededError(SeedschedError, gym.error.ResetNeeded):
    """`step` was called with no episode running."""


def _facts(assignment: Assignment) -> tuple[Any, ...]:
    level, ticket, _, replay, index = assignment
    return level.env_name, level.distribution_mode, level.start_level, ticket, index, replay


class Lanes(PicklesNoToken):
    """Slot i of the engine plays lane `numbers[i]` of the worker, if there is a worker."""

    def __init__(
        self,
        make_engine: Callable[[str | None], Engine],
        choice: Choice,
        worker: Worker | None,
        numbers: Sequence[int],
    ) -> None:
        """`make_engine` takes the Procgen engine to prefer, or None for the usual one."""
        self._make_engine = make_engine
        self.engine = make_engine(None)
        self.choice, self.worker, self.numbers = choice, worker, list(numbers)
        self.assignments: list[Assignment | None] = [None] * len(numbers)
        self.playing = np.zeros(len(numbers), bool)
        self.returns = np.zeros(len(numbers))
        self.lengths = np.zeros(len(numbers), np.int64)
        self.facts = {key: np.zeros(len(numbers), dtype) for key, dtype in _FACTS.items()}
        self.closed = False

    def forget_episodes(self) -> None:
        self.assignments = [None] * len(self.numbers)
        self.playing[:] = False

    def start(self, slot: int, level: Level | None = None) -> dict[str, Any]:
        """Begin an episode, abandoning one that runs. Returns the environment's own info."""
        if self.closed:  # Stable-Baselines3's checker, for one, resets after a close
            self.engine, self.closed = self._make_engine(registry.family(self.engine.name)), False
        assignment = self._assign(slot, level)
        info = self.engine.start(slot, assignment.level)
        self._set(slot, assignment, True, 0.0, 0)
        return info

    def _assign(self, slot: int, level: Level | None) -> Assignment:
        last = self.assignments[slot]
        if self.worker is None:
            self.playing[slot] = False
            level = level or self.choice.following(
                last.level if last else None, slot, len(self.numbers)
            )
            return Assignment(level, NO_TICKET, slot, False, NO_TICKET)
        if level is not None:
            raise InvalidArgumentError(
                "with a worker, the curriculum chooses the levels, within its budget; "
                "to play a chosen level, make an environment without a worker"
            )
        if last and self.playing[slot]:
            self.playing[slot] = False
            self.worker.abandon(last)
        return self.worker.next_level(self.numbers[slot])

    def _set(
        self, slot: int, assignment: Assignment, playing: bool, total: float, length: int
    ) -> None:
        self.assignments[slot] = assignment
        self.playing[slot], self.returns[slot], self.lengths[slot] = playing, total, length
        for column, value in zip(self.facts.values(), _facts(assignment), strict=True):
            column[slot] = value

    def info(self, slot: int) -> dict[str, Any]:
        assignment = self.assignments[slot]
        assert assignment is not None
        return dict(zip(_FACTS, _facts(assignment), strict=True))

    def step(self, actions: Any) -> tuple[Step, list[int]]:
        """Step the playing slots and start the others. Also returns the slots that ended."""
        actions = self.engine.checked(actions)
        idle = (~self.playing).nonzero()[0].tolist()
        drawn = {slot: self._assign(slot, None) for slot in idle}
        step = self.engine.step(actions, self.playing, {slot: a.level for slot, a in drawn.items()})
        self.returns += step.rewards
        self.lengths += self.playing
        for slot, assignment in drawn.items():
            self._set(slot, assignment, True, 0.0, 0)
        ended = (step.terminated | step.truncated).nonzero()[0].tolist()
        for slot in ended:
            self.playing[slot] = False
        for slot in ended if self.worker is not None else ():
            assignment, success = self.assignments[slot], step.successes[slot]
            assert self.worker is not None and assignment is not None
            self.worker.report(
                assignment,
                float(self.returns[slot]),
                int(self.lengths[slot]),
                success=None if success == UNKNOWN else bool(success),
            )
        return step, ended

    def state_dict(self) -> dict[str, Any]:
        slots = [
            {
                **self.info(slot),
                "playing": bool(self.playing[slot]),
                "episode_return": float(self.returns[slot]),
                "length": int(self.lengths[slot]),
                "engine": self.engine.save(slot),
            }
            if assignment
            else None
            for slot, assignment in enumerate(self.assignments)
        ]
        return {
            "kind": "environment",
            "version": STATE_VERSION,
            "engine": self.engine.name,
            "slots": slots,
            "worker": self.worker.state_dict(self.numbers) if self.worker else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        arguments.saved_state(state, "environment", STATE_VERSION)
        engine = self._engine_for(str(state.get("engine")))
        try:
            loads = self._check(state, engine)
        except (KeyError, TypeError, ValueError, IndexError, AttributeError, ConfigError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise SnapshotError(
                f"this state is damaged or of another environment: {reason}"
            ) from None
        if self.worker is not None:
            self.worker.load_state_dict(state["worker"])
        if engine is not self.engine:
            self.engine.close()
            self.engine = engine
        self.forget_episodes()
        for slot, assignment, progress, saved in loads:
            self.engine.load(slot, assignment.level, saved)
            self._set(slot, assignment, *progress)

    def _engine_for(self, saved: str) -> Engine:
        """The engine to load a state on: the one that saved it, unless the user chose another."""
        wanted, current = registry.family(saved), registry.family(self.engine.name)
        if wanted is None or current in (None, wanted):
            return self.engine
        return self._make_engine(wanted)

    def _check(
        self, state: dict[str, Any], engine: Engine
    ) -> list[tuple[int, Assignment, Any, Any]]:
        if state["engine"] != engine.name:
            cure = selection.cure_for(registry.family(state["engine"]))
            raise ValueError(f"its engine is {state['engine']!r}, not {engine.name!r}{cure}")
        if len(state["slots"]) != len(self.numbers):
            raise ValueError(f"it has {len(state['slots'])} lanes, not {len(self.numbers)}")
        if self.worker is not None:
            if state["worker"] is None:
                raise ValueError("it was saved without a worker")
            if [lane for lane, _ in state["worker"]["ordinals"]] != self.numbers:
                raise ValueError("it is of other lanes")
        loads = []
        for slot, saved in enumerate(state["slots"]):
            if saved is None:
                continue
            game = games.resolve(saved["env_name"], saved["distribution_mode"])
            level = Level(*game, arguments.start_level(saved["start_level"]))
            index = int(saved["level_index"])
            if self.worker is not None and self.worker.levels[index] != level:
                raise ValueError(f"{level} is not in this run, or not in the same place")
            engine.check(level, saved["engine"])
            assignment = Assignment(
                level, int(saved["ticket"]), self.numbers[slot], bool(saved["replay"]), index
            )
            progress = (
                bool(saved["playing"]),
                float(saved["episode_return"]),
                int(saved["length"]),
            )
            loads.append((slot, assignment, progress, saved["engine"]))
        return loads

    def close(self) -> None:
        self.closed = True
        self.forget_episodes()
        self.engine.close()
