"""The range of each environment's returns, and the cost of its steps, to scale returns by."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from seedsched.core.levels import LevelSet
from seedsched.core.limits import MAX_MAGNITUDE
from seedsched.core.strategies import Batch, PreviousStrategy

_HOLDERS = 3  # a bound counts once this many levels have reached it
_NO_RECORD = -2 * MAX_MAGNITUDE


class Bounded(NamedTuple):
    """An entry for each episode."""

    returns: np.ndarray  # without the cost of its steps, and at most `span` outside the range
    low: np.ndarray
    span: np.ndarray  # from the lowest return to the highest


class ReturnBounds:
    """A pool's `return_range` if it has one; else the range that its environment has shown."""

    def __init__(self, levels: LevelSet) -> None:
        self._levels = levels
        keys = [(pool.env_name, pool.return_range) for pool in levels.pools]
        self._groups = numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        self._group_of_pool = np.array([numbers[key] for key in keys])
        self._declared = [declared for _, declared in numbers]
        # For each group, the best records of distinct levels, best first. The lows are negated.
        self.records = np.full((len(numbers), 2, _HOLDERS), _NO_RECORD)
        self.holders = np.full(self.records.shape, -1)
        # For each group, its longest episode's length, and the best return at that length.
        self.longest = np.zeros((len(numbers), 2))

    def take_over(self, before: PreviousStrategy) -> None:
        """Keep the records of the environments that stay. Those of retired levels still hold."""
        records, holders, longest = (before.state[x] for x in ("records", "holders", "longest"))
        kept = np.flatnonzero(before.places >= 0)
        places = -2 - np.arange(len(before.levels))  # distinct, and of no level
        places[before.places[kept]] = kept
        # A holder that was retired earlier moves out of that range.
        earlier = np.where(holders == -1, -1, holders - len(places))
        holders = np.where(holders >= 0, places[holders.clip(0)], earlier)
        for key, old in ReturnBounds(before.levels)._groups.items():
            if (group := self._groups.get(key)) is not None:
                self.records[group], self.holders[group] = records[old], holders[old]
                self.longest[group] = longest[old]

    def observe(self, batch: Batch) -> Bounded:
        """Take in these episodes, and then measure them against their environments."""
        groups = self._group_of_pool[self._levels.pool_of(batch.levels)]
        returns, low, span = np.empty((3, len(groups)))
        present = np.bincount(groups).nonzero()[0].tolist()
        for group in present:
            mine = groups == group if len(present) > 1 else slice(None)
            levels, raw, lengths = batch.levels[mine], batch.returns[mine], batch.lengths[mine]
            self._record(group, 0, levels, -raw)
            self._record(group, 1, levels, raw)
            self._record_longest(group, lengths, raw)
            lowest, highest = self._declared[group] or self._learned(group)
            if lowest < 0 < highest:
                raw, lowest = highest * self._share_of_a_win(group, lengths, raw, highest), 0
            width = max(highest - lowest, 1e-100)
            returns[mine] = raw.clip(lowest - width, highest + width)
            low[mine], span[mine] = lowest, width
        return Bounded(returns, low, span)

    def _record(self, group: int, side: int, levels: np.ndarray, values: np.ndarray) -> None:
        records, holders = self.records[group, side], self.holders[group, side]
        if not (better := values > records[-1]).any():
            return
        values, levels = np.r_[records, values[better]], np.r_[holders, levels[better]]
        order = np.argsort(-values, kind="stable")
        firsts = np.sort(np.unique(levels[order], return_index=True)[1])
        kept = order[firsts[:_HOLDERS]]
        records[: len(kept)], holders[: len(kept)] = values[kept], levels[kept]

    def _record_longest(self, group: int, lengths: np.ndarray, returns: np.ndarray) -> None:
        if (length := lengths.max()) >= self.longest[group, 0]:
            new = [length, returns[lengths == length].max()]
            self.longest[group] = max(self.longest[group].tolist(), new)

    def _share_of_a_win(
        self, group: int, lengths: np.ndarray, returns: np.ndarray, highest: float
    ) -> np.ndarray:
        """Scale returns so that `highest` is 1, and the cost of the steps alone, or less, is 0.

        A short loss costs less than a long one, and would otherwise pass for a small win. The
        longest episodes show the cost, since they ran out of time and were paid nothing else.
        """
        longest, its_return = self.longest[group]
        losses = min(its_return, 0) * lengths / max(longest, 1)
        return (returns - losses).clip(0, 2 * (highest - losses)) / (highest - losses)

    def _learned(self, group: int) -> tuple[float, float]:
        """Return the range that the most levels attest, and that has a win in it.

        A first win has only one level behind it. It is the first return above the lowest or,
        where steps have a cost, above 0.
        """
        ranges = [(-low, high) for low, high in self.records[group].T.tolist()]
        above = 0 if ranges[0][1] > 0 else -np.inf
        with_wins = ((low, high) for low, high in reversed(ranges) if max(low, above) < high)
        return next(with_wins, ranges[0])
