"""Finds out whether the environment that an RLlib config names can play the pools' levels."""

from __future__ import annotations

import contextlib
import copy

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator
from ray.rllib.env.env_context import EnvContext

from seedsched.core import games
from seedsched.core.hashing import fingerprint
from seedsched.envs.engines.base import Engine, Env
from seedsched.envs.engines.gym_engine import layers_of, refuse_running_statistics
from seedsched.envs.factory import RecreateOnReset
from seedsched.errors import ConfigError
from seedsched.evaluation.setup import spread
from seedsched.repro import generators
from seedsched.rllib.plan import Plan

# The replay test plays the first steps of a few levels twice.
_REPLAYED_LEVELS = 6
_REPLAYED_STEPS = 8


def inspect(engine: Engine, plan: Plan) -> bool:
    """Raise unless the pools name this environment. Return whether levels can reuse it."""
    if plan.creator() is None:
        return True
    env = engine.env(0)
    assert env is not None
    scales_rewards = any(
        isinstance(layer, gym.wrappers.NormalizeReward) for layer in layers_of(env)
    )
    if scales_rewards and not plan.is_exact:
        raise ConfigError(
            "under NormalizeReward, returns have no fixed unit, so neither levels nor runs could "
            "be compared. Take it off; with_curriculum(normalize_returns=True) can replace it"
        )
    if plan.plays_procgen:
        return True
    _check_name(env, plan)
    reuse = False if plan.levels.has_tasks else plan.reuses_env
    if reuse is None:
        reuse = _passes_replay_test(env, plan)
    if not reuse and not plan.is_exact:
        refuse_running_statistics(engine)
    return reuse


def _check_name(env: Env, plan: Plan) -> None:
    config_name = plan.env_name
    pool_names = plan.env_names
    if len(pool_names) == 1:
        [pool_name] = pool_names
        if pool_name == config_name or _may_be_called(env, plan, pool_name):
            return
    raise ConfigError(
        f"the pools name {', '.join(pool_names)}, but the RLlib config plays {config_name!r}, so "
        f"the results would bear the wrong name. Give the pools `env_name: {config_name}`"
    )


def _may_be_called(env: Env, plan: Plan, name: str) -> bool:
    """Return whether `name` is the id of what the config's creator makes, or an unregistered id."""
    creator = plan.creator()
    if not games.is_id(name) or plan.config.env in gym.registry or creator is None:
        return False
    _module, _, env_id = name.rpartition(":")
    spec = gym.registry.get(env_id)
    if spec is None:
        return True
    # RLlib overwrites the spec of the environments that it makes.
    with contextlib.closing(creator(EnvContext(plan.creator_env_config(), 0))) as fresh:
        if fresh.unwrapped.spec is not None:
            return fresh.unwrapped.spec.id == spec.id
    entry_point = spec.entry_point
    constructor = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    if not isinstance(constructor, type):  # a function may return any class
        return True
    return isinstance(env.unwrapped, constructor)


def _passes_replay_test(env: Env, plan: Plan) -> bool:
    """Return whether the environment that the creator made can play one level after another."""
    seeds = [level.start_level for level in spread(plan.levels, _REPLAYED_LEVELS)]
    user_envs = [layer.lend() for layer in layers_of(env) if isinstance(layer, RecreateOnReset)]
    if not plan.is_exact:  # wrappers may keep statistics on purpose, so look beneath them
        user_envs = [user_env.unwrapped for user_env in user_envs]
    try:
        return all(_forgets_episodes(user_env, seeds) for user_env in user_envs)
    except Exception:
        # The environment failed, which RLlib may be set to survive, or an observation has no
        # fingerprint. The callback then reuses the environment, as RLlib does. An exact resume
        # cannot take that risk.
        return not plan.is_exact


def _forgets_episodes(env: Env, seeds: list[int]) -> bool:
    """Return whether these levels begin alike, whatever the environment played before them."""

    def first_steps(seed: int) -> str:
        actions = copy.deepcopy(env.action_space)
        actions.seed(seed)
        seen = [fingerprint(env.reset(seed=seed)[0])]
        for _ in range(_REPLAYED_STEPS):
            observation, reward, terminated, truncated, _ = env.step(actions.sample())
            seen.append(fingerprint(observation, float(reward)))
            if terminated or truncated:
                break
        return fingerprint(seen)

    with generators.preserved():
        forward = [first_steps(seed) for seed in seeds]
        backward = [first_steps(seed) for seed in reversed(seeds)]
    return forward == backward[::-1]
