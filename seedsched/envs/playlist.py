"""Which levels an environment plays when it has no worker."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from seedsched.core import games
from seedsched.core.hashing import derive_seed
from seedsched.core.levels import HELD_OUT_START, Level, Task, one_of_each_game
from seedsched.core.limits import MAX_START_LEVEL
from seedsched.errors import ConfigError, InvalidArgumentError, suggest
from seedsched.run import arguments

_RESET_OPTIONS = ("start_level", "env_name", "distribution_mode", "level")
_HELD_OUT_SEEDS = MAX_START_LEVEL + 1 - HELD_OUT_START
_STRIDE = 1_000_003  # a prime, so that a lane meets every held-out seed before any comes again


class Playlist:
    """A list of levels in turn, one level again and again, or else held-out seeds.

    A slot's next level follows from its last, so a saved episode says where the slot is.

    Attributes:
        samples: One level of each game and mode.
        listed: The list, if there is one.
        order: The slots, in the order in which they are dealt its levels.
        repeats: Whether a level was chosen, and so is played again.
    """

    def __init__(
        self,
        samples: Sequence[Level],
        order: Sequence[int],
        listed: Sequence[Level] = (),
        pinned: bool = False,
    ) -> None:
        self.samples, self.order, self.listed = samples, order, listed
        self.repeats = self._pinned = pinned
        self._places = {_key(level): place for place, level in enumerate(listed)}

    @classmethod
    def of(
        cls,
        env_name: str | None,
        mode: str | None,
        start_level: int | None,
        levels: Iterable[Level | int] | None,
        order: Sequence[int],
    ) -> Playlist:
        """Read these arguments of `LevelEnv`."""
        game = games.resolve(env_name or "coinrun", mode)
        if levels is None:
            level = Level(*game, arguments.start_level(start_level or 0))
            return cls([level], order, pinned=start_level is not None)
        checked = (_checked(level, game) for level in levels)
        listed = list({_key(level): level for level in checked}.values())
        if start_level is not None or not listed:
            raise ConfigError("levels needs at least one level, and no start_level beside it")
        return cls(one_of_each_game(listed), order, listed)

    def following(self, last: Level | None, slot: int) -> Level:
        """Return what a slot plays after `last`."""
        if last is None or (self.listed and _key(last) not in self._places):
            return self._first(slot, None)
        if self.listed:
            return self._listed_at(self._places[_key(last)] + len(self.order))
        return (
            last if self.repeats else _held_out(last, last.start_level - HELD_OUT_START + _STRIDE)
        )

    def at_reset(
        self,
        lasts: Sequence[Level | None],
        slots: Sequence[int],
        seeds: Sequence[int | None],
        options: Sequence[Mapping[str, Any]],
    ) -> dict[int, Level]:
        """Return the level of each of `slots`. The other arguments have an entry for every slot."""
        levels = {}
        for slot in slots:
            if options[slot]:
                levels[slot] = self._chosen(self.following(lasts[slot], slot), options[slot])
            elif seeds[slot] is not None:
                self.repeats = self._pinned
                levels[slot] = self._first(slot, seeds[slot])
            elif self.listed and len(slots) == len(self.order):  # the slots fall in step again
                head = self.following(lasts[self.order[0]], self.order[0])
                levels[slot] = self._listed_at(self._places[_key(head)] + self.order.index(slot))
            else:
                levels[slot] = self.following(lasts[slot], slot)
        return levels

    def _first(self, slot: int, seed: int | None) -> Level:
        if self.listed:
            head = self._heads[seed % len(self.listed)] if seed else 0
            return self._listed_at(head + self.order.index(slot))
        sample = self.samples[slot % len(self.samples)]
        if self._pinned:
            return sample
        return _held_out(sample, slot if seed is None else derive_seed(seed, "held out", slot))

    @functools.cached_property
    def _heads(self) -> list[int]:
        """Where seeds 0, 1, 2, 3... start the list: at 0, 1/2, 1/4, 3/4... of its length.

        Copies of an environment with neighbouring seeds then play different parts of it.
        """
        bits = len(self.listed).bit_length()
        mirrored = (int(f"{number:0{bits}b}"[::-1], 2) for number in range(1 << bits))
        return list(dict.fromkeys(number * len(self.listed) >> bits for number in mirrored))

    def _listed_at(self, place: int) -> Level:
        return self.listed[place % len(self.listed)]

    def _chosen(self, default: Level, options: Mapping[str, Any]) -> Level:
        """Return the level that a reset's options name. `default` has what they leave out."""
        if unknown := sorted(options.keys() - set(_RESET_OPTIONS)):
            raise InvalidArgumentError(
                f"unknown reset option {unknown[0]!r}; {suggest(unknown[0], _RESET_OPTIONS)}"
            )
        base = options.get("level") or default
        seed = arguments.start_level(options.get("start_level", base.start_level))
        if isinstance(base, Task) and "env_name" not in options:
            level: Level = base.seeded(seed)
        else:
            name = str(options.get("env_name", base.env_name))
            mode = options.get("distribution_mode", base.distribution_mode)
            level = Level(*games.resolve(name, mode), seed)
        if (level.env_name in games.GAMES) != (default.env_name in games.GAMES):
            raise InvalidArgumentError(f"this environment cannot play {level.env_name}")
        self.repeats |= "level" in options or "start_level" in options
        return level


def _held_out(like: Level, number: int) -> Level:
    return dataclasses.replace(like, start_level=HELD_OUT_START + number % _HELD_OUT_SEEDS)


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
