"""The environments of an RLlib config."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

import gymnasium as gym
from gymnasium.vector import AutoresetMode
from ray.rllib.env.env_context import EnvContext
from ray.tune.registry import ENV_CREATOR, _global_registry

from seedsched.core.games import GAMES
from seedsched.core.levels import Level
from seedsched.envs.choice import Choice
from seedsched.envs.lanes import Lanes
from seedsched.envs.recipe import Recipe, samples_of
from seedsched.envs.vector import LevelVectorEnv
from seedsched.errors import ConfigError
from seedsched.rllib import settings
from seedsched.run.worker import Worker


def creator_of(config: Any) -> Any:
    """`config.env`, with a name from `register_env` replaced by its function."""
    registered = isinstance(config.env, str) and _global_registry.contains(ENV_CREATOR, config.env)
    return _global_registry.get(ENV_CREATOR, config.env) if registered else config.env


def recipe_of(config: Any, worker_index: int = 0) -> Recipe:
    options, creator = settings.options_of(config), creator_of(config)
    names = {pool["env_name"] for pool in config.curriculum["levels"]}
    if creator is None or (isinstance(creator, str) and _names_one_of(creator, names)):
        # A remote runner keeps to its share of the cores: the other runners sample meanwhile.
        threads = max(0, int(config.num_cpus_per_env_runner) - 1) if worker_index else None
        return Recipe(
            dict(config.env_config),
            options.make_env,
            options.wrap,
            threads=threads,
            preferred=options.engine,
        )
    if not callable(creator):
        raise ConfigError(
            f"the RLlib config names the environment {config.env!r}, which is neither registered "
            f"with register_env nor the curriculum's ({', '.join(sorted(names))}). Leave it out: "
            "the curriculum's levels choose the environment"
        )
    if options.make_env is not None:
        raise ConfigError("give either make_env or config.environment(...), not both")
    context = EnvContext(config.env_config, worker_index, num_workers=config.num_env_runners)

    def make_env(level: Level) -> gym.Env[Any, Any]:
        env = creator(context)
        inner = getattr(env, "unwrapped", None)
        if level.env_name in GAMES and not getattr(inner, "plays_levels", False):
            raise ConfigError(
                f"the environment {config.env!r} cannot be told its level. Build it around "
                "seedsched.envs.ProcgenEnv(), or pass your wrappers as with_curriculum(wrap=...)"
            )
        return env

    return Recipe({}, make_env, options.wrap, reuse=True, preferred=options.engine)


def engine_name(config: Any, preferred: str | None) -> str:
    """The engine that this config's environments would get in this process."""
    recipe = dataclasses.replace(recipe_of(config), preferred=preferred)
    with contextlib.closing(recipe.engine(samples_of(settings.levels_of(config)), 1)) as engine:
        return engine.name


def _names_one_of(env_id: str, names: set[str]) -> bool:
    return env_id in names or any(f"procgen-{name}-v" in env_id for name in names)


class RunnerEnv(LevelVectorEnv):
    """RLlib needs the spaces before the daemon runs, so the worker is bound later."""

    def __init__(self, config: Any, lanes: int, worker_index: int = 0) -> None:
        samples = samples_of(settings.levels_of(config))
        recipe = recipe_of(config, worker_index)
        self._assemble(Lanes(recipe, samples, None, range(lanes)), AutoresetMode.NEXT_STEP)

    def bind(self, worker: Worker) -> None:
        """Forget the running episodes: their tickets were another handle's."""
        self._choice = Choice(worker, None, None, None)
        self._lanes.worker = worker
        self._lanes.forget_episodes()

    def _infos(self, own: dict[int, dict[str, Any]]) -> Any:
        """One dict a lane, as RLlib wants. Plain numbers pickle far faster than NumPy's."""
        return [own.get(slot, {}) | self._lanes.info(slot) for slot in range(self.num_envs)]
