"""Probability distributions over a run's levels, and the trees that make drawing fast."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import numpy.typing as npt
from sortedcontainers import SortedList

from seedsched.core.hashing import derive_seed
from seedsched.core.levels import LevelSet
from seedsched.core.limits import MAX_LEVELS
from seedsched.errors import ConfigError

FAN_OUT = 16
BELOW_ONE = float(np.nextafter(1.0, 0.0))

_REDRAWS = 8
_MANY_DRAWS = 256

_INDEX_BITS = (MAX_LEVELS - 1).bit_length()
_INDEX_MASK = (1 << _INDEX_BITS) - 1
_CHUNK = 1 << 16


class SumTree:
    """A tree of sums, each recomputed from its children and never adjusted by a difference.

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
        """Return the leaves at the quantiles `u` of the weights."""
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
    choose = _choose_by_bisection if len(u) >= _MANY_DRAWS else _choose_by_scan
    for layer in reversed(range(depth)):
        child, past_end, weight = choose(u, nodes, functools.partial(children, layer))
        u = np.minimum(np.maximum(past_end / weight + 1, 0), BELOW_ONE)
        nodes = nodes * FAN_OUT + child
    return nodes


def _choose_by_scan(
    u: np.ndarray, nodes: np.ndarray, children: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each node's child at its quantile, the quantile less its end, and its weight."""
    weights, row = children(nodes), np.arange(len(u))
    ends = weights.cumsum(axis=1, dtype=np.float64)
    target = u * ends[:, -1]
    child = (ends > target[:, None]).argmax(axis=1)
    return child, target - ends[row, child], weights[row, child]


def _choose_by_bisection(
    u: np.ndarray, nodes: np.ndarray, children: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the same bits as `_choose_by_scan`, but sum each node's children only once."""
    if nodes.max() >= len(nodes):  # few of them share a node
        return _choose_by_scan(u, nodes, children)
    visited = np.bincount(nodes) > 0
    weights = children(visited.nonzero()[0])
    ends = weights.cumsum(axis=1, dtype=np.float64).reshape(-1)
    first = (FAN_OUT * (visited.cumsum() - 1))[nodes]
    target, place, step = u * ends[FAN_OUT - 1 :][first], first.copy(), FAN_OUT
    while step := step // 2:
        place += step * (ends[step - 1 :][place] <= target)
    place = np.where(ends[place] > target, place, first)
    return place - first, target - ends[place], weights.reshape(-1)[place]


class Distribution(Protocol):
    def draw(self, u: np.ndarray) -> np.ndarray:
        """Return the level at each quantile in [0, 1).

        Evenly spread quantiles give an even sample.
        """

    def probabilities(self) -> np.ndarray:
        """Return one probability for each level. O(levels), so no draw calls it."""


def permutation(size: int, seed: int) -> np.ndarray:
    # RandomState's stream is frozen across NumPy versions; Generator's is not.
    return (
        np.random.RandomState(derive_seed(seed, "order") % 2**32).permutation(size).astype(np.int32)
    )


def checked_weights(given: npt.ArrayLike, levels: LevelSet, source: str) -> np.ndarray:
    """Return `given` as floats. If they cannot be drawn from, raise, and blame `source`."""
    rule = f"{source} must give {len(levels)} finite, non-negative numbers"
    try:
        weights = np.asarray(given, dtype=np.float64)
    except (TypeError, ValueError):
        raise ConfigError(f"{rule}, but gave {given!r:.60}") from None
    if weights.shape != (len(levels),):
        raise ConfigError(f"{rule}, but gave an array of shape {weights.shape}")
    valid = np.isfinite(weights) & (weights >= 0)
    if not valid.all():
        first = int(valid.argmin())
        raise ConfigError(f"{rule}, but gave {weights[first]} for {levels[first]}")
    return weights


class Uniform:
    def __init__(self, size: int) -> None:
        self.size = size

    def draw(self, u: np.ndarray) -> np.ndarray:
        return (u * self.size).astype(np.int64)

    def probabilities(self) -> np.ndarray:
        return np.full(self.size, 1 / self.size)


class Weighted:
    """Any non-negative weights: O(levels) to build, O(log levels) a draw."""

    def __init__(self, weights: np.ndarray) -> None:
        self.weights = weights / weights.max()
        self.ends = np.cumsum(self.weights)

    def draw(self, u: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.ends, u * self.ends[-1], side="right")

    def probabilities(self) -> np.ndarray:
        return self.weights / self.ends[-1]


class Mixture:
    """Several distributions, each of which takes one interval of the quantiles, in order."""

    def __init__(self, parts: Sequence[tuple[float, Distribution]]) -> None:
        self.parts = [(share, part) for share, part in parts if share > 0]

    def draw(self, u: np.ndarray) -> np.ndarray:
        if len(self.parts) == 1:
            return self.parts[0][1].draw(u)
        levels = np.empty(len(u), dtype=np.int64)
        start = 0.0
        for number, (share, part) in enumerate(self.parts, 1):
            end = 1.0 if number == len(self.parts) else start + share
            mine = (u >= start) & (u < end)
            if mine.any():
                levels[mine] = part.draw(np.minimum((u[mine] - start) / (end - start), BELOW_ONE))
            start = end
        return levels

    def probabilities(self) -> np.ndarray:
        return np.sum([share * part.probabilities() for share, part in self.parts], axis=0)


class Listed:
    """Uniform over a few given levels, out of `size`."""

    def __init__(self, levels: np.ndarray, size: int) -> None:
        self.levels, self.size = levels, size

    def draw(self, u: np.ndarray) -> np.ndarray:
        return self.levels[(u * len(self.levels)).astype(np.int64)]

    def probabilities(self) -> np.ndarray:
        return np.bincount(self.levels, minlength=self.size) / len(self.levels)


class Excluding:
    """Another distribution, with some of its levels left out."""

    def __init__(self, inner: Distribution, excluded: np.ndarray) -> None:
        self.inner, self.excluded = inner, excluded

    def draw(self, u: np.ndarray) -> np.ndarray:
        """Draw again where an excluded level comes up. Only bad luck costs O(levels)."""
        levels, left = np.empty(len(u), np.int64), np.arange(len(u))
        for _ in range(_REDRAWS):
            levels[left] = self.inner.draw(u)
            missed = np.isin(levels[left], self.excluded)
            if not missed.any():
                return levels
            left, u = left[missed], _scrambled(u[missed])
        levels[left] = self._exact.draw(u)
        return levels

    @functools.cached_property
    def _exact(self) -> Weighted:
        weights = self.inner.probabilities().copy()
        weights[self.excluded] = 0
        if not weights.any():
            weights[:] = 1
            weights[self.excluded] = 0
        return Weighted(weights)

    def probabilities(self) -> np.ndarray:
        return self._exact.probabilities()


def _scrambled(u: np.ndarray) -> np.ndarray:
    """Return new quantiles that depend only on the old ones, yet are unrelated to them."""
    return np.array([derive_seed(quantile.hex()) >> 11 for quantile in u.tolist()]) * 2.0**-53


class Thinned:
    """Another distribution, whose draws are each kept with a chance, or else made again.

    The chances are computed only for the levels that come up. They must not be small on average.
    """

    def __init__(self, inner: Distribution, chances: Callable[[np.ndarray], np.ndarray]) -> None:
        self.inner, self.chances = inner, chances

    def draw(self, u: np.ndarray) -> np.ndarray:
        levels, left = np.empty(len(u), np.int64), np.arange(len(u))
        while len(left):
            levels[left], coins = self.inner.draw(u), _scrambled(u)
            dropped = coins >= self.chances(levels[left])
            left, u = left[dropped], _scrambled(coins[dropped])
        return levels

    def probabilities(self) -> np.ndarray:
        shares = self.inner.probabilities()
        weights = shares * self.chances(np.arange(len(shares)))
        return weights / weights.sum()


class Unseen:
    """Uniform over the levels on which no episode has ended, laid out in a seeded permutation."""

    def __init__(self, seen: np.ndarray, seed: int) -> None:
        self.order = permutation(len(seen), seed)
        self.place = np.empty_like(self.order)
        self.place[self.order] = np.arange(len(seen), dtype=np.int32)
        self.tree = SumTree((~seen[self.order]).astype(np.int32))

    def __len__(self) -> int:
        return self.tree.total

    def remove(self, levels: np.ndarray) -> None:
        self.tree.set(self.place[levels], 0)

    def draw(self, u: np.ndarray) -> np.ndarray:
        return self.order[self.tree.find(u)].astype(np.int64)

    def probabilities(self) -> np.ndarray:
        return self.tree.leaves[self.place] / len(self)


class Proportional:
    """In proportion to weights that change through `tree`: O(log levels) an update or a draw."""

    def __init__(self, weights: np.ndarray) -> None:
        self.tree = SumTree(weights)

    def draw(self, u: np.ndarray) -> np.ndarray:
        return self.tree.find(u)

    def probabilities(self) -> np.ndarray:
        return self.tree.leaves / self.tree.total


class Staleness:
    """In proportion to the episodes since a seen level was last played. Integers, so exact."""

    def __init__(self, last_played: np.ndarray) -> None:
        self.last = SumTree(last_played)
        self.seen = Proportional((last_played > 0).astype(np.int32))
        self.clock = int(last_played.max())

    @property
    def total(self) -> int:
        return self.seen.tree.total * self.clock - self.last.total

    def update(self, levels: np.ndarray, last_played: np.ndarray, first_time: np.ndarray) -> None:
        self.last.set(levels, last_played)
        self.seen.tree.set(first_time, 1)
        self.clock = int(last_played.max(initial=self.clock))

    def draw(self, u: np.ndarray) -> np.ndarray:
        return descend(u, len(self.last.layers), self._children)

    def _children(self, depth: int, nodes: np.ndarray) -> np.ndarray:
        counts = self.seen.tree.children(depth, nodes).astype(np.int64)
        return counts * self.clock - self.last.children(depth, nodes)

    def probabilities(self) -> np.ndarray:
        last = self.last.leaves
        return np.where(last > 0, self.clock - last, 0) / self.total


class LogWeighted:
    """In proportion to exp(log weight): O(log levels) an update or a draw."""

    def __init__(self, log_weights: np.ndarray) -> None:
        self.tree = LogSumTree(log_weights)

    def set(self, levels: np.ndarray, log_weights: np.ndarray) -> None:
        self.tree.set(levels, log_weights)

    def draw(self, u: np.ndarray) -> np.ndarray:
        return self.tree.find(u)

    def probabilities(self) -> np.ndarray:
        weights = np.exp(self.tree.leaves - self.tree.leaves.max())
        return weights / weights.sum()


def capped(probabilities: np.ndarray, cap: float) -> np.ndarray:
    """Lower each probability to `cap`, and share the excess among the other levels in proportion.

    Any excess that they cannot take is spread evenly over levels that had none. O(levels).
    """
    cap = max(cap, 1 / len(probabilities))
    if probabilities.max() <= cap:
        return probabilities
    support = probabilities > 0
    if np.count_nonzero(support) * cap <= 1:
        rest = (1 - np.count_nonzero(support) * cap) / max(1, int(np.count_nonzero(~support)))
        return np.where(support, cap, rest)
    descending = np.sort(probabilities[support])[::-1]
    tails = np.cumsum(descending[::-1])[::-1]
    left = 1 - cap * np.arange(len(descending))
    # With the first `full` levels held at the cap, the next one fits under it.
    full = int(np.argmax(descending / tails * left <= cap))
    scaled = np.minimum(probabilities, descending[full]) / tails[full] * max(left[full], 0.0)
    return np.where(probabilities > descending[full], cap, scaled)


def _keys(levels: np.ndarray, scores: np.ndarray) -> list[int]:
    """Return integers that sort by falling score, then by level.

    Far smaller and faster than tuples.
    """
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
        """Return the levels at these places, from 0 for the best. Tied ones go by their index."""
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
