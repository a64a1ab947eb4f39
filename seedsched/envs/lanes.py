"""An episode's life on each lane: ask for a level, play it, report the outcome."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from seedsched.core import games
from seedsched.core.levels import Level, Task
from seedsched.core.reports import UNKNOWN
from seedsched.envs.choice import Choice
from seedsched.envs.engines import registry, selection
from seedsched.envs.engines.protocol import Engine, Step
from seedsched.envs.engines.seeded import refuse_running_statistics
from seedsched.errors import ConfigError, InvalidArgumentError, SeedschedError, SnapshotError
from seedsched.run import arguments
from seedsched.run.handle import Run, run_of
from seedsched.run.pickling import PicklesNoToken
from seedsched.run.worker import Assignment, Worker

# Version 1 lacks a vector environment's `steps` and a slot's task, and version 2 lacks `repeats`.
STATE_VERSION = 3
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


def declared_metrics(info: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """Those that an episode's last info holds. NaN there stands for a missing one."""
    return {name: info[name] for name in names if name in info and np.all(info[name] == info[name])}


def _saved_level(saved: Mapping[str, Any]) -> Level:
    game = games.resolve(saved["env_name"], saved["distribution_mode"])
    seed = arguments.start_level(saved["start_level"])
    return (
        Task(*game, seed, saved["task"], saved["params"]) if "task" in saved else Level(*game, seed)
    )


class Lanes(PicklesNoToken):
    """Slot i of the engine plays lane `numbers[i]` of the worker, if there is a worker."""

    def __init__(
        self,
        make_engine: Callable[[str | None, Sequence[Level]], Engine],
        describe: Callable[[Run], None],
        choice: Choice,
        worker: Worker | None,
        numbers: Sequence[int],
    ) -> None:
        """`make_engine` takes the Procgen engine to prefer, if any, and a level of each game.

        `describe` tells a run how the environments are built.
        """
        self._make_engine, self._describe = make_engine, describe
        self._samples = {(x.env_name, x.distribution_mode): x for x in choice.samples}
        self.engine = self._new_engine(None)
        if worker is not None:
            refuse_running_statistics(self.engine)
            describe(run_of(worker))
        self.choice, self.worker, self.numbers = choice, worker, list(numbers)
        self.assignments: list[Assignment | None] = [None] * len(numbers)
        self.playing = np.zeros(len(numbers), bool)
        self.returns = np.zeros(len(numbers))
        self.lengths = np.zeros(len(numbers), np.int64)
        self.facts = {key: np.zeros(len(numbers), dtype) for key, dtype in _FACTS.items()}
        self.level_numbers = np.zeros(len(numbers), np.int64)  # which outlast a `reconfigure`
        self.closed = False

    def _new_engine(self, preferred: str | None) -> Engine:
        return self._make_engine(preferred, list(self._samples.values()))

    def _make_room_for(self, level: Level) -> None:
        """Procgen's engine is built for its games, and `reconfigure` may have added one."""
        game = (level.env_name, level.distribution_mode)
        if game in self._samples or level.env_name not in games.GAMES or self.worker is None:
            return
        self._samples[game] = level
        old, self.engine = self.engine, self._new_engine(registry.family(self.engine.name))
        for slot, assignment in enumerate(self.assignments):
            if assignment is not None:
                self.engine.load(slot, assignment.level, old.save(slot))
        old.close()

    def forget_episodes(self) -> None:
        self.assignments = [None] * len(self.numbers)
        self.playing[:] = False

    def start(self, slot: int, level: Level | None = None) -> dict[str, Any]:
        """Begin an episode, abandoning one that runs. Returns the environment's own info."""
        if self.closed:  # Stable-Baselines3's checker, for one, resets after a close
            self.engine, self.closed = self._new_engine(registry.family(self.engine.name)), False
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
        assignment = self.worker.next_level(self.numbers[slot])
        self._make_room_for(assignment.level)
        return assignment

    def _set(
        self, slot: int, assignment: Assignment, playing: bool, total: float, length: int
    ) -> None:
        self.assignments[slot] = assignment
        self.playing[slot], self.returns[slot], self.lengths[slot] = playing, total, length
        for key, value in zip(_FACTS, _facts(assignment), strict=True):
            self.facts[key][slot] = value
        if assignment.level.name is not None and "task" not in self.facts:
            self.facts["task"] = np.full(len(self.numbers), None, object)
        if "task" in self.facts:
            self.facts["task"][slot] = assignment.level.name
        if self.worker is not None:
            self.level_numbers[slot] = self.worker.number_of(assignment)

    def info(self, slot: int) -> dict[str, Any]:
        assignment = self.assignments[slot]
        assert assignment is not None
        info = dict(zip(_FACTS, _facts(assignment), strict=True))
        if assignment.level.name is not None:
            info["task"] = assignment.level.name
        if self.worker is not None and self.level_numbers[slot] != assignment.level_index:
            info["level_number"] = int(self.level_numbers[slot])  # max_mc keeps records by that
        return info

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
                metrics=declared_metrics(step.infos.get(slot, {}), self.worker.metrics),
            )
        return step, ended

    def state_dict(self) -> dict[str, Any]:
        slots = [
            {
                **self.info(slot),
                **({"params": dict(assignment.level.params)} if assignment.level.name else {}),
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
            "repeats": self.choice.repeats,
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
            self._describe(run_of(self.worker))  # its state may predate these environments
        if engine is not self.engine:
            self.engine.close()
            self.engine = engine
        self.forget_episodes()
        self.choice.repeats = bool(state.get("repeats", True))
        for _, assignment, *_ in loads:
            self._make_room_for(assignment.level)
        for slot, assignment, progress, saved in loads:
            if self.worker is not None:
                self.worker.resume(assignment)
            self.engine.load(slot, assignment.level, saved)
            self._set(slot, assignment, *progress)

    def _engine_for(self, saved: str) -> Engine:
        """The engine to load a state on: the one that saved it, unless the user chose another."""
        wanted, current = registry.family(saved), registry.family(self.engine.name)
        if wanted is None or current in (None, wanted):
            return self.engine
        return self._new_engine(wanted)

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
            level, index = _saved_level(saved), int(saved["level_index"])
            assignment = Assignment(
                level, int(saved["ticket"]), self.numbers[slot], bool(saved["replay"]), index
            )
            if self.worker is not None:
                try:
                    self.worker.number_of(assignment)
                except InvalidArgumentError:
                    raise ValueError(
                        f"{level} is not in this run, or not in the same place"
                    ) from None
            engine.check(level, saved["engine"])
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
