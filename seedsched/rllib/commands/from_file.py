"""Builds an RLlib config from a config file."""

from __future__ import annotations

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.registry import ALGORITHMS
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

from seedsched.config.config_file import ConfigFile
from seedsched.config.named_function import NamedFunction
from seedsched.errors import ConfigError, suggest
from seedsched.rllib.integration.configure import with_curriculum
from seedsched.rllib.integration.plan import Plan
from seedsched.rllib.integration.validate import PATIENCE, check_plan

_ALIASES = {
    "lambda",
    "framework",
    "callbacks",
    "num_workers",
    "model_config",
    "train_batch_size_per_learner",
}
_COUNTS = (
    "num_envs_per_env_runner",
    "train_batch_size_per_learner",
    "train_batch_size",
    "minibatch_size",
    "num_epochs",
)
_SCHEDULED = ("lr", "entropy_coeff", "epsilon", "n_step")
_ALSO_TEXT = ("rollout_fragment_length", "evaluation_duration", "num_cpus_per_learner")


def _check_value(key: str, value: object, default: object) -> None:
    """RLlib takes any value here, and fails on it minutes later, in another process."""
    number = isinstance(value, int | float) and not isinstance(value, bool)
    whole = value if number and isinstance(value, int) else -1
    if key in _COUNTS and whole < 1 and (key, value) != ("minibatch_size", None):
        expected = "a whole number above 0"
    elif key in ("num_env_runners", "num_learners", "seed") and whole < 0:
        expected = "a whole number from 0"
    elif isinstance(default, bool):
        expected = "" if isinstance(value, bool) else "true or false"
    elif isinstance(default, int | float) and not number and value is not None:
        fine = isinstance(value, list) if key in _SCHEDULED else key in _ALSO_TEXT
        expected = "" if fine else "a number"
    else:
        expected = "a mapping" if isinstance(default, dict) and not isinstance(value, dict) else ""
    if expected:
        raise ConfigError(f"train.config.{key}: should be {expected}, got {value!r:.60}")


def _base_config(file: ConfigFile) -> AlgorithmConfig:
    names = {name.lower(): name for name in ALGORITHMS}
    if file.train.algorithm.lower() not in names:
        hint = suggest(file.train.algorithm, names)
        raise ConfigError(f"train.algorithm: unknown algorithm {file.train.algorithm!r}; {hint}")
    # Tune's registry would import every algorithm that RLlib has.
    config = ALGORITHMS[names[file.train.algorithm.lower()]]()[0].get_default_config()
    known = {key for key in vars(config) if not key.startswith("_")} | _ALIASES
    values = dict(file.train.config)
    for key, value in values.items():
        if key not in known and callable(getattr(config, key, None)):
            raise ConfigError(f"train.config.{key}: put its keys directly under train.config")
        if key not in known and not hasattr(config, key):
            raise ConfigError(f"train.config: unknown key {key!r}; {suggest(key, known)}")
        if key in PATIENCE and file.curriculum.updates == "rounds" and value != PATIENCE[key]:
            raise ConfigError(
                f"train.config.{key}: with `updates: rounds`, no runner may time out; remove it"
            )
        _check_value(key, value, getattr(config, "lambda_" if key == "lambda" else key, None))
    model_config, fields = values.pop("model_config", {}), vars(DefaultModelConfig())
    for key in model_config.keys() - fields.keys():
        raise ConfigError(f"train.config.model_config: unknown key {key!r}; {suggest(key, fields)}")
    return config.rl_module(model_config=model_config).update_from_dict(values)


def build_config(
    file: ConfigFile,
    engine: str | None = None,
    address: str | None = None,
    run_name: str | None = None,
) -> AlgorithmConfig:
    """A checked config, which prefers the Procgen engine `engine`. This starts nothing."""
    train = file.train
    make_env = NamedFunction.checked(train.make_env, file.folder) if train.make_env else None
    try:
        config = with_curriculum(
            _base_config(file),
            file.curriculum,
            model=train.model,
            normalize_observations=train.normalize_observations,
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
    return config
