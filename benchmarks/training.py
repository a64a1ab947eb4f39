"""An RLlib PPO iteration with plr, against the same job on native Procgen with no curriculum."""

from pathlib import Path

import gymnasium as gym
import numpy as np
from measure import in_turns, ratios, report

from seedsched.config.config_file import ConfigFile
from seedsched.rllib import local_ray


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


def iteration(algorithm):
    algorithm.train()
    return lambda: algorithm.train()["env_runners"]["num_env_steps_sampled"]


local_ray.prepare()
with local_ray.ray_session(num_cpus=8):
    from ray.rllib.algorithms.ppo import PPOConfig

    from seedsched.rllib.commands.from_file import build_config

    file = ConfigFile.load(
        Path(__file__).parents[1] / "examples/demo.yaml",
        ["levels.0.num_levels=200", "strategy=plr"],
    )
    ours = build_config(file)
    native = PPOConfig().update_from_dict(file.train.config).environment(NativeProcgen)
    native.env_runners(gym_env_vectorize_mode="vector_entry_point")
    native.rl_module(rl_module_spec=ours.rl_module_spec, model_config=ours.model_config)
    algorithms = {"plr": ours.build_algo(), "native": native.build_algo()}
    rates = in_turns({name: iteration(algorithm) for name, algorithm in algorithms.items()}, 40)
    for algorithm in algorithms.values():
        algorithm.stop()
total = {name: sum(1 / rate for rate in values) for name, values in rates.items()}
report("time of all iterations with plr, against native Procgen", [total["plr"] / total["native"]])
report("PPO with plr", rates["plr"], "steps a second")
report(
    "time of an iteration with plr, against native Procgen", ratios(rates["native"], rates["plr"])
)
