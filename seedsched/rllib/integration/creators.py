"""Lets an environment that was named with `config.environment(...)` play a curriculum's levels."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.env.env_context import EnvContext

from seedsched.core.games import GAMES
from seedsched.core.levels import Level, LevelSet
from seedsched.envs.engines.seeded import MakeEnv
from seedsched.envs.remade import REUSE_OPTION, Remade
from seedsched.errors import ConfigError
from seedsched.rllib import internals


def make_env_of(config: AlgorithmConfig, levels: LevelSet, worker_index: int) -> MakeEnv | None:
    """None if the config names no environment, or only the one that the levels name."""
    creator, names = internals.env_creator(config), {pool.env_name for pool in levels.pools}
    if creator is None or (isinstance(creator, str) and _names_one_of(creator, names)):
        return None
    if not callable(creator):
        raise ConfigError(
            f"the RLlib config names the environment {config.env!r}, which is neither registered "
            f"with register_env nor the curriculum's ({', '.join(sorted(names))}). Leave it out: "
            "the curriculum's levels choose the environment"
        )
    options = dict(config.env_config)
    reuse = options.pop(REUSE_OPTION, False)

    def make_env(level: Level) -> gym.Env[Any, Any]:
        own = {**options, **level.params}
        context = EnvContext(own, worker_index, num_workers=config.num_env_runners)
        env = creator(context)
        ours = getattr(getattr(env, "unwrapped", None), "plays_levels", False)
        if level.env_name in GAMES and not ours:
            raise ConfigError(
                f"the environment {config.env!r} cannot be told its level. Build it around "
                "seedsched.envs.ProcgenEnv(), or pass your wrappers as with_curriculum(wrap=...)"
            )
        if ours or reuse or not isinstance(env, gym.Env):
            return env
        return Remade(env, lambda: creator(context))

    return make_env


def _names_one_of(env_id: str, names: set[str]) -> bool:
    return env_id in names or any(f"procgen-{name}-v" in env_id for name in names)
