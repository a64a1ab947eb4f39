"""Two networks for Procgen that suit a CPU."""

import numpy as np
import torch
from torch import nn


def patches(images, side):
    """Each square patch as one vector: a dense layer on it is a convolution, but faster."""
    count, size, _, depth = images.shape
    tiles = images.reshape(count, size // side, side, size // side, side * depth).transpose(2, 3)
    return tiles.flatten(3)


class SmallCNN(nn.Module):
    """The `small` model of a config file."""

    @staticmethod
    def prepared(pixels):
        return patches(torch.from_numpy(pixels), 4).numpy()

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(48, 16)
        self.middle = nn.Sequential(
            *(nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1)),
            *(nn.ReLU(), nn.Conv2d(32, 32, 3, 2, 1)),
            *(nn.ReLU(), nn.Flatten(), nn.Linear(512, 256), nn.ReLU()),
        ).to(memory_format=torch.channels_last)
        self.heads = nn.Linear(256, 15 + 1)

    def forward(self, tiles):
        with torch.autocast("cpu", torch.bfloat16):  # nearly twice as fast
            features = self.middle(self.first(tiles.bfloat16().mul_(1 / 255)).permute(0, 3, 1, 2))
        return self.heads(features.float())


class TinyNetwork(nn.Module):
    """Sees every second pixel, which is enough for Procgen's monochrome assets."""

    _PLACES = torch.arange(64 * 64 * 3).view(1, 64, 64, 3)
    # Which of a frame's bytes it reads, in an order that lets each layer's input be a view.
    _READ = patches(patches(_PLACES[:, ::2, ::2], 4), 2).numpy().ravel()

    @classmethod
    def prepared(cls, pixels):
        return pixels.reshape(len(pixels), -1).take(cls._READ, axis=1)

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(48, 24), nn.Linear(4 * 24, 48)
        self.third, self.heads = nn.Linear(16 * 48, 128), nn.Linear(128, 15 + 1)
        for layer in self.children():
            nn.init.orthogonal_(layer.weight, 0.01 if layer is self.heads else 2**0.5)
            nn.init.zeros_(layer.bias)

    def forward(self, pixels):
        tiles, weight = pixels.view(-1, 48).float(), self.first.weight / 255
        features = nn.functional.linear(tiles, weight, self.first.bias).relu_()
        features = self.second(features.view(-1, 4 * 24)).relu_()
        return self.heads(self.third(features.view(-1, 16 * 48)).relu_())


MODELS = {"small": SmallCNN, "tiny": TinyNetwork}


class PixelNetwork:
    """One of `MODELS` with its optimiser, as the small PPO takes it."""

    def __init__(self, model: str, lr: float, grad_clip: float, seed: int) -> None:
        torch.set_num_threads(1)
        torch.manual_seed(seed)
        self.model, self.grad_clip = MODELS[model](), grad_clip
        self.prepared = self.model.prepared  # from frames to the model's input
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr, fused=True)

    def __call__(self, observations: np.ndarray, learning: bool = False) -> np.ndarray:
        with torch.set_grad_enabled(learning):
            self.output = self.model(torch.from_numpy(observations))
        return self.output.detach().numpy()

    def descend(self, slopes: np.ndarray) -> None:
        self.optimizer.zero_grad()
        self.output.backward(torch.from_numpy(slopes))
        nn.utils.clip_grad_norm_(self.model.parameters(), self.grad_clip)
        self.optimizer.step()
