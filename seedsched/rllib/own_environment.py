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

_LEVELS, _STEPS = 6, 8  # that are played twice


def inspect(engine: Engine, plan: Plan) -> bool:
    """Raise unless the pools name this environment. Return whether one can play many levels."""
    if plan.creator() is None:
        return True
    env = engine.env(0)
    assert env is not None
    scales_rewards = any(isinstance(x, gym.wrappers.NormalizeReward) for x in layers_of(env))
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
    own_name, names = plan.env_name, plan.env_names
    if len(names) > 1 or not (names == [own_name] or _may_be_called(env, plan, names[0])):
        raise ConfigError(
            f"the pools name {', '.join(names)}, but the RLlib config plays {own_name!r}, so the "
            f"results would bear the wrong name. Give the pools `env_name: {own_name}`"
        )


def _may_be_called(env: Env, plan: Plan, name: str) -> bool:
    """Return whether `name` is the id of what the config's creator makes, or an id of nothing."""
    creator, spec = plan.creator(), gym.registry.get(name.rpartition(":")[2])
    if not games.is_id(name) or plan.config.env in gym.registry or creator is None:
        return False
    if spec is None:
        return True
    # RLlib overwrites the spec of the environments that it makes.
    with contextlib.closing(creator(EnvContext(plan.creators_config(), 0))) as fresh:
        if fresh.unwrapped.spec is not None:
            return fresh.unwrapped.spec.id == spec.id
    entry = spec.entry_point
    made = load_env_creator(entry) if isinstance(entry, str) else entry
    return not isinstance(made, type) or isinstance(env.unwrapped, made)


def _passes_replay_test(env: Env, plan: Plan) -> bool:
    """Return whether the environment that the creator made can play one level after another."""
    seeds = [level.start_level for level in spread(plan.levels, _LEVELS)]
    made = [layer.lend() for layer in layers_of(env) if isinstance(layer, RecreateOnReset)]
    if not plan.is_exact:  # wrappers may keep statistics on purpose, so look beneath them
        made = [each.unwrapped for each in made]
    try:
        return all(_forgets_episodes(each, seeds) for each in made)
    except Exception:
        # The environment failed, which RLlib may be set to survive, or an observation has no
        # fingerprint. The callback then keeps it, as RLlib does. An exact resume cannot risk that.
        return not plan.is_exact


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
        forward = [begin(seed) for seed in seeds]
        return forward == [begin(seed) for seed in reversed(seeds)][::-1]
