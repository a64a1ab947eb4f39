"""Probability distributions over a run's levels, and the trees that make drawing fast.

Levels are given by level index. `u` is always an array of quantiles in [0, 1), one for each draw.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import numpy.typing as npt
from sortedcontainers import SortedList

from seedsched.core.hashing import derive_seed
from seedsched.core.levels import LevelSet
from seedsched.core.limits import MAX_LEVELS
from seedsched.errors import ConfigError

FAN_OUT = 16  # the children of each node of a tree
BELOW_ONE = float(np.nextafter(1.0, 0.0))

_REDRAWS = 8  # tries of `Excluding`, before it computes the exact distribution
_MANY_DRAWS = 256  # from this many draws on, bisection is faster than a scan

# A sort key of `Ranked` has the score in its high bits, and the level index in its low bits.
_INDEX_BITS = (MAX_LEVELS - 1).bit_length()
_INDEX_MASK = (1 << _INDEX_BITS) - 1
_KEYS_PER_CHUNK = 1 << 16  # limits the temporary memory while sort keys are built


class SumTree:
    """A tree of sums, each recomputed from its children and never adjusted by a difference.

    A tree rebuilt from its leaves therefore equals the tree that was updated, bit for bit.
    """

    empty: float = 0

    def __init__(self, leaves: np.ndarray) -> None:
        self.size = len(leaves)
        self.layers: list[np.ndarray] = []  # leaves first; each row holds one node's children
        values = leaves
        while not self.layers or len(values) > 1:
            parents = math.ceil(len(values) / FAN_OUT)
            layer = np.full((parents, FAN_OUT), self.empty, dtype=leaves.dtype)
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
            # Recompute the parents of the changed nodes, or all parents if that is no more work.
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
        child, from_end, weight = choose(u, nodes, functools.partial(children, layer))
        u = np.minimum(np.maximum(from_end / weight + 1, 0), BELOW_ONE)  # within the child
        nodes = nodes * FAN_OUT + child
    return nodes


def _choose_by_scan(
    u: np.ndarray, nodes: np.ndarray, children: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Choose the child of each node at the draw's quantile.

    Returns:
        For each draw: the child, the draw's (negative) offset from the end of the child's interval
        of cumulative weight, and the child's weight.
    """
    weights = children(nodes)
    row = np.arange(len(u))
    ends = weights.cumsum(axis=1, dtype=np.float64)
    target = u * ends[:, -1]
    child = (ends > target[:, None]).argmax(axis=1)
    return child, target - ends[row, child], weights[row, child]


def _choose_by_bisection(
    u: np.ndarray, nodes: np.ndarray, children: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return exactly what `_choose_by_scan` does, but sum each node's children only once."""
    if nodes.max() >= len(nodes):  # few draws share a node
        return _choose_by_scan(u, nodes, children)
    visited = np.bincount(nodes) > 0
    weights = children(visited.nonzero()[0])
    ends = weights.cumsum(axis=1, dtype=np.float64).reshape(-1)
    first = (FAN_OUT * (visited.cumsum() - 1))[nodes]  # where each draw's node starts in `ends`
    # `ends[k:][i]` is `ends[i + k]`, without a temporary array for the sum.
    target = u * ends[FAN_OUT - 1 :][first]
    position = first.copy()
    step = FAN_OUT // 2
    while step:
        is_further = ends[step - 1 :][position] <= target
        position += step * is_further
        step //= 2
    position = np.where(ends[position] > target, position, first)
    return position - first, target - ends[position], weights.reshape(-1)[position]


class Distribution(Protocol):
    def draw(self, u: np.ndarray) -> np.ndarray:
        """Return the level at each quantile in [0, 1).

        Evenly spread quantiles give an even sample.
        """

    def probabilities(self) -> np.ndarray:
        """Return one probability for each level. O(levels), so no draw calls it."""


def permutation(size: int, seed: int) -> np.ndarray:
    # RandomState's stream is frozen across NumPy versions; Generator's is not.
    generator = np.random.RandomState(derive_seed(seed, "order") % 2**32)
    return generator.permutation(size).astype(np.int32)


def checked_weights(given: npt.ArrayLike, levels: LevelSet, source: str) -> np.ndarray:
    """Return `given` as floats. If they are not valid weights, raise, and name `source`."""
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
            _, only_part = self.parts[0]
            return only_part.draw(u)
        levels = np.empty(len(u), dtype=np.int64)
        start = 0.0
        for number, (share, part) in enumerate(self.parts, 1):
            end = 1.0 if number == len(self.parts) else start + share
            in_part = (u >= start) & (u < end)
            if in_part.any():
                rescaled = (u[in_part] - start) / (end - start)
                levels[in_part] = part.draw(np.minimum(rescaled, BELOW_ONE))
            start = end
        return levels

    def probabilities(self) -> np.ndarray:
        return np.sum([share * part.probabilities() for share, part in self.parts], axis=0)


class Listed:
    """Uniform over a few given levels, out of `size`."""

    def __init__(self, levels: np.ndarray, size: int) -> None:
        self.levels = levels
        self.size = size

    def draw(self, u: np.ndarray) -> np.ndarray:
        return self.levels[(u * len(self.levels)).astype(np.int64)]

    def probabilities(self) -> np.ndarray:
        return np.bincount(self.levels, minlength=self.size) / len(self.levels)


class Excluding:
    """Another distribution, with some of its levels left out."""

    def __init__(self, inner: Distribution, excluded: np.ndarray) -> None:
        self.inner = inner
        self.excluded = excluded

    def draw(self, u: np.ndarray) -> np.ndarray:
        """Draw again where an excluded level comes up. Only bad luck costs O(levels)."""
        levels = np.empty(len(u), np.int64)
        pending = np.arange(len(u))
        for _ in range(_REDRAWS):
            levels[pending] = self.inner.draw(u)
            rejected = np.isin(levels[pending], self.excluded)
            if not rejected.any():
                return levels
            pending = pending[rejected]
            u = _scrambled(u[rejected])
        levels[pending] = self._exact.draw(u)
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
    """Return new quantiles that depend only on `u`, yet are statistically independent of it."""
    top_53_bits = [derive_seed(quantile.hex()) >> 11 for quantile in u.tolist()]
    return np.array(top_53_bits) * 2.0**-53


class Thinned:
    """Rejection sampling: a draw from `inner` is kept with its level's chance, or else made again.

    The chances are computed only for the levels that come up, and must not be small on average.
    """

    def __init__(self, inner: Distribution, chances: Callable[[np.ndarray], np.ndarray]) -> None:
        self.inner = inner
        self.chances = chances

    def draw(self, u: np.ndarray) -> np.ndarray:
        levels = np.empty(len(u), np.int64)
        pending = np.arange(len(u))
        while len(pending):
            levels[pending] = self.inner.draw(u)
            coins = _scrambled(u)
            rejected = coins >= self.chances(levels[pending])
            pending = pending[rejected]
            u = _scrambled(coins[rejected])
        return levels

    def probabilities(self) -> np.ndarray:
        shares = self.inner.probabilities()
        weights = shares * self.chances(np.arange(len(shares)))
        return weights / weights.sum()


class Unseen:
    """Uniform over the levels on which no episode has ended, laid out in a seeded permutation."""

    def __init__(self, seen: np.ndarray, seed: int) -> None:
        self.order = permutation(len(seen), seed)
        self.place = np.empty_like(self.order)  # each level's position in `order`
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
        """`last_played` has the run's episode count at each level's last episode; 0 if unseen."""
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

    Any excess that still remains is spread evenly over the levels of probability 0. O(levels).
    """
    cap = max(cap, 1 / len(probabilities))
    if probabilities.max() <= cap:
        return probabilities
    support = probabilities > 0
    support_at_cap = np.count_nonzero(support) * cap
    if support_at_cap <= 1:
        rest = (1 - support_at_cap) / max(1, int(np.count_nonzero(~support)))
        return np.where(support, cap, rest)
    # If the k likeliest levels are held at the cap, the others have `tails[k]` of the old
    # probability, and share `remaining[k]` of the new.
    descending = np.sort(probabilities[support])[::-1]
    tails = np.cumsum(descending[::-1])[::-1]
    remaining = 1 - cap * np.arange(len(descending))
    k = int(np.argmax(descending / tails * remaining <= cap))  # the least for which the others fit
    scaled = np.minimum(probabilities, descending[k]) / tails[k] * max(remaining[k], 0.0)
    return np.where(probabilities > descending[k], cap, scaled)


def _sort_keys(levels: np.ndarray, scores: np.ndarray) -> list[int]:
    """Return integers that sort by falling score, then by level.

    Integers are far smaller and faster than tuples.
    """
    bits = (0.0 - scores).view(np.int64)  # the subtraction also turns -0.0 into 0.0
    # A float's bits are a sign and a magnitude. As signed integers, those sort as the floats do.
    ordered = np.where(bits < 0, -(bits & np.iinfo(np.int64).max), bits)
    return [
        (score_bits << _INDEX_BITS) | level
        for score_bits, level in zip(ordered.tolist(), levels.tolist(), strict=True)
    ]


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
        self.edges = np.zeros(len(scores) + 1)  # the cumulative weight before each rank
        np.cumsum(rank_weights(np.arange(1.0, len(scores) + 1)), out=self.edges[1:])
        levels = self._best_first()
        keys: list[int] = []
        for start in range(0, len(levels), _KEYS_PER_CHUNK):
            chunk = levels[start : start + _KEYS_PER_CHUNK]
            keys += _sort_keys(chunk, self.scores[chunk])
        self.order = SortedList(keys)

    def set(self, levels: np.ndarray, scores: np.ndarray) -> None:
        """Give distinct `levels` new scores. A level that had no score joins the ranking."""
        changed = self.scores[levels] != scores
        levels = levels[changed]
        scores = scores[changed]
        known = levels[~np.isnan(self.scores[levels])]
        for key in _sort_keys(known, self.scores[known]):
            self.order.remove(key)
        self.order.update(_sort_keys(levels, scores))
        self.scores[levels] = scores

    def at(self, ranks: np.ndarray) -> np.ndarray:
        """Return the levels at these ranks, from 0 for the best. Ties are ordered by index."""
        return np.array([self.order[rank] & _INDEX_MASK for rank in ranks.tolist()], np.int64)

    def draw(self, u: np.ndarray) -> np.ndarray:
        order = self.order
        edges = self.edges
        targets = u * edges[len(order)]
        ranks = np.searchsorted(edges, targets, side="right") - 1
        distinct, inverse = np.unique(ranks, return_inverse=True)
        keys = [order[rank] for rank in distinct.tolist()]
        levels = np.array([key & _INDEX_MASK for key in keys], dtype=np.int64)[inverse]

        # Spread the draws that fell on a tie evenly over the tie's ranks, `low` to `high - 1`.
        high = 0
        for rank, key in zip(distinct.tolist(), keys, strict=True):
            if rank < high or not self._tied(rank, key >> _INDEX_BITS):
                continue
            low = order.bisect_left(key & ~_INDEX_MASK)
            high = order.bisect_right(key | _INDEX_MASK)
            in_tie = (ranks >= low) & (ranks < high)
            fraction = (targets[in_tie] - edges[low]) / (edges[high] - edges[low])
            even_ranks = np.minimum(low + (fraction * (high - low)).astype(np.int64), high - 1)
            levels[in_tie] = self.at(even_ranks)
        return levels

    def _tied(self, rank: int, score_bits: int) -> bool:
        """Return whether a neighbour of this rank has the same score."""
        order = self.order
        if rank > 0 and (order[rank - 1] >> _INDEX_BITS) == score_bits:
            return True
        return rank + 1 < len(order) and (order[rank + 1] >> _INDEX_BITS) == score_bits

    def probabilities(self) -> np.ndarray:
        levels = self._best_first()
        weights = self.rank_weights(np.arange(1.0, len(levels) + 1))
        ordered = self.scores[levels]
        tie_starts = np.flatnonzero(np.r_[True, ordered[1:] != ordered[:-1]])
        tie_sizes = np.diff(np.r_[tie_starts, len(levels)])
        result = np.zeros(len(self.scores))
        result[levels] = np.repeat(np.add.reduceat(weights, tie_starts) / tie_sizes, tie_sizes)
        return result / weights.sum()

    def _best_first(self) -> np.ndarray:
        levels = np.flatnonzero(~np.isnan(self.scores))
        return levels[np.argsort(-self.scores[levels], kind="stable")]
