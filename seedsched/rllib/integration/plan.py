"""What `with_curriculum` stores on an RLlib config, and the typed form in which it is read."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from seedsched.config import Config
from seedsched.config.pools import expand_pools
from seedsched.config.strategy_classes import Packed
from seedsched.config.train import Inexact
from seedsched.core.catalog import Catalog
from seedsched.core.games import GAMES
from seedsched.core.levels import LevelSet, Pool
from seedsched.core.strategies import register_strategy
from seedsched.core.strategies.sampler import Sampler
from seedsched.envs.engines.seeded import MakeEnv
from seedsched.envs.recipe import Recipe, Wrap
from seedsched.errors import ConfigError
from seedsched.experiments.arena import Arena
from seedsched.rllib.integration import creators, tuning


@dataclass(frozen=True, repr=False)
class Options:
    """Checkpoints pickle this, so a new field needs a plain default."""

    address: str | None = None
    run_name: str | None = None
    timeout: float = 60.0
    token_file: str | None = None
    tls_ca: str | None = None
    make_env: MakeEnv | None = None
    wrap: Wrap | None = None
    normalize_returns: bool = False
    evaluation_levels: tuple[dict[str, Any], ...] | None = None
    threads: int = 1
    inexact: Inexact | None = None
    strategies: dict[str, type[Sampler]] = field(default_factory=dict)
    engine: str | None = None  # the Procgen engine that the job began on, and keeps to
    classes: tuple[Packed, ...] = ()  # the strategies that are named `module:Class`
    version: int = 2  # of checkpoints, when this was made. Up to 2 it was not stored

    def __repr__(self) -> str:
        return "<seedsched options>"

    def portable(self) -> Options:
        """A copy that is tied to no daemon."""
        return dataclasses.replace(self, address=None, run_name=None, token_file=None, tls_ca=None)


class Plan:
    """A config's curriculum and options. The driver, runners and learners each parse it once.

    The config itself holds the curriculum as plain data, which Tune can log and vary.
    """

    def __init__(self, config: AlgorithmConfig) -> None:
        if getattr(config, "curriculum_options", None) is None:
            raise ConfigError(
                "this RLlib config has no curriculum; pass it through with_curriculum()"
            )
        self.config = config
        self.options: Options = config.curriculum_options
        self.live: bool = config.curriculum.get("updates") == "live"
        pools = expand_pools(config.curriculum["levels"], Path())  # Tune may have chosen them
        self.levels = LevelSet([Pool(**pool) for pool in pools])
        self.plays_procgen = any(pool.env_name in GAMES for pool in self.levels.pools)
        chosen = self.options.evaluation_levels
        self.evaluation_levels = LevelSet([Pool(**pool) for pool in chosen]) if chosen else None

    @property
    def seed(self) -> int:
        given = self.config.seed
        return self.config.curriculum.get("seed", 0) if given is None else given

    def use_seed(self, seed: int) -> None:
        tuning.record_seed(self.config, seed)
        vars(self).pop("curriculum", None)

    @functools.cached_property
    def curriculum(self) -> Config:
        """Parsed when first needed, so that loading a policy registers no strategy."""
        for name, strategy in self.options.strategies.items():
            register_strategy(name)(strategy)
        for packed in self.options.classes:
            packed.register()
        curriculum = self.config.curriculum
        if self.options.version < 3:  # one that Tune searched has no defaults filled in
            curriculum = curriculum | {
                "strategy": _as_first_meant(curriculum.get("strategy", "plr"))
            }
        return Config.of(curriculum)

    def following(self, curriculum: Config) -> Plan:
        """This plan as it would be with the config that the run was reconfigured to."""
        twin = copy.copy(self)
        twin.curriculum, twin.levels = curriculum, curriculum.level_set()
        return twin

    def prefer_engine(self, engine: str | None) -> None:
        """Changes even a frozen config, because a checkpoint's engine is known only on restore."""
        self.options = dataclasses.replace(self.options, engine=engine)
        vars(self.config)["curriculum_options"] = self.options

    def recipe(self, worker_index: int = 0) -> Recipe:
        """How the env runner of this number makes its environments."""
        config, options = self.config, self.options
        make_env = creators.make_env_of(config, self.levels, worker_index)
        if make_env is None:
            # A remote runner keeps to its share of the cores: the other runners sample meanwhile.
            threads = max(0, int(config.num_cpus_per_env_runner) - 1) if worker_index else None
            return Recipe(
                dict(config.env_config),
                options.make_env,
                options.wrap,
                threads=threads,
                preferred=options.engine,
            )
        if options.make_env is not None:
            raise ConfigError("give either make_env or config.environment(...), not both")
        return Recipe({}, make_env, options.wrap, reuse=True, preferred=options.engine)

    def engine_name(self, preferred: str | None) -> str:
        """The engine that the environments would get in this process."""
        recipe = dataclasses.replace(self.recipe(), preferred=preferred)
        with contextlib.closing(recipe.engine(self.levels.samples(), 1)) as engine:
            return engine.name

    def arena(self, catalog: Catalog | None = None) -> Arena:
        """`catalog` is that of the run, which may have had other levels than the config's."""
        current, ever = (catalog.current, catalog.ever) if catalog else (self.levels, self.levels)
        return Arena(self.recipe(), current, ever, self.evaluation_levels)


def _as_first_meant(strategy: object) -> object:
    """Up to version 2, a temperature or a transform other than power implied `preset: paper`."""
    if not isinstance(strategy, dict):
        return strategy
    if stages := strategy.get("stages"):
        stages = [
            each | {"strategy": _as_first_meant(each.get("strategy", "uniform"))} for each in stages
        ]
        return strategy | {"stages": stages}
    tuned = "temperature" in strategy or strategy.get("transform", "power") != "power"
    is_plr = strategy.get("name") in ("plr", "robust_plr")
    return {"preset": "paper"} | strategy if is_plr and tuned else strategy
