"""Procgen, with the `small` CNN, as a task of small_ppo."""

import contextlib

import numpy as np
import torch
from small_ppo import sample
from torch import nn

from seedsched.core.levels import LevelSet
from seedsched.envs import ProcgenVectorEnv


def patches(pixels):
    """Each 4 x 4 patch as one vector: a dense layer on it is the first convolution, but faster."""
    tiles = torch.from_numpy(pixels).view(-1, 16, 4, 16, 12).transpose(2, 3)
    return tiles.reshape(-1, 16, 16, 48)


class SmallCNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(48, 16)
        self.middle = nn.Sequential(
            *(nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1)),
            *(nn.ReLU(), nn.Conv2d(32, 32, 3, 2, 1)),
            *(nn.ReLU(), nn.Flatten(), nn.Linear(512, 256), nn.ReLU()),
        ).to(memory_format=torch.channels_last)
        self.heads = nn.Linear(256, 15 + 1)

    def forward(self, tiles):
        with torch.autocast("cpu", torch.bfloat16):  # nearly twice as fast
            features = self.middle(self.first(tiles.bfloat16().mul_(1 / 255)).permute(0, 3, 1, 2))
        return self.heads(features.float())


class ProcgenTask:
    network = SmallCNN

    def __init__(self, file):
        self.options = {**file.train.config.get("env_config", {}), "terminate_on_time_limit": True}
        self.held_out = LevelSet(file.curriculum.levels).held_out(file.train.evaluation.episodes)

    def start(self, worker):
        self.envs = ProcgenVectorEnv(worker, autoreset_mode="same_step", **self.options)
        self.pixels, self.info = self.envs.reset()

    def observe(self):
        return patches(self.pixels)

    def drawn(self):
        return np.c_[self.info["ticket"], self.info["level_index"]]

    def step(self, actions):
        self.pixels, rewards, dones, cut, self.info = self.envs.step(actions)
        return rewards, dones, cut, None

    def evaluate(self, network, lanes=25):
        """The first episode on each held-out level."""
        game, total = self.held_out[0], 0.0
        seeds = np.reshape([level.start_level for level in self.held_out], (-1, lanes))
        envs = ProcgenVectorEnv(
            num_envs=lanes,
            env_name=game.env_name,
            distribution_mode=game.distribution_mode,
            **self.options,
        )
        with contextlib.closing(envs):
            pixels, _ = envs.reset(options={"start_level": seeds[0]})
            played = np.zeros(lanes, int)
            while (playing := played < len(seeds)).any():
                pixels, rewards, dones, _, _ = envs.step(sample(network(patches(pixels))))
                total, played = total + rewards[playing].sum(), played + dones
                if dones.any():
                    following = seeds[played % len(seeds), range(lanes)]
                    pixels, _ = envs.reset(options={"start_level": following, "reset_mask": dones})
        return total / seeds.size
