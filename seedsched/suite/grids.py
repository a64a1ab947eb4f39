"""MiniGrid lays the levels out, and NumPy steps all lanes at once, by MiniGrid's rules."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, NamedTuple

import gymnasium as gym
import numpy as np

from seedsched.core.levels import Level
from seedsched.errors import missing_extra
from seedsched.suite.arrays import spoiled

if TYPE_CHECKING:
    from minigrid.core.world_object import WorldObj
    from minigrid.minigrid_env import MiniGridEnv

KINDS = range(8)  # of cell. OPEN, SHUT and LOCKED are doors
EMPTY, WALL, LAVA, GOAL, KEY, OPEN, SHUT, LOCKED = KINDS
LEFT, RIGHT, FORWARD, PICK_UP, TOGGLE = 0, 1, 2, 3, 5  # MiniGrid's actions
_TURNS = np.array([-1, 1, 0, 0, 0, 0])  # by action, in quarter turns clockwise
_KIND_OF_TYPE = {"wall": WALL, "lava": LAVA, "goal": GOAL, "key": KEY}
_WALKABLE = np.isin(KINDS, (EMPTY, LAVA, GOAL, OPEN))
_OPAQUE = np.isin(KINDS, (WALL, SHUT, LOCKED))
# What each kind of cell becomes when the agent toggles it.
_TOGGLED = np.array(
    [
        [EMPTY, WALL, LAVA, GOAL, KEY, SHUT, OPEN, LOCKED],  # without the key
        [EMPTY, WALL, LAVA, GOAL, KEY, SHUT, OPEN, OPEN],  # with the key
    ]
)

_VIEW = 5  # the agent sees a square of this many cells a side, from the middle of its nearest row
_MIDDLE = _VIEW // 2
_LARGEST_SIDE = 25  # of a level
_MARGIN = _VIEW - 1  # cells of wall around a level, so that every view stays inside the array

# A position is an index into the flattened grid, margin included.
_ROW_LENGTH = _LARGEST_SIDE + 2 * _MARGIN
_CELL_COUNT = _ROW_LENGTH**2
# By direction, clockwise from east: the offsets of the cell ahead, and of the cell to the right.
_AHEAD = np.array([1, _ROW_LENGTH, -1, -_ROW_LENGTH])
_TO_THE_RIGHT = np.roll(_AHEAD, -1)
# By direction, row and column: the offset of each cell in view. The agent's own row comes first,
# and each row runs from left to right.
_ROW_OFFSETS = np.outer(_AHEAD, np.arange(_VIEW))
_COLUMN_OFFSETS = np.outer(_TO_THE_RIGHT, np.arange(_VIEW) - _MIDDLE)
_VIEW_OFFSETS = _ROW_OFFSETS[:, :, None] + _COLUMN_OFFSETS[:, None, :]
_COLUMN_BITS = 2 ** np.arange(_VIEW)  # a set of one row's cells is a bit mask


def _visibility_tables() -> tuple[np.ndarray, np.ndarray]:
    """Tabulate MiniGrid's visibility rule for one row of the view.

    Light spreads from each lit cell that is not opaque to its neighbours, in the same row and in
    the next. Both tables are indexed by two bit masks: the row's lit cells, and its opaque cells.
    The first gives the row's visible cells, and the second gives the next row's lit cells.
    """
    mask_count = 2**_VIEW
    lit, opaque = np.indices((mask_count, mask_count))
    for _ in range(_VIEW):
        clear = lit & ~opaque
        reached = (clear | (clear << 1) | (clear >> 1)) % mask_count
        lit = lit | reached
    return lit, reached


_VISIBLE, _LIT_IN_NEXT_ROW = _visibility_tables()


class Rules(NamedTuple):
    actions: tuple[int, ...]  # MiniGrid's action for each of the agent's
    channels: tuple[tuple[int, ...], ...]  # for each channel of an observation, the kinds it marks


_DOORS = ((OPEN, SHUT, LOCKED), (SHUT, LOCKED))  # two channels: any door, and a closed door
CROSSINGS = Rules((LEFT, RIGHT, FORWARD), ((WALL,), (LAVA,), (GOAL,)))
ROOMS = Rules((LEFT, RIGHT, FORWARD, TOGGLE), ((WALL,), (GOAL,), *_DOORS))
KEYS = Rules((LEFT, RIGHT, FORWARD, PICK_UP, TOGGLE), ((WALL,), (GOAL,), (KEY,), *_DOORS))


@functools.cache
def _minigrid(env_name: str) -> MiniGridEnv:
    try:
        import minigrid  # noqa: F401 - importing it registers its ids
    except ImportError:
        raise missing_extra("MiniGrid, which lays out most tasks,", "trial") from None
    # `make` would warn about the id of an older version, but does not warn about its spec.
    return gym.make(gym.spec(env_name), agent_view_size=3).unwrapped


@functools.lru_cache(maxsize=2**17)
def _layout(level: Level) -> tuple[np.ndarray, int, int]:
    """Return a level's cells, and the agent's first position and direction."""
    env = _minigrid(level.env_name)
    env.reset(seed=level.start_level)
    kinds = np.reshape([_kind(cell) if cell else EMPTY for cell in env.grid.grid], (env.height, -1))
    cells = np.full((_ROW_LENGTH, _ROW_LENGTH), WALL, np.uint8)
    cells[_MARGIN : _MARGIN + env.height, _MARGIN : _MARGIN + env.width] = kinds
    column, row = env.agent_pos
    position = (row + _MARGIN) * _ROW_LENGTH + column + _MARGIN
    return cells.ravel(), position, env.agent_dir


def _kind(cell: WorldObj) -> int:
    if cell.type != "door":
        return _KIND_OF_TYPE[cell.type]
    if cell.is_open:
        return OPEN
    return LOCKED if cell.is_locked else SHUT


class Grids:
    """A `World` of MiniGrid levels."""

    time_limit = 100

    def __init__(self, rules: Rules, lanes: int, rng: np.random.Generator) -> None:
        self.observation_size = _VIEW**2 * len(rules.channels)
        self.action_count = len(rules.actions)
        self._rng = rng
        self._moves = np.array(rules.actions)
        channels = [[kind in channel for channel in rules.channels] for kind in KINDS]
        self._channels_of_kind = np.array(channels, np.float32)
        self._lanes = np.arange(lanes)
        self._cells = np.zeros((lanes, _CELL_COUNT), np.uint8)
        self._positions = np.zeros(lanes, int)
        self._directions = np.zeros(lanes, int)
        self._has_key = np.zeros(lanes, int)  # 0 or 1, to index `_TOGGLED`

    def begin(self, lane: int, level: Level) -> None:
        self._cells[lane], self._positions[lane], self._directions[lane] = _layout(level)
        self._has_key[lane] = 0

    def observe(self) -> np.ndarray:
        flat_positions = (self._lanes * _CELL_COUNT + self._positions)[:, None, None]
        view = self._cells.take(
            flat_positions + _VIEW_OFFSETS[self._directions]
        )  # lane, row, column

        opaque_masks = (_OPAQUE[view] @ _COLUMN_BITS).T  # row, lane
        visible_masks = np.empty((_VIEW, len(view)), int)
        lit = _COLUMN_BITS[_MIDDLE]  # light starts from the agent's cell
        for row, opaque in enumerate(opaque_masks):
            visible_masks[row] = _VISIBLE[lit, opaque]
            lit = _LIT_IN_NEXT_ROW[lit, opaque]
        is_visible = (visible_masks.T[..., None] & _COLUMN_BITS) > 0
        view *= is_visible  # a hidden cell looks EMPTY, which is 0

        view[:, 0, _MIDDLE] = self._has_key * KEY  # the agent's own cell shows what it carries
        return self._channels_of_kind.take(view, axis=0).reshape(len(view), -1)

    def step(self, actions: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        moves = self._moves[actions]
        ahead = self._positions + _AHEAD[self._directions]
        kind_ahead = self._cells[self._lanes, ahead]
        walks = (moves == FORWARD) & _WALKABLE[kind_ahead]
        picks_up = (moves == PICK_UP) & (kind_ahead == KEY)

        after_toggle = np.where(moves == TOGGLE, _TOGGLED[self._has_key, kind_ahead], kind_ahead)
        self._cells[self._lanes, ahead] = np.where(picks_up, EMPTY, after_toggle)
        self._has_key |= picks_up
        self._positions = np.where(walks, ahead, self._positions)
        self._directions = (self._directions + _TURNS[moves]) % len(_AHEAD)

        won = walks & (kind_ahead == GOAL)
        died = walks & (kind_ahead == LAVA)
        reward_of_a_win = 1 - 0.9 * lengths / self.time_limit
        return np.where(won, reward_of_a_win, 0.0), won | died


class UnwinnableGrids(Grids):
    """Every second training level has no goal."""

    def begin(self, lane: int, level: Level) -> None:
        super().begin(lane, level)
        if spoiled(level, every=2):
            self._cells[lane, self._cells[lane] == GOAL] = EMPTY


class _InterruptedGrids(Grids):
    """Every third training level pays nothing, and ends at random whatever the agent does."""

    def __init__(self, rules: Rules, lanes: int, rng: np.random.Generator) -> None:
        super().__init__(rules, lanes, rng)
        self._spoiled = np.zeros(lanes, bool)

    def begin(self, lane: int, level: Level) -> None:
        super().begin(lane, level)
        self._spoiled[lane] = spoiled(level, every=3)

    def step(self, actions: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rewards, terminated = super().step(actions, lengths)
        interrupted = (self._rng.random(len(actions)) < 1 / 30) | (lengths == self.time_limit)
        rewards = np.where(self._spoiled, 0.0, rewards)
        return rewards, np.where(self._spoiled, interrupted, terminated)


class ChanceGrids(_InterruptedGrids):
    """A coin toss decides whether a level that ends at random pays."""

    def step(self, actions: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rewards, terminated = super().step(actions, lengths)
        tosses = self._rng.integers(2, size=len(actions))
        lucky_rewards = np.where(terminated, tosses, 0)
        return np.where(self._spoiled, lucky_rewards, rewards), terminated


class StepCostGrids(_InterruptedGrids):
    """A goal pays 1 and each step costs 0.005, so returns vary even on a spoiled level."""

    def step(self, actions: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rewards, terminated = super().step(actions, lengths)
        step_cost = 0.005
        return np.where(rewards > 0, 1 - step_cost, -step_cost), terminated
