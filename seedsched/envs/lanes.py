"""An episode's life on each lane: ask for a level, play it, report the outcome."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from seedsched.core import games
from seedsched.core.levels import Level
from seedsched.core.reports import UNKNOWN
from seedsched.envs.engines.base import Engine, Step
from seedsched.envs.engines.gym_engine import refuse_running_statistics
from seedsched.envs.level_source import LevelSource
from seedsched.errors import DaemonError, InvalidArgumentError, SeedschedError
from seedsched.run.view import RunView
from seedsched.run.worker import Assignment, Worker

NO_TICKET = -1
TORN = "a step or reset was cut short by an error or a signal, so the lanes are half way through it"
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
    """Return the metrics that an episode's last info holds. NaN there stands for a missing one."""
    return {name: info[name] for name in names if name in info and np.all(info[name] == info[name])}


class Lanes:
    """An environment's episodes. Slot i of its engine plays lane `numbers[i]` of its worker."""

    def __init__(
        self,
        make_engine: Callable[[str | None, Sequence[Level]], Engine],
        describe: Callable[[RunView], None],
        level_source: LevelSource,
        worker: Worker | None,
        numbers: Sequence[int],
        settings: Mapping[str, object],
    ) -> None:
        """Build the engine.

        `make_engine` takes the Procgen engine to prefer, and a level of each game.

        `describe` tells a run how the environments are built. A saved state must have the same
        `settings`.
        """
        self.make_engine, self.describe, self.settings = make_engine, describe, dict(settings)
        self.samples = {(x.env_name, x.distribution_mode): x for x in level_source.samples}
        self.engine = self._new_engine(None)
        if worker is not None:
            refuse_running_statistics(self.engine)
            describe(worker.view)
        self.level_source, self.worker, self.numbers = level_source, worker, list(numbers)
        self.assignments: list[Assignment | None] = [None] * len(numbers)
        self.playing = np.zeros(len(numbers), bool)
        self.returns = np.zeros(len(numbers))
        self.lengths = np.zeros(len(numbers), np.int64)
        self.facts = {key: np.zeros(len(numbers), dtype) for key, dtype in _FACTS.items()}
        self.level_ids = np.zeros(len(numbers), np.int64)  # which outlast a `reconfigure`
        self.closed = False
        self.torn = False  # while a step or reset is under way, and after one that raised

    def _new_engine(self, preferred: str | None) -> Engine:
        return self.make_engine(preferred, list(self.samples.values()))

    def _make_room_for(self, level: Level) -> None:
        """Rebuild Procgen's engine if `reconfigure` has added this level's game."""
        game = (level.env_name, level.distribution_mode)
        if game in self.samples or level.env_name not in games.GAMES or self.worker is None:
            return
        self.samples[game] = level
        old, self.engine = self.engine, self._new_engine(self.engine.spec.procgen)
        for slot, assignment in enumerate(self.assignments):
            if assignment is not None:
                self.engine.load(slot, assignment.level, old.save(slot))
        old.close()

    def forget_episodes(self) -> None:
        self.assignments = [None] * len(self.numbers)
        self.playing[:] = False

    def reset(self, levels: Mapping[int, Level | None]) -> dict[int, dict[str, Any]]:
        """Begin an episode on each of these slots. Returns the environments' own infos."""
        if self.worker is not None and any(levels.values()):
            raise InvalidArgumentError(
                "with a worker, the curriculum chooses the levels, within its budget; "
                "to play a chosen level, make an environment without a worker"
            )
        if self.closed:  # Stable-Baselines3's checker, for one, resets after a close
            self.engine, self.closed = self._new_engine(self.engine.spec.procgen), False
        others_torn, self.torn = self.torn and len(levels) < len(self.numbers), True
        infos = {slot: self.start(slot, level) for slot, level in levels.items()}
        self.torn = others_torn
        return infos

    def start(self, slot: int, level: Level | None = None) -> dict[str, Any]:
        """Within a step or reset, begin an episode, and abandon one that runs."""
        assignment = self._assign(slot, level)
        info = self.engine.start(slot, assignment.level)
        self.set(slot, assignment, True, 0.0, 0)
        return info

    def _assign(self, slot: int, level: Level | None) -> Assignment:
        last = self.assignments[slot]
        if self.worker is None:
            self.playing[slot] = False
            level = level or self.level_source.following(
                last.level if last else None, slot, len(self.numbers)
            )
            return Assignment(level, NO_TICKET, slot, False, NO_TICKET)
        if last and self.playing[slot]:
            self.playing[slot] = False
            self.worker.abandon(last)
        assignment = self.worker.next_level(self.numbers[slot])
        self._make_room_for(assignment.level)
        return assignment

    def set(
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
            self.level_ids[slot] = self.worker.number_of(assignment)

    def info(self, slot: int) -> dict[str, Any]:
        assignment = self.assignments[slot]
        assert assignment is not None
        info = dict(zip(_FACTS, _facts(assignment), strict=True))
        if assignment.level.name is not None:
            info["task"] = assignment.level.name
        if self.worker is not None and self.level_ids[slot] != assignment.level_index:
            info["level_number"] = int(self.level_ids[slot])  # max_mc keeps records by that
        return info

    def step(
        self, actions: Any, finish: Callable[[Step, list[int]], None] | None = None
    ) -> tuple[Step, list[int]]:
        """Step the playing slots and start the others. Also returns the slots that ended.

        `finish` gets the same, and is part of the step: unless it returns, the lanes are torn.
        """
        if self.torn:
            raise ResetNeededError(f"{TORN}. Call reset(), or load a state")
        actions = self.engine.checked(actions)
        self.torn = True
        drawn = self._draw_for_idle_slots()
        step = self.engine.step(actions, self.playing, {slot: a.level for slot, a in drawn.items()})
        self.returns += step.rewards
        self.lengths += self.playing
        for slot, assignment in drawn.items():
            self.set(slot, assignment, True, 0.0, 0)
        ended = (step.terminated | step.truncated).nonzero()[0].tolist()
        for slot in ended:
            self.playing[slot] = False
        if self.worker is not None:
            for slot in ended:
                self._report(self.worker, slot, step)
        if finish is not None:
            finish(step, ended)
        self.torn = False
        return step, ended

    def _draw_for_idle_slots(self) -> dict[int, Assignment]:
        drawn: dict[int, Assignment] = {}
        try:
            for slot in (~self.playing).nonzero()[0].tolist():
                drawn[slot] = self._assign(slot, None)
        except DaemonError:
            self.torn = bool(drawn)  # after an outage, the step can be tried again
            raise
        return drawn

    def _report(self, worker: Worker, slot: int, step: Step) -> None:
        assignment, success = self.assignments[slot], step.successes[slot]
        assert assignment is not None
        worker.report(
            assignment,
            float(self.returns[slot]),
            int(self.lengths[slot]),
            success=None if success == UNKNOWN else bool(success),
            metrics=declared_metrics(step.infos.get(slot, {}), worker.metrics),
        )

    def close(self) -> None:
        self.closed = True
        self.forget_episodes()
        self.engine.close()
