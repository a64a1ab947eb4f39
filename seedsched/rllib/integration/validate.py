"""Refuses RLlib settings under which a curriculum would break its promises."""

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
from ray.rllib.utils.spaces.space_utils import flatten_space

from seedsched.core.strategies.plr import POLICY_SCORES
from seedsched.envs.engines.seeded import refuse_running_statistics
from seedsched.errors import ConfigError, SeedschedWarning
from seedsched.rllib import internals
from seedsched.rllib.integration.observations import left_out
from seedsched.rllib.integration.plan import Plan

FOREVER = 30 * 24 * 3600.0
# In `rounds`, nothing may be dropped for being late. With one request in flight, RLlib skips the
# sync of weights or filters to a runner that has not yet answered the one before.
PATIENCE = {
    "sample_timeout_s": None,
    "evaluation_sample_timeout_s": FOREVER,
    "sync_filters_on_rollout_workers_timeout_s": FOREVER,
    "max_requests_in_flight_per_env_runner": 1000,
}


def _check_spaces(plan: Plan, observations: gym.Space[Any], actions: gym.Space[Any]) -> None:
    """These limits are those of RLlib's default modules. A user's own may have none."""
    spec, _, connector = internals.user_choices(plan.config)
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


def check_plan(plan: Plan) -> str:
    """Raise `ConfigError`, or return the name of the engine that plays the levels."""
    config, strategy, rounds = plan.config, plan.curriculum.strategy, not plan.live
    score = strategy.learner_score()
    evaluated = plan.evaluation_levels.trial_levels() if plan.evaluation_levels else []
    # One engine over both finds evaluation levels that the policy could not play.
    engine = plan.recipe().engine([*plan.levels.trial_levels(), *evaluated], 1)
    with contextlib.closing(engine):
        if plan.options.version > 2:  # an earlier checkpoint must still open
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
    return engine.name
