"""The PPO's agent for worlds whose lanes all step together, in NumPy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import numpy as np

from seedsched.core.levels import HELD_OUT_START, Level
from seedsched.evaluation.results import Played
from seedsched.run.worker import Worker
from seedsched.suite.mlp import MLP
from seedsched.suite.ppo import AgentStep, PPOSettings, sample_actions


class World(Protocol):
    """The rules of a task, with the state of each lane."""

    observation_size: int
    action_count: int
    time_limit: int  # in steps

    def begin(self, lane: int, level: Level) -> None: ...

    def observe(self) -> np.ndarray: ...

    def step(self, actions: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rewards, and which episodes have terminated. The caller applies `time_limit`.

        `lengths` has the steps of each lane's episode so far, this step included.
        """


MakeWorld = Callable[[int, np.random.Generator], World]  # the int is the number of lanes


def spoiled(level: Level, every: int) -> bool:
    """Return whether a task makes this level useless to train on. No held-out level is spoiled.

    Spoiled levels share their pools with normal levels, so a strategy must find them one by one.
    """
    return level.start_level < HELD_OUT_START and level.start_level % every == 0


class ArrayAgent:
    """An MLP that plays a worker's levels in a `World`."""

    def __init__(self, make_world: MakeWorld, worker: Worker, ppo: PPOSettings, seed: int) -> None:
        self._make_world = make_world
        self._worker = worker
        self._world = make_world(worker.lanes, np.random.default_rng([seed, 1]))
        outputs = self._world.action_count + 1  # the logits, and the value
        self.network = MLP([self._world.observation_size, 128, 128, outputs], ppo, seed)
        self._assignments = np.zeros((worker.lanes, 3), np.int64)
        self._lengths = np.zeros(worker.lanes, int)
        self._returns = np.zeros(worker.lanes)
        for lane in range(worker.lanes):
            self._begin(lane)

    def _begin(self, lane: int) -> None:
        assignment = self._worker.next_level(lane)
        self._assignments[lane] = assignment.ticket, assignment.level_index, assignment.replay
        self._lengths[lane] = 0
        self._returns[lane] = 0
        self._world.begin(lane, assignment.level)

    def observe(self) -> np.ndarray:
        return self._world.observe()

    def assignments(self) -> np.ndarray:
        return self._assignments.copy()

    def step(self, actions: np.ndarray) -> AgentStep:
        self._lengths += 1
        rewards, terminated = self._world.step(actions, self._lengths)
        self._returns += rewards
        truncated = ~terminated & (self._lengths == self._world.time_limit)
        final_observations = self._world.observe()[truncated] if truncated.any() else None
        dones = terminated | truncated
        for lane in np.flatnonzero(dones).tolist():
            assignment = self._worker.running(lane)
            self._worker.report(assignment, self._returns.item(lane), self._lengths.item(lane))
            self._begin(lane)
        return AgentStep(rewards, dones, truncated, final_observations)

    def play(self, levels: list[Level], rng: np.random.Generator) -> list[Played]:
        lanes = len(levels)
        world = self._make_world(lanes, rng)
        for lane, level in enumerate(levels):
            world.begin(lane, level)
        playing = np.ones(lanes, bool)
        returns = np.zeros(lanes)
        lengths = np.zeros(lanes, int)
        for step in range(1, world.time_limit + 1):
            actions = sample_actions(self.network(world.observe()), rng)
            rewards, terminated = world.step(actions, np.full(lanes, step))
            returns += rewards * playing  # a lane whose episode has ended adds nothing more
            lengths += playing
            playing &= ~terminated
        return [
            Played(lane, level, returns.item(lane), lengths.item(lane), success=None)
            for lane, level in enumerate(levels)
        ]

    def close(self) -> None:
        pass
