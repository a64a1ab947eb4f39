"""Convolutional networks that take uint8 pixels, which keeps episodes a quarter of the size."""

from __future__ import annotations

import math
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

from seedsched.errors import ConfigError
from seedsched.migrations.pickles import pickled_as
from seedsched.rllib import ray_internals


def _scaled(pixels: torch.Tensor) -> torch.Tensor:
    return pixels.float().div_(255) if pixels.dtype == torch.uint8 else pixels.float()


def _orthogonal(network: nn.Module, gain: float) -> nn.Module:
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            nn.init.orthogonal_(layer.weight, gain)
            nn.init.zeros_(layer.bias)
    return network


def _relu() -> nn.ReLU:
    return nn.ReLU(inplace=True)


class _EverySecondPixel(nn.Module):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return _scaled(images[:, :, ::2, ::2])


class PixelNetwork(nn.Module):
    """From (batch, height, width, channels), or a stack of such frames, to `features` numbers."""

    features = 256

    def __init__(self, shape: tuple[int, ...] = (64, 64, 3)) -> None:
        super().__init__()
        *stack, height, width, channels = shape
        channels *= math.prod(stack)
        self.convolutions = nn.Sequential(*self._layers(channels, min(height, width)), _relu())
        with torch.no_grad():
            size = self.convolutions(torch.zeros(1, channels, height, width)).numel()
        self.dense = nn.Sequential(nn.Linear(size, self.features), nn.ReLU())

    def _layers(self, channels: int, side: int) -> list[nn.Module]:
        raise NotImplementedError

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        if pixels.ndim == 5:
            pixels = pixels.permute(0, 2, 3, 1, 4).flatten(3)
        if not isinstance(self.convolutions[0], _EverySecondPixel):  # that scales fewer pixels
            pixels = _scaled(pixels)
        return self.dense(self.convolutions(pixels.permute(0, 3, 1, 2)).flatten(1))


@pickled_as("seedsched.rllib")
class SmallCNN(PixelNetwork):
    """Three convolutions, cheap enough to train on a CPU."""

    def _layers(self, channels: int, side: int) -> list[nn.Module]:
        patch = 4 if side >= 32 else 1  # a grid world has no pixels to spare
        return [
            nn.Conv2d(channels, 16, patch, patch),
            _relu(),
            nn.Conv2d(16, 32, 3, 2, 1),
            _relu(),
            nn.Conv2d(32, 32, 3, 2, 1),
        ]


class TinyCNN(PixelNetwork):
    """Two layers on patches of every second pixel: enough for Procgen's monochrome assets."""

    features = 128

    def __init__(self, shape: tuple[int, ...] = (64, 64, 3)) -> None:
        super().__init__(shape)
        _orthogonal(self, math.sqrt(2))

    def _layers(self, channels: int, side: int) -> list[nn.Module]:
        if side < 32:
            raise ConfigError(
                f"the tiny model needs pictures of 32 pixels a side or more, not {side}; use small"
            )
        return [
            _EverySecondPixel(),
            nn.Conv2d(channels, 24, 4, 4),
            _relu(),
            nn.Conv2d(24, 48, 2, 2),
        ]


class _Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        convolutions = [nn.Conv2d(width, width, 3, padding=1) for _ in range(2)]
        super().__init__(nn.ReLU(), convolutions[0], _relu(), convolutions[1])

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return features + super().forward(features)


@pickled_as("seedsched.rllib")
class ImpalaCNN(PixelNetwork):
    """The residual network of Espeholt et al., 2018, at the widths of the Procgen papers."""

    def _layers(self, channels: int, side: int) -> list[nn.Module]:
        layers: list[nn.Module] = []
        for width in (16, 32, 32):
            layers += [nn.Conv2d(channels, width, 3, padding=1), nn.MaxPool2d(3, 2, 1)]
            layers += [_Residual(width), _Residual(width)]
            channels = width
        return layers


class PaperImpalaCNN(ImpalaCNN):
    """The IMPALA network, with the first weights of the Prioritized Level Replay paper."""

    def __init__(self, shape: tuple[int, ...] = (64, 64, 3)) -> None:
        super().__init__(shape)
        for layer in self.convolutions.modules():
            if isinstance(layer, nn.Conv2d) and layer.bias is not None:
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)
        _orthogonal(self.dense, math.sqrt(2))


class ImpoolaCNN(ImpalaCNN):
    """The IMPALA network, with global average pooling at its end (Trumpp et al., 2025)."""

    def _layers(self, channels: int, side: int) -> list[nn.Module]:
        return [*super()._layers(channels, side), nn.ReLU(), _GlobalMean()]


class _GlobalMean(nn.Module):
    """Averages each channel. torch's adaptive pooling is not deterministic on a GPU."""

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return features.mean((2, 3))


class _PixelEncoder(ray_internals.TorchEncoder):
    def __init__(self, config: _PixelEncoderConfig) -> None:
        super().__init__(config)
        self.net = config.own.build("torch") if config.own else config.network(config.input_dims)

    def encode(self, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        if self.config.own:
            return self.net({Columns.OBS: _scaled(inputs[Columns.OBS])})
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
        # SAC's stored runs on pictures of floats hold RLlib's own CNN.
        sac_on_floats = issubclass(cls, SACCatalog) and observation_space.dtype != np.uint8
        if len(shape) not in (3, 4) or model_config_dict["use_lstm"] or sac_on_floats:
            return stock(observation_space, model_config_dict, action_space)
        own = model_config_dict.get("conv_filters") and stock(observation_space, model_config_dict)
        config = _PixelEncoderConfig(network=cls.network, own=own)
        config.input_dims = shape
        return config


@pickled_as("seedsched.rllib")
class ImpalaCatalog(SmallCatalog):
    network = ImpalaCNN


class _OrthogonalHeads(SmallCatalog, Catalog):
    """The first policy is then close to a random one."""

    def build_pi_head(self, framework: str) -> nn.Module:
        return _orthogonal(super().build_pi_head(framework), 0.01)

    def build_vf_head(self, framework: str) -> nn.Module:
        return _orthogonal(super().build_vf_head(framework), 1.0)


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
