"""A world with dense rewards: walk a field for 40 steps, pick up coins, and keep off the hazards.

A level's id says how many cells in a hundred are hazards, as in `Coins20-v0`.
"""

from __future__ import annotations

import functools
import re

import numpy as np

from seedsched.core.levels import Level
from seedsched.suite.arrays import spoiled

_EMPTY, _WALL, _COIN, _HAZARD = range(4)
_SIDE, _SIGHT = 11, 2  # the field, and how far the agent sees
_ROW = _SIDE + 2 * _SIGHT  # a row of the field with its walls
_START = _ROW * _ROW // 2
_MOVES = np.array([-_ROW, _ROW, -1, 1])
_VIEW = np.add.outer(*(np.arange(-_SIGHT, _SIGHT + 1) * step for step in (_ROW, 1))).ravel()
_LOOKS = np.eye(4, dtype=np.float32)[:, 1:]


@functools.lru_cache(1 << 17)
def _field(level: Level) -> np.ndarray:
    percent = int(re.findall(r"\d+", level.env_name)[0])
    rng = np.random.default_rng([level.start_level, percent])
    coins, hazards = rng.uniform(0.1, 0.3), percent / 100
    shares = {_EMPTY: 1 - coins - hazards, _COIN: coins, _HAZARD: hazards}
    inner = rng.choice(list(shares), (_SIDE, _SIDE), p=list(shares.values()))
    cells = np.pad(inner, _SIGHT, constant_values=_WALL).ravel().astype(np.uint8)
    cells[_START] = _EMPTY
    return cells


class Coins:
    """A hazard ends the episode."""

    features, actions, limit = 3 * len(_VIEW), len(_MOVES), 40
    rewards = np.array([0, 0, 1.0, 0])  # for stepping onto each kind of cell
    deadly = True

    def __init__(self, lanes: int, rng: np.random.Generator) -> None:
        self._cells, self._rng = np.zeros((lanes, _ROW * _ROW), int), rng
        self._lanes, self._places = np.arange(lanes), np.full(lanes, _START)

    def begin(self, lane: int, level: Level) -> None:
        self._cells[lane], self._places[lane] = _field(level), _START

    def observe(self) -> np.ndarray:
        seen = self._cells[self._lanes[:, None], self._places[:, None] + _VIEW]
        return _LOOKS[seen].reshape(len(seen), -1)

    def step(self, actions: np.ndarray, ages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ahead = self._places + _MOVES[actions]
        found = self._cells[self._lanes, ahead]
        self._places = np.where(found == _WALL, self._places, ahead)
        self._cells[self._lanes, self._places] = _EMPTY
        return self.rewards[found], self.deadly & (found == _HAZARD)


class Harvest(Coins):
    """A hazard only costs a coin, so all episodes are equally long."""

    rewards = np.array([0, 0, 1.0, -1.0])
    deadly = False


class NoisyHarvest(Harvest):
    """Every fourth training level pays only Gaussian noise, with more spread than the others."""

    def __init__(self, lanes: int, rng: np.random.Generator) -> None:
        super().__init__(lanes, rng)
        self._noisy = np.zeros(lanes, bool)

    def begin(self, lane: int, level: Level) -> None:
        super().begin(lane, level)
        self._noisy[lane] = spoiled(level, 4)

    def step(self, actions: np.ndarray, ages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rewards, ended = super().step(actions, ages)
        return np.where(self._noisy, self._rng.normal(size=len(ages)), rewards), ended
