"""A job's curriculum and options, as they are stored and as they are read."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium as gym
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.env.env_context import EnvContext
from ray.tune.search.variant_generator import generate_variants, parse_spec_vars

from seedsched.config.config import Config, ConfigLike, EvaluationConfig, Inexact
from seedsched.config.imports import PackedStrategy, packed_classes
from seedsched.config.level_files import expand_pools
from seedsched.core.environment import REUSE_OPTION
from seedsched.core.games import GAMES
from seedsched.core.level_ids import Catalog
from seedsched.core.levels import Level, LevelSet, Pool
from seedsched.core.limits import check_run_name
from seedsched.core.registry import custom_strategies, register_strategy
from seedsched.core.strategies import Sampler
from seedsched.envs.engines.base import EngineSpec, Env
from seedsched.envs.engines.gym_engine import MakeEnv, PlaysLevels
from seedsched.envs.factory import EnvFactory, RecreateOnReset, Wrap
from seedsched.errors import ConfigError
from seedsched.evaluation.setup import EvaluationSetup
from seedsched.logs import checkpoints
from seedsched.migrations.checkpoints import upgrade_rllib_options, upgrade_written_curriculum
from seedsched.pickling import pickled_as
from seedsched.repro import generators

SEED_LIMIT = 2**31  # an RLlib config gets a curriculum's seed modulo this
_VARIANTS_CHECKED = 32  # of a Tune search space

Creator = Callable[[EnvContext], Env]


@pickled_as("seedsched.rllib")
@dataclass(frozen=True, repr=False)
class CurriculumOptions:
    """A job's options. Checkpoints pickle them, so a new field needs a default."""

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
    out: str | None = None
    start_again: bool = False
    from_checkpoint: bool = False  # if so, `out` is the folder of the job that saved it
    reuse_env: bool | None = None  # whether the config's own environment plays many levels
    inspected: bool = True  # whether a runner has checked the config's own environment
    version: int = field(kw_only=True)  # the checkpoint format at the time these options were made

    def __repr__(self) -> str:
        return "<seedsched options>"

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(upgrade_rllib_options(state))

    def portable(self) -> CurriculumOptions:
        """Return the options for a checkpoint, which are tied to no daemon."""
        return dataclasses.replace(
            self,
            address=None,
            run_name=None,
            token_file=None,
            tls_ca=None,
            start_again=False,
            from_checkpoint=True,
        )


def new_options(
    address: str | None,
    out: str | os.PathLike[str] | None,
    run_name: str | None,
    evaluation_levels: Sequence[Any] | None,
    timeout: float,
    token_file: str | os.PathLike[str] | None,
    tls_ca: str | os.PathLike[str] | None,
    **others: Any,
) -> CurriculumOptions:
    """Return the options in a form that means the same in another process and folder."""
    pools = EvaluationConfig(levels=expand_pools(evaluation_levels, Path())).levels
    return CurriculumOptions(
        address=address,
        out=os.path.abspath(out) if out else None,
        run_name=check_run_name(run_name) if run_name else run_name,
        timeout=timeout,
        token_file=os.path.abspath(token_file) if token_file else None,
        tls_ca=os.path.abspath(tls_ca) if tls_ca else None,
        evaluation_levels=tuple(pool.to_dict() for pool in pools) if pools else None,
        strategies={name: cls for name, cls in custom_strategies().items() if ":" not in name},
        classes=tuple(map(tuple, packed_classes())),
        inspected=False,
        version=checkpoints.VERSION,
        **others,
    )


class Plan:
    """A config's curriculum and options. The driver, runners and learners each make their own.

    The config itself holds the curriculum as plain data, which Tune can log and vary.
    """

    is_exact = True  # whether a resume must replay the episodes, through all their wrappers

    def __init__(self, config: AlgorithmConfig) -> None:
        if getattr(config, "curriculum_options", None) is None:
            raise ConfigError(
                "this RLlib config has no curriculum; pass it through with_curriculum()"
            )
        self._read(config, config.curriculum_options)

    @property
    def written(self) -> dict[str, Any]:
        """The curriculum as it is written on the config: plain data, not yet parsed."""
        return self.config.curriculum

    def _read(self, config: AlgorithmConfig, options: CurriculumOptions) -> None:
        self.config = config
        self.options = options
        self.live: bool = self.written.get("updates") == "live"
        pools = expand_pools(self.written["levels"], Path())  # Tune may have chosen them
        self.levels = LevelSet([Pool(**pool) for pool in pools])
        self.plays_procgen = any(pool.env_name in GAMES for pool in self.levels.pools)
        self.evaluation_levels: LevelSet | None = None
        if options.evaluation_levels:
            self.evaluation_levels = LevelSet([Pool(**pool) for pool in options.evaluation_levels])

    @property
    def seed(self) -> int:
        if self.config.seed is not None:
            return self.config.seed
        return self.config.curriculum.get("seed", 0)

    def use_seed(self, seed: int) -> None:
        record_seed(self.config, seed)
        self._forget_parsed_curriculum()

    def _forget_parsed_curriculum(self) -> None:
        vars(self).pop("curriculum", None)  # the cache of the property below

    @functools.cached_property
    def curriculum(self) -> Config:
        """The curriculum, parsed on first use, so that loading a policy registers no strategy."""
        for name, strategy in self.options.strategies.items():
            register_strategy(name)(strategy)
        for packed in self.options.classes:
            PackedStrategy(*packed).register()
        return Config.of(upgrade_written_curriculum(self.written, self.options.version))

    def reconfigured(self, curriculum: Config) -> Plan:
        """Return this plan as it would be with the config that the run was reconfigured to."""
        plan = copy.copy(self)
        plan.curriculum = curriculum
        plan.levels = curriculum.level_set()
        return plan

    def for_evaluation(self) -> Plan:
        """Return this plan with the environment's options of RLlib's `evaluation_config`."""
        plan = copy.copy(self)
        plan.config = self.config.get_evaluation_config_object() or self.config
        return plan

    def set_options(self, **options: Any) -> None:
        """Change options, even on a frozen config, from which checkpoints then take them."""
        self.options = dataclasses.replace(self.options, **options)
        vars(self.config)["curriculum_options"] = self.options

    @property
    def reuses_env(self) -> bool | None:
        """Whether the config's own environment is reused across levels. None until inspected."""
        if self.options.reuse_env is not None:
            return self.options.reuse_env
        return self.config.env_config.get(REUSE_OPTION)

    @property
    def env_name(self) -> str:
        """The name of the RLlib config's own environment."""
        env = self.config.env
        return env if isinstance(env, str) else getattr(env, "__name__", "my_env")

    @property
    def env_names(self) -> list[str]:
        """The environments that the pools name, those for evaluation included."""
        pools = list(self.levels.pools)
        if self.evaluation_levels:
            pools += self.evaluation_levels.pools
        return sorted({pool.env_name for pool in pools})

    def creator(self) -> Creator | None:
        """Return what builds the config's own environment, or None if the pools name theirs."""
        # Imported here, because a `CallbackPlan` must work on a Ray that lacks the private names.
        from seedsched.rllib import ray_internals

        creator = ray_internals.env_creator(self.config)
        if creator is None or (isinstance(creator, str) and _names_a_pool(creator, self.levels)):
            return None
        if not callable(creator):
            names = sorted({pool.env_name for pool in self.levels.pools})
            raise ConfigError(
                f"the RLlib config names the environment {creator!r}, which is neither registered "
                f"with register_env nor the curriculum's ({', '.join(names)}). Leave it out: "
                "the curriculum's levels choose the environment"
            )
        return creator

    def factory(self, worker_index: int = 0, made: list[Env] | None = None) -> EnvFactory:
        """Return how the env runner with this index makes its environments.

        `made` has environments that RLlib has already built. They are used, and leave the list,
        before the config's creator is called.
        """
        config = self.config
        options = self.options
        creator = self.creator()
        if creator is None:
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
        env_config = self.creator_env_config()

        def make_env(level: Level) -> Env:
            level_config = {**env_config, **level.params}
            context = EnvContext(level_config, worker_index, num_workers=config.num_env_runners)
            env = made.pop(0) if made and not level.params else creator(context)
            takes_levels = isinstance(getattr(env, "unwrapped", None), PlaysLevels)
            if level.env_name in GAMES and not takes_levels:
                raise ConfigError(
                    f"the environment {config.env!r} cannot be told its level. Build it around "
                    "seedsched.envs.ProcgenEnv(). If it is no Procgen game, name the pools "
                    f"'{level.env_name}-v0'"
                )
            if takes_levels or not isinstance(env, gym.Env):
                return env
            return RecreateOnReset(env, lambda: creator(context), lambda: bool(self.reuses_env))

        if not self.is_exact:  # with_curriculum's checkpoints have recorded the name "make_env"
            make_env.__name__ = self.env_name
        return EnvFactory({REUSE_OPTION: True}, make_env, options.wrap, preferred=options.engine)

    def creator_env_config(self) -> dict[str, Any]:
        """Return the `env_config` for the user's creator, without seedsched's own option."""
        return {key: value for key, value in self.config.env_config.items() if key != REUSE_OPTION}

    def engine_spec(self, preferred: str | None) -> EngineSpec:
        """Return the engine that the environments would get in this process."""
        factory = dataclasses.replace(self.factory(), preferred=preferred)
        with contextlib.closing(factory.engine(self.levels.samples(), 1)) as engine:
            return engine.spec

    def evaluation_setup(self, catalog: Catalog | None = None) -> EvaluationSetup:
        """Return what to evaluate on. The run's `catalog` may have other levels than the config."""
        current, ever = (catalog.current, catalog.ever) if catalog else (self.levels, self.levels)
        return EvaluationSetup(self.factory(), current, ever, self.evaluation_levels)


class CallbackPlan(Plan):
    """The plan of a `curriculum_callback`, which keeps nothing on the RLlib config."""

    is_exact = False

    def __init__(
        self,
        config: AlgorithmConfig,
        curriculum: dict[str, Any],
        options: CurriculumOptions,
        creator: Creator,
    ) -> None:
        self._written = curriculum
        self._creator = creator
        self._read(config, options)

    @property
    def written(self) -> dict[str, Any]:
        return self._written

    @property
    def seed(self) -> int:
        return self._written["seed"]

    def use_seed(self, seed: int) -> None:
        self._written = self._written | {"seed": seed}
        self._forget_parsed_curriculum()

    def set_options(self, **options: Any) -> None:
        self.options = dataclasses.replace(self.options, **options)

    def creator(self) -> Creator | None:
        """Return None only where the pools have several Gymnasium ids, the config's among them."""
        env = self.config.env
        pool_names = self.env_names
        # For a Gymnasium id, RLlib's creator is a partial with this keyword. Other creators are
        # the user's.
        is_plain_id = getattr(self._creator, "keywords", {}).get("env_descriptor") == env
        if is_plain_id and env in pool_names and len(pool_names) > 1:
            return None
        return self._creator

    @property
    def reuses_env(self) -> bool | None:
        return self.options.reuse_env

    def creator_env_config(self) -> dict[str, Any]:
        return dict(self.config.env_config)


def written_form(config: Config) -> dict[str, Any]:
    """Return a curriculum as plain data, with a `seed` only if the user gave one."""
    stored = config.to_dict()
    if "seed" not in config.model_fields_set:
        del stored["seed"]
    return stored


def _is_searched(value: object) -> bool:
    """Return whether the value holds a Tune distribution or `grid_search`."""
    _, sampled, grids = parse_spec_vars({"value": value})
    return bool(sampled or grids)


def stored_form(curriculum: ConfigLike) -> tuple[dict[str, Any], list[Config]]:
    """Return the curriculum as an RLlib config keeps it, and the variants that Tune can draw.

    The stored curriculum has a `seed` only if the user gave one.
    """
    if not isinstance(curriculum, Mapping) or not _is_searched(_without_seed_lists(curriculum)):
        config = Config.of(curriculum)
        return written_form(config), [config]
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


def is_unseeded(config: AlgorithmConfig, curriculum: Mapping[str, object]) -> bool:
    return config.seed is None and "seed" not in curriculum


def record_seed(config: AlgorithmConfig, seed: int) -> None:
    """Set the seed, even on a frozen config, from which results and checkpoints then take it."""
    vars(config).update(seed=seed % SEED_LIMIT, curriculum=config.curriculum | {"seed": seed})


def _names_a_pool(env_id: str, levels: LevelSet) -> bool:
    names = {pool.env_name for pool in levels.pools}
    return env_id in names or any(f"procgen-{name}-v" in env_id for name in names)
