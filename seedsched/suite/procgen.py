"""Procgen, as an environment for the PPO."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from seedsched.core.levels import Level
from seedsched.envs import ProcgenVectorEnv
from seedsched.errors import missing_extra
from seedsched.evaluation.results import Played
from seedsched.run.worker import Worker
from seedsched.suite.ppo import Settings, Step, sample


class ProcgenAgent:
    def __init__(
        self, model: str, options: Mapping[str, Any], worker: Worker, ppo: Settings, seed: int
    ) -> None:
        try:  # the quick tasks need no torch
            from seedsched.suite.pixel_networks import build_network
        except ImportError:
            raise missing_extra("torch, which the Procgen tasks need,", "sb3") from None
        self.network = build_network(model, ppo, seed)
        self._options = {"autoreset_mode": "same_step", "terminate_on_time_limit": True, **options}
        self._envs = ProcgenVectorEnv(worker, **self._options)
        self._pixels, self._info = self._envs.reset()

    def observe(self) -> np.ndarray:
        return self.network.prepared(self._pixels)

    def drawn(self) -> np.ndarray:
        return np.column_stack([self._info[key] for key in ("ticket", "level_index", "replay")])

    def step(self, actions: np.ndarray) -> Step:
        self._pixels, rewards, dones, cut, self._info = self._envs.step(actions)
        return Step(rewards, dones, cut, None)

    def play(self, levels: list[Level], rng: np.random.Generator) -> list[Played]:
        """Lane i plays the levels i, i + lanes, and so on. What it plays after those is ignored."""
        lanes = self._envs.num_envs
        played: list[Played] = []
        numbers, returns, lengths = np.arange(lanes), np.zeros(lanes), np.zeros(lanes, int)
        envs = ProcgenVectorEnv(levels=levels, num_envs=lanes, **self._options)
        with contextlib.closing(envs):
            pixels, _ = envs.reset(seed=0)
            while len(played) < len(levels):
                actions = sample(self.network(self.network.prepared(pixels)), rng)
                pixels, rewards, dones, _, info = envs.step(actions)
                returns, lengths = returns + rewards, lengths + 1
                for lane in np.flatnonzero(dones & (numbers < len(levels))).tolist():
                    number, success = numbers.item(lane), bool(info["final_info"]["success"][lane])
                    outcome = returns.item(lane), lengths.item(lane), success
                    played.append(Played(number, levels[number], *outcome))
                numbers, returns, lengths = (
                    numbers + lanes * dones,
                    returns * ~dones,
                    lengths * ~dones,
                )
        return sorted(played, key=lambda episode: episode.number)

    def close(self) -> None:
        self._envs.close()
