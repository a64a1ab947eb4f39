"""What the arguments of Procgen's environments say about levels."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from seedsched.config import Config
from seedsched.core import games
from seedsched.core.levels import LevelSet
from seedsched.errors import ConfigError, SeedschedWarning, suggest

Strategy = str | type | Mapping[str, Any]  # a name, a class, or a mapping with `name` and options
# Procgen's exploration mode is one hard level of each of these games.
_EXPLORATION_SEEDS = {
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
    """Procgen's arguments about levels. An argument that was left out is None."""

    env_name: str
    distribution_mode: str | None
    num_levels: int | None
    start_level: int | None

    def games(self) -> list[tuple[str, str | None]]:
        """Return each game and its mode. Procgen takes several, with commas between them."""
        names = [name.strip().lower() for name in str(self.env_name).split(",")]
        for name in names:
            if name not in games.GAMES:
                raise ConfigError(f"unknown game {name!r:.100}; {suggest(name, games.GAMES)}")
        return [games.resolve(name, self.distribution_mode) for name in names]

    def without_exploration(self) -> ProcgenArgs:
        """Return these arguments, with the exploration mode replaced by the level that it plays."""
        if self.distribution_mode != "exploration":
            return self
        chooses_levels = self.num_levels is not None or self.start_level is not None
        if self.env_name not in _EXPLORATION_SEEDS or chooses_levels:
            raise ConfigError(
                "the exploration mode takes no num_levels or start_level, and exists only for "
                + ", ".join(_EXPLORATION_SEEDS)
            )
        return ProcgenArgs(self.env_name, "hard", 1, _EXPLORATION_SEEDS[self.env_name])

    def config(self, strategy: Strategy, seed: int) -> Config:
        """Return a config with a pool for each game."""
        seeds = {"num_levels": self.num_levels, "start_level": self.start_level}
        pools = [
            {"env_name": name, "distribution_mode": mode, **seeds}
            for name, mode in dict.fromkeys(self.games())
        ]
        return Config(levels=pools, strategy=strategy, seed=seed)

    def check_against(self, config: Config, strategy: Strategy | None, seed: int | None) -> None:
        """Raise if the arguments contradict the config of the run that is joined."""
        conflicts = self._level_conflicts(config.level_set())
        if strategy and not _has_strategy(config, strategy):
            conflicts.append(f"strategy is {strategy!r}, and the run's is {config.strategy.name!r}")
        if conflicts:
            raise ConfigError(f"{'; '.join(conflicts)}. A run that you join has its own config")
        if seed not in (None, config.seed):
            warnings.warn(
                f"rand_seed={seed} has no effect: the run that is joined has the seed "
                f"{config.seed}, and gives each worker levels of its own",
                SeedschedWarning,
                stacklevel=3,
            )

    def _level_conflicts(self, levels: LevelSet) -> list[str]:
        """Describe each argument that contradicts the run's levels."""
        names = {name for name, _ in self.games()}
        run_names = {name for name, _ in levels.games}
        conflicts = []

        def compare(argument: str, given: object, accepted: set[Any]) -> None:
            if given is not None and given not in accepted:
                conflicts.append(f"{argument} is {given!r}, and the run's is {max(accepted)!r}")

        compare("distribution_mode", self.distribution_mode, {mode for _, mode in levels.games})
        # `num_levels` may count the levels of all the games, or of each game.
        compare("num_levels", self.num_levels, {len(levels), len(levels) // len(names)})
        compare("start_level", self.start_level, {int(levels.start_levels().min())})
        if names != run_names:
            conflicts.append(
                f"env_name is {self.env_name!r}, and the run's {','.join(run_names)!r}"
            )
        return conflicts


def _has_strategy(config: Config, strategy: Strategy) -> bool:
    """Return whether `strategy` is the config's. A bare name fits whatever the options are."""
    if isinstance(strategy, str) and strategy == config.strategy.name:
        return True
    with_strategy = config.to_dict() | {"strategy": strategy}
    return Config(**with_strategy) == config
