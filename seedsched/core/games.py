"""Facts about the 16 Procgen games, so that bad input never reaches Procgen, which aborts."""

from __future__ import annotations

import difflib
from typing import NamedTuple

from seedsched.errors import ConfigError, suggest

MODES = ("easy", "hard", "extreme", "memory")
DEFAULT_MODE = "hard"  # Procgen's own default


class Game(NamedTuple):
    time_limit: int
    easy_returns: tuple[float, float]  # the bounds of Cobbe et al., 2020
    hard_returns: tuple[float, float]
    extra_modes: tuple[str, ...] = ()


GAMES = {
    "bigfish": Game(6000, (1, 40), (0, 40)),
    "bossfight": Game(4000, (0.5, 13), (0.5, 13)),
    "caveflyer": Game(1000, (3.5, 12), (2, 13.4), ("memory",)),
    "chaser": Game(1000, (0.5, 13), (0.5, 14.2), ("extreme",)),
    "climber": Game(1000, (2, 12.6), (1, 12.6)),
    "coinrun": Game(1000, (5, 10), (5, 10)),
    "dodgeball": Game(1000, (1.5, 19), (1.5, 19), ("extreme", "memory")),
    "fruitbot": Game(1000, (-1.5, 32.4), (-0.5, 27.2)),
    "heist": Game(1000, (3.5, 10), (2, 10), ("memory",)),
    "jumper": Game(1000, (3, 10), (1, 10), ("memory",)),
    "leaper": Game(500, (3, 10), (1.5, 10), ("extreme",)),
    "maze": Game(500, (5, 10), (4, 10), ("memory",)),
    "miner": Game(1000, (1.5, 13), (1.5, 20), ("memory",)),
    "ninja": Game(1000, (3.5, 10), (2, 10)),
    "plunder": Game(4000, (4.5, 30), (3, 30)),
    "starpilot": Game(1000, (2.5, 64), (1.5, 35), ("extreme",)),
}


def time_limit(game: str, mode: str | None) -> int:
    """Return the steps after which Procgen ends an episode."""
    if (game, mode) == ("jumper", "memory"):
        return 2000
    return GAMES[game].time_limit


def published_returns(env_name: str, mode: str | None) -> tuple[float, float] | None:
    """Return the bounds of Procgen's normalised return, where its paper gives them."""
    if env_name not in GAMES or mode not in ("easy", "hard"):
        return None
    return GAMES[env_name].easy_returns if mode == "easy" else GAMES[env_name].hard_returns


def is_id(name: str) -> bool:
    """Return whether a name has the form of a Gymnasium id with a version."""
    base, _, version = name.rpartition("-v")
    return bool(base) and version.isdecimal()


def _is_meant_as_game(name: str, mode: str | None) -> bool:
    """Return whether a name that is no Procgen game was probably meant to be one."""
    if is_id(name):
        return False
    if mode is not None:
        return True
    return bool(difflib.get_close_matches(name.lower(), GAMES, cutoff=0.8))


def resolve(env_name: str, mode: str | None) -> tuple[str, str | None]:
    """Return the canonical spelling of a game and mode, or another environment's name."""
    name = env_name.strip()
    if name.lower() in GAMES:
        return name.lower(), _resolve_mode(name.lower(), mode)
    if "procgen-" in name.lower():
        raise ConfigError(f"env_name {name!r}: name a Procgen game alone, such as 'coinrun'")
    is_valid_name = 0 < len(name) <= 200 and name.isprintable()
    if not is_valid_name or _is_meant_as_game(name, mode):
        raise ConfigError(
            f"unknown game {name[:100]!r}; {suggest(name, GAMES)} "
            "(If it is your own environment, give it a version, as in 'CartPole-v1', and no mode.)"
        )
    if mode is not None:
        raise ConfigError(f"{name} is not a Procgen game, so it has no distribution_mode")
    return name, None


def _resolve_mode(game: str, mode: str | None) -> str:
    mode = DEFAULT_MODE if mode is None else mode.strip().lower()
    if mode == "exploration":
        raise ConfigError(
            "distribution_mode 'exploration' replaces the seed with a fixed one, "
            "which leaves the budget; use 'hard'"
        )
    if mode not in MODES:
        raise ConfigError(f"unknown distribution_mode {mode[:100]!r}; {suggest(mode, MODES)}")
    offered = ("easy", "hard", *GAMES[game].extra_modes)
    if mode not in offered:
        raise ConfigError(f"{game} has no {mode!r} mode; it has {', '.join(offered)}")
    return mode
