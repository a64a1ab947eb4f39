"""A view centred on the player, for five Procgen games whose camera does not follow the player.

From whole frames, a network must learn each skill again at each position on the screen, which takes
many millions of steps. With this view, a small MLP learns these games in about a minute.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from seedsched.envs import ProcgenVectorEnv
from seedsched.envs.engines.libenv import FRAME

_SIDE = FRAME[0]

# The view is a grid of cells, which are smallest in the middle. Both axes are divided alike, and a
# "line" is a row or a column of pixels.
_CELL_WIDTHS = np.array([10, 8, 5, 4, 3, 2, 2, 3, 4, 5, 8, 10])  # in pixels
_CELL_EDGES = np.r_[0, _CELL_WIDTHS.cumsum()]
# By area, so that the large, far cells do not dominate.
_CELL_SCALES = (np.outer(_CELL_WIDTHS, _CELL_WIDTHS) ** -0.75).astype(np.float32)
_CELL_OF_VIEW_LINE = np.eye(len(_CELL_WIDTHS), dtype=np.float32).repeat(_CELL_WIDTHS, 0)  # one-hot
# Both are by the player's line: the screen's line that each line of the view shows, and the cell
# that each line of the screen falls in.
_SCREEN_LINES = (np.arange(_SIDE)[:, None] + np.arange(_SIDE) + 1 - _SIDE // 2) % _SIDE
_CELL_OF_SCREEN_LINE = _CELL_OF_VIEW_LINE[_SCREEN_LINES.argsort(1)]

# The player's position along each axis is encoded as its nearness to each of these lines.
_MARK_SPACING = 9
_MARKS = np.arange(0, _SIDE, _MARK_SPACING)
_MAX_SPEED = 3  # pixels a step, so that the jump to a new episode does not stand out


def _colours(*kinds: int, themes: int = 1) -> tuple[int, ...]:
    """Return the colour codes that Procgen's monochrome assets give these kinds of object."""
    return tuple((29 * (kind + 1) + 19 * theme) % 64 for kind in kinds for theme in range(themes))


def _colour_codes(frames: np.ndarray) -> np.ndarray:
    """Return each pixel's colour as six bits, two each of red, green and blue."""
    top_bits = frames.ravel() >> 6
    # This makes a code at every byte, and only every third starts at a pixel. NumPy is so much
    # faster on neighbouring bytes that the waste pays.
    codes = (top_bits[:-2] * 4 + top_bits[1:-1]) * 4 + top_bits[2:]
    return codes[::3].copy().reshape(frames.shape[:3])


_PLAYER = _colours(0)
_ORB = (0b001100,)
_JUICE = (0b011110,)
_FRIEND = (0b111111,)


def _mark_friends(codes: np.ndarray) -> None:
    """Give plunder's friendly ships one fixed colour, and the player another.

    In the game both have the same colour, which differs from level to level.
    """
    player_area = codes[:, 52:, 13:]  # beside the legend
    player_colour = player_area[:, 8].max(1)  # the player's hull is always on this row
    codes[codes == player_colour[:, None, None]] = _FRIEND
    player_area[player_area == _FRIEND] = _PLAYER


class Sight(NamedTuple):
    """How the agent sees one game, and what it can do there."""

    planes: tuple[tuple[int, ...], ...]  # the colours that each plane marks; the player's is first
    actions: tuple[int, ...]  # the Procgen actions, of 15, that are worth telling apart
    recolour: Callable[[np.ndarray], None] | None = None  # changes the colour codes in place
    ahead: int = 0  # how many pixels above the player the view's middle is

    @property
    def observation_size(self) -> int:
        cells = len(self.planes) * _CELL_SCALES.size
        position_and_velocity = 2 * len(_MARKS) + 2
        return cells + position_and_velocity


# The kinds are the constants at the top of each game's source file.
SIGHTS = {
    "bigfish": Sight(planes=(_PLAYER, _colours(2)), actions=tuple(range(9))),
    "chaser": Sight(
        planes=(_PLAYER, *map(_colours, (2, 3, 4, 5)), _colours(6, 7, 8), _ORB),
        actions=(1, 3, 5, 7),
    ),
    "dodgeball": Sight(
        planes=(_PLAYER, *map(_colours, (1, 3, 4, 5, 6, 7))), actions=tuple(range(10))
    ),
    "leaper": Sight(
        planes=(_colours(0, themes=5), *map(_colours, (1, 2, 3, 4, 5))), actions=(1, 3, 4, 5, 7)
    ),
    "plunder": Sight(
        planes=(_PLAYER, _FRIEND, _colours(7, themes=6), _colours(1, 6), _JUICE),
        actions=(1, 4, 7, 9),
        recolour=_mark_friends,
        ahead=42,  # where the ships pass
    ),
}
_PLAYER_PLANE = 1  # planes are counted from 1, since 0 stands for a pixel that is in no plane


class Centred:
    """Scrolls each frame, wrapping round, until the player is in the middle.

    An observation has how much of each kind of object is in each cell of a grid that is finest near
    the player, and then the player's position and velocity.
    """

    def __init__(self, envs: ProcgenVectorEnv, sight: Sight) -> None:
        self.num_envs = envs.num_envs
        self._envs = envs
        self._sight = sight
        self._actions = np.array(sight.actions)
        self._positions = np.zeros((self.num_envs, 2))  # the player's row and column
        self._plane_of_colour = bytearray(256)
        for plane, colours in enumerate(sight.planes, _PLAYER_PLANE):
            for colour in colours:
                self._plane_of_colour[colour] = plane

    def reset(self, seed: int | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        frames, info = self._envs.reset(seed=seed)
        return self._view(frames), info

    def step(
        self, actions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        frames, rewards, terminated, truncated, info = self._envs.step(self._actions[actions])
        return self._view(frames), rewards, terminated, truncated, info

    def close(self) -> None:
        self._envs.close()

    def _view(self, frames: np.ndarray) -> np.ndarray:
        codes = _colour_codes(frames)
        if self._sight.recolour:
            self._sight.recolour(codes)
        translated = codes.tobytes().translate(self._plane_of_colour)  # faster than `take`
        planes = np.frombuffer(translated, np.uint8).reshape(codes.shape)  # each pixel's plane
        last_positions = self._positions
        self._positions = self._find_player(planes)
        velocity = (self._positions - last_positions).clip(-_MAX_SPEED, _MAX_SPEED) / 2
        nearness = (1 - abs(self._positions[..., None] - _MARKS) / _MARK_SPACING).clip(0)
        parts = self._cells(planes), nearness, velocity
        return np.hstack([part.reshape(len(frames), -1) for part in parts], dtype=np.float32)

    def _find_player(self, planes: np.ndarray) -> np.ndarray:
        """Return the mean row and column of the player's pixels. A hidden player stays in place."""
        player_pixels = np.flatnonzero(planes == _PLAYER_PLANE)
        lanes, rows, columns = np.unravel_index(player_pixels, planes.shape)
        area = np.bincount(lanes, minlength=len(planes))[:, None]
        row_sums = np.bincount(lanes, weights=rows, minlength=len(planes))[:, None]
        column_sums = np.bincount(lanes, weights=columns, minlength=len(planes))[:, None]
        sums = np.hstack([row_sums, column_sums])
        return np.divide(sums, area, out=self._positions.copy(), where=area > 0)

    def _cells(self, planes: np.ndarray) -> np.ndarray:
        """Return the scaled count of each plane's pixels in each cell.

        Rows are summed into bands first, as bytes. A matrix product then sums the columns.
        """
        lane_count = len(planes)
        player_rows, player_columns = self._positions.astype(int).T
        screen_rows = _SCREEN_LINES[player_rows - self._sight.ahead]
        scrolled = planes[np.arange(lane_count), screen_rows.T]  # row, lane, column
        each_plane = np.arange(1, len(self._sight.planes) + 1, dtype=np.uint8)[:, None, None, None]
        bands = [
            (scrolled[top:bottom] == each_plane).view(np.uint8).sum(1, np.uint8)
            for top, bottom in pairwise(_CELL_EDGES)
        ]
        counts = np.array(bands).swapaxes(0, 2).astype(np.float32, "C")  # lane, plane, band, column
        cells = counts.reshape(lane_count, -1, _SIDE) @ _CELL_OF_SCREEN_LINE[player_columns]
        return cells.reshape(lane_count, -1, *_CELL_SCALES.shape) * _CELL_SCALES
