"""Builds an RLlib config from a config file."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.registry import ALGORITHMS

from seedsched.config.config_file import ConfigFile
from seedsched.config.named_function import NamedFunction
from seedsched.errors import ConfigError, SeedschedWarning, suggest
from seedsched.rllib.commands.rehearsal import rehearse
from seedsched.rllib.commands.settings import Settings
from seedsched.rllib.integration import retired
from seedsched.rllib.integration.configure import with_curriculum
from seedsched.rllib.integration.paper_ppo import PaperPPOLearner
from seedsched.rllib.integration.plan import Plan
from seedsched.rllib.integration.validate import check_plan

# RLlib's others learn from stored data, or have an env runner of their own.
_ALGORITHMS = {name.lower(): name for name in ("PPO", "PaperPPO", "APPO", "IMPALA", "DQN", "SAC")}


def _defaults(algorithm: str) -> AlgorithmConfig:
    if algorithm.lower() not in _ALGORITHMS:
        hint = suggest(algorithm, _ALGORITHMS)
        if algorithm.lower() in map(str.lower, ALGORITHMS):
            raise ConfigError(f"train.algorithm: {algorithm} cannot follow a curriculum; {hint}")
        raise ConfigError(f"train.algorithm: unknown algorithm {algorithm!r}; {hint}")
    if algorithm.lower() == "paperppo":
        return _defaults("PPO").learners(learner_class=PaperPPOLearner)
    # Tune's registry would import every algorithm that RLlib has.
    return ALGORITHMS[_ALGORITHMS[algorithm.lower()]]()[0].get_default_config()


def _updated(config: AlgorithmConfig, values: dict[str, Any]) -> AlgorithmConfig:
    values = dict(values)
    return config.rl_module(model_config=values.pop("model_config", {})).update_from_dict(values)


def build_config(
    file: ConfigFile,
    engine: str | None = None,
    address: str | None = None,
    run_name: str | None = None,
    *,
    apply_retired_keys: bool = True,
    kept_defaults: Mapping[str, object] | None = None,
) -> AlgorithmConfig:
    """A checked config, which prefers the Procgen engine `engine`. This starts nothing.

    Runs in version 1 folders ignored RLlib's retired keys, and must go on doing so.
    """
    train, defaults = file.train, _defaults(file.train.algorithm)
    values, normalize_observations = train.config, train.normalize_observations
    if apply_retired_keys:
        settings = Settings(file, defaults)
        values, normalize_observations = settings.values, settings.normalize_observations
    elif ignored := retired.ignored_in(values, defaults):
        message = f"this run began without these settings, and goes on so: {', '.join(ignored)}"
        warnings.warn(message, SeedschedWarning, stacklevel=2)
        values = {key: value for key, value in values.items() if key not in ignored}
    make_env = NamedFunction.checked(train.make_env, file.folder) if train.make_env else None
    try:
        config = with_curriculum(
            _updated(defaults, {**(kept_defaults or {}), **values}),
            file.curriculum,
            model=train.model,
            normalize_observations=normalize_observations,
            normalize_returns=train.normalize_returns,
            make_env=make_env,
            evaluation_levels=train.evaluation.levels if train.evaluation else None,
            threads=train.threads,
            inexact=train.inexact,
            address=address,
            run_name=run_name,
        )
        config.copy().validate()
    except (ValueError, TypeError, AttributeError, AssertionError) as error:
        raise ConfigError(f"train.config: RLlib refuses it: {error}") from None
    plan = Plan(config)
    plan.prefer_engine(engine)
    check_plan(plan)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SeedschedWarning)  # `check_plan` has said them
        rehearse(plan)
    return config
