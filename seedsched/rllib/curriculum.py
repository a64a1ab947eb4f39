"""`with_curriculum`, which changes an RLlib config so that it trains on a curriculum."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.dqn.dqn_catalog import DQNCatalog
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.ppo_catalog import PPOCatalog
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.algorithms.sac.sac_catalog import SACCatalog
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils import force_list
from ray.tune.registry import get_trainable_cls

from seedsched.config.config import ConfigLike, EvaluationConfig, Inexact, ModelName, TrainConfig
from seedsched.config.level_files import expand_pools
from seedsched.core import held_out
from seedsched.core.games import GAMES
from seedsched.envs.engines.gym_engine import MakeEnv
from seedsched.envs.factory import Wrap
from seedsched.errors import ConfigError
from seedsched.rllib import obsolete_keys, ray_internals
from seedsched.rllib.algorithm import CurriculumAlgorithm
from seedsched.rllib.callback import CurriculumCallback, LevelsCallback, curriculum_callbacks_in
from seedsched.rllib.driver import extend
from seedsched.rllib.env_runner import CurriculumRunner
from seedsched.rllib.learner import CurriculumLearner
from seedsched.rllib.models import CATALOGS
from seedsched.rllib.plan import SEED_LIMIT, new_options, stored_form
from seedsched.rllib.preprocessing import is_our_preprocessing, preprocessing_connectors
from seedsched.rllib.validation import WAIT_FOR_RUNNERS
from seedsched.rllib.versions import check_version

_STOCK_CATALOGS = (
    (PPOConfig, PPOCatalog),
    (IMPALAConfig, PPOCatalog),
    (DQNConfig, DQNCatalog),
    (SACConfig, SACCatalog),
)


def with_curriculum(
    config: AlgorithmConfig,
    curriculum: ConfigLike,
    address: str | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    start_again: bool = False,
    run_name: str | None = None,
    model: ModelName = "small",
    normalize_observations: bool = False,
    normalize_returns: bool = False,
    make_env: MakeEnv | None = None,
    wrap: Wrap | None = None,
    evaluation_levels: Sequence[Any] | None = None,
    threads: int = 1,
    inexact: Inexact | None = None,
    timeout: float = 60.0,
    token_file: str | os.PathLike[str] | None = None,
    tls_ca: str | os.PathLike[str] | None = None,
) -> AlgorithmConfig:
    """Have an RLlib config train on the levels of a curriculum, and return the config.

        curriculum = {"levels": [{"env_name": "coinrun", "num_levels": 200}]}
        algorithm = with_curriculum(PPOConfig(), curriculum).build_algo()
        print(algorithm.train()["curriculum"])

    This does what `curriculum_callback` does, and adds scores, exact resume and speed. The
    additions need Ray 2.60 or 2.61.

    Call it after your other settings. The curriculum chooses the environment, so the config needs
    none. Each iteration is one round, `algorithm.curriculum` is the `Run`, and checkpoints hold
    all that an exact resume needs. PPO's value loss is not clipped, unless you set `vf_clip_param`.

    Args:
        config: For RLlib's new API stack, with torch and one agent. It is changed in place,
            unless it is frozen.
        curriculum: A `Config`, its dict, or the path of a config file. A dict may hold Tune's
            `grid_search` and distributions. If neither `curriculum` nor `config` has a seed, the
            seed is 0, or under Tune differs by trial.
        address: "host:port" of a shared daemon. Without it, the algorithm starts its own.
        out: A run folder, as for `curriculum_callback`.
        start_again: Start in a used `out`. The earlier run is set aside, and not deleted.
        run_name: The run's name on the daemon. Under Tune, each trial adds a suffix.
        model: The CNN for pixels: "small" for CPUs, "impala" as in the Procgen papers,
            "impala_paper" for "impala" with the PLR paper's initial weights, "impoola" for "impala"
            with global average pooling, or "tiny" for monochrome Procgen on a CPU. Your own module
            or `conv_filters` take precedence.
        normalize_observations: Standardise observations by running statistics.
        normalize_returns: Divide rewards by the deviation of the discounted return, in the
            learner. Reported returns stay in the game's own units.
        make_env: A function from a `Level` to your own Gymnasium environment.
        wrap: A function that puts your wrappers around each environment.
        evaluation_levels: Pools to evaluate on, which may share no level with the training pools.
            The default is the held-out seeds.
        threads: The learner's torch threads. More threads are faster, but round differently.
        inexact: What to do where a run cannot equal an unbroken run: "refuse", or "allow" with
            a warning. By default, a changed layout is refused and the rest is allowed.
        timeout: Seconds to wait for a daemon that does not answer.
        token_file: A file with the shared daemon's token.
        tls_ca: The certificate by which to trust the shared daemon.

    Raises:
        ConfigError: The curriculum or an option is not valid. `build_algo()` raises this error for
            RLlib settings that cannot work with the curriculum.
    """
    if not isinstance(config, AlgorithmConfig):
        raise ConfigError(f"expected an RLlib config such as PPOConfig(), got {config!r:.60}")
    check_version()
    stored, variants = stored_form(curriculum)
    evaluation = EvaluationConfig(levels=expand_pools(evaluation_levels, Path()))
    checked = TrainConfig(model=model, threads=threads, inexact=inexact)
    if evaluation.levels or config.evaluation_interval:
        for variant in variants:
            held_out.check(variant.level_set(), variant.level_set(), evaluation.level_set())
    _refuse_obsolete_keys(config)
    if any(issubclass(callback, LevelsCallback) for callback in curriculum_callbacks_in(config)):
        raise ConfigError(
            "with_curriculum does all that curriculum_callback does, so leave that out"
        )
    if ray_internals.is_frozen(config):
        config = config.copy(copy_frozen=False)

    _unclip_values(config)
    _evaluate_each_level_alike(config, evaluation)
    _use_curriculums_seed(config, stored.get("seed"))
    config.curriculum = stored
    config.curriculum_options = new_options(
        address,
        out,
        run_name,
        evaluation.levels,
        timeout,
        token_file,
        tls_ca,
        start_again=start_again,
        make_env=make_env,
        wrap=wrap,
        normalize_returns=normalize_returns,
        threads=checked.threads,
        inexact=checked.inexact,
    )
    if any(variant.updates == "rounds" for variant in variants):
        vars(config).update(WAIT_FOR_RUNNERS)

    _extend_classes(config)
    plays_procgen = any(pool.env_name in GAMES for pool in variants[0].levels)
    _use_pixel_model(config, checked.model, plays_procgen)
    _add_preprocessing(config, normalize_observations)
    return config


def _use_curriculums_seed(config: AlgorithmConfig, seed: object) -> None:
    """Give the config the curriculum's seed, unless the user gave the config a seed of its own."""
    earlier_seed = getattr(config, "curriculum", {}).get("seed")
    set_by_earlier_call = isinstance(earlier_seed, int) and config.seed == earlier_seed % SEED_LIMIT
    if config.seed is None or set_by_earlier_call:
        # With None, the seed is chosen as the algorithm starts.
        config.seed = seed % SEED_LIMIT if isinstance(seed, int) else None


def _extend_classes(config: AlgorithmConfig) -> None:
    """Mix our classes into the config's algorithm, env runner and learner, and add our callback."""
    algorithm = config.algo_class
    if isinstance(algorithm, str):
        algorithm = get_trainable_cls(algorithm)
    if algorithm is not None:
        config.algo_class = extend(algorithm, CurriculumAlgorithm)
    runner = config.env_runner_cls or SingleAgentEnvRunner
    config.env_runners(env_runner_cls=extend(runner, CurriculumRunner))
    config.learners(learner_class=extend(config.learner_class, CurriculumLearner))
    if not curriculum_callbacks_in(config):
        config.callbacks([CurriculumCallback, *force_list(config.callbacks_class)])


def _refuse_obsolete_keys(config: AlgorithmConfig) -> None:
    rllib_class = next(cls for cls in type(config).__mro__ if cls.__module__.startswith("ray."))
    defaults = rllib_class()
    settings = {key: value for key, value in vars(config).items() if key in vars(defaults)}
    ignored = obsolete_keys.ignored_in(settings, defaults)
    if ignored:
        listed = "; ".join(f"{key} ({fix})" for key, fix in ignored.items())
        raise ConfigError(
            f"RLlib has retired these settings, so they would have no effect: {listed}"
        )


def _unclip_values(config: AlgorithmConfig) -> None:
    """Turn value clipping off: RLlib's default gives the critic no gradient for errors over 3.2."""
    # The default is one object, so `is` tells it from a 10.0 that the user wrote.
    if isinstance(config, PPOConfig) and config.vf_clip_param is PPOConfig().vf_clip_param:
        config.vf_clip_param = math.inf


def _evaluate_each_level_alike(config: AlgorithmConfig, evaluation: EvaluationConfig) -> None:
    """Give every listed level the same number of episodes, since RLlib averages over episodes."""
    if not evaluation.levels or config.evaluation_duration_unit != "episodes":
        return
    listed = evaluation.episodes
    episodes = config.evaluation_duration
    if episodes == AlgorithmConfig().evaluation_duration:
        config.evaluation_duration = listed
    elif isinstance(episodes, int) and episodes > listed and episodes % listed != 0:
        raise ConfigError(
            f"evaluation_duration={episodes} would count some of the {listed} evaluation levels "
            f"more than others; use a multiple of {listed}"
        )


def _use_pixel_model(config: AlgorithmConfig, model: str, plays_procgen: bool) -> None:
    """Give RLlib's default module our CNN for pixels. A module of the user's own is left alone."""
    spec, model_config, _ = ray_internals.user_choices(config)
    spec = spec or RLModuleSpec()
    base = _stock_catalog(config)
    if base is None or not isinstance(spec, RLModuleSpec):
        return
    our_catalogs = [extend(base, mixin) for mixin in CATALOGS.values()]
    if spec.module_class is not None or spec.catalog_class not in (None, *our_catalogs):
        return
    spec = dataclasses.replace(spec, catalog_class=extend(base, CATALOGS[model]))
    # As in the Procgen papers, the policy and the value function share one CNN.
    if (
        plays_procgen
        and isinstance(model_config, Mapping)
        and "vf_share_layers" not in model_config
    ):
        config.rl_module(model_config={**model_config, "vf_share_layers": True})
    config.rl_module(rl_module_spec=spec)


def _stock_catalog(config: AlgorithmConfig) -> type | None:
    for config_class, catalog in _STOCK_CATALOGS:
        if isinstance(config, config_class):
            return catalog
    return None


def _add_preprocessing(config: AlgorithmConfig, normalize: bool) -> None:
    """Add our connectors. They flatten, unless the user has a connector or module of their own."""
    spec, _, user_connector = ray_internals.user_choices(config)
    if is_our_preprocessing(user_connector):  # from an earlier call of `with_curriculum`
        user_connector = user_connector.args[0]
    flatten = user_connector is None and getattr(spec, "module_class", None) is None
    connectors = functools.partial(preprocessing_connectors, user_connector, flatten, normalize)
    config.env_runners(env_to_module_connector=connectors)
