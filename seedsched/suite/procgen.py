"""The PPO's agents for Procgen."""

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
from seedsched.suite.ppo import AgentStep, Network, PPOSettings, sample_actions


class ProcgenAgent:
    """A network that plays a worker's Procgen levels.

    `make_envs` takes the keywords of `ProcgenVectorEnv`. `prepared` turns the environments'
    observations into the network's inputs.
    """

    def __init__(
        self,
        worker: Worker,
        make_envs: Callable[..., ProcgenVectorEnv | Centred],
        network: Network,
        prepared: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ) -> None:
        self.network = network
        self._prepared = prepared
        self._make_envs = partial(
            make_envs, autoreset_mode="same_step", terminate_on_time_limit=True
        )
        self.envs = self._make_envs(worker=worker)
        self.reset()

    def reset(self) -> None:
        """Start new episodes. If the environments have just loaded a state, resume its episodes."""
        self._observations: np.ndarray
        self._observations, self._info = self.envs.reset()

    def observe(self) -> np.ndarray:
        return self._prepared(self._observations)

    def assignments(self) -> np.ndarray:
        return np.column_stack([self._info[key] for key in ("ticket", "level_index", "replay")])

    def step(self, actions: np.ndarray) -> AgentStep:
        self._observations, rewards, dones, truncated, self._info = self.envs.step(actions)
        return AgentStep(rewards, dones, truncated, final_observations=None)

    def play(self, levels: list[Level], rng: np.random.Generator) -> list[Played]:
        """Lane i plays the levels i, i + lanes, and so on. Its later episodes are ignored."""
        lanes = self.envs.num_envs
        played: list[Played] = []
        positions = np.arange(lanes)  # in `levels`, of the level that each lane is playing
        returns = np.zeros(lanes)
        lengths = np.zeros(lanes, int)
        envs = self._make_envs(levels=levels, num_envs=lanes)
        with contextlib.closing(envs):
            observations, _ = envs.reset(seed=0)
            while len(played) < len(levels):
                actions = sample_actions(self.network(self._prepared(observations)), rng)
                observations, rewards, dones, _, info = envs.step(actions)
                returns += rewards
                lengths += 1
                for lane in np.flatnonzero(dones & (positions < len(levels))).tolist():
                    position = positions.item(lane)
                    success = bool(info["final_info"]["success"][lane])
                    outcome = returns.item(lane), lengths.item(lane), success
                    played.append(Played(position, levels[position], *outcome))
                positions[dones] += lanes
                returns[dones] = 0
                lengths[dones] = 0
        return sorted(played, key=lambda episode: episode.number)

    def close(self) -> None:
        self.envs.close()


def pixel_agent(
    model: str, options: Mapping[str, Any], worker: Worker, ppo: PPOSettings, seed: int
) -> ProcgenAgent:
    """Return an agent that sees whole frames. `options` are keywords of `ProcgenVectorEnv`."""
    try:  # the other tasks need no torch
        from seedsched.suite.pixel_networks import build_network
    except ImportError:
        raise missing_extra("torch, which this Procgen task needs,", "sb3") from None
    network = build_network(model, ppo, seed)
    return ProcgenAgent(worker, partial(ProcgenVectorEnv, **options), network, network.prepared)


def centred_agent(
    sight: Sight, options: Mapping[str, Any], worker: Worker, ppo: PPOSettings, seed: int
) -> ProcgenAgent:
    """Return an agent with the centred view. `options` are keywords of `ProcgenVectorEnv`."""

    def make_envs(**arguments: Any) -> Centred:
        return Centred(ProcgenVectorEnv(**arguments, **options), sight)

    outputs = len(sight.actions) + 1  # the logits, and the value
    network = MLP([sight.observation_size, 64, 64, outputs], ppo, seed)
    return ProcgenAgent(worker, make_envs, network)
