"""One contender of training.py: it trains an iteration for each line that it reads.

python trainer.py (curriculum | stock) [KEY=VALUE ...]

It also runs on the first release, whose modules have other names.
"""

import os
import pkgutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np

import seedsched

IS_FIRST_RELEASE = Path(seedsched.__file__).with_name("training").is_dir()
local_ray = pkgutil.resolve_name(
    f"seedsched.{'training' if IS_FIRST_RELEASE else 'rllib'}.local_ray"
)


class NativeProcgen(gym.vector.VectorEnv):
    """The thinnest adapter that RLlib accepts. Procgen picks the levels."""

    def __init__(self, context):
        from procgen import ProcgenGym3Env

        self.num_envs, self.metadata = (
            context["num_envs"],
            {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP},
        )
        options = {"distribution_mode": "easy", "num_levels": 200, "use_backgrounds": False}
        self.env = ProcgenGym3Env(self.num_envs, "starpilot", num_threads=0, **options)
        self.single_observation_space = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)
        self.single_action_space = gym.spaces.Discrete(15)
        self.observation_space = gym.vector.utils.batch_space(
            self.single_observation_space, self.num_envs
        )
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, self.num_envs)
        self.ended = np.zeros(self.num_envs, bool)

    def reset(self, **ignored):
        return self.env.observe()[1]["rgb"], {}

    def step(self, actions):
        self.env.act(np.asarray(actions))
        rewards, observations, first = self.env.observe()
        self.ended = first & ~self.ended
        return observations["rgb"], rewards, self.ended, np.zeros_like(first), {}


def stock_config(file, ours):
    """RLlib as it comes, with no curriculum, on the same network and one torch thread."""
    import torch
    from ray.rllib.algorithms.ppo import PPOConfig

    torch.set_num_threads(1)
    config = PPOConfig().update_from_dict(file.train.config).environment(NativeProcgen)
    config.env_runners(gym_env_vectorize_mode="vector_entry_point")
    return config.rl_module(rl_module_spec=ours.rl_module_spec, model_config=ours.model_config)


answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # whatever Ray prints is no answer
local_ray.prepare()
with local_ray.ray_session(num_cpus=4):
    if IS_FIRST_RELEASE:
        from seedsched.config.run_file import RunFile as ConfigFile
        from seedsched.rllib.from_file import build_config
    else:
        from seedsched.config.config import ConfigFile
        from seedsched.processes import keep_freed_memory
        from seedsched.rllib.train import build_config

        keep_freed_memory()  # as `seedsched train` does
    file = ConfigFile.load(Path(__file__).with_name("training.yaml"), sys.argv[2:])
    config = build_config(file)
    algorithm = (stock_config(file, config) if sys.argv[1] == "stock" else config).build_algo()
    for _ in sys.stdin:
        print(algorithm.train()["env_runners"]["num_env_steps_sampled"], file=answers, flush=True)
    algorithm.stop()
