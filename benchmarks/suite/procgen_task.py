"""Procgen, as a task for the small PPO."""

import contextlib

import numpy as np

from seedsched.core.levels import LevelSet
from seedsched.envs import ProcgenVectorEnv
from suite.ppo import Step, sample


class ProcgenTask:
    def __init__(self, file, model="small", reward_scale=1.0):
        self.model, self.reward_scale = model, reward_scale
        self.options = {**file.train.config.get("env_config", {}), "terminate_on_time_limit": True}
        self.held_out = LevelSet(file.curriculum.levels).held_out(file.train.evaluation.episodes)

    def network(self, lr, grad_clip, seed):
        from suite.pixel_networks import PixelNetwork  # the quick tasks need no torch

        network = PixelNetwork(self.model, lr, grad_clip, seed)
        self.prepared = network.prepared
        return network

    def start(self, worker, rng):
        self.rng = rng
        self.envs = ProcgenVectorEnv(worker, autoreset_mode="same_step", **self.options)
        self.pixels, self.info = self.envs.reset()

    def observe(self):
        return self.prepared(self.pixels)

    def drawn(self):
        return np.c_[self.info["ticket"], self.info["level_index"], self.info["replay"]]

    def step(self, actions):
        self.pixels, rewards, dones, cut, self.info = self.envs.step(actions)
        return Step(self.reward_scale * rewards, dones, cut, None)

    def close(self):
        self.envs.close()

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
                actions = sample(network(self.prepared(pixels)), self.rng)
                pixels, rewards, dones, _, _ = envs.step(actions)
                total, played = total + rewards[playing].sum(), played + dones
                if dones.any():
                    following = seeds[played % len(seeds), range(lanes)]
                    pixels, _ = envs.reset(options={"start_level": following, "reset_mask": dones})
        return total / seeds.size
