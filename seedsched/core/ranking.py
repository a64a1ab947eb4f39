"""Drawing levels by the rank of their score."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from sortedcontainers import SortedList

from seedsched.core.limits import MAX_LEVELS

_INDEX_BITS = (MAX_LEVELS - 1).bit_length()
_INDEX_MASK = (1 << _INDEX_BITS) - 1
_CHUNK = 1 << 16


def _keys(levels: np.ndarray, scores: np.ndarray) -> list[int]:
    """Integers that sort by falling score, then by level. Far smaller and faster than tuples."""
    bits = (0.0 - scores).view(np.int64)  # the subtraction also turns -0.0 into 0.0
    ordered = np.where(bits < 0, -(bits & np.iinfo(np.int64).max), bits)
    return [s << _INDEX_BITS | i for s, i in zip(ordered.tolist(), levels.tolist(), strict=True)]


class Ranked:
    """Rank r weighs `rank_weights(r)`, counted from 1. Tied levels share their ranks' weight.

    An update or a draw is O(log levels).
    """

    def __init__(
        self,
        scores: np.ndarray,
        members: np.ndarray,
        rank_weights: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        self.scores = np.where(members, scores, np.nan)
        self.rank_weights = rank_weights
        self.edges = np.zeros(len(scores) + 1)
        np.cumsum(rank_weights(np.arange(1.0, len(scores) + 1)), out=self.edges[1:])
        levels = self._best_first()
        keys: list[int] = []
        for start in range(0, len(levels), _CHUNK):
            chunk = levels[start : start + _CHUNK]
            keys += _keys(chunk, self.scores[chunk])
        self.order = SortedList(keys)

    def set(self, levels: np.ndarray, scores: np.ndarray) -> None:
        """Give distinct `levels` new scores, adding those that had none."""
        changed = self.scores[levels] != scores
        levels, scores = levels[changed], scores[changed]
        known = levels[~np.isnan(self.scores[levels])]
        for key in _keys(known, self.scores[known]):
            self.order.remove(key)
        self.order.update(_keys(levels, scores))
        self.scores[levels] = scores

    def at(self, places: np.ndarray) -> np.ndarray:
        """The levels at these places, from 0 for the best. Tied ones go by their index."""
        return np.array([self.order[place] & _INDEX_MASK for place in places.tolist()], np.int64)

    def draw(self, u: np.ndarray) -> np.ndarray:
        order, edges, size = self.order, self.edges, len(self.order)
        targets = u * edges[size]
        ranks = np.searchsorted(edges, targets, side="right") - 1
        distinct, inverse = np.unique(ranks, return_inverse=True)
        keys = [order[rank] for rank in distinct.tolist()]
        levels = np.array([key & _INDEX_MASK for key in keys], dtype=np.int64)[inverse]
        high = 0
        for rank, key in zip(distinct.tolist(), keys, strict=True):
            if rank < high or not self._tied(rank, key >> _INDEX_BITS):
                continue
            low, high = order.bisect_left(key & ~_INDEX_MASK), order.bisect_right(key | _INDEX_MASK)
            mine = (ranks >= low) & (ranks < high)
            within = (targets[mine] - edges[low]) / (edges[high] - edges[low])
            places = np.minimum(low + (within * (high - low)).astype(np.int64), high - 1)
            levels[mine] = self.at(places)
        return levels

    def _tied(self, rank: int, score: int) -> bool:
        order = self.order
        return (rank > 0 and order[rank - 1] >> _INDEX_BITS == score) or (
            rank + 1 < len(order) and order[rank + 1] >> _INDEX_BITS == score
        )

    def probabilities(self) -> np.ndarray:
        levels = self._best_first()
        weights = self.rank_weights(np.arange(1.0, len(levels) + 1))
        ordered = self.scores[levels]
        starts = np.flatnonzero(np.r_[True, ordered[1:] != ordered[:-1]])
        sizes = np.diff(np.r_[starts, len(levels)])
        result = np.zeros(len(self.scores))
        result[levels] = np.repeat(np.add.reduceat(weights, starts) / sizes, sizes)
        return result / weights.sum()

    def _best_first(self) -> np.ndarray:
        levels = np.flatnonzero(~np.isnan(self.scores))
        return levels[np.argsort(-self.scores[levels], kind="stable")]
