"""MiniGrid lays the levels out, and NumPy steps all lanes at once, by MiniGrid's rules."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from seedsched.core.levels import Level
from seedsched.errors import missing_extra
from seedsched.suite.arrays import spoiled

EMPTY, WALL, LAVA, GOAL, KEY, OPEN, SHUT, LOCKED = range(8)
LEFT, RIGHT, FORWARD, PICK_UP, TOGGLE = 0, 1, 2, 3, 5  # MiniGrid's actions
_KINDS = {"wall": WALL, "lava": LAVA, "goal": GOAL, "key": KEY}
_WALKABLE = np.isin(range(8), (EMPTY, LAVA, GOAL, OPEN))
_OPAQUE = np.isin(range(8), (WALL, SHUT, LOCKED))
_TOGGLED = np.array([[*range(5), SHUT, OPEN, opened] for opened in (LOCKED, OPEN)])  # by key held

_VIEW, _MARGIN = 5, 4  # cells that the agent sees across, and of wall around the largest level
_ROW = 25 + 2 * _MARGIN
_AHEAD = np.array([1, _ROW, -1, -_ROW])  # by direction, clockwise from east
# By direction, the cells in view: the agent's own row first, and each from left to right.
_SEEN = _AHEAD[:, None, None] * np.arange(_VIEW)[:, None] + np.roll(_AHEAD, -1)[
    :, None, None
] * np.arange(-2, 3)
_BITS = 1 << np.arange(_VIEW)


def _light() -> tuple[np.ndarray, np.ndarray]:
    """Return, by a row's lit and opaque cells as bits, its visible cells and the next row's lit."""
    lit, opaque = np.indices((1 << _VIEW, 1 << _VIEW))
    for _ in range(_VIEW):
        clear = lit & ~opaque
        reached = (clear | clear << 1 | clear >> 1) % (1 << _VIEW)
        lit = lit | reached
    return lit, reached


_VISIBLE, _LIT_NEXT = _light()


class Rules(NamedTuple):
    actions: tuple[int, ...]
    channels: tuple[tuple[int, ...], ...]  # of an observation: the kinds of cell that each marks


_DOORS = ((OPEN, SHUT, LOCKED), (SHUT, LOCKED))
CROSSINGS = Rules((LEFT, RIGHT, FORWARD), ((WALL,), (LAVA,), (GOAL,)))
ROOMS = Rules((LEFT, RIGHT, FORWARD, TOGGLE), ((WALL,), (GOAL,), *_DOORS))
KEYS = Rules((LEFT, RIGHT, FORWARD, PICK_UP, TOGGLE), ((WALL,), (GOAL,), (KEY,), *_DOORS))


@functools.cache
def _minigrid(env_name: str) -> Any:
    try:
        import minigrid  # noqa: F401 - it registers its ids
    except ImportError:
        raise missing_extra("MiniGrid, which lays out most tasks,", "trial") from None
    # Given the id of an older version, `make` would warn.
    return gym.make(gym.spec(env_name), agent_view_size=3).unwrapped


@functools.lru_cache(1 << 17)
def _layout(level: Level) -> tuple[np.ndarray, int, int]:
    """Return a level's cells, and the agent's first place and direction."""
    env = _minigrid(level.env_name)
    env.reset(seed=level.start_level)
    cells = np.full((_ROW, _ROW), WALL, np.uint8)
    kinds = [_kind(cell) if cell else EMPTY for cell in env.grid.grid]
    cells[_MARGIN:, _MARGIN:][: env.height, : env.width] = np.reshape(kinds, (env.height, -1))
    x, y = env.agent_pos
    return cells.ravel(), (y + _MARGIN) * _ROW + x + _MARGIN, env.agent_dir


def _kind(cell: Any) -> int:
    if cell.type != "door":
        return _KINDS[cell.type]
    return OPEN if cell.is_open else LOCKED if cell.is_locked else SHUT


class Grids:
    limit = 100

    def __init__(self, rules: Rules, lanes: int, rng: np.random.Generator) -> None:
        self._moves, self._rng = np.array(rules.actions), rng
        marks = [[kind in channel for channel in rules.channels] for kind in range(8)]
        self._looks = np.array(marks, np.float32)
        self.features, self.actions = _VIEW**2 * len(rules.channels), len(rules.actions)
        self._cells, self._lanes = np.zeros((lanes, _ROW * _ROW), np.uint8), np.arange(lanes)
        self._places, self._directions, self._keys = np.zeros((3, lanes), int)

    def begin(self, lane: int, level: Level) -> None:
        self._cells[lane], self._places[lane], self._directions[lane] = _layout(level)
        self._keys[lane] = 0

    def observe(self) -> np.ndarray:
        places = (self._lanes * _ROW * _ROW + self._places)[:, None, None]
        seen = self._cells.take(places + _SEEN[self._directions])
        lit, visible = _BITS[2], np.empty((_VIEW, len(seen)), int)
        for row, opaque in enumerate((_OPAQUE[seen] @ _BITS).T):
            visible[row], lit = _VISIBLE[lit, opaque], _LIT_NEXT[lit, opaque]
        seen *= visible.T[..., None] & _BITS > 0
        seen[:, 0, 2] = self._keys * KEY  # the agent's own cell shows what it carries
        return self._looks.take(seen, 0).reshape(len(seen), -1)

    def step(self, actions: np.ndarray, ages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        moves, ahead = self._moves[actions], self._places + _AHEAD[self._directions]
        found = self._cells[self._lanes, ahead]
        walks, picks = (moves == FORWARD) & _WALKABLE[found], (moves == PICK_UP) & (found == KEY)
        after = np.where(moves == TOGGLE, _TOGGLED[self._keys, found], found)
        self._cells[self._lanes, ahead] = np.where(picks, EMPTY, after)
        self._keys |= picks
        self._places = np.where(walks, ahead, self._places)
        self._directions = (self._directions + (moves == RIGHT) - (moves == LEFT)) % 4
        won = walks & (found == GOAL)
        return won * (1 - 0.9 * ages / self.limit), won | walks & (found == LAVA)


class UnwinnableGrids(Grids):
    """Every second training level has no goal."""

    def begin(self, lane: int, level: Level) -> None:
        super().begin(lane, level)
        if spoiled(level, 2):
            self._cells[lane, self._cells[lane] == GOAL] = EMPTY


class _InterruptedGrids(Grids):
    """Every third training level ends at a random step, whatever the agent does."""

    def __init__(self, rules: Rules, lanes: int, rng: np.random.Generator) -> None:
        super().__init__(rules, lanes, rng)
        self._spoiled = np.zeros(lanes, bool)

    def begin(self, lane: int, level: Level) -> None:
        super().begin(lane, level)
        self._spoiled[lane] = spoiled(level, 3)

    def step(self, actions: np.ndarray, ages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rewards, ended = super().step(actions, ages)
        over = (self._rng.random(len(ages)) < 1 / 30) | (ages == self.limit)
        return rewards * ~self._spoiled, np.where(self._spoiled, over, ended)


class ChanceGrids(_InterruptedGrids):
    """A coin decides whether a level that ends at random pays."""

    def step(self, actions: np.ndarray, ages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rewards, ended = super().step(actions, ages)
        tosses = ended * self._rng.integers(2, size=len(ages))
        return np.where(self._spoiled, tosses, rewards), ended


class StepCostGrids(_InterruptedGrids):
    """A goal pays 1 and each step costs 0.005, so returns vary even where no goal counts."""

    def step(self, actions: np.ndarray, ages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rewards, ended = super().step(actions, ages)
        return (rewards > 0) - 0.005, ended
