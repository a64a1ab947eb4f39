"""Finds the lanes that have ended no episode for far longer than the others."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from seedsched.core import tickets
from seedsched.core.diagnostics import first_few
from seedsched.core.ledger import Ledger

_FEWEST_ROUNDS, _FAR_LONGER = 10, 4
_NAMED = 8  # lanes in a warning


class SilentLanes(NamedTuple):
    lanes: list[int]
    rounds: int  # the least that any of them has been silent

    def warning(self, worker: int, open_lanes: int) -> str:
        listed = first_few(self.lanes, len(self.lanes), _NAMED)
        which = "" if len(self.lanes) == open_lanes else f", on lane {listed},"
        return (
            f"worker {worker}{which} has been silent for {self.rounds:,} rounds, far longer than "
            "the others. Unless an episode can last that long, it is stuck or has stopped"
        )


class Silences(NamedTuple):
    """The arrays have an entry for each lane of the ledger. No snapshot holds them."""

    since: int  # the round in which the watch began
    lane_ids: np.ndarray
    latest: np.ndarray
    heard: np.ndarray  # the round that followed its last report
    longest: np.ndarray  # of its silences that have ended; 0 if none has

    @classmethod
    def begin(cls, ledger: Ledger, round: int) -> Silences:
        zeros = np.zeros_like(ledger.latest)
        return cls(round, ledger.lane_ids, ledger.latest.copy(), zeros + round, zeros)

    def after_round(self, ledger: Ledger, round: int) -> Silences:
        """Return the silences as `round` begins."""
        _, _, latest, heard, longest = self
        if len(latest) < len(ledger.latest):
            known = ledger.ranks(self.lane_ids)
            latest, heard, longest = (np.full_like(ledger.latest, x) for x in (-1, self.since, 0))
            latest[known], heard[known], longest[known] = self.latest, self.heard, self.longest
        spoke = ledger.latest != latest
        longest = np.maximum(longest, spoke * (round - heard))
        heard = np.where(spoke, round, heard)
        return Silences(self.since, ledger.lane_ids, ledger.latest.copy(), heard, longest)

    def stuck(self, round: int, workers: Mapping[int, tuple[int, int]]) -> dict[int, SilentLanes]:
        """Return the stuck lanes by worker. `workers` has each one's lanes, and when it opened."""
        if round - self.since < _FEWEST_ROUNDS or not (workers and self.longest.any()):
            return {}
        silences = {}
        for worker, (lanes, opened) in workers.items():
            ids = tickets.id_of_lane(worker, np.arange(lanes))
            places = self.lane_ids.searchsorted(ids).clip(max=len(self.lane_ids) - 1)
            heard = np.where(self.lane_ids[places] == ids, self.heard[places], self.since)
            silences[worker] = round - np.maximum(heard, opened)
        usual = np.percentile(self.longest[self.longest > 0], 75)
        shortest = min(silent.min() for silent in silences.values())
        limit = max(_FEWEST_ROUNDS, _FAR_LONGER * max(usual, shortest))
        return {
            worker: SilentLanes(stuck.tolist(), int(silent[stuck].min()))
            for worker, silent in silences.items()
            if len(stuck := np.flatnonzero(silent >= limit))
        }
