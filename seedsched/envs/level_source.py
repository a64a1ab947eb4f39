"""Which levels an environment plays: its worker's, or, without one, those that it is told."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

from seedsched.core import games
from seedsched.core.hashing import derive_seed
from seedsched.core.levels import HELD_OUT_START, Level, Task, one_of_each_game
from seedsched.core.limits import MAX_START_LEVEL
from seedsched.errors import ConfigError, InvalidArgumentError, suggest
from seedsched.run import arguments
from seedsched.run.worker import Worker

_RESET_OPTIONS = ("start_level", "env_name", "distribution_mode", "level")


class LevelSource:
    def __init__(
        self,
        worker: Worker | None,
        env_name: str | None = None,
        mode: str | None = None,
        start_level: int | None = None,
        levels: Iterable[Level | int] | None = None,
    ) -> None:
        self._has_worker, self._pinned = worker is not None, start_level is not None
        self.repeats = self._pinned  # or else a level that was not chosen is a held-out one
        self._in_turn: list[Level] = []
        self.last_slot_first = False  # which slot gets the head of that list
        if worker is not None:
            _check_worker(worker, (env_name, mode, start_level, levels))
            self.samples = worker.levels.samples()
            return
        game = games.resolve(env_name or "coinrun", mode)
        self.samples = [Level(*game, arguments.start_level(start_level or 0))]
        if levels is not None:
            checked = (_checked(level, game) for level in levels)
            self._in_turn = list({_key(level): level for level in checked}.values())
            if self._pinned or not self._in_turn:
                raise ConfigError("levels needs at least one level, and no start_level beside it")
            self._places = {_key(level): place for place, level in enumerate(self._in_turn)}
            self.samples = one_of_each_game(self._in_turn)

    @property
    def has_list(self) -> bool:
        return bool(self._in_turn)

    def following(self, last: Level | None, slot: int, slots: int) -> Level:
        """Return what a slot with no worker plays after `last`, when it is told nothing."""
        if self._in_turn:
            before = self._places.get(_key(last)) if last else None
            first = slots - 1 - slot if self.last_slot_first else slot
            place = first if before is None else before + slots
            return self._in_turn[place % len(self._in_turn)]
        if self.repeats or (last is not None and last.name is not None):
            return last or self.samples[0]
        if last is None:
            return dataclasses.replace(self.samples[0], start_level=HELD_OUT_START + slot)
        seed = derive_seed("after", last.start_level) % (MAX_START_LEVEL - HELD_OUT_START)
        return dataclasses.replace(last, start_level=HELD_OUT_START + seed)

    def coming(self, last: Level | None, slot: int, slots: int) -> Level:
        """Return what `following` will. Unlike that, it changes nothing, in a subclass too."""
        return self.following(last, slot, slots)

    def at_reset(
        self,
        last: Level | None,
        seed: int | None,
        options: dict[str, Any] | None,
        slot: int = 0,
        slots: int = 1,
    ) -> Level | None:
        """Return the level that `reset` was asked for. None leaves it to the worker or a list."""
        options = options or {}
        for key in options.keys() - set(_RESET_OPTIONS):
            raise InvalidArgumentError(
                f"unknown reset option {key!r}; {suggest(key, _RESET_OPTIONS)}"
            )
        if not options and (self._has_worker or seed is None):
            return None
        if not options and self._in_turn:  # any seed starts the list over
            return self.following(None, slot, slots)
        self.repeats |= bool(options.keys() & {"level", "start_level"})
        base = options.get("level") or last or self.samples[0]
        number = base.start_level
        if seed is not None and not self._pinned and "level" not in options:
            number = seed % (MAX_START_LEVEL + 1)
        if isinstance(base, Task) and "env_name" not in options:
            return base.seeded(arguments.start_level(options.get("start_level", number)))
        game = games.resolve(
            str(options.get("env_name", base.env_name)),
            options.get("distribution_mode", base.distribution_mode),
        )
        if (game[0] in games.GAMES) != (self.samples[0].env_name in games.GAMES):
            raise InvalidArgumentError(f"this environment cannot play {game[0]}")
        return Level(*game, arguments.start_level(options.get("start_level", number)))


def _check_worker(worker: object, chosen: tuple[object, ...]) -> None:
    if not isinstance(worker, Worker):
        raise InvalidArgumentError(
            f"expected what run.worker() returns, got {worker!r:.60}; "
            "to play without a curriculum, pass env_name= instead"
        )
    if any(value is not None for value in chosen):
        raise ConfigError(
            "with a worker, the curriculum chooses the levels, within its budget; "
            "set env_name, distribution_mode and start_level on its pools"
        )


def _key(level: Level) -> tuple[Level, int]:
    """Return a key with the seed in it, since tasks are equal whatever their seeds."""
    return level, level.start_level


def _checked(level: Level | int, game: tuple[str, str | None]) -> Level:
    """Return a level with its game spelled in full. A bare seed is a level of `game`."""
    if isinstance(level, Task):
        return level
    if isinstance(level, Level):
        game, level = games.resolve(level.env_name, level.distribution_mode), level.start_level
    return Level(*game, arguments.start_level(level))


def check_render_mode(render_mode: str | None) -> str | None:
    if render_mode not in (None, "rgb_array"):
        raise ConfigError(f"render_mode should be None or 'rgb_array', got {render_mode!r}")
    return render_mode
