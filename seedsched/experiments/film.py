"""A GIF of one episode."""

from __future__ import annotations

import io
from pathlib import Path

import numpy as np

from seedsched.core.levels import Level
from seedsched.envs.recipe import Recipe
from seedsched.errors import InvalidArgumentError, missing_extra
from seedsched.experiments.play import play
from seedsched.experiments.player import Player
from seedsched.experiments.results import Played
from seedsched.storage import atomic

_SIDE = 256
_MILLISECONDS = 70  # Procgen runs at 15 frames a second


def save_gif(player: Player, recipe: Recipe, level: Level, output: Path) -> Played:
    try:
        from PIL import Image
    except ImportError:
        raise missing_extra("Pillow", "report") from None
    frames: list[Image.Image] = []

    def watch(frame: np.ndarray | None) -> None:
        if frame is None:
            raise InvalidArgumentError("the environment must be made with render_mode='rgb_array'")
        image = Image.fromarray(frame).quantize()
        zoom = max(1, _SIDE // image.width)
        frames.append(
            image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)
        )

    [played] = play(player, recipe, {0: level}, watch=watch)
    gif = io.BytesIO()
    frames[0].save(
        gif, "GIF", save_all=True, append_images=frames[1:], duration=_MILLISECONDS, loop=0
    )
    output.parent.mkdir(parents=True, exist_ok=True)
    atomic.write_bytes(output, gif.getvalue())
    return played
