"""A view from the player's place, for five Procgen games whose camera does not follow it.

From whole frames, a network must learn each skill again at each place on the screen, which takes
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
_WIDTHS = np.array([10, 8, 5, 4, 3, 2, 2, 3, 4, 5, 8, 10])  # of the cells, in pixels
_EDGES = np.r_[0, _WIDTHS.cumsum()]
# By the player's place along an axis: the screen's lines in the view's order, and each one's cell.
_LINES = (np.arange(_SIDE)[:, None] + np.arange(_SIDE) + 1 - _SIDE // 2) % _SIDE
_CELLS = np.eye(len(_WIDTHS), dtype=np.float32).repeat(_WIDTHS, 0)[_LINES.argsort(1)]
_SCALE = (np.outer(_WIDTHS, _WIDTHS) ** -0.75).astype(np.float32)  # so far cells do not dominate
_MARK_SPACING = 9
_MARKS = np.arange(0, _SIDE, _MARK_SPACING)  # the player's place is given by its nearness to these
_FASTEST = 3  # pixels a step, so that the jump to a new episode does not stand out


def _colours(*kinds: int, themes: int = 1) -> tuple[int, ...]:
    """Return the colours that Procgen's plain shapes give these kinds of thing, as in `_codes`."""
    return tuple((29 * (kind + 1) + 19 * theme) % 64 for kind in kinds for theme in range(themes))


def _codes(frames: np.ndarray) -> np.ndarray:
    """Return each pixel's colour as six bits, two each of red, green and blue."""
    bits = frames.ravel() >> 6
    # Three times the sums that are needed, but NumPy is much faster on neighbouring bytes.
    return ((bits[:-2] * 4 + bits[1:-1]) * 4 + bits[2:])[::3].copy().reshape(frames.shape[:3])


_PLAYER, _ORB, _JUICE, _FRIEND = _colours(0), (0b001100,), (0b011110,), (0b111111,)


def _mark_friends(codes: np.ndarray) -> None:
    """In plunder the player has the colour of the ships to spare, which each level picks anew."""
    home = codes[:, 52:, 13:]  # beside the legend; the player's hull is always on its row 8
    codes[codes == home[:, 8].max(1)[:, None, None]] = _FRIEND
    home[home == _FRIEND] = _PLAYER


class Sight(NamedTuple):
    planes: tuple[tuple[int, ...], ...]  # the colours that each marks; the first is the player's
    actions: tuple[int, ...]  # those of Procgen's 15 that are worth telling apart
    recolour: Callable[[np.ndarray], None] | None = None
    ahead: int = 0  # pixels above the player, of the view's middle

    @property
    def features(self) -> int:
        return len(self.planes) * _SCALE.size + 2 * len(_MARKS) + 2


# The kinds are the constants at the top of each game's source file.
SIGHTS = {
    "bigfish": Sight((_PLAYER, _colours(2)), tuple(range(9))),
    "chaser": Sight((_PLAYER, *map(_colours, (2, 3, 4, 5)), _colours(6, 7, 8), _ORB), (1, 3, 5, 7)),
    "dodgeball": Sight((_PLAYER, *map(_colours, (1, 3, 4, 5, 6, 7))), tuple(range(10))),
    "leaper": Sight((_colours(0, themes=5), *map(_colours, (1, 2, 3, 4, 5))), (1, 3, 4, 5, 7)),
    "plunder": Sight(
        (_PLAYER, _FRIEND, _colours(7, themes=6), _colours(1, 6), _JUICE),
        (1, 4, 7, 9),
        _mark_friends,
        ahead=42,  # where the ships pass
    ),
}


class Centred:
    """Scrolls each frame, wrapping round, until the player is in the middle.

    An observation has how much of each kind of thing is in each cell of a grid that is finest near
    the player, and then the player's place and speed.
    """

    def __init__(self, envs: ProcgenVectorEnv, sight: Sight) -> None:
        self._envs, self.num_envs, self.close = envs, envs.num_envs, envs.close
        self._sight, self._actions = sight, np.array(sight.actions)
        self._places = np.zeros((self.num_envs, 2))
        plane_of = {x: number for number, colours in enumerate(sight.planes, 1) for x in colours}
        self._plane_of = bytes(plane_of.get(colour, 0) for colour in range(256))

    def reset(self, seed: int | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        frames, info = self._envs.reset(seed=seed)
        return self._view(frames), info

    def step(
        self, actions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        frames, rewards, dones, cut, info = self._envs.step(self._actions[actions])
        return self._view(frames), rewards, dones, cut, info

    def _view(self, frames: np.ndarray) -> np.ndarray:
        codes = _codes(frames)
        if self._sight.recolour:
            self._sight.recolour(codes)
        translated = codes.tobytes().translate(self._plane_of)  # faster than `take`
        planes = np.frombuffer(translated, np.uint8).reshape(codes.shape)
        before, self._places = self._places, self._find_player(planes)
        speed = (self._places - before).clip(-_FASTEST, _FASTEST) / 2
        nearness = (1 - abs(self._places[..., None] - _MARKS) / _MARK_SPACING).clip(0)
        parts = self._cells(planes), nearness, speed
        return np.hstack([part.reshape(len(frames), -1) for part in parts], dtype=np.float32)

    def _find_player(self, planes: np.ndarray) -> np.ndarray:
        """Return its row and column; while something covers it, where it was last seen."""
        lanes, *place = np.unravel_index(np.flatnonzero(planes == 1), planes.shape)
        area, *sums = (np.bincount(lanes, each, len(planes))[:, None] for each in (None, *place))
        return np.divide(np.hstack(sums), area, out=self._places.copy(), where=area > 0)

    def _cells(self, planes: np.ndarray) -> np.ndarray:
        """Return each plane's pixels in each cell, scaled. Rows are summed first, as bytes."""
        rows, columns = self._places.astype(int).T
        scrolled = _LINES[rows - self._sight.ahead]
        lines = planes[np.arange(len(planes)), scrolled.T]  # row, lane, column
        numbers = np.arange(1, len(self._sight.planes) + 1, dtype=np.uint8)[:, None, None, None]
        bands = [
            (lines[top:bottom] == numbers).view(np.uint8).sum(1, np.uint8)
            for top, bottom in pairwise(_EDGES)
        ]
        counts = np.array(bands).swapaxes(0, 2).astype(np.float32, "C")  # lane, plane, band, column
        cells = counts.reshape(len(planes), -1, _SIDE) @ _CELLS[columns]
        return cells.reshape(len(planes), -1, *_SCALE.shape) * _SCALE
