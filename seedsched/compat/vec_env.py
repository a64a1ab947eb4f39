"""Procgen with the vector interface of OpenAI's Baselines, which `procgen.ProcgenEnv` has."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from seedsched.compat import spaces
from seedsched.compat.adapter import Adapter, Gym3Env
from seedsched.compat.gym3_env import Observations, ProcgenGym3Env
from seedsched.envs.engines.base import Info

StepResult = tuple[Observations, np.ndarray, np.ndarray, list[Info]]


class ToBaselinesVecEnv(Adapter):
    """`procgen.env.ToBaselinesVecEnv`: a `ProcgenGym3Env`, wrapped or not, as a vector environment.

    Attributes:
        env: The gym3 environment.
    """

    spec = None

    def __init__(self, env: Gym3Env) -> None:
        super().__init__(env)
        self.num_envs = env.num
        self.plays_levels = isinstance(env, ProcgenGym3Env)  # with none of gym3's wrappers between
        if self.plays_levels:  # these spaces need no gym3
            self.observation_space = spaces.observation_space()
            self.action_space = spaces.action_space()
        else:
            self.observation_space = spaces.space_of(env.ob_space)
            self.action_space = spaces.space_of(env.ac_space)

    def reset(self) -> Observations:
        """Return the current observations. As in Procgen, this restarts no episode.

        The exception is after a `step` that raised half way.
        """
        for env in self._drop_ins:
            env.reset(new_rollout=True)
        _, observations, _ = self.env.observe()
        return observations

    def step_async(self, actions: ArrayLike) -> None:
        """Take a step, with an action from 0 to 14 for each environment."""
        self.env.act(actions)

    def step_wait(self) -> StepResult:
        """Return the last step's observations, rewards, dones and infos. This takes no step."""
        rewards, observations, firsts = self.env.observe()
        return observations, rewards, firsts, self.env.get_info()

    def step(self, actions: ArrayLike) -> StepResult:
        """Call `step_async`, then `step_wait`. A lane that is done has started a new level."""
        self.step_async(actions)
        return self.step_wait()

    def render(self, mode: str = "human") -> np.ndarray | None:
        """With "rgb_array", return the first environment's picture; large with `render_mode`."""
        if mode != "rgb_array":
            return None
        info = self.env.get_info()[0]
        if "rgb" in info:
            return info["rgb"]
        _, observations, _ = self._only_drop_in().observe()
        return observations["rgb"][0]


class ProcgenEnv(ToBaselinesVecEnv):
    """`procgen.ProcgenEnv`, with its `num_levels` levels scheduled by a curriculum.

        from seedsched.compat import ProcgenEnv  # was: from procgen import ProcgenEnv
        venv = ProcgenEnv(num_envs=64, env_name="coinrun", num_levels=200, strategy="frontier")

    It has the same observations, infos and methods, and ends its rounds by itself. Without
    `strategy`, `out` or `run` it draws levels evenly, as Procgen does and a test set needs.

    Args:
        num_envs: How many environments to step together.
        env_name: A game, or several with commas between them.
        **options: Procgen's, such as `num_levels`, `distribution_mode` and `rand_seed`; and ours:
            `strategy`, `steps_per_round`, `out`, `settings`, `on_scalars`, `start_again`, `run`
            and `worker`. `ProcgenGym3Env` describes them.
    """

    def __init__(self, num_envs: int, env_name: str, **options: Any) -> None:
        super().__init__(ProcgenGym3Env(num_envs, env_name, **options))
