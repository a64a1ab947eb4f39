"""Refuses RLlib settings that would be ignored, or would break a promise."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any

import gymnasium as gym
import numpy as np
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.env import INPUT_ENV_SINGLE_SPACES
from ray.rllib.models import MODEL_DEFAULTS
from ray.rllib.utils.spaces.space_utils import flatten_space

from seedsched.config.config import ConfigFile
from seedsched.core.games import GAMES
from seedsched.core.strategies import POLICY_SCORES
from seedsched.envs.engines.base import EngineSpec
from seedsched.envs.engines.gym_engine import refuse_running_statistics
from seedsched.envs.engines.libenv import ProcgenOptions
from seedsched.errors import ConfigError, SeedschedError, SeedschedWarning, suggest
from seedsched.migrations.checkpoints import allows_running_statistics
from seedsched.repro import generators
from seedsched.rllib import obsolete_keys, ray_internals
from seedsched.rllib.plan import Plan, RunnerEnv
from seedsched.rllib.policy import Policy
from seedsched.rllib.preprocessing import left_out

FOREVER = 30 * 24 * 3600.0
# In `rounds`, nothing may be dropped for being late. With one request in flight, RLlib skips the
# sync of weights or filters to a runner that has not yet answered the one before.
PATIENCE = {
    "sample_timeout_s": None,
    "evaluation_sample_timeout_s": FOREVER,
    "sync_filters_on_rollout_workers_timeout_s": FOREVER,
    "max_requests_in_flight_per_env_runner": 1000,
}

_ALIASES = {"lambda", "framework", "callbacks", "model_config", "train_batch_size_per_learner"}
_COUNTS = (
    "num_envs_per_env_runner",
    "train_batch_size_per_learner",
    "train_batch_size",
    "minibatch_size",
    "num_epochs",
)
_SCHEDULED = ("lr", "entropy_coeff", "epsilon", "n_step")
_ALSO_TEXT = ("rollout_fragment_length", "evaluation_duration", "num_cpus_per_learner")
_MODEL_FIELDS = vars(DefaultModelConfig())
_NOT_FED_TO_THE_LSTM = ("lstm_use_prev_action", "lstm_use_prev_reward")


def _check_spaces(plan: Plan, observations: gym.Space[Any], actions: gym.Space[Any]) -> None:
    """Raise for spaces that RLlib's default modules cannot take. A user's own may take any."""
    spec, _, connector = ray_internals.user_choices(plan.config)
    if getattr(spec, "module_class", None) is not None:
        return
    if problem := _problem_with(actions, plan.config):
        raise ConfigError(
            f"the actions are {actions!s:.200}, but {problem}. Choose another algorithm, or change "
            "them with a wrapper in make_env, such as gymnasium.wrappers.TransformAction"
        )
    flattened = getattr(connector, "args", (None, False))[1]
    if flattened and (parts := list(filter(None, left_out(observations)))):
        warnings.warn(
            f"the network does not see the observation's {', '.join(parts)}, which is no array of "
            "numbers. To use it, encode it with a wrapper in make_env",
            SeedschedWarning,
            stacklevel=2,
        )


def _problem_with(actions: gym.Space[Any], config: AlgorithmConfig) -> str | None:
    if isinstance(config, DQNConfig) and not isinstance(actions, gym.spaces.Discrete):
        return "DQN needs Discrete ones"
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
    config, strategy, rounds = plan.config, plan.curriculum.strategy, not plan.live
    score = strategy.learner_score()
    evaluated = plan.evaluation_levels.trial_levels() if plan.evaluation_levels else []
    # One engine over both finds evaluation levels that the policy could not play.
    engine = plan.factory().engine([*plan.levels.trial_levels(), *evaluated], 1)
    with contextlib.closing(engine):
        if not allows_running_statistics(plan.options.version):
            refuse_running_statistics(engine)
    _check_spaces(plan, engine.observation_space, engine.action_space)
    late = [key for key, value in PATIENCE.items() if rounds and getattr(config, key) != value]
    problems = {
        "a curriculum needs RLlib's new API stack, torch and a single agent": config.is_multi_agent
        or not config.enable_env_runner_and_connector_v2
        or config.framework_str != "torch",
        "this algorithm samples while it learns, so it has no rounds; set `updates: live`": rounds
        and isinstance(config, IMPALAConfig),
        f"{strategy.name} needs scores, which an algorithm with a replay buffer does not give; "
        "frontier works with any algorithm": score and isinstance(config, DQNConfig | SACConfig),
        "evaluation plays a fixed list of levels, so evaluation_duration cannot be 'auto'": (
            config.evaluation_duration == "auto"
        ),
        f"{', '.join(late)} would let RLlib drop a slow runner's data; with `updates: rounds`, "
        "leave that as with_curriculum() sets it": late,
        "min_time_s_per_iteration makes an iteration depend on the clock; set it to 0, or set "
        "`updates: live`": rounds and config.min_time_s_per_iteration,
        "robust_plr needs PPO with at most one learner": strategy.parsed().replays_only()
        and (config.num_learners > 1 or not isinstance(config, PPOConfig)),
        "the max_mc score needs at most one learner": score == "max_mc" and config.num_learners > 1,
        f"the {score} score needs a Discrete action space": score in POLICY_SCORES
        and not isinstance(engine.action_space, gym.spaces.Discrete),
    }
    for problem, holds in problems.items():
        if holds:
            raise ConfigError(problem)
    return engine.spec


def rehearse(plan: Plan) -> None:
    """Raise `ConfigError` for what would otherwise end in a traceback from a runner."""
    config = plan.config.copy(copy_frozen=False)
    with generators.preserved(), contextlib.closing(RunnerEnv(plan, 1)) as env:
        spaces = env.single_observation_space, env.single_action_space
        env.reset()
        try:
            inbound = config.build_env_to_module_connector(env=env)
            outbound = config.build_module_to_env_connector(env=env)
            seen = (inbound.observation_space, spaces[1])
            spec = config.get_multi_rl_module_spec(
                spaces={INPUT_ENV_SINGLE_SPACES: spaces, DEFAULT_MODULE_ID: seen}
            )
            module = spec.build()[DEFAULT_MODULE_ID]
            policy = Policy(config, module, (inbound.get_state(), outbound.get_state()))
            for _ in range(2):
                policy(env.lanes.engine.observe_lane(0))
        except SeedschedError:
            raise
        except Exception as error:
            raise ConfigError(
                f"{type(config).__name__.removesuffix('Config')}'s network does not work with the "
                f"observations {spaces[0]!s:.200} and the actions {spaces[1]!s:.200} "
                f"({type(error).__name__}: {error!s:.300}). Check train.config.model_config, or "
                "change the spaces with wrappers in train.make_env"
            ) from None


class TrainSettings:
    """A file's `train.config` with obsolete keys renamed. Raises one error for all its mistakes."""

    def __init__(self, file: ConfigFile, defaults: AlgorithmConfig) -> None:
        self.values: dict[str, Any] = {}
        self.normalize_observations = file.train.normalize_observations
        self._file, self._defaults = file, defaults
        self._known = {key for key in vars(defaults) if not key.startswith("_")} | _ALIASES
        self._problems: list[str] = []
        self._set_by: dict[str, str] = {}  # for each successor, the key that gave its value
        for key, value in file.train.config.items():
            self._take(key, value)
        self._check_together()
        if len(self._problems) == 1:
            raise ConfigError(f"train.config.{self._problems[0]}")
        if self._problems:
            listed = "".join(f"\n  {problem}" for problem in self._problems)
            raise ConfigError(f"train.config has {len(self._problems)} settings to change:{listed}")

    def _refuse(self, key: str, reason: str) -> None:
        self._problems.append(f"{key}: {reason}")

    def _take(self, key: str, value: Any) -> None:
        cure = obsolete_keys.advice(key, self._defaults)
        if key in ("model", "model_config") and isinstance(value, dict):
            for name, item in value.items():
                self._take_model_key(key, name, item)
        elif key == "observation_filter" and value in ("MeanStdFilter", "ConcurrentMeanStdFilter"):
            self.normalize_observations = True
        elif cure is None:
            self._set(key, key, value)
        elif obsolete_keys.is_harmless(key, value, self._defaults):
            return
        elif key == "num_gpus" and isinstance(value, int | float) and value > 1:
            self._refuse(key, f"use num_learners: {value} with num_gpus_per_learner: 1")
        elif key in obsolete_keys.SUCCESSORS:
            self._set(key, obsolete_keys.SUCCESSORS[key], value)
        else:
            self._refuse(key, cure)

    def _take_model_key(self, section: str, name: str, value: Any) -> None:
        key, successor = f"{section}.{name}", obsolete_keys.MODEL_SUCCESSORS.get(name, name)
        if successor in _NOT_FED_TO_THE_LSTM and value:
            self._refuse(key, "RLlib's default module ignores it; it needs a connector, in Python")
        elif successor in _MODEL_FIELDS:
            self._set(key, f"model_config.{successor}", value)
        elif section == "model_config":
            self._refuse(key, f"unknown key {name!r}; {suggest(name, _MODEL_FIELDS)}")
        elif value and value != MODEL_DEFAULTS.get(name):
            self._refuse(key, obsolete_keys.ADVICE["q_model_config"])

    def _set(self, key: str, target: str, value: Any) -> None:
        """Give `target`, which may have one dot, the value that the file has under `key`."""
        top, _, inner = target.partition(".")
        if problem := self._problem(top, {} if inner else value):
            self._refuse(key, problem if key == target else f"it is now {target}; {problem}")
            return
        if inner:
            self.values[top] = self.values.get(top, {})
        place, name = (self.values[top], inner) if inner else (self.values, top)
        earlier = self._set_by.setdefault(target, key)
        if name not in place or key == f"{target}_schedule":  # a schedule overrides a constant
            place[name] = dict(value) if isinstance(value, dict) else value
        elif isinstance(value, dict):
            place[name] = value | place[name]
        elif place[name] != value and earlier != f"{target}_schedule":
            self._refuse(key, f"{earlier} sets the same thing to another value; keep one")

    def _problem(self, key: str, value: object) -> str | None:
        defaults = self._defaults
        if key not in self._known:
            if callable(getattr(defaults, key, None)):
                return "put its keys directly under train.config"
            if not hasattr(defaults, key):
                live = [k for k in self._known if obsolete_keys.advice(k, defaults) is None]
                return f"unknown key {key!r} for {self._file.train.algorithm}; {suggest(key, live)}"
        if key in PATIENCE and self._file.curriculum.updates == "rounds" and value != PATIENCE[key]:
            return "with `updates: rounds`, no runner may time out; remove it"
        expected = _expected(key, value, getattr(defaults, key.replace("lambda", "lambda_"), None))
        return expected and f"should be {expected}, got {value!r:.60}"

    def _check_together(self) -> None:
        values = self.values
        total, each = values.get("train_batch_size"), values.get("train_batch_size_per_learner")
        if total and each and total != each * max(1, values.get("num_learners", 0)):
            self._refuse("train_batch_size", "train_batch_size_per_learner overrides it; keep one")
        pools = self._file.curriculum.levels
        if self._file.train.make_env or not any(pool.env_name in GAMES for pool in pools):
            return
        options = values.get("env_config", {})
        for name, value in list(options.items()):
            if (name, value) == ("use_sequential_levels", False):
                del options[name]
                continue
            try:
                ProcgenOptions(**{name: value})
            except ConfigError as error:
                self._refuse(f"env_config.{name}", str(error).removeprefix(f"{name}: "))


def _expected(key: str, value: object, default: object) -> str | None:
    """Return what `value` should be, if it is not.

    RLlib would fail on it later, in another process.
    """
    number = isinstance(value, int | float) and not isinstance(value, bool)
    whole = value if number and isinstance(value, int) else -1
    if (key, value) in (("minibatch_size", None), ("seed", None)):
        return None
    if key in _COUNTS and whole < 1:
        return "a whole number above 0"
    if key in ("num_env_runners", "num_learners", "seed") and whole < 0:
        return "a whole number from 0"
    if isinstance(default, bool):
        return None if isinstance(value, bool) else "true or false"
    if isinstance(default, int | float) and not number and value is not None:
        fine = isinstance(value, list) if key in _SCHEDULED else key in _ALSO_TEXT
        return None if fine else "a number"
    return "a mapping" if isinstance(default, dict) and not isinstance(value, dict) else None
