"""Refuses RLlib settings under which a curriculum would break its promises."""

from __future__ import annotations

import gymnasium as gym
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig

from seedsched.core.strategies.plr import POLICY_SCORES
from seedsched.errors import ConfigError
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


def check_plan(plan: Plan) -> str:
    """Raise `ConfigError`, or return the name of the engine that plays the levels."""
    config, strategy, rounds = plan.config, plan.curriculum.strategy, not plan.live
    score = strategy.learner_score()
    evaluated = plan.evaluation_levels.samples() if plan.evaluation_levels else []
    # One engine over both finds evaluation levels that the policy could not play.
    engine = plan.recipe().engine([*plan.levels.samples(), *evaluated], 1)
    engine.close()
    late = [key for key, value in PATIENCE.items() if rounds and getattr(config, key) != value]
    problems = {
        "a curriculum needs RLlib's new API stack, torch and a single agent": config.is_multi_agent
        or not config.enable_env_runner_and_connector_v2
        or config.framework_str != "torch",
        "this algorithm samples while it learns, so it has no rounds; set `updates: live`": rounds
        and isinstance(config, IMPALAConfig),
        f"{strategy.name} needs scores, which an algorithm with a replay buffer does not give; "
        "learnability works with any algorithm": score
        and isinstance(config, DQNConfig | SACConfig),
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
