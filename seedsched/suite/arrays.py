"""Makes an environment for the PPO out of a world whose lanes all step in one array operation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import numpy as np

from seedsched.core.levels import HELD_OUT_START, Level
from seedsched.evaluation.results import Played
from seedsched.run.worker import Worker
from seedsched.suite.mlp import MLP
from seedsched.suite.ppo import AgentStep, PPOSettings, sample


class World(Protocol):
    features: int
    actions: int
    limit: int  # steps in an episode

    def begin(self, lane: int, level: Level) -> None: ...

    def observe(self) -> np.ndarray: ...

    def step(self, actions: np.ndarray, ages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rewards, and where episodes end before their limit. Ages count this step."""


MakeWorld = Callable[[int, np.random.Generator], World]  # given its lanes


def spoiled(level: Level, every: int) -> bool:
    """Spoiled levels share their pools with sound ones, so a strategy must find them one by one."""
    return level.start_level < HELD_OUT_START and level.start_level % every == 0


class ArrayAgent:
    def __init__(self, make_world: MakeWorld, worker: Worker, ppo: PPOSettings, seed: int) -> None:
        self._make_world, self._worker = make_world, worker
        self._world = world = make_world(worker.lanes, np.random.default_rng([seed, 1]))
        self.network = MLP([world.features, 128, 128, world.actions + 1], ppo, seed)
        self._draws = np.zeros((worker.lanes, 3), np.int64)
        self._ages, self._returns = np.zeros(worker.lanes, int), np.zeros(worker.lanes)
        for lane in range(worker.lanes):
            self._begin(lane)

    def _begin(self, lane: int) -> None:
        drawn = self._worker.next_level(lane)
        self._draws[lane] = drawn.ticket, drawn.level_index, drawn.replay
        self._ages[lane] = self._returns[lane] = 0
        self._world.begin(lane, drawn.level)

    def observe(self) -> np.ndarray:
        return self._world.observe()

    def drawn(self) -> np.ndarray:
        return self._draws.copy()

    def step(self, actions: np.ndarray) -> AgentStep:
        self._ages += 1
        rewards, ended = self._world.step(actions, self._ages)
        self._returns += rewards
        cut = ~ended & (self._ages == self._world.limit)
        finals = self._world.observe()[cut] if cut.any() else None
        for lane in np.flatnonzero(dones := ended | cut).tolist():
            outcome = self._returns.item(lane), self._ages.item(lane)
            self._worker.report(self._worker.running(lane), *outcome)
            self._begin(lane)
        return AgentStep(rewards, dones, cut, finals)

    def play(self, levels: list[Level], rng: np.random.Generator) -> list[Played]:
        world, playing = self._make_world(len(levels), rng), np.ones(len(levels), bool)
        for lane, level in enumerate(levels):
            world.begin(lane, level)
        returns, lengths = np.zeros(len(levels)), np.zeros(len(levels), int)
        for age in range(1, world.limit + 1):
            actions = sample(self.network(world.observe()), rng)
            rewards, ended = world.step(actions, np.full(len(levels), age))
            returns += rewards * playing
            lengths += playing
            playing &= ~ended
        episodes = zip(levels, returns.tolist(), lengths.tolist(), strict=True)
        return [Played(number, *each, None) for number, each in enumerate(episodes)]

    def close(self) -> None:
        pass
