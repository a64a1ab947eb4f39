"""RLlib's catalogs for our networks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
import torch
from ray.rllib.algorithms.sac.sac_catalog import SACCatalog
from ray.rllib.core.columns import Columns
from ray.rllib.core.models.base import ENCODER_OUT
from ray.rllib.core.models.catalog import Catalog
from ray.rllib.core.models.configs import ModelConfig
from torch import nn

from seedsched.networks import (
    ImpalaCNN,
    ImpoolaCNN,
    PaperImpalaCNN,
    PixelNetwork,
    SmallCNN,
    TinyCNN,
    orthogonal,
    scaled,
)
from seedsched.pickling import pickled_as
from seedsched.rllib import ray_internals


class _PixelEncoder(ray_internals.TorchEncoder):
    def __init__(self, config: _PixelEncoderConfig) -> None:
        super().__init__(config)
        if config.own:
            self.net = config.own.build("torch")
        else:
            self.net = config.network(config.input_dims)

    def encode(self, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        if self.config.own:
            return self.net({Columns.OBS: scaled(inputs[Columns.OBS])})
        return {ENCODER_OUT: self.net(inputs[Columns.OBS])}


@dataclass
class _PixelEncoderConfig(ModelConfig):
    network: type[PixelNetwork] = SmallCNN
    own: ModelConfig | None = None  # RLlib's encoder for the user's `conv_filters`

    @property
    def output_dims(self) -> tuple[int, ...]:
        return self.own.output_dims if self.own else (self.network.features,)

    def build(self, framework: str) -> _PixelEncoder:
        return _PixelEncoder(self)


@pickled_as("seedsched.rllib")
class SmallCatalog(ray_internals.EncoderChoice):
    """Gives an algorithm's catalog our CNN, and keeps its heads, LSTM and targets."""

    network: ClassVar[type[PixelNetwork]] = SmallCNN

    @classmethod
    def encoder_config(
        cls,
        stock: Callable[..., ModelConfig],
        observation_space: gym.Space[Any],
        model_config_dict: dict[str, Any],
        action_space: gym.Space[Any] | None,
    ) -> ModelConfig:
        shape = observation_space.shape or ()
        # Existing SAC checkpoints for float pictures hold RLlib's own CNN, and must still load.
        sac_on_floats = issubclass(cls, SACCatalog) and observation_space.dtype != np.uint8
        is_picture = len(shape) in (3, 4)  # one frame, or a stack of frames
        if not is_picture or model_config_dict["use_lstm"] or sac_on_floats:
            return stock(observation_space, model_config_dict, action_space)
        config = _PixelEncoderConfig(network=cls.network)
        if model_config_dict.get("conv_filters"):
            config.own = stock(observation_space, model_config_dict)
        config.input_dims = shape
        return config


@pickled_as("seedsched.rllib")
class ImpalaCatalog(SmallCatalog):
    network = ImpalaCNN


class _OrthogonalHeads(SmallCatalog, Catalog):
    """Initialises the heads orthogonally, so that the initial policy is close to uniform."""

    def build_pi_head(self, framework: str) -> nn.Module:
        return orthogonal(super().build_pi_head(framework), 0.01)

    def build_vf_head(self, framework: str) -> nn.Module:
        return orthogonal(super().build_vf_head(framework), 1.0)


@pickled_as("seedsched.rllib")
class PaperImpalaCatalog(_OrthogonalHeads):
    network = PaperImpalaCNN


@pickled_as("seedsched.rllib")
class ImpoolaCatalog(SmallCatalog):
    network = ImpoolaCNN


@pickled_as("seedsched.rllib")
class TinyCatalog(_OrthogonalHeads):
    network = TinyCNN


CATALOGS = {
    "small": SmallCatalog,
    "impala": ImpalaCatalog,
    "impala_paper": PaperImpalaCatalog,
    "impoola": ImpoolaCatalog,
    "tiny": TinyCatalog,
}
