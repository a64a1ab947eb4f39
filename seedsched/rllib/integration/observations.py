"""Brings any observation into a form that RLlib's default modules take."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import FlattenObservations
from ray.rllib.connectors.env_to_module.observation_preprocessor import (
    SingleAgentObservationPreprocessor,
)
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from seedsched.errors import ConfigError

Place = tuple[str | int, ...]  # the keys that lead to one part of a nested observation
_NUMERIC = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_SMALLEST_PICTURE = 32  # pixels a side


def _leaves(space: Space[Any], place: Place = ()) -> Iterator[tuple[Place, Space[Any]]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        for key, part in parts:
            yield from _leaves(part, (*place, key))
    else:
        yield place, space


def left_out(space: Space[Any]) -> list[str]:
    """The parts that are no fixed array of numbers, such as text, and so reach no network."""
    return [
        ".".join(map(str, place))
        for place, leaf in _leaves(space)
        if not isinstance(leaf, _NUMERIC)
    ]


def splittable(space: Space[Any], batch: Any) -> Any:
    """A vector environment's observations, in a form that RLlib can split by lane.

    Gymnasium batches text and the like as a tuple, which RLlib would take for one more level of
    nesting, and so give each lane one letter of every string.
    """
    if isinstance(space, _NUMERIC):
        return batch
    if isinstance(space, spaces.Dict):
        return {key: splittable(part, batch[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(splittable, space, batch))
    return np.fromiter(batch, object, len(batch))


def _rllib_can_flatten(leaf: Space[Any]) -> bool:
    if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        return np.ndim(leaf.start) <= 1 and not np.any(leaf.start)
    return isinstance(leaf, spaces.Box)


def connectors_for(space: Space[Any], normalized: bool) -> list[ConnectorV2]:
    """`normalized` says that a later connector turns any Box into floats."""
    if isinstance(space, spaces.Box):
        floats = normalized or space.dtype in (np.float32, np.float64)
        usable = len(space.shape) in (3, 4) or (len(space.shape) == 1 and floats)
        return [] if usable else [NumericObservations()]
    if all(_rllib_can_flatten(leaf) for _, leaf in _leaves(space)):
        return [FlattenObservations()]
    return [NumericObservations()]


class NumericObservations(SingleAgentObservationPreprocessor):
    """Gives a grey picture a channel. Anything else becomes one vector of floats, less its text."""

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
        self._parts = [part for part in _leaves(space) if isinstance(part[1], _NUMERIC)]
        if not self._parts:
            raise ConfigError(
                f"the observations ({space!s:.200}) hold no array of numbers that a network could "
                "take; turn them into one with a wrapper, in make_env"
            )
        size = sum(spaces.flatdim(leaf) for _, leaf in self._parts)
        return spaces.Box(-np.inf, np.inf, (size,), np.float32)

    def preprocess(self, observation: Any, episode: SingleAgentEpisode) -> np.ndarray:
        if self._picture:
            return np.asarray(observation)[..., None]
        pieces = []
        for place, leaf in self._parts:
            part = observation
            for key in place:
                part = part[key]
            pieces.append(np.asarray(spaces.flatten(leaf, part), np.float32))
        return np.concatenate(pieces)
