"""A picture of each level that tells it from the others: its whole map, or a strip of frames."""

from __future__ import annotations

import base64
import contextlib
import io
import json
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageOps

from seedsched.core.environment import REUSE_OPTION
from seedsched.core.games import GAMES
from seedsched.core.levels import Level, one_of_each_game
from seedsched.errors import SeedschedWarning
from seedsched.experiments.report.data import RunCurves
from seedsched.logs import pictures
from seedsched.logs.run_folder import PICTURES

if TYPE_CHECKING:
    from seedsched.envs.engines.base import Engine

_LARGEST = (480, 200)  # a picture's width and height, in pixels
_TILES = 64  # across the world of coinrun and ninja
_COLOUR_TOLERANCE = 8  # of 255; tiles whose mean colours differ by no more are taken as equal
# These games have no map, because a level's objects appear as time passes.
_NO_MAP = ("bigfish", "bossfight", "plunder", "starpilot")
_STRIP_STEPS = 90
_STRIP_FRAMES = 3
_STRIP_GAP = 8  # white pixels after each frame
_DO_NOTHING = 4  # an action of Procgen
# These options change how a level is drawn, but not what is in the level.
_CLEAREST = {
    "center_agent": False,
    "use_backgrounds": True,
    "use_monochrome_assets": False,
    "paint_vel_info": False,
}


class Pictures:
    """Draws each level once, however many runs show it."""

    def __init__(self) -> None:
        self.urls: list[str] = []
        self._indices: dict[tuple[str, Level], int] = {}
        self._has_warned = False

    def indices(self, run: RunCurves, levels: list[Level]) -> list[int | None]:
        """Return the index in `urls` of each level's picture, or None if it cannot be drawn."""
        env_names = (level.env_name for level in levels)
        drawable = run.drawable and not pictures.imports_a_module(env_names)
        options = run.config["train"]["config"].get("env_config", {})
        # Runs with the same options share drawn pictures. Stored pictures belong to one folder.
        source = json.dumps(options if drawable else str(run.path), sort_keys=True)
        missing = [level for level in levels if (source, level) not in self._indices]
        try:
            frames = _drawn(missing, options) if drawable else _stored(missing, run.path)
            for level, frame in frames:
                self.urls.append(_data_url(ImageOps.contain(Image.fromarray(frame), _LARGEST)))
                self._indices[source, level] = len(self.urls) - 1
        except Exception as error:  # the rest of the report is still of use
            is_procgen = any(level.env_name in GAMES for level in levels)
            if (run.knows_environment or is_procgen) and not self._has_warned:
                message = f"the report has no pictures of levels: {error}"
                warnings.warn(message, SeedschedWarning, stacklevel=2)
                self._has_warned = True
        return [self._indices.get((source, level)) for level in levels]


def _stored(levels: list[Level], folder: Path) -> Iterator[tuple[Level, np.ndarray]]:
    """Yield the pictures of these levels that training stored in the run folder."""
    frames = pictures.read(folder / PICTURES)
    for level in levels:
        key = pictures.key_of(level)
        if key in frames:
            yield level, frames[key]


def _drawn(levels: list[Level], options: dict[str, Any]) -> Iterator[tuple[Level, np.ndarray]]:
    """Draw levels of Procgen, or of the environments that come with Gymnasium."""
    if not levels:
        return
    from seedsched.envs.factory import EnvFactory

    procgen = levels[0].env_name in GAMES
    # Generated backgrounds use the level's random numbers, so turning them on changes the level.
    if procgen and not options.get("use_generated_assets"):
        options = options | _CLEAREST
    if not procgen:
        options = options | {REUSE_OPTION: True}  # closing a pygame renderer takes 30 ms
    factory = EnvFactory(options, render_mode="rgb_array")
    with contextlib.closing(factory.engine(one_of_each_game(levels), 1)) as engine:
        for level in levels:
            engine.start(0, level)
            frame = _of_procgen(engine, level) if procgen else _frame(engine)
            yield level, frame


def _of_procgen(engine: Engine, level: Level) -> np.ndarray:
    if level.env_name in _NO_MAP:
        return _strip(engine, level)
    frame = _frame(engine)
    if level.env_name == "coinrun":
        lowest_rows = math.ceil(len(frame) * 3 / 8)  # above these is only sky
        return _without_rock(frame[-lowest_rows:])
    if level.env_name == "ninja":
        return _without_rock(frame)
    return frame


def _without_rock(frame: np.ndarray) -> np.ndarray:
    """Crop a map of coinrun or ninja, which carve a small level out of a large world of rock."""
    side = frame.shape[1] // _TILES
    tile_colours = frame.reshape(-1, side, _TILES, side, 3).mean((1, 3))
    rock_colour = tile_colours[1, -2]  # near the top right corner
    rows, columns = np.nonzero(np.abs(tile_colours - rock_colour).max(2) > _COLOUR_TOLERANCE)
    if not len(rows):
        return frame
    return frame[
        rows.min() * side : (rows.max() + 1) * side,
        columns.min() * side : (columns.max() + 1) * side,
    ]


def _frame(engine: Engine) -> np.ndarray:
    frame = getattr(engine, "large_picture", engine.render)(0)
    if frame is None:
        raise ValueError("the environment does not render to rgb_array")
    return frame


def _strip(engine: Engine, level: Level) -> np.ndarray:
    """Return a few frames side by side, spread over the life of an agent that does nothing."""

    def wait_a_step() -> bool:
        """Return whether the episode ended."""
        step = engine.step(np.array([_DO_NOTHING]), np.array([True]), {})
        return bool(step.terminated[0] or step.truncated[0])

    survived = 0
    while survived < _STRIP_STEPS and not wait_a_step():
        survived += 1
    engine.start(0, level)
    frames = []
    for _ in range(_STRIP_FRAMES):
        for _ in range(survived // _STRIP_FRAMES):
            wait_a_step()
        padding = ((0, 0), (0, _STRIP_GAP), (0, 0))
        frames.append(np.pad(_frame(engine), padding, constant_values=255))
    return np.hstack(frames)


def _data_url(picture: Image.Image) -> str:
    buffer = io.BytesIO()
    picture.save(buffer, "WEBP", quality=70)
    return "data:image/webp;base64," + base64.b64encode(buffer.getvalue()).decode()
