"""The lowest and highest return of each environment, so that strategies can scale returns."""

from __future__ import annotations

import numpy as np

from seedsched.core.levels import LevelSet
from seedsched.core.limits import MAX_MAGNITUDE
from seedsched.core.strategies import Predecessor

_HOLDERS = 3  # a bound counts once this many levels have reached it
_NO_RECORD = -2 * MAX_MAGNITUDE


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

    def take_over(self, before: Predecessor, records: np.ndarray, holders: np.ndarray) -> None:
        """Keep the records of the environments that stay. Those of retired levels still hold."""
        kept = np.flatnonzero(before.places >= 0)
        places = -2 - np.arange(len(before.levels))  # distinct, and of no level
        places[before.places[kept]] = kept
        # A holder that was retired earlier moves out of that range.
        earlier = np.where(holders == -1, -1, holders - len(places))
        holders = np.where(holders >= 0, places[holders.clip(0)], earlier)
        for key, old in ReturnBounds(before.levels)._groups.items():
            if (group := self._groups.get(key)) is not None:
                self.records[group], self.holders[group] = records[old], holders[old]

    def group_of(self, levels: np.ndarray) -> np.ndarray:
        """Return a number for each level, which is shared by the levels that share a range."""
        return self._group_of_pool[self._levels.pool_of(levels)]

    def observe(self, levels: np.ndarray, returns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Take in these episodes, and return the lower and the upper bound for each."""
        groups = self.group_of(levels)
        low, high = np.empty((2, len(levels)))
        present = np.bincount(groups).nonzero()[0].tolist()
        for group in present:
            mine = groups == group if len(present) > 1 else slice(None)
            self._record(group, 0, levels[mine], -returns[mine])
            self._record(group, 1, levels[mine], returns[mine])
            low[mine], high[mine] = self._declared[group] or self._learned(group)
        return low, high

    def _record(self, group: int, side: int, levels: np.ndarray, values: np.ndarray) -> None:
        records, holders = self.records[group, side], self.holders[group, side]
        if not (better := values > records[-1]).any():
            return
        values, levels = np.r_[records, values[better]], np.r_[holders, levels[better]]
        order = np.argsort(-values, kind="stable")
        firsts = np.sort(np.unique(levels[order], return_index=True)[1])
        kept = order[firsts[:_HOLDERS]]
        records[: len(kept)], holders[: len(kept)] = values[kept], levels[kept]

    def _learned(self, group: int) -> tuple[float, float]:
        """Return the best attested range that is not empty.

        A first win has only one level behind it.
        """
        ranges = [(-low, high) for low, high in self.records[group].T.tolist()]
        return next(((low, high) for low, high in reversed(ranges) if low < high), ranges[0])
