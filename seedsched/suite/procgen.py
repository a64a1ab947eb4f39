"""Procgen, as an environment for the PPO."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from seedsched.core.levels import Level
from seedsched.envs import ProcgenVectorEnv
from seedsched.errors import missing_extra
from seedsched.evaluation.results import Played
from seedsched.run.worker import Worker
from seedsched.suite.centred import Centred, Sight
from seedsched.suite.mlp import MLP
from seedsched.suite.ppo import AgentStep, Network, PPOSettings, sample

_AUTORESET: dict[str, Any] = {"autoreset_mode": "same_step", "terminate_on_time_limit": True}


class ProcgenAgent:
    def __init__(
        self,
        worker: Worker,
        make_envs: Callable[..., ProcgenVectorEnv | Centred],  # with ProcgenVectorEnv's keywords
        network: Network,
        prepared: Callable[[np.ndarray], np.ndarray] = np.asarray,  # for the network
    ) -> None:
        self.network, self._prepared = network, prepared
        self._make_envs = partial(make_envs, **_AUTORESET)
        self.envs = self._make_envs(worker=worker)
        self.reset()

    def reset(self) -> None:
        """Start the episodes; or, after the environments have loaded a state, go on with those."""
        self._seen: np.ndarray
        self._seen, self._info = self.envs.reset()

    def observe(self) -> np.ndarray:
        return self._prepared(self._seen)

    def drawn(self) -> np.ndarray:
        return np.column_stack([self._info[key] for key in ("ticket", "level_index", "replay")])

    def step(self, actions: np.ndarray) -> AgentStep:
        self._seen, rewards, dones, cut, self._info = self.envs.step(actions)
        return AgentStep(rewards, dones, cut, None)

    def play(self, levels: list[Level], rng: np.random.Generator) -> list[Played]:
        """Lane i plays the levels i, i + lanes, and so on. What it plays after those is ignored."""
        lanes = self.envs.num_envs
        played: list[Played] = []
        numbers, returns, lengths = np.arange(lanes), np.zeros(lanes), np.zeros(lanes, int)
        envs = self._make_envs(levels=levels, num_envs=lanes)
        with contextlib.closing(envs):
            seen, _ = envs.reset(seed=0)
            while len(played) < len(levels):
                actions = sample(self.network(self._prepared(seen)), rng)
                seen, rewards, dones, _, info = envs.step(actions)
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
        self.envs.close()


def pixel_agent(
    model: str, options: Mapping[str, Any], worker: Worker, ppo: PPOSettings, seed: int
) -> ProcgenAgent:
    try:  # the other tasks need no torch
        from seedsched.suite.pixel_networks import build_network
    except ImportError:
        raise missing_extra("torch, which this Procgen task needs,", "sb3") from None
    network = build_network(model, ppo, seed)
    return ProcgenAgent(worker, partial(ProcgenVectorEnv, **options), network, network.prepared)


def centred_agent(
    sight: Sight, options: Mapping[str, Any], worker: Worker, ppo: PPOSettings, seed: int
) -> ProcgenAgent:
    def make_envs(**arguments: Any) -> Centred:
        return Centred(ProcgenVectorEnv(**arguments, **options), sight)

    network = MLP([sight.features, 64, 64, len(sight.actions) + 1], ppo, seed)
    return ProcgenAgent(worker, make_envs, network)
