"""An episode's life on each lane: ask for a level, play it, report the outcome."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from seedsched.core import games
from seedsched.core.levels import Level
from seedsched.core.reports import UNKNOWN
from seedsched.envs import callers
from seedsched.envs.engines.base import Engine, Step, lanes_where
from seedsched.envs.engines.gym_engine import refuse_running_statistics
from seedsched.envs.level_source import LevelSource
from seedsched.errors import DaemonError, InvalidArgumentError, SeedschedError
from seedsched.run import arguments
from seedsched.run.view import RunView
from seedsched.run.worker import Assignment, Worker

NO_TICKET = -1
_MANY = 8  # for fewer lanes at once, single calls to the worker are faster than its array calls
_STEPS_BETWEEN_LOOKS = 8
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
        self._ones = np.ones_like(self.lengths)
        self.facts = {key: np.zeros(len(numbers), dtype) for key, dtype in _FACTS.items()}
        self.level_ids = np.zeros(len(numbers), np.int64)  # which outlast a `reconfigure`
        self._since_look_ahead = 0  # steps
        self.shows_final = True  # whether users get the last observation of an episode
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

    def end_truncated(self, slots: Iterable[int]) -> None:
        """Before a reset, report the episodes that an outer time limit has ended.

        Abandoning those would leave the curriculum with only the short ones.
        """
        running = [slot for slot in slots if self.playing[slot]]
        if self.worker is None or self.torn or not running:
            return
        limit = callers.outer_time_limit()
        for slot in running:
            if (length := self.lengths.item(slot)) >= limit:
                self.worker.report(self._running(slot), self.returns.item(slot), length)
                self.playing[slot] = False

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
        infos = self.start(levels)
        self.torn = others_torn
        return infos

    def start(self, levels: Mapping[int, Level | None]) -> dict[int, dict[str, Any]]:
        """Within a step or reset, begin an episode on these slots, and abandon any that run."""
        drawn: dict[int, Assignment] = {}
        infos = {}
        self._assign(levels, drawn)
        for slot, assignment in drawn.items():
            infos[slot] = self.engine.start(slot, assignment.level)
            self.set(slot, assignment, True, 0.0, 0)
        return infos

    def _assign(self, levels: Mapping[int, Level | None], drawn: dict[int, Assignment]) -> None:
        """Put each slot's next episode in `drawn`. If this raises, that holds the ones it got."""
        worker = self.worker
        for slot, level in levels.items():
            last, was_playing = self.assignments[slot], self.playing[slot]
            self.playing[slot] = False
            if worker is None:
                level = level or self.level_source.following(
                    last.level if last else None, slot, len(self.numbers)
                )
                drawn[slot] = Assignment(level, NO_TICKET, slot, False, NO_TICKET)
            elif last and was_playing:
                worker.abandon(last)
        if worker is None:
            return
        assignment_of = worker.next_level
        if len(levels) >= _MANY:
            worker.next_levels([self.numbers[slot] for slot in levels])
            assignment_of = worker.running
        for slot in levels:
            drawn[slot] = assignment_of(self.numbers[slot])
            self._make_room_for(drawn[slot].level)

    def set(
        self, slot: int, assignment: Assignment, playing: bool, total: float, length: int
    ) -> None:
        self.assignments[slot], facts = assignment, self.facts
        self.playing[slot], self.returns[slot], self.lengths[slot] = playing, total, length
        for column, value in zip(facts.values(), _facts(assignment), strict=False):
            column[slot] = value
        if assignment.level.name is not None and "task" not in facts:
            facts["task"] = np.full(len(self.numbers), None, object)
        if "task" in facts:
            facts["task"][slot] = assignment.level.name
        if self.worker is not None:
            self.level_ids[slot] = self.worker.number_of(assignment)

    def info(self, slot: int) -> dict[str, Any]:
        assignment = self._running(slot)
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
        if self.engine.builds_levels:
            self._look_ahead()
        self.torn = True
        drawn: dict[int, Assignment] = {}
        if idle := lanes_where(self.playing, False):
            self._draw_for(idle, drawn)
        starts = {slot: assignment.level for slot, assignment in drawn.items()}
        step = self.engine.step(actions, self.playing, starts, self.shows_final)
        self.returns += step.rewards
        self.lengths += self._ones
        for slot, assignment in drawn.items():
            self.set(slot, assignment, True, 0.0, 0)
        ended = sorted({*lanes_where(step.terminated), *lanes_where(step.truncated)})
        for slot in ended:
            self.playing[slot] = False
        if ended and self.worker is not None:
            self._report(self.worker, ended, step)
        if finish is not None:
            finish(step, ended)
        self.torn = False
        return step, ended

    def _draw_for(self, idle: list[int], drawn: dict[int, Assignment]) -> None:
        try:
            self._assign(dict.fromkeys(idle), drawn)
        except DaemonError:
            self.torn = bool(drawn)  # after an outage, the step can be tried again
            raise

    def _look_ahead(self) -> None:
        """Every few steps, tell the engine which level each slot will play next."""
        self._since_look_ahead += 1
        if self._since_look_ahead < _STEPS_BETWEEN_LOOKS:
            return
        self._since_look_ahead, worker = 0, self.worker
        if worker is None:
            lasts = enumerate(each and each.level for each in self.assignments)
            self.engine.prepare(
                [self.level_source.coming(x, i, len(self.numbers)) for i, x in lasts]
            )
        elif not worker.view.live:
            indices = worker.upcoming(1, indices=True)[self.numbers, 0].tolist()
            self.engine.prepare([worker.levels[i] for i in indices if 0 <= i < len(worker.levels)])

    def _report(self, worker: Worker, ended: list[int], step: Step) -> None:
        names = worker.metrics
        metrics = [declared_metrics(step.infos.get(slot, {}), names) for slot in ended]
        if len(ended) < _MANY:
            for slot, values in zip(ended, metrics, strict=True):
                success = step.successes.item(slot)
                worker.report(
                    self._running(slot),
                    self.returns.item(slot),
                    self.lengths.item(slot),
                    success=None if success == UNKNOWN else success,
                    metrics=values,
                )
            return
        for slot in ended:
            worker.resume(self._running(slot))  # the user may have drawn for its lane too
        columns = np.array([arguments.checked_metrics(each, names) for each in metrics]).T
        worker.report_lanes(
            [self.numbers[slot] for slot in ended],
            self.returns[ended],
            self.lengths[ended],
            np.where(step.successes[ended] == UNKNOWN, np.nan, step.successes[ended]),
            metrics=dict(zip(names, columns, strict=True)),
        )

    def _running(self, slot: int) -> Assignment:
        assignment = self.assignments[slot]
        assert assignment is not None
        return assignment

    def close(self) -> None:
        self.closed = True
        self.forget_episodes()
        self.engine.close()
