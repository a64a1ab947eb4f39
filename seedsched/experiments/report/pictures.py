"""A picture of each level's first frame."""

from __future__ import annotations

import base64
import contextlib
import io
import json
import warnings
from typing import Any

from PIL import Image

from seedsched.config.named_function import NamedFunction
from seedsched.core.levels import Level
from seedsched.errors import SeedschedWarning
from seedsched.experiments.report.data import RunData

_SIDE = 96


class Pictures:
    """Draws each level once, however many runs show it."""

    def __init__(self) -> None:
        self.urls: list[str] = []
        self._numbers: dict[tuple[str, Level], int] = {}

    def numbers(self, run: RunData) -> list[int | None]:
        """For each level in the run's table, its place in `urls`; None where it cannot be drawn."""
        levels, make_env = list(run.table["level"]), run.make_env
        options = run.config["train"]["config"].get("env_config", {})
        look = json.dumps([options, make_env and make_env.name], sort_keys=True)
        missing = [level for level in levels if (look, level) not in self._numbers]
        try:
            for level, frame in zip(
                missing, _first_frames(missing, options, make_env), strict=True
            ):
                self.urls.append(_data_url(frame))
                self._numbers[look, level] = len(self.urls) - 1
        except Exception as error:  # any environment's code runs here, and the rest is still of use
            warnings.warn(
                f"the report has no pictures of levels: {error}", SeedschedWarning, stacklevel=2
            )
        return [self._numbers.get((look, level)) for level in levels]


def _first_frames(
    levels: list[Level], options: dict[str, Any], make_env: NamedFunction | None
) -> list[Any]:
    if not levels:
        return []
    from seedsched.envs.recipe import Recipe

    def rendering(level: Level) -> Any:
        assert make_env is not None
        env = make_env(level)  # written for training, so it seldom asks for pictures
        if "rgb_array" in env.metadata.get("render_modes", ()):
            env.unwrapped.render_mode = "rgb_array"
        return env

    recipe = Recipe(options, rendering if make_env else None, render_mode="rgb_array")
    frames = []
    with contextlib.closing(recipe.engine(levels[:1], 1)) as engine:
        for level in levels:
            engine.start(0, level)
            frames.append(engine.render(0))
    return frames


def _data_url(frame: Any) -> str:
    if frame is None:
        raise ValueError("the environment does not render to rgb_array")
    image, buffer = Image.fromarray(frame), io.BytesIO()
    image.thumbnail((_SIDE, _SIDE))
    image.save(buffer, "PNG")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
