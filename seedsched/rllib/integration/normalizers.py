"""Running normalisation of observations and of returns."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from seedsched.core import tickets
from seedsched.errors import ConfigError
from seedsched.rllib import internals

CLIP = 10.0
_EPSILON = 1e-8


def _saved(statistics: RunningMeanStd) -> dict[str, Any]:
    return {
        "mean": np.array(statistics.mean),
        "var": np.array(statistics.var),
        "count": statistics.count,
    }


def _loaded(saved: dict[str, Any]) -> RunningMeanStd:
    statistics = RunningMeanStd()
    vars(statistics).update(saved)
    return statistics


class ObservationNormalizer(ConnectorV2):
    """An env-to-module connector that standardises observations by their running statistics.

    It stands in for RLlib's `MeanStdFilter`, whose merge across remote runners pulls the mean
    toward zero. Here each runner hands over the moments of its new observations alone.
    """

    def __init__(
        self,
        input_observation_space: gym.Space[Any] | None = None,
        input_action_space: gym.Space[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(input_observation_space, input_action_space, **kwargs)
        self.frozen = False
        self._all, self._new = RunningMeanStd(), RunningMeanStd(epsilon=0)

    def recompute_output_observation_space(
        self, input_observation_space: gym.Space[Any], input_action_space: gym.Space[Any]
    ) -> gym.spaces.Box:
        if not isinstance(input_observation_space, gym.spaces.Box):
            raise ConfigError(f"normalize_observations needs a Box, not {input_observation_space}")
        return gym.spaces.Box(-CLIP, CLIP, input_observation_space.shape, np.float32)

    def __call__(
        self, *, batch: dict[str, Any], episodes: list[SingleAgentEpisode], **kwargs: Any
    ) -> dict[str, Any]:
        observations = np.array([episode.get_observations(-1) for episode in episodes], np.float64)
        if not self.frozen:
            moments = (observations.mean(axis=0), observations.var(axis=0), len(observations))
            self._all.update_from_moments(*moments)
            self._new.update_from_moments(*moments)
        scaled = (observations - self._all.mean) / np.sqrt(self._all.var + _EPSILON)
        for episode, row in zip(episodes, scaled.clip(-CLIP, CLIP).astype(np.float32), strict=True):
            episode.set_observations(at_indices=-1, new_data=row)
            episode.observation_space = self.observation_space
        return batch

    def get_state(self, components: Any = None, **kwargs: Any) -> dict[str, Any]:
        return {"all": _saved(self._all), "new": _saved(self._new)}

    def set_state(self, state: dict[str, Any]) -> None:
        self._all, self._new = _loaded(state["all"]), _loaded(state["new"])

    def merge_states(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        for new in (state["new"] for state in states):
            if new["count"]:
                self._all.update_from_moments(new["mean"], new["var"], new["count"])
        self._new = RunningMeanStd(epsilon=0)
        return self.get_state()


def freeze(connector: ConnectorV2) -> None:
    """Stop every normaliser in a pipeline from learning, ours and RLlib's."""
    if isinstance(connector, ObservationNormalizer):
        connector.frozen = True
    internals.freeze_filter(connector)
    for inner in getattr(connector, "connectors", ()):
        freeze(inner)


class ReturnNormalizer:
    """Divides rewards by the deviation of the discounted return so far, and clips them to ±10.

    That is what the Procgen papers call normalised returns. It works on the learner's batch, so
    every reported return stays in the game's own units.
    """

    def __init__(self, gamma: float) -> None:
        self._gamma = gamma
        self._statistics = RunningMeanStd()
        self._running: dict[int, tuple[int, float]] = {}  # slot -> ticket, discounted return

    def update(self, stretches: list[tuple[int, np.ndarray]]) -> float:
        """Take (ticket, rewards) in the order played, and return the factor for the rewards."""
        returns = []
        for ticket, rewards in stretches:
            last, value = self._running.get(tickets.slot(ticket), (-1, 0.0))
            value = value if last == ticket else 0.0
            for reward in rewards.tolist():
                value = value * self._gamma + reward
                returns.append(value)
            self._running[tickets.slot(ticket)] = (ticket, value)
        self._statistics.update(np.array(returns))
        return float(1 / np.sqrt(self._statistics.var + _EPSILON))

    def state_dict(self) -> dict[str, Any]:
        return {"statistics": _saved(self._statistics), "running": dict(self._running)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._statistics, self._running = _loaded(state["statistics"]), dict(state["running"])
