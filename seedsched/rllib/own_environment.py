"""Finds out whether the environment that an RLlib config names can play the pools' levels."""

from __future__ import annotations

import copy

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

from seedsched.core import games
from seedsched.core.hashing import fingerprint
from seedsched.envs.engines.base import Engine, Env
from seedsched.envs.engines.gym_engine import layers_of
from seedsched.envs.factory import RecreateOnReset
from seedsched.errors import ConfigError, InvalidArgumentError
from seedsched.evaluation.setup import spread
from seedsched.repro import generators
from seedsched.rllib.plan import Plan

_LEVELS, _STEPS = 6, 8  # that are played twice


def inspect(engine: Engine, plan: Plan) -> bool:
    """Raise unless the pools name this environment. Return whether one can play many levels."""
    if plan.creator() is None or plan.plays_procgen:
        return True
    env = engine.env(0)
    assert env is not None
    _check_name(env, plan)
    if plan.options.reuse_env is not None or plan.levels.has_tasks:
        return bool(plan.options.reuse_env)
    seeds = [level.start_level for level in spread(plan.levels, _LEVELS)]
    recreated = [layer for layer in layers_of(env) if isinstance(layer, RecreateOnReset)]
    return not recreated or _forgets_episodes(recreated[0].lend(), seeds)


def _check_name(env: Env, plan: Plan) -> None:
    given = plan.config.env
    own_name = given if isinstance(given, str) else getattr(given, "__name__", "my_env")
    names = sorted({pool.env_name for pool in plan.levels.pools})
    if len(names) > 1 or not (names == [own_name] or _may_be_called(env, own_name, names[0])):
        raise ConfigError(
            f"the pools name {', '.join(names)}, but the RLlib config plays {own_name!r}, so the "
            f"results would bear the wrong name. Give the pools `env_name: {own_name}`"
        )


def _may_be_called(env: Env, own_name: str, name: str) -> bool:
    """Return whether `name` may be the Gymnasium id of what the config's creator makes."""
    if not games.is_id(name) or own_name in gym.registry:
        return False
    spec = gym.registry.get(name.rpartition(":")[2])
    if spec is None:
        return True
    entry = spec.entry_point
    made = load_env_creator(entry) if isinstance(entry, str) else entry
    return not isinstance(made, type) or isinstance(env.unwrapped, made)


def _forgets_episodes(env: Env, seeds: list[int]) -> bool:
    """Return whether these levels begin alike, whatever the environment played before them."""

    def begin(seed: int) -> str:
        actions = copy.deepcopy(env.action_space)
        actions.seed(seed)
        seen = [fingerprint(env.reset(seed=seed)[0])]
        for _ in range(_STEPS):
            observation, reward, terminated, truncated, _ = env.step(actions.sample())
            seen.append(fingerprint(observation, float(reward)))
            if terminated or truncated:
                break
        return fingerprint(seen)

    with generators.preserved():
        try:
            forward = [begin(seed) for seed in seeds]
            return forward == [begin(seed) for seed in reversed(seeds)][::-1]
        except InvalidArgumentError:  # an observation that has no fingerprint
            return False
