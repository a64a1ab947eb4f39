"""Two convolutions that compute what torch's own do, from the same weights, but faster on a CPU."""

from __future__ import annotations

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.nn.functional import conv2d, pad


class Patches(nn.Conv2d):
    """A convolution whose windows do not overlap.

    Convolutions over three channels are slow. Each row of a window lies in one piece in memory, so
    it can count as a single pixel with more channels, and nothing has to be moved.
    """

    def __init__(self, channels: int, features: int, side: int) -> None:
        super().__init__(channels, features, side, side)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self._convolved(images, self.weight)

    def _convolved(self, images: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        side = self.stride[0]
        images = images[..., : images.shape[3] // side * side]
        return conv2d(_joined(images, side), _joined(weight, side), self.bias, stride=(side, 1))


class PixelPatches(Patches):
    """A first layer, for which a byte of 255 means the same as a float of 1."""

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        # There are far fewer weights to scale than pixels.
        brightness = images.float() if images.dtype == torch.uint8 else images.float() * 255
        return self._convolved(brightness, self.weight / 255)


def _joined(images: torch.Tensor, side: int) -> torch.Tensor:
    """Makes one pixel of every `side` that lie next to each other."""
    return images.permute(0, 2, 3, 1).unflatten(2, (-1, side)).flatten(3).permute(0, 3, 1, 2)


class Halving(nn.Conv2d):
    """A 3 by 3 convolution of stride 2. torch finds the gradient for its input slowly."""

    def __init__(self, channels: int, features: int) -> None:
        super().__init__(channels, features, 3, 2, 1)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if not (images.requires_grad and images.is_cpu) or torch.is_autocast_enabled("cpu"):
            return super().forward(images)
        return _HalvingGradients.apply(images, self.weight, self.bias)


class _HalvingGradients(torch.autograd.Function):
    @staticmethod
    def forward(
        context: BackwardCFunction, images: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor
    ) -> torch.Tensor:
        context.save_for_backward(images, weight)
        return conv2d(images, weight, bias, stride=2, padding=1)

    @staticmethod
    def backward(context: BackwardCFunction, slopes: torch.Tensor) -> tuple[torch.Tensor, ...]:
        images, weight = context.saved_tensors
        return (
            _input_slopes(slopes, weight)[..., : images.shape[2], : images.shape[3]],
            nn.grad.conv2d_weight(images, weight.shape, slopes, stride=2, padding=1),
            slopes.sum((0, 2, 3)),
        )


def _input_slopes(slopes: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """One plain convolution gives the even rows, and another the odd ones.

    Along each axis, input 2i feeds output i by tap 1. Input 2i + 1 feeds output i by tap 2, and
    output i + 1 by tap 0.
    """
    taps = weight.transpose(0, 1)
    columns = torch.cat([pad(taps[..., [1]], (0, 1)), taps[..., [2, 0]]])  # even ones, then odd
    padded = pad(slopes, (0, 1, 0, 1))
    even, odd = conv2d(padded, columns[:, :, [1]])[:, :, :-1], conv2d(padded, columns[:, :, [2, 0]])
    count, _, height, width = slopes.shape
    rows = torch.stack([even.permute(0, 2, 3, 1), odd.permute(0, 2, 3, 1)], 2)
    return rows.view(count, 2 * height, 2 * width, -1).permute(0, 3, 1, 2)
