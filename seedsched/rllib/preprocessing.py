"""Converts observations for RLlib's modules, and normalises observations and returns."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypedDict, TypeGuard

import gymnasium as gym
import numpy as np
import torch
from gymnasium import Space, spaces
from gymnasium.wrappers.utils import RunningMeanStd
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import FlattenObservations
from ray.rllib.connectors.env_to_module.observation_preprocessor import (
    SingleAgentObservationPreprocessor,
)
from ray.rllib.env import INPUT_ENV_SINGLE_SPACES
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils import force_list
from ray.rllib.utils.typing import StateDict

from seedsched.core import tickets
from seedsched.envs.engines.gym_engine import NUMERIC_SPACES
from seedsched.errors import ConfigError
from seedsched.pickling import pickled_as
from seedsched.rllib import ray_internals

CLIP = 10.0  # the bound on normalised observations and rewards
_EPSILON = 1e-8
_SMALLEST_PICTURE = 32  # pixels a side

KeyPath = tuple[str | int, ...]  # the keys that lead to one part of a nested observation


class _Moments(TypedDict):
    mean: np.ndarray
    var: np.ndarray
    count: float


def _saved(statistics: RunningMeanStd) -> _Moments:
    return {
        "mean": np.array(statistics.mean),
        "var": np.array(statistics.var),
        "count": statistics.count,
    }


def _loaded(saved: _Moments) -> RunningMeanStd:
    statistics = RunningMeanStd()
    statistics.mean = saved["mean"]
    statistics.var = saved["var"]
    statistics.count = saved["count"]
    return statistics


@pickled_as("seedsched.rllib")
class ObservationNormalizer(ConnectorV2):
    """An env-to-module connector that standardises observations by their running statistics.

    It stands in for RLlib's `MeanStdFilter`, whose merge across remote runners pulls the mean
    toward zero. Here each runner hands over the moments of its new observations alone.
    """

    def __init__(
        self,
        input_observation_space: gym.Space[Any] | None = None,
        input_action_space: gym.Space[Any] | None = None,
        **kwargs: object,
    ) -> None:
        super().__init__(input_observation_space, input_action_space, **kwargs)
        self.frozen = False
        self._all = RunningMeanStd()
        self._new = RunningMeanStd(epsilon=0)  # of the observations since the last merge

    def recompute_output_observation_space(
        self, input_observation_space: gym.Space[Any], input_action_space: gym.Space[Any]
    ) -> gym.spaces.Box:
        if not isinstance(input_observation_space, gym.spaces.Box):
            raise ConfigError(f"normalize_observations needs a Box, not {input_observation_space}")
        return gym.spaces.Box(-CLIP, CLIP, input_observation_space.shape, np.float32)

    def __call__(
        self, *, batch: dict[str, Any], episodes: list[SingleAgentEpisode], **kwargs: object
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

    def get_state(self, components: object = None, **kwargs: object) -> StateDict:
        return {"all": _saved(self._all), "new": _saved(self._new)}

    def set_state(self, state: StateDict) -> None:
        self._all = _loaded(state["all"])
        self._new = _loaded(state["new"])

    def merge_states(self, states: list[StateDict]) -> StateDict:
        for state in states:
            new = state["new"]
            if new["count"]:
                self._all.update_from_moments(new["mean"], new["var"], new["count"])
        self._new = RunningMeanStd(epsilon=0)
        return self.get_state()


def freeze(connector: ConnectorV2) -> None:
    """Stop every normaliser in a pipeline from learning, ours and RLlib's."""
    if isinstance(connector, ObservationNormalizer):
        connector.frozen = True
    ray_internals.freeze_filter(connector)
    for inner in getattr(connector, "connectors", ()):
        freeze(inner)


class ReturnNormalizer:
    """Divides rewards by the deviation of the discounted return so far, and clips them to ±10.

    That is what the Procgen papers call normalised returns. Only the learner's batch changes, so
    every reported return stays in the game's own units.
    """

    def __init__(self, gamma: float) -> None:
        self._gamma = gamma
        self._statistics = RunningMeanStd()
        self._running: dict[int, tuple[int, float]] = {}  # lane id -> ticket, discounted return

    def update(self, parts: list[tuple[int, np.ndarray]]) -> float:
        """Take (ticket, rewards) in the order played, and return the factor for the rewards."""
        returns = []
        for ticket, rewards in parts:
            lane_id = tickets.lane_id(ticket)
            last_ticket, discounted = self._running.get(lane_id, (-1, 0.0))
            if last_ticket != ticket:  # the lane has started a new episode
                discounted = 0.0
            for reward in rewards.tolist():
                discounted = discounted * self._gamma + reward
                returns.append(discounted)
            self._running[lane_id] = (ticket, discounted)
        self._statistics.update(np.array(returns))
        return float(1 / np.sqrt(self._statistics.var + _EPSILON))

    def state_dict(self) -> dict[str, Any]:
        return {"statistics": _saved(self._statistics), "running": dict(self._running)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._statistics = _loaded(state["statistics"])
        self._running = dict(state["running"])


def _leaves(space: Space[Any], path: KeyPath = ()) -> Iterator[tuple[KeyPath, Space[Any]]]:
    """Yield each space that is not a Dict or a Tuple, with the keys that lead to it."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        for key, part in parts:
            yield from _leaves(part, (*path, key))
    else:
        yield path, space


def non_numeric_parts(space: Space[Any]) -> list[str]:
    """Return the names of the parts, such as text, that are no fixed array of numbers."""
    return [
        ".".join(map(str, path))
        for path, leaf in _leaves(space)
        if not isinstance(leaf, NUMERIC_SPACES)
    ]


def _rllib_can_flatten(leaf: Space[Any]) -> bool:
    if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        return np.ndim(leaf.start) <= 1 and not np.any(leaf.start)
    return isinstance(leaf, spaces.Box)


def connectors_for(space: Space[Any], normalized: bool) -> list[ConnectorV2]:
    """Return the connectors that a space needs. With `normalized`, a normaliser follows them."""
    if isinstance(space, spaces.Box):
        # A normaliser turns integers into floats.
        is_float = normalized or space.dtype in (np.float32, np.float64)
        is_picture = len(space.shape) in (3, 4)
        is_float_vector = len(space.shape) == 1 and is_float
        return [] if is_picture or is_float_vector else [NumericObservations()]
    if all(_rllib_can_flatten(leaf) for _, leaf in _leaves(space)):
        return [FlattenObservations()]
    return [NumericObservations()]


@pickled_as("seedsched.rllib")
class NumericObservations(SingleAgentObservationPreprocessor):
    """Gives a grey picture a channel. Anything else becomes one float vector, without its text."""

    def recompute_output_observation_space(
        self, input_observation_space: Space[Any], input_action_space: Space[Any]
    ) -> spaces.Box:
        space = input_observation_space
        shape = space.shape if isinstance(space, spaces.Box) else ()
        self._picture = len(shape) == 2 and min(shape) >= _SMALLEST_PICTURE
        if isinstance(space, spaces.Box) and self._picture:
            return spaces.Box(
                space.low[..., None], space.high[..., None], dtype=space.low.dtype.type
            )
        self._parts = [
            (path, leaf) for path, leaf in _leaves(space) if isinstance(leaf, NUMERIC_SPACES)
        ]
        if not self._parts:
            raise ConfigError(
                f"the observations ({space!s:.200}) hold no array of numbers that a network could "
                "take; convert them to an array with a wrapper, in make_env"
            )
        size = sum(spaces.flatdim(leaf) for _, leaf in self._parts)
        return spaces.Box(-np.inf, np.inf, (size,), np.float32)

    def preprocess(self, observation: Any, episode: SingleAgentEpisode) -> np.ndarray:
        if self._picture:
            return np.asarray(observation)[..., None]
        pieces = []
        for path, leaf in self._parts:
            part = observation
            for key in path:
                part = part[key]
            pieces.append(np.asarray(spaces.flatten(leaf, part), np.float32))
        return np.concatenate(pieces)


@pickled_as("seedsched.rllib")
def preprocessing_connectors(
    own: Callable[..., ConnectorV2 | list[ConnectorV2]] | None,
    flatten: bool,
    normalize: bool,
    env: gym.vector.VectorEnv[Any, Any, Any] | None = None,
    spaces: Any = None,
    device: torch.device | None = None,
) -> list[ConnectorV2]:
    """Return our connectors, followed by those from `own`, the user's connector function.

    `with_curriculum` binds the first three arguments, and RLlib passes the rest.
    """
    space = env.single_observation_space if env else spaces[INPUT_ENV_SINGLE_SPACES][0]
    connectors = connectors_for(space, normalize) if flatten else []
    if normalize:
        connectors.append(ObservationNormalizer())
    if own is None:
        return connectors
    signature = inspect.signature(own)
    takes_only_env = len(signature.parameters) == 1 and "*" not in str(signature)  # the older form
    user_connectors = own(env) if takes_only_env else own(env, spaces, device)
    return connectors + force_list(user_connectors)


def is_our_preprocessing(function: object) -> TypeGuard[functools.partial[list[ConnectorV2]]]:
    """Return whether a config's connector function is the one that `with_curriculum` sets."""
    return isinstance(function, functools.partial) and function.func is preprocessing_connectors
