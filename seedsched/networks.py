"""Convolutional networks that take uint8 pixels, which keeps episodes a quarter of the size."""

from __future__ import annotations

import math
from typing import Protocol

import torch
from torch import nn

from seedsched.errors import ConfigError
from seedsched.pickling import pickled_as

# On a CPU, this many bytes of pixels are turned into floats at a time. A whole minibatch of floats
# would not fit the cache, and the system would clear new memory for it at every step.
_SLICE_BYTES = 64 * (64 * 64 * 3)  # 64 Procgen frames


def scaled(pixels: torch.Tensor) -> torch.Tensor:
    """Return the pixels as floats. Only uint8 pixels are divided by 255."""
    return pixels.float().div_(255) if pixels.dtype == torch.uint8 else pixels.float()


def orthogonal(network: nn.Module, gain: float) -> nn.Module:
    """Give the network's layers orthogonal weights and zero biases, in place."""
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
            convolved_size = self.convolutions(torch.zeros(1, channels, height, width)).numel()
        self.dense = nn.Sequential(nn.Linear(convolved_size, self.features), nn.ReLU())

    def _layers(self, channels: int, side: int) -> list[nn.Module]:
        """Return the convolutional layers, for pictures whose shorter side has `side` pixels."""
        raise NotImplementedError

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        if pixels.ndim == 5:  # stacked frames become more channels
            pixels = pixels.permute(0, 2, 3, 1, 4).flatten(3)
        return self.dense(self._convolved(pixels))

    def _convolved(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.convolutions(scaled(pixels).permute(0, 3, 1, 2)).flatten(1)


class _ConvolutionContext(Protocol):
    """What autograd carries from `_ConvolvePixels.forward` to `backward`."""

    stride: tuple[int, int]
    saved_tensors: tuple[torch.Tensor, ...]

    def save_for_backward(self, *tensors: torch.Tensor) -> None: ...


class _ConvolvePixels(torch.autograd.Function):
    """A convolution that keeps its uint8 pixels for the backward pass, and not their floats."""

    @staticmethod
    def forward(
        ctx: _ConvolutionContext,
        pixels: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor,
        stride: tuple[int, int],
    ) -> torch.Tensor:
        ctx.save_for_backward(pixels, weight)
        ctx.stride = stride
        return torch.conv2d(pixels.float().permute(0, 3, 1, 2), weight, bias, stride)

    @staticmethod
    def backward(
        ctx: _ConvolutionContext, gradient: torch.Tensor
    ) -> tuple[torch.Tensor | None, ...]:
        pixels, weight = ctx.saved_tensors
        gradients = torch.ops.aten.convolution_backward(
            gradient,
            pixels.float().permute(0, 3, 1, 2),
            weight,
            bias_sizes=[len(weight)],
            stride=ctx.stride,
            padding=[0, 0],
            dilation=[1, 1],
            transposed=False,
            output_padding=[0, 0],
            groups=1,
            output_mask=[False, True, True],  # of the pixels, the weight and the bias
        )
        return (*gradients, None)  # the stride has no gradient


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

    def _convolved(self, pixels: torch.Tensor) -> torch.Tensor:
        is_large = pixels.dtype == torch.uint8 and pixels.nbytes > _SLICE_BYTES
        # Mixed precision would give `_ConvolvePixels` a gradient of another type than its weight.
        if not is_large or not pixels.is_cpu or torch.is_autocast_enabled("cpu"):
            return super()._convolved(pixels)
        first = self.convolutions[0]
        later_layers = self.convolutions[1:]
        weight = first.weight / 255  # in place of dividing every pixel
        outputs = []
        for pixel_slice in pixels.chunk(math.ceil(pixels.nbytes / _SLICE_BYTES)):
            convolved = _ConvolvePixels.apply(pixel_slice, weight, first.bias, first.stride)
            outputs.append(later_layers(convolved).flatten(1))
        return torch.cat(outputs)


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

    def _convolved(self, pixels: torch.Tensor) -> torch.Tensor:
        # The first layer scales the pixels that it keeps.
        return self.convolutions(pixels.permute(0, 3, 1, 2)).flatten(1)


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
    """The IMPALA network, initialised as in the Prioritized Level Replay paper."""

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
