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

_VARIANTS_CHECKED = 32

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
    from_checkpoint: bool = False  # so `out` was not chosen for this algorithm
    reuse_env: bool | None = None  # whether the config's own environment plays many levels
    inspected: bool = True  # whether a runner has looked at that environment
    version: int = field(kw_only=True)  # of checkpoints, when this was made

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
        run_name=run_name and check_run_name(run_name),
        timeout=timeout,
        token_file=os.path.abspath(token_file) if token_file else None,
        tls_ca=os.path.abspath(tls_ca) if tls_ca else None,
        evaluation_levels=tuple(pool.to_dict() for pool in pools or ()) or None,
        strategies={name: cls for name, cls in custom_strategies().items() if ":" not in name},
        classes=tuple(map(tuple, packed_classes())),
        inspected=False,
        version=checkpoints.VERSION,
        **others,
    )


class Plan:
    """A config's curriculum and options. The driver, runners and learners each parse it once.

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
        """The curriculum as plain data."""
        return self.config.curriculum

    def _read(self, config: AlgorithmConfig, options: CurriculumOptions) -> None:
        self.config, self.options = config, options
        self.live: bool = self.written.get("updates") == "live"
        pools = expand_pools(self.written["levels"], Path())  # Tune may have chosen them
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
        return Config.of(upgrade_written_curriculum(self.written, self.options.version))

    def following(self, curriculum: Config) -> Plan:
        """Return this plan as it would be with the config that the run was reconfigured to."""
        twin = copy.copy(self)
        twin.curriculum, twin.levels = curriculum, curriculum.level_set()
        return twin

    def for_evaluation(self) -> Plan:
        """Return this plan with the environment's options of RLlib's `evaluation_config`."""
        twin = copy.copy(self)
        twin.config = self.config.get_evaluation_config_object() or self.config
        return twin

    def settle(self, **options: Any) -> None:
        """Change options, even on a frozen config, from which checkpoints then take them."""
        self.options = dataclasses.replace(self.options, **options)
        vars(self.config)["curriculum_options"] = self.options

    @property
    def reuses_env(self) -> bool | None:
        """Whether one of the config's environments plays many levels. None until that is known."""
        settled = self.options.reuse_env
        return self.config.env_config.get(REUSE_OPTION) if settled is None else settled

    @property
    def env_name(self) -> str:
        """The name of the RLlib config's own environment."""
        given = self.config.env
        return given if isinstance(given, str) else getattr(given, "__name__", "my_env")

    @property
    def env_names(self) -> list[str]:
        """The environments that the pools name, those for evaluation included."""
        pools = (
            *self.levels.pools,
            *(self.evaluation_levels.pools if self.evaluation_levels else ()),
        )
        return sorted({pool.env_name for pool in pools})

    def creator(self) -> Creator | None:
        """Return what builds the config's own environment. None if the pools' names do."""
        from seedsched.rllib import ray_internals  # which a callback's plan must do without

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
        """Return how the env runner of this number makes its environments.

        The config's own environments are taken from `made`, while that has any.
        """
        config, options = self.config, self.options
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
        env_config = self.creators_config()

        def make_env(level: Level) -> Env:
            own = {**env_config, **level.params}
            context = EnvContext(own, worker_index, num_workers=config.num_env_runners)
            env = made.pop(0) if made and not level.params else creator(context)
            ours = isinstance(getattr(env, "unwrapped", None), PlaysLevels)
            if level.env_name in GAMES and not ours:
                raise ConfigError(
                    f"the environment {config.env!r} cannot be told its level. Build it around "
                    "seedsched.envs.ProcgenEnv(). If it is no Procgen game, name the pools "
                    f"'{level.env_name}-v0'"
                )
            if ours or not isinstance(env, gym.Env):
                return env
            return RecreateOnReset(env, lambda: creator(context), lambda: bool(self.reuses_env))

        if not self.is_exact:  # checkpoints of with_curriculum have recorded the other name
            make_env.__name__ = self.env_name
        return EnvFactory({REUSE_OPTION: True}, make_env, options.wrap, preferred=options.engine)

    def creators_config(self) -> dict[str, Any]:
        return {key: x for key, x in self.config.env_config.items() if key != REUSE_OPTION}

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
        self._written, self._creator = curriculum, creator
        self._read(config, options)

    @property
    def written(self) -> dict[str, Any]:
        return self._written

    @property
    def seed(self) -> int:
        return self._written["seed"]

    def use_seed(self, seed: int) -> None:
        self._written = self._written | {"seed": seed}
        vars(self).pop("curriculum", None)

    def settle(self, **options: Any) -> None:
        self.options = dataclasses.replace(self.options, **options)

    def creator(self) -> Creator | None:
        """Return None only where the pools have several Gymnasium ids, the config's among them."""
        given, names = self.config.env, self.env_names
        # RLlib's creator for an id is a partial of this keyword. Any other is the user's.
        is_plain_id = getattr(self._creator, "keywords", {}).get("env_descriptor") == given
        return None if is_plain_id and given in names and len(names) > 1 else self._creator

    @property
    def reuses_env(self) -> bool | None:
        return self.options.reuse_env

    def creators_config(self) -> dict[str, Any]:
        return dict(self.config.env_config)


def written(config: Config) -> dict[str, Any]:
    """Return a curriculum as plain data, with a `seed` only if the user gave one."""
    stored = config.to_dict()
    if "seed" not in config.model_fields_set:
        del stored["seed"]
    return stored


def _is_searched(value: object) -> bool:
    _, sampled, grids = parse_spec_vars({"value": value})
    return bool(sampled or grids)


def stored_form(curriculum: ConfigLike) -> tuple[dict[str, Any], list[Config]]:
    """Return the curriculum as an RLlib config keeps it, and the curricula that it can turn into.

    It has a `seed` only if the user gave one.
    """
    if not isinstance(curriculum, Mapping) or not _is_searched(_without_seed_lists(curriculum)):
        config = Config.of(curriculum)
        return written(config), [config]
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
    vars(config).update(seed=seed % 2**31, curriculum=config.curriculum | {"seed": seed})


def _names_a_pool(env_id: str, levels: LevelSet) -> bool:
    names = {pool.env_name for pool in levels.pools}
    return env_id in names or any(f"procgen-{name}-v" in env_id for name in names)
