"""A small network and its optimiser in NumPy, which at this size is twice as fast as torch."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from seedsched.suite.ppo import Network, PPOSettings


class MLP(Network):
    """ReLU layers trained by Adam, with torch's first weights and defaults."""

    def __init__(self, sizes: list[int], ppo: PPOSettings, seed: int) -> None:
        self.ppo, self.steps = ppo, 0
        shapes = [(inputs + 1, outputs) for inputs, outputs in pairwise(sizes)]  # biases go last
        ends = np.cumsum([rows * columns for rows, columns in shapes])
        self.weights, self.gradient, self.mean, self.square = np.zeros((4, ends[-1]), np.float32)
        self.layers, self.layer_gradients = (
            [part.reshape(shape) for part, shape in zip(np.split(flat, ends), shapes, strict=False)]
            for flat in (self.weights, self.gradient)
        )
        rng = np.random.default_rng(seed)
        for layer in self.layers:
            layer[:] = rng.uniform(-1, 1, layer.shape) / np.sqrt(len(layer) - 1)

    def __call__(self, observations: np.ndarray, learning: bool = False) -> np.ndarray:
        self.inputs, values = [], observations
        for layer in self.layers:
            self.inputs.append(values)
            values = values @ layer[:-1]
            values += layer[-1]
            if layer is not self.layers[-1]:
                values *= values > 0
        return values

    def descend(self, gradient: np.ndarray) -> None:
        for place in reversed(range(len(self.layers))):
            inputs, own = self.inputs[place], self.layer_gradients[place]
            np.matmul(inputs.T, gradient, out=own[:-1])
            own[-1] = np.ones(len(gradient), np.float32) @ gradient
            if place:
                gradient = gradient @ self.layers[place][:-1].T
                gradient *= inputs > 0
        self.gradient *= min(1, self.ppo.grad_clip / (float(np.linalg.norm(self.gradient)) + 1e-6))
        self.steps += 1
        # The tiny terms keep dead units' moments from becoming denormal, which is very slow.
        self.mean += 0.1 * (self.gradient - self.mean) + 1e-20
        self.square += 0.001 * (np.square(self.gradient) - self.square) + 1e-30
        size = np.sqrt(self.square / (1 - 0.999**self.steps)) + self.ppo.adam_eps
        self.weights -= self.ppo.lr / (1 - 0.9**self.steps) * self.mean / size
