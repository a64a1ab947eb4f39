"""What `with_curriculum` stores on an RLlib config, and the typed form in which it is read."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.env.env_context import EnvContext
from ray.tune.search.variant_generator import generate_variants, parse_spec_vars

from seedsched.config.config import Config, ConfigLike, Inexact
from seedsched.config.imports import PackedStrategy
from seedsched.config.level_files import expand_pools
from seedsched.core.environment import REUSE_OPTION
from seedsched.core.games import GAMES
from seedsched.core.hashing import derive_seed
from seedsched.core.level_ids import Catalog
from seedsched.core.levels import Level, LevelSet, Pool
from seedsched.core.registry import register_strategy
from seedsched.core.strategies import Sampler
from seedsched.envs.engines.base import EngineSpec
from seedsched.envs.engines.gym_engine import MakeEnv, PlaysLevels
from seedsched.envs.factory import EnvFactory, RecreateOnReset, Wrap
from seedsched.envs.lanes import Lanes
from seedsched.envs.playlist import Playlist
from seedsched.envs.vector import describe_vector, lane_views
from seedsched.errors import ConfigError
from seedsched.evaluation.setup import EvaluationSetup
from seedsched.migrations.checkpoints import upgrade_rllib_options, upgrade_written_curriculum
from seedsched.pickling import pickled_as
from seedsched.repro import generators
from seedsched.rllib import ray_internals
from seedsched.rllib.preprocessing import splittable

_VARIANTS_CHECKED = 32


@pickled_as("seedsched.rllib")
@dataclass(frozen=True, repr=False)
class CurriculumOptions:
    """The options of `with_curriculum`. Checkpoints pickle it, so a new field needs a default."""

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
    classes: tuple[tuple[Any, ...], ...] = ()  # the fields of each `PackedStrategy`
    allows_running_statistics: bool = False  # a normalising wrapper inside `make_env`
    version: int = field(kw_only=True)  # of checkpoints, when this was made

    def __repr__(self) -> str:
        return "<seedsched options>"

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(upgrade_rllib_options(state))

    def portable(self) -> CurriculumOptions:
        """Return a copy that is tied to no daemon."""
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
        self.options: CurriculumOptions = config.curriculum_options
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
        record_seed(self.config, seed)
        vars(self).pop("curriculum", None)

    @functools.cached_property
    def curriculum(self) -> Config:
        """The curriculum, parsed on first use, so that loading a policy registers no strategy."""
        for name, strategy in self.options.strategies.items():
            register_strategy(name)(strategy)
        for packed in self.options.classes:
            PackedStrategy(*packed).register()
        return Config.of(upgrade_written_curriculum(self.config.curriculum, self.options.version))

    def following(self, curriculum: Config) -> Plan:
        """Return this plan as it would be with the config that the run was reconfigured to."""
        twin = copy.copy(self)
        twin.curriculum, twin.levels = curriculum, curriculum.level_set()
        return twin

    def prefer_engine(self, engine: str | None) -> None:
        """Set the engine, even on a frozen config: a checkpoint's is known only on restore."""
        self.options = dataclasses.replace(self.options, engine=engine)
        vars(self.config)["curriculum_options"] = self.options

    def factory(self, worker_index: int = 0) -> EnvFactory:
        """Return how the env runner of this number makes its environments."""
        config, options = self.config, self.options
        make_env = make_env_of(config, self.levels, worker_index)
        if make_env is None:
            # A remote runner keeps to its share of the cores: the other runners sample meanwhile.
            threads = max(0, int(config.num_cpus_per_env_runner) - 1) if worker_index else None
            return EnvFactory(
                dict(config.env_config),
                options.make_env,
                options.wrap,
                threads=threads,
                preferred=options.engine,
            )
        if options.make_env is not None:
            raise ConfigError("give either make_env or config.environment(...), not both")
        return EnvFactory({REUSE_OPTION: True}, make_env, options.wrap, preferred=options.engine)

    def engine_spec(self, preferred: str | None) -> EngineSpec:
        """Return the engine that the environments would get in this process."""
        factory = dataclasses.replace(self.factory(), preferred=preferred)
        with contextlib.closing(factory.engine(self.levels.samples(), 1)) as engine:
            return engine.spec

    def evaluation_setup(self, catalog: Catalog | None = None) -> EvaluationSetup:
        """Return what to evaluate on. The run's `catalog` may have other levels than the config."""
        current, ever = (catalog.current, catalog.ever) if catalog else (self.levels, self.levels)
        return EvaluationSetup(self.factory(), current, ever, self.evaluation_levels)


def _is_searched(value: object) -> bool:
    _, sampled, grids = parse_spec_vars({"value": value})
    return bool(sampled or grids)


def stored_form(curriculum: ConfigLike) -> tuple[dict[str, Any], list[Config]]:
    """Return the curriculum as an RLlib config keeps it, and the curricula that it can turn into.

    It has a `seed` only if the user gave one.
    """
    if not isinstance(curriculum, Mapping) or not _is_searched(_without_seed_lists(curriculum)):
        config = Config.of(curriculum)
        stored = config.to_dict()
        if "seed" not in config.model_fields_set:
            del stored["seed"]
        return stored, [config]
    stored = dict(curriculum)
    if not _is_searched(stored.get("levels")):  # trials run in other folders
        stored["levels"] = expand_pools(stored.get("levels"), Path())
    with generators.preserved():
        variants = itertools.islice(generate_variants({"curriculum": stored}), _VARIANTS_CHECKED)
        return stored, [Config.of(variant["curriculum"]) for _, variant in variants]


def _without_seed_lists(value: object) -> object:
    """Drop the lists of seeds, a million of which Tune would take seconds to look through."""
    if isinstance(value, Mapping):
        return {key: _without_seed_lists(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_seed_lists(item) for item in value if not isinstance(item, int)]
    return value


def is_unseeded(config: AlgorithmConfig) -> bool:
    return config.seed is None and "seed" not in config.curriculum


def trial_seed(trial_name: str | None) -> int:
    """Return the seed of a job that was given none: 0, or under Tune one for each trial."""
    return 0 if trial_name is None else derive_seed("trial", trial_name) % 2**31


def record_seed(config: AlgorithmConfig, seed: int) -> None:
    """Set the seed, even on a frozen config, from which results and checkpoints then take it."""
    vars(config).update(seed=seed % 2**31, curriculum=config.curriculum | {"seed": seed})


def make_env_of(config: AlgorithmConfig, levels: LevelSet, worker_index: int) -> MakeEnv | None:
    """Return a `make_env` for `config.environment(...)`.

    It is None if that adds nothing to the levels.
    """
    creator, names = ray_internals.env_creator(config), {pool.env_name for pool in levels.pools}
    if creator is None or (isinstance(creator, str) and _names_one_of(creator, names)):
        return None
    if not callable(creator):
        raise ConfigError(
            f"the RLlib config names the environment {config.env!r}, which is neither registered "
            f"with register_env nor the curriculum's ({', '.join(sorted(names))}). Leave it out: "
            "the curriculum's levels choose the environment"
        )
    options = dict(config.env_config)
    reuse = options.pop(REUSE_OPTION, False)

    def make_env(level: Level) -> gym.Env[Any, Any]:
        own = {**options, **level.params}
        context = EnvContext(own, worker_index, num_workers=config.num_env_runners)
        env = creator(context)
        ours = isinstance(getattr(env, "unwrapped", None), PlaysLevels)
        if level.env_name in GAMES and not ours:
            raise ConfigError(
                f"the environment {config.env!r} cannot be told its level. Build it around "
                "seedsched.envs.ProcgenEnv(), or pass your wrappers as with_curriculum(wrap=...)"
            )
        if ours or reuse or not isinstance(env, gym.Env):
            return env
        return RecreateOnReset(env, lambda: creator(context))

    return make_env


def _names_one_of(env_id: str, names: set[str]) -> bool:
    return env_id in names or any(f"procgen-{name}-v" in env_id for name in names)


class RunnerEnv(VectorEnv[Any, Any, Any]):
    """An env runner's environment. RLlib needs its spaces before there is a worker to bind.

    It gives a list of infos, which RLlib would otherwise have a wrapper make.
    """

    def __init__(self, plan: Plan, lanes: int, worker_index: int = 0) -> None:
        samples, slots = plan.levels.samples(), range(lanes)
        playlist = Playlist(samples, slots, listed=samples)
        self.lanes = Lanes(plan.factory(worker_index), playlist, slots, "next_step")
        describe_vector(self, self.lanes, AutoresetMode.NEXT_STEP)

    @property
    def engine(self) -> str:
        return self.lanes.engine.spec.label

    @property
    def envs(self) -> list[Any]:
        return lane_views(self.lanes)

    def reset(self, *, seed: object = None, options: object = None) -> tuple[Any, Any]:
        infos = self.lanes.infos(self.lanes.reset())
        return self._observe(), infos

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, Any]:
        rewards, terminated, truncated, own, _ = self.lanes.step(actions)
        return self._observe(), rewards, terminated, truncated, self.lanes.infos(own)

    def _observe(self) -> Any:
        return splittable(self.single_observation_space, self.lanes.engine.observe())

    def close_extras(self, **kwargs: object) -> None:
        if hasattr(self, "lanes"):  # Gymnasium closes one whose constructor raised
            self.lanes.close()
