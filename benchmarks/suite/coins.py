"""A world with dense rewards: walk a field for 40 steps, pick up coins, and keep off the hazards.

A level's id says how many cells in a hundred are hazards, as in `Hazards20-v0`.
"""

import re

import numpy as np

from suite.grids import spoiled

_EMPTY, _WALL, _COIN, _HAZARD = range(4)
_SIDE, _SIGHT = 11, 2  # the field, and how far the agent sees
_ROW = _SIDE + 2 * _SIGHT  # a row of the field with its walls
_START = _ROW * _ROW // 2
_MOVES = np.array([-_ROW, _ROW, -1, 1])
_VIEW = np.add.outer(*(np.arange(-_SIGHT, _SIGHT + 1) * step for step in (_ROW, 1))).ravel()
_LOOKS = np.eye(4, dtype=np.float32)[:, 1:]


def _field(level) -> np.ndarray:
    hazards = int(re.search(r"\d+", level.env_name)[0]) / 100
    rng = np.random.default_rng([level.start_level, round(100 * hazards)])
    coins = rng.uniform(0.1, 0.3)
    shares = {_EMPTY: 1 - coins - hazards, _COIN: coins, _HAZARD: hazards}
    inner = rng.choice(list(shares), (_SIDE, _SIDE), p=list(shares.values()))
    cells = np.pad(inner, _SIGHT, constant_values=_WALL).ravel()
    cells[_START] = _EMPTY
    return cells


class Coins:
    """A hazard ends the episode."""

    features, actions, limit = 3 * len(_VIEW), len(_MOVES), 40
    rewards = np.array([0, 0, 1.0, 0])  # for stepping onto each kind of cell
    deadly = True

    def __init__(self, levels) -> None:
        self.fields = np.array([_field(level) for level in levels])

    def open(self, lanes: int, rng: np.random.Generator) -> None:
        self.cells = np.zeros((lanes, _ROW * _ROW), int)
        self.lanes, self.places = np.arange(lanes), np.full(lanes, _START)

    def begin(self, lanes: np.ndarray, levels: np.ndarray) -> None:
        self.cells[lanes], self.places[lanes] = self.fields[levels], _START

    def observe(self) -> np.ndarray:
        seen = self.cells[self.lanes[:, None], self.places[:, None] + _VIEW]
        return _LOOKS[seen].reshape(len(seen), -1)

    def step(self, actions: np.ndarray, ages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ahead = self.places + _MOVES[actions]
        found = self.cells[self.lanes, ahead]
        self.places = np.where(found == _WALL, self.places, ahead)
        self.cells[self.lanes, self.places] = _EMPTY
        return self.rewards[found], self.deadly & (found == _HAZARD)


class Harvest(Coins):
    """A hazard only costs a coin, so all episodes are equally long."""

    rewards = np.array([0, 0, 1.0, -1.0])
    deadly = False


class NoisyHarvest(Harvest):
    """Every fourth level pays nothing but Gaussian noise, with a greater spread than the others."""

    def __init__(self, levels) -> None:
        super().__init__(levels)
        self.by_chance = np.array([spoiled(level, 4) for level in levels])

    def open(self, lanes: int, rng: np.random.Generator) -> None:
        super().open(lanes, rng)
        self.rng, self.noisy = rng, np.zeros(lanes, bool)

    def begin(self, lanes: np.ndarray, levels: np.ndarray) -> None:
        super().begin(lanes, levels)
        self.noisy[lanes] = self.by_chance[levels]

    def step(self, actions: np.ndarray, ages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rewards, ended = super().step(actions, ages)
        return np.where(self.noisy, self.rng.normal(size=len(ages)), rewards), ended
