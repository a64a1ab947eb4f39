"""Convolutional networks that take uint8 pixels, which keeps episodes a quarter of the size."""

from __future__ import annotations

import math

import torch
from torch import nn

from seedsched.errors import ConfigError
from seedsched.pickling import pickled_as


def scaled(pixels: torch.Tensor) -> torch.Tensor:
    return pixels.float().div_(255) if pixels.dtype == torch.uint8 else pixels.float()


def orthogonal(network: nn.Module, gain: float) -> nn.Module:
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            nn.init.orthogonal_(layer.weight, gain)
            nn.init.zeros_(layer.bias)
    return network


def _relu() -> nn.ReLU:
    return nn.ReLU(inplace=True)


class _EverySecondPixel(nn.Module):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return scaled(images[:, :, ::2, ::2])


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
            pixels = scaled(pixels)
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
        orthogonal(self, math.sqrt(2))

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
        orthogonal(self.dense, math.sqrt(2))


class ImpoolaCNN(ImpalaCNN):
    """The IMPALA network, with global average pooling at its end (Trumpp et al., 2025)."""

    def _layers(self, channels: int, side: int) -> list[nn.Module]:
        return [*super()._layers(channels, side), nn.ReLU(), _GlobalMean()]


class _GlobalMean(nn.Module):
    """Averages each channel. torch's adaptive pooling is not deterministic on a GPU."""

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return features.mean((2, 3))
