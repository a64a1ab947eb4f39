"""Refuses RLlib settings that would be ignored, or would break a promise."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.env import INPUT_ENV_SINGLE_SPACES
from ray.rllib.utils.spaces.space_utils import flatten_space

from seedsched.config.config import ConfigFile
from seedsched.core.games import GAMES
from seedsched.core.strategies import POLICY_SCORES
from seedsched.envs.engines.base import EngineSpec
from seedsched.envs.engines.gym_engine import refuse_running_statistics
from seedsched.envs.engines.libenv import ProcgenOptions
from seedsched.errors import ConfigError, SeedschedError, SeedschedWarning, suggest
from seedsched.repro import generators
from seedsched.rllib import obsolete_keys, ray_internals
from seedsched.rllib.callback import check_algorithm
from seedsched.rllib.plan import Plan
from seedsched.rllib.policy import Policy
from seedsched.rllib.preprocessing import is_our_preprocessing, non_numeric_parts
from seedsched.rllib.runner_levels import RunnerEnv

FOREVER = 30 * 24 * 3600.0  # seconds
# With `updates: rounds`, nothing may be dropped for being late. If only one request may be in
# flight, RLlib skips the sync of weights or filters to a runner that is still busy with a request.
WAIT_FOR_RUNNERS = {
    "sample_timeout_s": None,
    "evaluation_sample_timeout_s": FOREVER,
    "sync_filters_on_rollout_workers_timeout_s": FOREVER,
    "max_requests_in_flight_per_env_runner": 1000,
}

# Keys that RLlib accepts, though a config has no plain attribute of that name.
_ALIASES = {"lambda", "framework", "callbacks", "model_config", "train_batch_size_per_learner"}
_COUNTS = (
    "num_envs_per_env_runner",
    "train_batch_size_per_learner",
    "train_batch_size",
    "minibatch_size",
    "num_epochs",
)
# Settings that default to a number, and also take a schedule (a list) or a word such as "auto".
_ALSO_SCHEDULES = ("lr", "entropy_coeff", "epsilon", "n_step")
_ALSO_TEXT = ("rollout_fragment_length", "evaluation_duration", "num_cpus_per_learner")
_MODEL_FIELDS = vars(DefaultModelConfig())
_NOT_FED_TO_THE_LSTM = ("lstm_use_prev_action", "lstm_use_prev_reward")


def _check_spaces(plan: Plan, observations: gym.Space[Any], actions: gym.Space[Any]) -> None:
    """Raise for spaces that RLlib's default modules cannot take. A user's module may take any."""
    spec, _, connector = ray_internals.user_choices(plan.config)
    if getattr(spec, "module_class", None) is not None:
        return
    problem = _problem_with(actions, plan.config)
    if problem:
        raise ConfigError(
            f"the actions are {actions!s:.200}, but {problem}. Choose another algorithm, or change "
            "them with a wrapper in make_env, such as gymnasium.wrappers.TransformAction"
        )
    if not is_our_preprocessing(connector):
        return
    flatten = connector.args[1]
    # An empty name is the whole observation, which `NumericObservations` refuses.
    parts = [name for name in non_numeric_parts(observations) if name]
    if flatten and parts:
        warnings.warn(
            f"the network does not see the observation's {', '.join(parts)}, which is no array of "
            "numbers. To use it, encode it with a wrapper in make_env",
            SeedschedWarning,
            stacklevel=2,
        )


def _problem_with(actions: gym.Space[Any], config: AlgorithmConfig) -> str | None:
    if isinstance(config, DQNConfig) and not isinstance(actions, gym.spaces.Discrete):
        return "DQN needs Discrete actions"
    if isinstance(config, SACConfig) and not isinstance(
        actions, gym.spaces.Box | gym.spaces.Discrete
    ):
        return "SAC needs a Box or a Discrete"
    for part in flatten_space(actions):
        if np.any(getattr(part, "start", 0)):
            return "RLlib numbers actions from 0"
        if isinstance(part, gym.spaces.MultiDiscrete | gym.spaces.Box) and len(part.shape) != 1:
            return "RLlib needs arrays of one dimension"
        if isinstance(part, gym.spaces.Box) and part.low.dtype.kind != "f":
            return "RLlib takes whole numbers only as Discrete or MultiDiscrete"
        if not isinstance(part, gym.spaces.Box | gym.spaces.Discrete | gym.spaces.MultiDiscrete):
            return f"RLlib has no distribution for {type(part).__name__}"
    return None


def check_plan(plan: Plan) -> EngineSpec:
    """Raise `ConfigError`, or return the engine that plays the levels."""
    config = plan.config
    evaluated = plan.evaluation_levels.trial_levels() if plan.evaluation_levels else []
    # One engine for both kinds of level finds evaluation levels that the policy could not play.
    engine = plan.factory().engine([*plan.levels.trial_levels(), *evaluated], 1)
    with contextlib.closing(engine):
        if not plan.options.allows_running_statistics:
            refuse_running_statistics(engine)
    _check_spaces(plan, engine.observation_space, engine.action_space)
    check_algorithm(config, plan.live)
    if config.framework_str != "torch":
        raise ConfigError("with_curriculum needs torch")
    if config.evaluation_duration == "auto":
        raise ConfigError(
            "evaluation plays a fixed list of levels, so evaluation_duration cannot be 'auto'"
        )
    if not plan.live:
        _check_rounds(config)
    _check_scores(plan, engine.action_space)
    return engine.spec


def _check_rounds(config: AlgorithmConfig) -> None:
    """Raise for settings by which a round would depend on timing."""
    changed = [key for key, value in WAIT_FOR_RUNNERS.items() if getattr(config, key) != value]
    if changed:
        raise ConfigError(
            f"{', '.join(changed)} would let RLlib drop a slow runner's data; with "
            "`updates: rounds`, keep what with_curriculum() sets"
        )
    if config.min_time_s_per_iteration:
        raise ConfigError(
            "min_time_s_per_iteration makes an iteration depend on the clock; set it to 0, or set "
            "`updates: live`"
        )


def _check_scores(plan: Plan, actions: gym.Space[Any]) -> None:
    config = plan.config
    strategy = plan.curriculum.strategy
    score = strategy.learner_score()
    if score and isinstance(config, DQNConfig | SACConfig):
        raise ConfigError(
            f"{strategy.name} needs scores, which an algorithm with a replay buffer does not give; "
            "frontier works with any algorithm"
        )
    is_plain_ppo = isinstance(config, PPOConfig) and config.num_learners <= 1
    if strategy.parsed().replays_only() and not is_plain_ppo:
        raise ConfigError("robust_plr needs PPO with at most one learner")
    if score == "max_mc" and config.num_learners > 1:
        raise ConfigError("the max_mc score needs at most one learner")
    if score in POLICY_SCORES and not isinstance(actions, gym.spaces.Discrete):
        raise ConfigError(f"the {score} score needs a Discrete action space")


def check_network(plan: Plan) -> None:
    """Build the network and act twice, to raise `ConfigError` in place of a runner's traceback."""
    config = plan.config.copy(copy_frozen=False)
    with generators.preserved(), contextlib.closing(RunnerEnv(plan, 1)) as env:
        observations, actions = env.single_observation_space, env.single_action_space
        env.reset()
        try:
            inbound = config.build_env_to_module_connector(env=env)
            outbound = config.build_module_to_env_connector(env=env)
            spaces = {
                INPUT_ENV_SINGLE_SPACES: (observations, actions),
                DEFAULT_MODULE_ID: (inbound.observation_space, actions),
            }
            spec = config.get_multi_rl_module_spec(spaces=spaces)
            module = spec.build()[DEFAULT_MODULE_ID]
            policy = Policy(config, module, (inbound.get_state(), outbound.get_state()))
            for _ in range(2):
                policy(env.lanes.engine.observe_lane(0))
        except SeedschedError:
            raise
        except Exception as error:
            raise ConfigError(
                f"{type(config).__name__.removesuffix('Config')}'s network does not work with the "
                f"observations {observations!s:.200} and the actions {actions!s:.200} "
                f"({type(error).__name__}: {error!s:.300}). Check train.config.model_config, or "
                "change the spaces with wrappers in train.make_env"
            ) from None


def check_settings(file: ConfigFile, defaults: AlgorithmConfig) -> None:
    """Raise one `ConfigError` for all the mistakes in a file's `train.config`."""
    problems = [f"{key}: {problem}" for key, problem in _problems_in(file, defaults)]
    if len(problems) == 1:
        raise ConfigError(f"train.config.{problems[0]}")
    if problems:
        listed = "".join(f"\n  {problem}" for problem in problems)
        raise ConfigError(f"train.config has {len(problems)} settings to change:{listed}")


def _problems_in(file: ConfigFile, defaults: AlgorithmConfig) -> Iterator[tuple[str, str]]:
    """Yield each key that is at fault, and what to do about it."""
    values = file.train.config
    for key, value in values.items():
        problem = _problem(key, value, file, defaults)
        if problem:
            yield key, problem
    batch_size = values.get("train_batch_size")
    per_learner = values.get("train_batch_size_per_learner")
    if batch_size and per_learner:
        learners = max(1, values.get("num_learners", 0))
        if batch_size != per_learner * learners:
            yield "train_batch_size", "train_batch_size_per_learner overrides it; keep one"
    if isinstance(values.get("model_config"), dict):
        for name, value in values["model_config"].items():
            key = f"model_config.{name}"
            if name in obsolete_keys.MODEL_SUCCESSORS:
                yield key, f"use {obsolete_keys.MODEL_SUCCESSORS[name]}"
            elif name not in _MODEL_FIELDS:
                yield key, f"unknown key {name!r}; {suggest(name, _MODEL_FIELDS)}"
            elif name in _NOT_FED_TO_THE_LSTM and value:
                yield key, "RLlib's default module ignores it; it needs a connector, in Python"
    plays_procgen = any(pool.env_name in GAMES for pool in file.curriculum.levels)
    if plays_procgen and not file.train.make_env and isinstance(values.get("env_config"), dict):
        for name, value in values["env_config"].items():
            try:
                ProcgenOptions(**{name: value})
            except ConfigError as error:
                yield "env_config", str(error)


def _problem(key: str, value: object, file: ConfigFile, defaults: AlgorithmConfig) -> str | None:
    replacement = obsolete_keys.advice(key, defaults)
    if replacement:
        return replacement
    known = {name for name in vars(defaults) if not name.startswith("_")} | _ALIASES
    if key not in known:
        if callable(getattr(defaults, key, None)):
            return "put its keys directly under train.config"
        if not hasattr(defaults, key):
            current = [name for name in known if obsolete_keys.advice(name, defaults) is None]
            return f"unknown key {key!r} for {file.train.algorithm}; {suggest(key, current)}"
    if (
        key in WAIT_FOR_RUNNERS
        and file.curriculum.updates == "rounds"
        and value != WAIT_FOR_RUNNERS[key]
    ):
        return "with `updates: rounds`, no runner may time out; remove it"
    default = getattr(defaults, key.replace("lambda", "lambda_"), None)
    expected = _expected(key, value, default)
    if expected:
        return f"should be {expected}, got {value!r:.60}"
    return None


def _expected(key: str, value: object, default: object) -> str | None:
    """Return what kind of value the key takes, or None if `value` is of that kind.

    RLlib would fail on a wrong value only later, in another process.
    """
    if value is None and key in ("minibatch_size", "seed"):
        return None
    if key in _COUNTS and not _is_whole_number(value, at_least=1):
        return "a whole number above 0"
    if key in ("num_env_runners", "num_learners", "seed") and not _is_whole_number(
        value, at_least=0
    ):
        return "a whole number from 0"
    if isinstance(default, bool):
        return None if isinstance(value, bool) else "true or false"
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if isinstance(default, int | float) and not is_number and value is not None:
        is_schedule = key in _ALSO_SCHEDULES and isinstance(value, list)
        return None if is_schedule or key in _ALSO_TEXT else "a number"
    if isinstance(default, dict) and not isinstance(value, dict):
        return "a mapping"
    return None


def _is_whole_number(value: object, at_least: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= at_least
