"""A GIF of one episode."""

from __future__ import annotations

import io
from pathlib import Path
from typing import Any

from seedsched.core import games
from seedsched.core.levels import Level, game_label
from seedsched.errors import InvalidArgumentError, missing_extra
from seedsched.rllib import play, settings
from seedsched.rllib.policy import Policy
from seedsched.run import arguments
from seedsched.storage import atomic

_SIDE = 256
_MILLISECONDS = 70  # Procgen runs at 15 frames a second


def choose_level(policy: Policy, start_level: int, env_name: str | None, mode: str | None) -> Level:
    """The run's game and mode, where the user left them out and there is only one."""
    fitting = [
        game
        for game in settings.levels_of(policy.config).games
        if (env_name or game[0]).lower() == game[0].lower()
    ]
    options = {games.resolve(name, mode or its_mode) for name, its_mode in fitting}
    if not fitting:
        options = {games.resolve(env_name or "", mode)}
    if len(options) > 1:
        listed = ", ".join(sorted(game_label(*game) for game in options))
        raise InvalidArgumentError(
            f"the run mixes {listed}; choose with --env-name and --distribution-mode"
        )
    return Level(*options.pop(), arguments.start_level(start_level))


def save_gif(policy: Policy, level: Level, output: Path) -> play.Played:
    try:
        from PIL import Image
    except ImportError:
        raise missing_extra("Pillow", "report") from None
    frames: list[Any] = []

    def watch(frame: Any) -> None:
        if frame is None:
            raise InvalidArgumentError("the environment must be made with render_mode='rgb_array'")
        image = Image.fromarray(frame).quantize()
        zoom = max(1, _SIDE // image.width)
        frames.append(
            image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)
        )

    [played] = play.play(policy, {0: level}, watch=watch)
    gif = io.BytesIO()
    frames[0].save(
        gif, "GIF", save_all=True, append_images=frames[1:], duration=_MILLISECONDS, loop=0
    )
    output.parent.mkdir(parents=True, exist_ok=True)
    atomic.write_bytes(output, gif.getvalue())
    return played
