"""Which levels an environment plays: its worker's, or, without one, those that it is told."""

from __future__ import annotations

from typing import Any

from seedsched.core import games
from seedsched.core.levels import Level
from seedsched.core.limits import MAX_START_LEVEL
from seedsched.errors import ConfigError, InvalidArgumentError, suggest
from seedsched.run import arguments
from seedsched.run.worker import Worker

_RESET_OPTIONS = ("start_level", "env_name", "distribution_mode", "level")


class Choice:
    def __init__(
        self, worker: Worker | None, env_name: str | None, mode: str | None, start_level: int | None
    ) -> None:
        self._has_worker, self._pinned = worker is not None, start_level is not None
        if worker is None:
            game = games.resolve(env_name or "coinrun", mode)
            self.samples = [Level(*game, arguments.start_level(start_level or 0))]
            return
        if not isinstance(worker, Worker):
            raise InvalidArgumentError(
                f"expected what run.worker() returns, got {worker!r:.60}; "
                "to play without a curriculum, pass env_name= instead"
            )
        if (env_name, mode, start_level) != (None, None, None):
            raise ConfigError(
                "with a worker, the curriculum chooses the levels, within its budget; "
                "set env_name, distribution_mode and start_level on its pools"
            )
        self.samples = worker.levels.samples()

    def at_reset(
        self, last: Level | None, seed: int | None, options: dict[str, Any] | None
    ) -> Level | None:
        """The level that `reset` was asked for; None leaves it to the worker."""
        options = options or {}
        for key in options.keys() - set(_RESET_OPTIONS):
            raise InvalidArgumentError(
                f"unknown reset option {key!r}; {suggest(key, _RESET_OPTIONS)}"
            )
        if self._has_worker and not options:
            return None
        base = options.get("level") or last or self.samples[0]
        number = base.start_level
        if seed is not None and not self._pinned and "level" not in options:
            number = seed % (MAX_START_LEVEL + 1)
        game = games.resolve(
            str(options.get("env_name", base.env_name)),
            options.get("distribution_mode", base.distribution_mode),
        )
        if (game[0] in games.GAMES) != (self.samples[0].env_name in games.GAMES):
            raise InvalidArgumentError(f"this environment cannot play {game[0]}")
        return Level(*game, arguments.start_level(options.get("start_level", number)))


def check_render_mode(render_mode: str | None) -> str | None:
    if render_mode not in (None, "rgb_array"):
        raise ConfigError(f"render_mode should be None or 'rgb_array', got {render_mode!r}")
    return render_mode
