"""Finds the stuck levels: those whose episodes are always abandoned."""

from __future__ import annotations

import copy
from collections import Counter

import numpy as np

from seedsched.core.strategies.inputs import Batch, no_levels

STUCK_AFTER = 8  # abandoned episodes on a level, with no finished one between
_COUNTED_PER_BATCH = 2  # one reset of a large vector abandons many episodes at once


class Abandons:
    def __init__(self) -> None:
        self._streaks: dict[int, int] = {}  # by level
        self.stuck = no_levels()  # sorted

    def __len__(self) -> int:
        return len(self._streaks)

    def update(self, batch: Batch) -> None:
        if not self._streaks and not len(batch.abandoned):
            return
        changed = False
        finished = set(batch.played.tolist())
        for level in finished:
            changed |= self._streaks.pop(level, 0) == STUCK_AFTER
        for level, count in Counter(batch.abandoned.tolist()).items():
            before = self._streaks.get(level, 0)
            if level not in finished and before < STUCK_AFTER:
                self._streaks[level] = min(before + min(count, _COUNTED_PER_BATCH), STUCK_AFTER)
                changed |= self._streaks[level] == STUCK_AFTER
        if changed:
            self._find_stuck()

    def _find_stuck(self) -> None:
        stuck = [level for level, streak in self._streaks.items() if streak == STUCK_AFTER]
        self.stuck = np.array(sorted(stuck), np.int64)

    def levels(self) -> list[int]:
        """Those whose last episode was abandoned."""
        return list(self._streaks)

    def copy(self) -> Abandons:
        twin = copy.copy(self)
        twin._streaks = self._streaks.copy()
        return twin

    def to_array(self) -> np.ndarray:
        return np.array(sorted(self._streaks.items()), np.int64)

    def load(self, saved: np.ndarray, num_levels: int) -> None:
        self._streaks = dict(saved.astype(np.int64, casting="equiv").tolist())
        if not all(0 <= level < num_levels for level in self._streaks):
            raise ValueError("an abandoned level is outside the run")
        self._find_stuck()
