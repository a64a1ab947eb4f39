"""What the arguments of Procgen's environments say about levels."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from seedsched.config import Config
from seedsched.core import games
from seedsched.errors import ConfigError, SeedschedWarning, suggest

Strategy = str | type | Mapping[str, Any]
# Procgen's exploration mode is one hard level of each of these games.
_EXPLORATION = {
    "caveflyer": 1259048185,
    "climber": 1561126160,
    "coinrun": 1949448038,
    "heist": 876640971,
    "jumper": 1434825276,
    "leaper": 1318677581,
    "maze": 158988835,
    "ninja": 1123500215,
}


class ProcgenArgs(NamedTuple):
    """Procgen's arguments about levels. None stands for one that was left out."""

    env_name: str
    distribution_mode: str | None
    num_levels: int | None
    start_level: int | None

    def games(self) -> list[tuple[str, str | None]]:
        """Return each game and its mode. Procgen takes several, with commas between them."""
        names = [name.strip().lower() for name in str(self.env_name).split(",")]
        for name in set(names) - games.GAMES.keys():
            raise ConfigError(f"unknown game {name!r:.100}; {suggest(name, games.GAMES)}")
        return [games.resolve(name, self.distribution_mode) for name in names]

    def without_exploration(self) -> ProcgenArgs:
        if self.distribution_mode != "exploration":
            return self
        if self.env_name not in _EXPLORATION or (self.num_levels, self.start_level) != (None, None):
            raise ConfigError(
                "the exploration mode takes no num_levels or start_level, and exists only for "
                + ", ".join(_EXPLORATION)
            )
        return ProcgenArgs(self.env_name, "hard", 1, _EXPLORATION[self.env_name])

    def config(self, strategy: Strategy, seed: int) -> Config:
        numbers = {"num_levels": self.num_levels, "start_level": self.start_level}
        pools = [
            {"env_name": name, "distribution_mode": mode, **numbers}
            for name, mode in dict.fromkeys(self.games())
        ]
        return Config(levels=pools, strategy=strategy, seed=seed)

    def check_against(self, config: Config, strategy: Strategy | None, seed: int | None) -> None:
        """Raise if the arguments contradict the config of the run that is joined."""
        levels, names = config.level_set(), {name for name, _ in self.games()}
        found: dict[str, tuple[object, set[Any]]] = {
            "distribution_mode": (self.distribution_mode, {mode for _, mode in levels.games}),
            "num_levels": (self.num_levels, {len(levels), len(levels) // len(names)}),
            "start_level": (self.start_level, {int(levels.start_levels().min())}),
        }
        faults = [
            f"{key} is {given!r}, and the run's is {max(actual)!r}"
            for key, (given, actual) in found.items()
            if given is not None and given not in actual
        ]
        if names != (actual_names := {name for name, _ in levels.games}):
            faults.append(
                f"env_name is {self.env_name!r}, and the run's {','.join(actual_names)!r}"
            )
        named = isinstance(strategy, str) and strategy == config.strategy.name
        if strategy and not named and Config(**config.to_dict() | {"strategy": strategy}) != config:
            faults.append(f"strategy is {strategy!r}, and the run's is {config.strategy.name!r}")
        if faults:
            raise ConfigError(f"{'; '.join(faults)}. A run that you join has its own config")
        if seed not in (None, config.seed):
            warnings.warn(
                f"rand_seed={seed} has no effect: the run that is joined has the seed "
                f"{config.seed}, and gives each worker levels of its own",
                SeedschedWarning,
                stacklevel=3,
            )
