"""MiniGrid as a world, and two ways to spoil some of its training levels."""

import gymnasium as gym
import numpy as np

from suite.arrays import HELD_OUT
from suite.grid_table import WON, GridTable


def spoiled(level, every: int) -> bool:
    """Spoiled levels share their pools with sound ones, so a strategy must find them one by one."""
    return level.start_level < HELD_OUT and level.start_level % every == 0


class Grids:
    def __init__(self, make_env, levels) -> None:
        self.table = GridTable(make_env, levels)
        self.features = self.table.observations.shape[1]
        self.actions, self.limit = self.table.actions, self.table.limit

    def open(self, lanes: int, rng: np.random.Generator) -> None:
        self.states = np.zeros(lanes, int)

    def begin(self, lanes: np.ndarray, levels: np.ndarray) -> None:
        self.states[lanes] = self.table.firsts[levels]

    def observe(self) -> np.ndarray:
        return self.table.observations[self.states]

    def step(self, actions: np.ndarray, ages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        after = self.table.step(self.states, actions)
        ended = after < 0
        self.states = np.where(ended, self.states, after)
        return (after == WON) * (1 - 0.9 * ages / self.limit), ended


class _WithoutGoal(gym.Wrapper):
    def reset(self, **options):
        first = super().reset(**options)  # the goal is too far away to be in this view
        cells = self.unwrapped.grid.grid
        cells[:] = [None if cell and cell.type == "goal" else cell for cell in cells]
        return first


class UnwinnableGrids(Grids):
    """Every second level has no goal."""

    def __init__(self, make_env, levels) -> None:
        def make(level):
            return _WithoutGoal(make_env(level)) if spoiled(level, 2) else make_env(level)

        super().__init__(make, levels)


class ChanceGrids(Grids):
    """Every third level ends at random, whatever the agent does, and a coin decides if it pays."""

    def __init__(self, make_env, levels) -> None:
        super().__init__(make_env, levels)
        self.by_chance = np.array([spoiled(level, 3) for level in levels])

    def open(self, lanes: int, rng: np.random.Generator) -> None:
        super().open(lanes, rng)
        self.rng, self.tossing = rng, np.zeros(lanes, bool)

    def begin(self, lanes: np.ndarray, levels: np.ndarray) -> None:
        super().begin(lanes, levels)
        self.tossing[lanes] = self.by_chance[levels]

    def step(self, actions: np.ndarray, ages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rewards, ended = super().step(actions, ages)
        over = (self.rng.random(len(ages)) < 1 / 30) | (ages == self.limit)
        tosses = over * self.rng.integers(2, size=len(ages))
        return np.where(self.tossing, tosses, rewards), np.where(self.tossing, over, ended)
