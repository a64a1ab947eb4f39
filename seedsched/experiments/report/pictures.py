"""A picture of each level that tells it from the others: its whole map, or a strip of frames."""

from __future__ import annotations

import base64
import contextlib
import io
import json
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

_LARGEST = (480, 200)  # pixels
_TILES, _SAME_COLOUR = 64, 8  # across the world of coinrun and ninja; of 255
_NO_MAP = ("bigfish", "bossfight", "plunder", "starpilot")  # what they hold appears as time passes
_STRIP_STEPS, _STRIP_FRAMES, _WAIT = 90, 3, 4  # the last is Procgen's action of doing nothing
# These change how a level is drawn, but not what is in it.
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
        self._numbers: dict[tuple[str, Level], int] = {}
        self._has_warned = False

    def numbers(self, run: RunCurves, levels: list[Level]) -> list[int | None]:
        """Return each level's place in `urls`, or None where it cannot be drawn."""
        drawable = run.drawable and not pictures.imports_a_module(x.env_name for x in levels)
        options = run.config["train"]["config"].get("env_config", {})
        look = json.dumps(options if drawable else str(run.path), sort_keys=True)
        missing = [level for level in levels if (look, level) not in self._numbers]
        try:
            frames = _drawn(missing, options) if drawable else _stored(missing, run.path)
            for level, frame in frames:
                self.urls.append(_data_url(ImageOps.contain(Image.fromarray(frame), _LARGEST)))
                self._numbers[look, level] = len(self.urls) - 1
        except Exception as error:  # the rest of the report is still of use
            if not self._has_warned:
                message = f"the report has no pictures of levels: {error}"
                warnings.warn(message, SeedschedWarning, stacklevel=2)
            self._has_warned = True
        return [self._numbers.get((look, level)) for level in levels]


def _stored(levels: list[Level], folder: Path) -> Iterator[tuple[Level, np.ndarray]]:
    frames = pictures.read(folder / PICTURES)
    return ((level, frames[key]) for level in levels if (key := pictures.key_of(level)) in frames)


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
            yield level, _of_procgen(engine, level) if procgen else _frame(engine)


def _of_procgen(engine: Engine, level: Level) -> np.ndarray:
    if level.env_name in _NO_MAP:
        return _strip(engine, level)
    frame = _frame(engine)
    if level.env_name == "coinrun":
        return _without_rock(frame[-len(frame) * 3 // 8 :])  # above that is only sky
    return _without_rock(frame) if level.env_name == "ninja" else frame


def _without_rock(frame: np.ndarray) -> np.ndarray:
    """Crop a map. These games cut a small level into a large world of one kind of tile."""
    side = frame.shape[1] // _TILES
    tiles = frame.reshape(-1, side, _TILES, side, 3).mean((1, 3))
    rows, columns = np.nonzero(np.abs(tiles - tiles[1, -2]).max(2) > _SAME_COLOUR)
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
    """Return frames from the time that an agent who does nothing survives."""

    def ended() -> bool:
        step = engine.step(np.array([_WAIT]), np.array([True]), {})
        return bool(step.terminated[0] or step.truncated[0])

    survived = next((steps for steps in range(_STRIP_STEPS) if ended()), _STRIP_STEPS)
    engine.start(0, level)
    frames = []
    for _ in range(_STRIP_FRAMES):
        for _ in range(survived // _STRIP_FRAMES):
            ended()
        frames.append(np.pad(_frame(engine), ((0, 0), (0, 8), (0, 0)), constant_values=255))
    return np.hstack(frames)


def _data_url(picture: Image.Image) -> str:
    buffer = io.BytesIO()
    picture.save(buffer, "WEBP", quality=70)
    return "data:image/webp;base64," + base64.b64encode(buffer.getvalue()).decode()
