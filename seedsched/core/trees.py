"""Sum trees for drawing by weight in O(log n), a whole batch at a time."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

FAN_OUT = 16
BELOW_ONE = float(np.nextafter(1.0, 0.0))


class SumTree:
    """Each node is recomputed from its children, never adjusted by a difference.

    A tree rebuilt from its leaves therefore equals the one that was updated, bit for bit.
    """

    empty: float = 0

    def __init__(self, leaves: np.ndarray) -> None:
        self.size = len(leaves)
        self.layers: list[np.ndarray] = []  # leaves first; each row holds one node's children
        values = leaves
        while not self.layers or len(values) > 1:
            layer = np.full((-(-len(values) // FAN_OUT), FAN_OUT), self.empty, dtype=leaves.dtype)
            layer.reshape(-1)[: len(values)] = values
            self.layers.append(layer)
            values = self._combine(layer)
        self.total = values[0].item()

    @property
    def leaves(self) -> np.ndarray:
        return self.layers[0].reshape(-1)[: self.size]

    def set(self, indices: np.ndarray, values: np.ndarray | float) -> None:
        if not len(indices):
            return
        for layer in self.layers:
            layer.reshape(-1)[indices] = values
            indices = indices // FAN_OUT if len(layer) > len(indices) else np.arange(len(layer))
            values = totals = self._combine(layer[indices])
        self.total = totals[0].item()

    def find(self, u: np.ndarray) -> np.ndarray:
        """The leaves at the quantiles `u` of the weights."""
        return descend(u, len(self.layers), self.children)

    def children(self, depth: int, nodes: np.ndarray) -> np.ndarray:
        return self.layers[depth][nodes]

    def _combine(self, rows: np.ndarray) -> np.ndarray:
        return rows.sum(axis=1, dtype=rows.dtype)


class LogSumTree(SumTree):
    """Holds logarithms, for weights such as exp(score / 0.01) that would overflow."""

    empty = -np.inf

    def children(self, depth: int, nodes: np.ndarray) -> np.ndarray:
        rows = self.layers[depth][nodes]
        return np.exp(rows - rows.max(axis=1, keepdims=True))

    def _combine(self, rows: np.ndarray) -> np.ndarray:
        return np.logaddexp.reduce(rows, axis=1)


def descend(
    u: np.ndarray, depth: int, children: Callable[[int, np.ndarray], np.ndarray]
) -> np.ndarray:
    """Walk from the root to the leaves, given the weights of each node's children."""
    nodes = np.zeros(len(u), dtype=np.int64)
    row = np.arange(len(u))
    for layer in reversed(range(depth)):
        weights = children(layer, nodes)
        ends = weights.cumsum(axis=1, dtype=np.float64)
        target = u * ends[:, -1]
        child = (ends > target[:, None]).argmax(axis=1)
        weight = weights[row, child]
        u = ((target - ends[row, child]) / weight + 1).clip(0, BELOW_ONE)
        nodes = nodes * FAN_OUT + child
    return nodes
