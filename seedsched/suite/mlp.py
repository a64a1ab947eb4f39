"""A small network and its optimiser in NumPy, which at this size is twice as fast as torch."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from seedsched.suite.ppo import Network, PPOSettings


def _as_layers(flat: np.ndarray, shapes: list[tuple[int, int]]) -> list[np.ndarray]:
    """Return views of consecutive parts of `flat`, with these shapes."""
    layers = []
    start = 0
    for rows, columns in shapes:
        end = start + rows * columns
        layers.append(flat[start:end].reshape(rows, columns))
        start = end
    return layers


class MLP(Network):
    """ReLU layers trained by Adam, with torch's initialisation and defaults.

    A layer is one matrix, whose last row has the biases. All layers are views of the flat array
    `weights`, so that Adam updates them together.
    """

    def __init__(self, sizes: list[int], ppo: PPOSettings, seed: int) -> None:
        self.ppo = ppo
        shapes = [(inputs + 1, outputs) for inputs, outputs in pairwise(sizes)]
        weight_count = sum(rows * columns for rows, columns in shapes)
        arrays = np.zeros((4, weight_count), np.float32)
        self.weights, self.gradient, self.first_moment, self.second_moment = arrays
        self.adam_steps = 0
        self.layers = _as_layers(self.weights, shapes)
        self.layer_gradients = _as_layers(self.gradient, shapes)
        rng = np.random.default_rng(seed)
        for layer in self.layers:
            inputs = len(layer) - 1
            layer[:] = rng.uniform(-1, 1, layer.shape) / np.sqrt(inputs)

    def __call__(self, observations: np.ndarray, learning: bool = False) -> np.ndarray:
        self.layer_inputs = []
        activations = observations
        for layer in self.layers:
            self.layer_inputs.append(activations)
            activations = activations @ layer[:-1]
            activations += layer[-1]
            if layer is not self.layers[-1]:
                activations *= activations > 0  # ReLU, in place
        return activations

    def descend(self, gradient: np.ndarray) -> None:
        # Backpropagate.
        for depth in reversed(range(len(self.layers))):
            inputs = self.layer_inputs[depth]
            layer_gradient = self.layer_gradients[depth]
            np.matmul(inputs.T, gradient, out=layer_gradient[:-1])
            layer_gradient[-1] = np.ones(len(gradient), np.float32) @ gradient  # sums the samples
            if depth > 0:
                gradient = gradient @ self.layers[depth][:-1].T
                gradient *= inputs > 0  # through the ReLU

        norm = float(np.linalg.norm(self.gradient))
        self.gradient *= min(1, self.ppo.grad_clip / (norm + 1e-6))

        # Adam, with betas of 0.9 and 0.999. The tiny terms keep the moments of dead units from
        # becoming denormal, which is very slow.
        self.adam_steps += 1
        self.first_moment += 0.1 * (self.gradient - self.first_moment) + 1e-20
        self.second_moment += 0.001 * (np.square(self.gradient) - self.second_moment) + 1e-30
        denominator = np.sqrt(self.second_moment / (1 - 0.999**self.adam_steps)) + self.ppo.adam_eps
        step_size = self.ppo.lr / (1 - 0.9**self.adam_steps)
        self.weights -= step_size * self.first_moment / denominator
