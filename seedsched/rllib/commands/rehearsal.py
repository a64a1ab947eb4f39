"""Builds a config's network and lets it play a few steps, without starting Ray."""

from __future__ import annotations

import contextlib

from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env import INPUT_ENV_SINGLE_SPACES

from seedsched.errors import ConfigError, SeedschedError
from seedsched.repro import generators
from seedsched.rllib.integration.environment import RunnerEnv
from seedsched.rllib.integration.plan import Plan
from seedsched.rllib.integration.policy import Policy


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
                policy(env.lane_observation(0))
        except SeedschedError:
            raise
        except Exception as error:
            raise ConfigError(
                f"{type(config).__name__.removesuffix('Config')}'s network does not work with the "
                f"observations {spaces[0]!s:.200} and the actions {spaces[1]!s:.200} "
                f"({type(error).__name__}: {error!s:.300}). Check train.config.model_config, or "
                "change the spaces with wrappers in train.make_env"
            ) from None
