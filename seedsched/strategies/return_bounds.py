"""The range of each environment's returns, and the cost of its steps, to scale returns by."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from seedsched.core.levels import LevelSet
from seedsched.core.limits import MAX_MAGNITUDE
from seedsched.core.strategies import Batch, PreviousStrategy

_HOLDERS = 3  # a bound counts once this many levels have reached it
_LOW, _HIGH = 0, 1  # the two sides of a range
_NO_RECORD = -2 * MAX_MAGNITUDE
_NO_HOLDER = -1


class Bounded(NamedTuple):
    """Returns with their environments' ranges. Each field has an entry for each episode."""

    returns: np.ndarray  # without the cost of the steps, and at most `span` outside the range
    low: np.ndarray
    span: np.ndarray  # from the lowest return to the highest


class ReturnBounds:
    """A pool's `return_range` if it has one; else the range that its environment has shown.

    Pools with the same environment and `return_range` form a group, and share their bounds.

    Attributes:
        records: By group and side, the most extreme returns of distinct levels, the most extreme
            first. The lows are negated, so that a larger value is more extreme on both sides.
        holders: The level index that set each record. Retired levels have distinct values below -1.
        longest: By group, the length of the longest episode, and the best return at that length.
    """

    def __init__(self, levels: LevelSet) -> None:
        self._levels = levels
        keys = [(pool.env_name, pool.return_range) for pool in levels.pools]
        self._groups = {key: group for group, key in enumerate(dict.fromkeys(keys))}
        self._group_of_pool = np.array([self._groups[key] for key in keys])
        self._declared_ranges = [return_range for _, return_range in self._groups]
        self.records = np.full((len(self._groups), 2, _HOLDERS), _NO_RECORD)
        self.holders = np.full(self.records.shape, _NO_HOLDER)
        self.longest = np.zeros((len(self._groups), 2))

    def take_over(self, previous: PreviousStrategy) -> None:
        """Keep the records of the environments that stay. A retired level's record still holds."""
        holders = _reindexed_holders(previous)
        for key, old_group in ReturnBounds(previous.levels)._groups.items():
            if key in self._groups:
                group = self._groups[key]
                self.records[group] = previous.state["records"][old_group]
                self.holders[group] = holders[old_group]
                self.longest[group] = previous.state["longest"][old_group]

    def observe(self, batch: Batch) -> Bounded:
        """Update the bounds with these episodes, and then measure the episodes against them."""
        groups = self._group_of_pool[self._levels.pool_of(batch.levels)]
        bounded = Bounded(*np.empty((3, len(groups))))
        played_groups = np.bincount(groups).nonzero()[0].tolist()
        for group in played_groups:
            # A slice spares the copies, in the usual case of a single group.
            in_group = slice(None) if len(played_groups) == 1 else groups == group
            levels = batch.levels[in_group]
            returns = batch.returns[in_group]
            lengths = batch.lengths[in_group]
            self._update_records(group, _LOW, levels, -returns)
            self._update_records(group, _HIGH, levels, returns)
            self._update_longest(group, lengths, returns)

            low, high = self._declared_ranges[group] or self._learned_range(group)
            if low < 0 < high:  # with returns of both signs, steps may have a cost
                returns = high * self._share_of_a_win(group, lengths, returns, high)
                low = 0
            span = max(high - low, 1e-100)
            bounded.returns[in_group] = returns.clip(low - span, high + span)
            bounded.low[in_group] = low
            bounded.span[in_group] = span
        return bounded

    def _update_records(
        self, group: int, side: int, levels: np.ndarray, values: np.ndarray
    ) -> None:
        records = self.records[group, side]  # views, which are changed in place
        holders = self.holders[group, side]
        beats_a_record = values > records[-1]
        if not beats_a_record.any():
            return
        values = np.r_[records, values[beats_a_record]]
        levels = np.r_[holders, levels[beats_a_record]]
        best_first = np.argsort(-values, kind="stable")
        _, best_of_each_level = np.unique(levels[best_first], return_index=True)
        kept = best_first[np.sort(best_of_each_level)[:_HOLDERS]]
        records[: len(kept)] = values[kept]
        holders[: len(kept)] = levels[kept]

    def _update_longest(self, group: int, lengths: np.ndarray, returns: np.ndarray) -> None:
        length = lengths.max()
        if length >= self.longest[group, 0]:
            candidate = [length, returns[lengths == length].max()]
            # Lists compare by the length first, and then by the return.
            self.longest[group] = max(self.longest[group].tolist(), candidate)

    def _share_of_a_win(
        self, group: int, lengths: np.ndarray, returns: np.ndarray, high: float
    ) -> np.ndarray:
        """Scale returns so that `high` is 1, and the cost of the steps alone, or less, is 0.

        A short loss costs less than a long loss, and would otherwise pass for a small win. The
        longest episodes show the cost, since they ran out of time and were paid nothing else.
        """
        longest_length, longest_return = self.longest[group]
        return_of_a_loss = min(longest_return, 0) * lengths / max(longest_length, 1)
        gain_of_a_win = high - return_of_a_loss
        return (returns - return_of_a_loss).clip(0, 2 * gain_of_a_win) / gain_of_a_win

    def _learned_range(self, group: int) -> tuple[float, float]:
        """Return the range that the most levels have reached, among the ranges that hold a win.

        Only one level has reached the first win. A win is a return above the lowest return and,
        once any return is positive, above 0, because steps may have a cost.
        """
        # The widest range comes first. One level has reached it, two the next, and so on.
        ranges = [(-negated_low, high) for negated_low, high in self.records[group].T.tolist()]
        _, best_return = ranges[0]
        win_threshold = 0 if best_return > 0 else -np.inf
        for low, high in reversed(ranges):
            if high > max(low, win_threshold):
                return low, high
        return ranges[0]


def _reindexed_holders(previous: PreviousStrategy) -> np.ndarray:
    """Return the previous strategy's `holders`, with the indices that the levels have now."""
    holders = previous.state["holders"]
    old_size = len(previous.levels)
    kept = np.flatnonzero(previous.places >= 0)
    # By old index. A level that is retired now gets a distinct value that no level has.
    new_indices = _NO_HOLDER - 1 - np.arange(old_size)
    new_indices[previous.places[kept]] = kept
    # A level that was retired earlier moves below those values, so that it stays distinct.
    retired_earlier = np.where(holders == _NO_HOLDER, _NO_HOLDER, holders - old_size)
    return np.where(holders >= 0, new_indices[holders.clip(0)], retired_earlier)
