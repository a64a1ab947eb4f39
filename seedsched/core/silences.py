"""Finds who has been silent for far longer than is usual: a lane, a worker or the trainer.

A lane's silence is counted in rounds, which every run has. Rounds show nothing while none ends, so
a caller that has a clock also passes seconds.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from seedsched.core import tickets
from seedsched.core.findings import Finding, Kind
from seedsched.core.ledger import Ledger
from seedsched.core.phrases import first_few

_FEWEST_ROUNDS, _FEWEST_SECONDS = 10, 60
_FAR_LONGER = 4  # times the usual silence
_NAMED = 8  # lanes in a finding, or workers


def _limit(usual: float, fewest: float) -> float:
    return max(fewest, _FAR_LONGER * usual)


def _silent_worker(worker: int, lanes: str, duration: str) -> Finding:
    text = (
        f"worker {worker}{lanes} has been silent for {duration}, far longer than the others. "
        "Unless an episode can last that long, it is stuck or has stopped"
    )
    return Finding(Kind.SILENT_WORKER, text, subject=worker)


def silent_workers(seconds: Mapping[int, float]) -> Iterator[Finding]:
    """`seconds` has, by worker, how long ago its last call was."""
    limit = _limit(statistics.median_low(seconds.values() or [0.0]), _FEWEST_SECONDS)
    for worker in sorted(n for n, silence in seconds.items() if silence >= limit)[:_NAMED]:
        yield _silent_worker(worker, "", f"{seconds[worker]:,.0f} s")


def silent_trainer(seconds_since_round: float, longest_round: float) -> Iterator[Finding]:
    if seconds_since_round >= _limit(longest_round, _FEWEST_SECONDS):
        yield Finding(
            Kind.NOT_ADVANCING,
            f"no round has ended for {seconds_since_round:,.0f} s. The trainer has ended, is "
            "evaluating, is stuck, or does not call run.advance() after each iteration",
        )


class SilentLanes(NamedTuple):
    lanes: list[int]
    rounds: int  # the least that any of them has been silent

    def finding(self, worker: int, open_lanes: int) -> Finding:
        listed = first_few(self.lanes, len(self.lanes), _NAMED)
        which = "" if len(self.lanes) == open_lanes else f", on lane {listed},"
        return _silent_worker(worker, which, f"{self.rounds:,} rounds")


class LaneSilences(NamedTuple):
    """The arrays have an entry for each lane of the ledger. No snapshot holds them."""

    since: int  # the round in which the watch began
    lane_ids: np.ndarray
    latest: np.ndarray
    heard: np.ndarray  # the round that followed its last report
    longest: np.ndarray  # of its silences that have ended; 0 if none has

    @classmethod
    def begin(cls, ledger: Ledger, round: int) -> LaneSilences:
        zeros = np.zeros_like(ledger.latest)
        return cls(round, ledger.lane_ids, ledger.latest.copy(), zeros + round, zeros)

    def after_round(self, ledger: Ledger, round: int) -> LaneSilences:
        """Return the silences as `round` begins."""
        _, _, latest, heard, longest = self
        if len(latest) < len(ledger.latest):
            known = ledger.ranks(self.lane_ids)
            latest, heard, longest = (np.full_like(ledger.latest, x) for x in (-1, self.since, 0))
            latest[known], heard[known], longest[known] = self.latest, self.heard, self.longest
        spoke = ledger.latest != latest
        longest = np.maximum(longest, spoke * (round - heard))
        heard = np.where(spoke, round, heard)
        return LaneSilences(self.since, ledger.lane_ids, ledger.latest.copy(), heard, longest)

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
        limit = _limit(max(usual, shortest), _FEWEST_ROUNDS)
        return {
            worker: SilentLanes(stuck.tolist(), int(silent[stuck].min()))
            for worker, silent in silences.items()
            if len(stuck := np.flatnonzero(silent >= limit))
        }
