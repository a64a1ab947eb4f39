"""The tickets that were already counted."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from seedsched.core import tickets


class ClosedTickets:
    """A sorted array for each round of draws, so that a large round does not slow the next ones."""

    def __init__(self) -> None:
        self._rounds: dict[int, np.ndarray] = {}  # arrays are replaced, never changed in place

    def __len__(self) -> int:
        return sum(map(len, self._rounds.values()))

    def copy(self) -> ClosedTickets:
        twin = ClosedTickets()
        twin._rounds = self._rounds.copy()
        return twin

    def add(self, new: np.ndarray) -> None:
        for round, chosen in _by_round(new):
            both = np.concatenate([self._rounds.get(round, new[:0]), new[chosen]])
            self._rounds[round] = np.sort(both, kind="stable")

    def has(self, candidates: np.ndarray) -> np.ndarray:
        found = np.zeros(len(candidates), bool)
        for round, chosen in _by_round(candidates):
            if (closed := self._rounds.get(round)) is not None:
                places = np.searchsorted(closed, candidates[chosen])
                found[chosen] = closed[np.minimum(places, len(closed) - 1)] == candidates[chosen]
        return found

    def keep_last(self, rounds: int, now: int) -> None:
        self._rounds = {
            round: closed
            for round, closed in self._rounds.items()
            if tickets.age(int(closed[0]), now) <= rounds
        }

    def in_order(self) -> np.ndarray:
        arrays = [self._rounds[round] for round in sorted(self._rounds)]
        return np.concatenate([np.empty(0, np.int64), *arrays])


def _by_round(some: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    rounds = tickets.round_bits(some)
    for round in set(rounds.tolist()):
        yield round, rounds == round
