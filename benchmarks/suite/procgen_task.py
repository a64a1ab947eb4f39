"""Procgen, as a task for the small PPO."""

import numpy as np

from seedsched.envs import ProcgenVectorEnv
from suite.ppo import Step, sample

_JUDGING_LANES = 50


class ProcgenTask:
    def __init__(self, file):
        self.model = file.train.model
        self.options = {
            **file.train.config.get("env_config", {}),
            "terminate_on_time_limit": True,
            "num_threads": 0,  # the other cores have other runs
        }
        self.held_out = file.curriculum.held_out(file.train.evaluation.episodes)
        # Kept from run to run, because it remembers the levels that it has built.
        self.judged = ProcgenVectorEnv(
            levels=self.held_out,
            num_envs=_JUDGING_LANES,
            autoreset_mode="same_step",
            **self.options,
        )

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
        return Step(rewards, dones, cut, None)

    def close(self):
        self.envs.close()

    def evaluate(self, network, final):
        """One episode on each held-out level; on the first twentieth of them unless `final`."""
        count = len(self.held_out)
        count = count if final else min(count, max(_JUDGING_LANES, count // 20))
        turns = np.bincount(np.arange(count) % _JUDGING_LANES, minlength=_JUDGING_LANES)
        pixels, _ = self.judged.reset(seed=0)
        played, total = np.zeros(_JUDGING_LANES, int), 0.0
        while (counted := played < turns).any():
            actions = sample(network(self.prepared(pixels)), self.rng)
            pixels, rewards, dones, _, _ = self.judged.step(actions)
            total, played = total + rewards[counted].sum(), played + dones
        return total / count
