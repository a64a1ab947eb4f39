"""What `with_curriculum` stores on an RLlib config, for every process that gets a copy."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from seedsched.config import Config
from seedsched.core.games import GAMES
from seedsched.core.levels import LevelSet, Pool
from seedsched.core.strategies import Strategy, StrategyConfig, register_strategy
from seedsched.errors import ConfigError


@dataclass(frozen=True, repr=False)
class Options:
    """Checkpoints pickle this, so a new field needs a plain default."""

    address: str | None = None
    run_name: str | None = None
    timeout: float = 60.0
    token_file: str | None = None
    tls_ca: str | None = None
    make_env: Any = None
    wrap: Any = None
    normalize_returns: bool = False
    evaluation_levels: tuple[dict[str, Any], ...] | None = None
    threads: int = 1
    inexact: str | None = None
    strategies: dict[str, type[Strategy]] = field(default_factory=dict)
    engine: str | None = None  # the Procgen engine that the job began on, and keeps to

    def __repr__(self) -> str:
        return "<seedsched options>"

    def portable(self) -> Options:
        """Without what ties a job to one daemon."""
        return dataclasses.replace(self, address=None, run_name=None, token_file=None, tls_ca=None)


def options_of(config: Any) -> Options:
    options = getattr(config, "curriculum_options", None)
    if options is None:
        raise ConfigError("this RLlib config has no curriculum; pass it through with_curriculum()")
    return options


def prefer_engine(config: Any, engine: str | None) -> None:
    """Works on a frozen config too: which engine a checkpoint needs is known only on restore."""
    vars(config)["curriculum_options"] = dataclasses.replace(options_of(config), engine=engine)


def _register_strategies(config: Any) -> None:
    for name, cls in options_of(config).strategies.items():
        register_strategy(name)(cls)


def curriculum_of(config: Any) -> Config:
    _register_strategies(config)
    return Config.of(config.curriculum)


def strategy_of(config: Any) -> StrategyConfig:
    _register_strategies(config)
    strategy = config.curriculum["strategy"]
    return StrategyConfig(**({"name": strategy} if isinstance(strategy, str) else strategy))


def levels_of(config: Any) -> LevelSet:
    return LevelSet([Pool(**pool) for pool in config.curriculum["levels"]])


def seed_of(config: Any) -> int:
    return config.curriculum["seed"] if config.seed is None else config.seed


def plays_procgen(config: Any) -> bool:
    return any(pool["env_name"] in GAMES for pool in config.curriculum["levels"])


def is_live(config: Any) -> bool:
    return config.curriculum["updates"] == "live"
