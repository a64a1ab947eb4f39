"""A world with dense rewards: walk a field for 40 steps, pick up coins, and keep off the hazards.

A level's `env_name` gives the percentage of cells that are hazards, as in `Coins20-v0`.
"""

from __future__ import annotations

import functools
import re

import numpy as np

from seedsched.core.levels import Level
from seedsched.suite.arrays import spoiled

_EMPTY, _WALL, _COIN, _HAZARD = range(4)
_SIDE = 11  # of the field, in cells
_SIGHT = 2  # how many cells the agent sees in each direction, and so how thick the walls are

# A position is an index into the flattened field, walls included.
_ROW_LENGTH = _SIDE + 2 * _SIGHT
_START = _ROW_LENGTH**2 // 2  # the centre
_MOVES = np.array([-_ROW_LENGTH, _ROW_LENGTH, -1, 1])  # up, down, left and right
_IN_SIGHT = np.arange(-_SIGHT, _SIGHT + 1)
_VIEW_OFFSETS = np.add.outer(_IN_SIGHT * _ROW_LENGTH, _IN_SIGHT).ravel()  # from the agent
_ONE_HOT = np.eye(4, dtype=np.float32)[:, 1:]  # by kind of cell; an empty cell is all zeros


@functools.lru_cache(maxsize=2**17)
def _field(level: Level) -> np.ndarray:
    hazard_percent = int(re.findall(r"\d+", level.env_name)[0])
    rng = np.random.default_rng([level.start_level, hazard_percent])
    coin_share = rng.uniform(0.1, 0.3)
    hazard_share = hazard_percent / 100
    shares = {_EMPTY: 1 - coin_share - hazard_share, _COIN: coin_share, _HAZARD: hazard_share}
    inside_walls = rng.choice(list(shares), (_SIDE, _SIDE), p=list(shares.values()))
    cells = np.pad(inside_walls, _SIGHT, constant_values=_WALL).ravel().astype(np.uint8)
    cells[_START] = _EMPTY
    return cells


class Coins:
    """A hazard ends the episode."""

    observation_size = len(_VIEW_OFFSETS) * _ONE_HOT.shape[1]
    action_count = len(_MOVES)
    time_limit = 40
    rewards = np.array([0, 0, 1.0, 0])  # for stepping onto each kind of cell
    hazards_are_deadly = True

    def __init__(self, lanes: int, rng: np.random.Generator) -> None:
        self._rng = rng
        self._lanes = np.arange(lanes)
        self._cells = np.zeros((lanes, _ROW_LENGTH**2), int)
        self._positions = np.full(lanes, _START)

    def begin(self, lane: int, level: Level) -> None:
        self._cells[lane] = _field(level)
        self._positions[lane] = _START

    def observe(self) -> np.ndarray:
        in_view = self._cells[self._lanes[:, None], self._positions[:, None] + _VIEW_OFFSETS]
        return _ONE_HOT[in_view].reshape(len(in_view), -1)

    def step(self, actions: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ahead = self._positions + _MOVES[actions]
        kind_ahead = self._cells[self._lanes, ahead]
        self._positions = np.where(kind_ahead == _WALL, self._positions, ahead)
        self._cells[self._lanes, self._positions] = _EMPTY
        terminated = self.hazards_are_deadly & (kind_ahead == _HAZARD)
        return self.rewards[kind_ahead], terminated


class Harvest(Coins):
    """A hazard only costs a coin, so all episodes are equally long."""

    rewards = np.array([0, 0, 1.0, -1.0])
    hazards_are_deadly = False


class NoisyHarvest(Harvest):
    """Every fourth training level pays only Gaussian noise, with more spread than the others."""

    def __init__(self, lanes: int, rng: np.random.Generator) -> None:
        super().__init__(lanes, rng)
        self._noisy = np.zeros(lanes, bool)

    def begin(self, lane: int, level: Level) -> None:
        super().begin(lane, level)
        self._noisy[lane] = spoiled(level, every=4)

    def step(self, actions: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rewards, terminated = super().step(actions, lengths)
        noise = self._rng.normal(size=len(actions))
        return np.where(self._noisy, noise, rewards), terminated
