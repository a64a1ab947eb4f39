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

    A slot's next level follows from its previous level, so a saved episode is all that a slot
    needs to resume.

    Attributes:
        samples: One level of each game and mode.
        listed: The list of levels. Empty if the user gave no list.
        order: The slots, in the order in which they get the listed levels.
        repeats: Whether the user chose a single level, which is then played again and again.
    """

    def __init__(
        self,
        samples: Sequence[Level],
        order: Sequence[int],
        listed: Sequence[Level] = (),
        pinned: bool = False,
    ) -> None:
        self.samples = samples
        self.order = order
        self.listed = listed
        self.repeats = pinned
        self._pinned = pinned  # whether the constructor chose the level, and not a reset
        self._positions = {_key(level): position for position, level in enumerate(listed)}

    @classmethod
    def of(
        cls,
        env_name: str | None,
        mode: str | None,
        start_level: int | None,
        levels: Iterable[Level | int] | None,
        order: Sequence[int],
    ) -> Playlist:
        """Build a playlist from these arguments of `LevelEnv`."""
        game = games.resolve(env_name or "coinrun", mode)
        if levels is None:
            level = Level(*game, arguments.start_level(start_level or 0))
            return cls([level], order, pinned=start_level is not None)
        checked = (_checked(level, game) for level in levels)
        listed = list({_key(level): level for level in checked}.values())  # without duplicates
        if start_level is not None or not listed:
            raise ConfigError("levels needs at least one level, and no start_level beside it")
        return cls(one_of_each_game(listed), order, listed)

    def following(self, previous: Level | None, slot: int) -> Level:
        """Return the level that a slot plays after `previous`."""
        if previous is None:
            return self._first(slot, None)
        if self.listed:
            position = self._positions.get(_key(previous))
            if position is None:  # a reset has chosen a level outside the list
                return self._first(slot, None)
            return self._listed_at(position + len(self.order))
        if self.repeats:
            return previous
        return _held_out(previous, previous.start_level - HELD_OUT_START + _STRIDE)

    def at_reset(
        self,
        previous: Sequence[Level | None],
        slots: Sequence[int],
        seeds: Sequence[int | None],
        options: Sequence[Mapping[str, Any]],
    ) -> dict[int, Level]:
        """Return the level of each of `slots`. The other arguments have an entry for every slot."""
        levels = {}
        for slot in slots:
            if options[slot]:
                levels[slot] = self._chosen(self.following(previous[slot], slot), options[slot])
            elif seeds[slot] is not None:
                self.repeats = self._pinned
                levels[slot] = self._first(slot, seeds[slot])
            elif self.listed and len(slots) == len(self.order):
                # After a reset of every slot, the slots play consecutive levels again.
                first_slot = self.order[0]
                first_level = self.following(previous[first_slot], first_slot)
                start = self._positions[_key(first_level)]
                levels[slot] = self._listed_at(start + self.order.index(slot))
            else:
                levels[slot] = self.following(previous[slot], slot)
        return levels

    def _first(self, slot: int, seed: int | None) -> Level:
        """Return a slot's first level, after a reset with this seed."""
        if self.listed:
            start = self._list_starts[seed % len(self.listed)] if seed else 0
            return self._listed_at(start + self.order.index(slot))
        sample = self.samples[slot % len(self.samples)]
        if self._pinned:
            return sample
        offset = slot if seed is None else derive_seed(seed, "held out", slot)
        return _held_out(sample, offset)

    @functools.cached_property
    def _list_starts(self) -> list[int]:
        """Where seeds 0, 1, 2, 3... start the list: at 0, 1/2, 1/4, 3/4... of its length.

        Copies of an environment with neighbouring seeds then play different parts of the list.
        """
        size = len(self.listed)
        bits = size.bit_length()
        denominator = 2**bits
        starts = []
        for seed in range(denominator):
            numerator = int(f"{seed:0{bits}b}"[::-1], 2)  # the seed's bits in reverse
            starts.append(numerator * size // denominator)
        return list(dict.fromkeys(starts))  # without duplicates

    def _listed_at(self, position: int) -> Level:
        return self.listed[position % len(self.listed)]

    def _chosen(self, default: Level, options: Mapping[str, Any]) -> Level:
        """Return the level that a reset's options name. `default` has what they leave out."""
        unknown = sorted(options.keys() - set(_RESET_OPTIONS))
        if unknown:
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
        if "level" in options or "start_level" in options:
            self.repeats = True
        return level


def _held_out(sample: Level, offset: int) -> Level:
    """Return the level of the same game as `sample`, at this offset among the held-out seeds."""
    return dataclasses.replace(sample, start_level=HELD_OUT_START + offset % _HELD_OUT_SEEDS)


def _key(level: Level) -> tuple[Level, int]:
    """Return a key with the seed in it, since tasks are equal whatever their seeds."""
    return level, level.start_level


def _checked(level: Level | int, game: tuple[str, str | None]) -> Level:
    """Return a level with its game spelled in full. A bare seed is a level of `game`."""
    if isinstance(level, Task):
        return level
    if isinstance(level, Level):
        game = games.resolve(level.env_name, level.distribution_mode)
        return Level(*game, arguments.start_level(level.start_level))
    return Level(*game, arguments.start_level(level))
