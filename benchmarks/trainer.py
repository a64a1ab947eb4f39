"""One contender of training.py: a user's RLlib script. It trains an iteration for each line read.

python trainer.py CONTENDER RUNNERS ENVIRONMENTS_PER_RUNNER
"""

import os
import sys
from pathlib import Path

from seedsched.rllib import local_ray

local_ray.prepare()  # before Ray is imported; it only keeps Ray off the network

import gymnasium as gym  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402
from ray.rllib.algorithms.ppo import PPOConfig  # noqa: E402
from ray.rllib.core.columns import Columns  # noqa: E402
from ray.rllib.core.rl_module.apis import ValueFunctionAPI  # noqa: E402
from ray.rllib.core.rl_module.rl_module import RLModuleSpec  # noqa: E402
from ray.rllib.core.rl_module.torch import TorchRLModule  # noqa: E402
from torch import nn  # noqa: E402

from seedsched.config.config import ConfigFile  # noqa: E402
from seedsched.rllib import curriculum_callback, with_curriculum  # noqa: E402

JOB = ConfigFile.load(Path(__file__).with_name("training.yaml"))


class NativeProcgen(gym.vector.VectorEnv):
    """The thinnest adapter that RLlib accepts. Procgen picks the levels."""

    def __init__(self, context):
        from procgen import ProcgenGym3Env

        self.num_envs = context["num_envs"]
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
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


class PlainSmallModel(TorchRLModule, ValueFunctionAPI):
    """The layers of the `small` model, as a user would write them."""

    def setup(self):
        self.cnn = nn.Sequential(
            *(nn.Conv2d(3, 16, 4, 4), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()),
            *(nn.Conv2d(32, 32, 3, 2, 1), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(512, 256), nn.ReLU()),
        )
        self.policy = nn.Linear(256, 15)
        self.value = nn.Linear(256, 1)

    def features(self, batch):
        return self.cnn(batch[Columns.OBS].float().div_(255).permute(0, 3, 1, 2))

    def _forward(self, batch, **kwargs):
        return {Columns.ACTION_DIST_INPUTS: self.policy(self.features(batch))}

    def _forward_train(self, batch, **kwargs):
        features = self.features(batch)
        return {Columns.ACTION_DIST_INPUTS: self.policy(features), Columns.EMBEDDINGS: features}

    def compute_values(self, batch, embeddings=None):
        return self.value(self.features(batch) if embeddings is None else embeddings).squeeze(-1)


def procgen_stock():
    config = PPOConfig().update_from_dict(JOB.train.config).environment(NativeProcgen)
    config.env_runners(gym_env_vectorize_mode="vector_entry_point")
    return config.rl_module(rl_module_spec=RLModuleSpec(PlainSmallModel))


def procgen_with_curriculum():
    config = PPOConfig().update_from_dict(JOB.train.config)
    return with_curriculum(config, JOB.curriculum, normalize_returns=True)


def cartpole_stock():
    config = PPOConfig().environment("CartPole-v1")
    return config.training(train_batch_size_per_learner=2048, minibatch_size=512, num_epochs=2)


CARTPOLE = {"levels": [{"env_name": "CartPole-v1", "num_levels": 200}]}
CONTENDERS = {
    "procgen, stock": procgen_stock,
    "procgen, with_curriculum": procgen_with_curriculum,
    "cartpole, stock": cartpole_stock,
    "cartpole, callback": lambda: cartpole_stock().callbacks(curriculum_callback(CARTPOLE)),
    "cartpole, with_curriculum": lambda: with_curriculum(cartpole_stock(), CARTPOLE),
}


def build(contender, runners, environments):
    torch.set_num_threads(1)  # which is with_curriculum's default
    config = CONTENDERS[contender]()
    config.env_runners(num_env_runners=int(runners), num_envs_per_env_runner=int(environments))
    return config.build_algo()


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever Ray prints is no answer
    with local_ray.ray_session(num_cpus=4):
        algorithm = build(*sys.argv[1:])
        for _ in sys.stdin:
            steps = algorithm.train()["env_runners"]["num_env_steps_sampled"]
            print(steps, file=answers, flush=True)
        algorithm.stop()
