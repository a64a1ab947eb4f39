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

# A shorter silence is never reported.
_FEWEST_ROUNDS = 10
_FEWEST_SECONDS = 60
_FAR_LONGER = 4  # times the usual silence
_MOST_LISTED = 8  # lanes in one finding, and findings of silent workers


def _limit(usual: float, fewest: float) -> float:
    """Return the shortest silence that is reported."""
    return max(fewest, _FAR_LONGER * usual)


def _silent_worker(worker: int, lanes: str, duration: str) -> Finding:
    text = (
        f"worker {worker}{lanes} has been silent for {duration}, far longer than the others. "
        "Unless an episode can last that long, it is stuck or has stopped"
    )
    return Finding(Kind.SILENT_WORKER, text, subject=worker)


def silent_workers(seconds: Mapping[int, float]) -> Iterator[Finding]:
    """Yield a finding for each silent worker. `seconds` has each worker's time since its call."""
    usual = statistics.median_low(seconds.values()) if seconds else 0.0
    limit = _limit(usual, _FEWEST_SECONDS)
    silent = sorted(worker for worker, silence in seconds.items() if silence >= limit)
    for worker in silent[:_MOST_LISTED]:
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
    rounds: int  # the shortest silence of these lanes

    def finding(self, worker: int, open_lanes: int) -> Finding:
        listed = first_few(self.lanes, len(self.lanes), _MOST_LISTED)
        which = "" if len(self.lanes) == open_lanes else f", on lane {listed},"
        return _silent_worker(worker, which, f"{self.rounds:,} rounds")


class LaneSilences(NamedTuple):
    """When each lane last reported. The arrays follow the ledger's lanes, and are not saved."""

    since: int  # the round in which the watch began
    lane_ids: np.ndarray
    last_serials: np.ndarray  # a copy of the ledger's, to tell which lanes have reported since
    heard: np.ndarray  # the round that followed the lane's last report
    longest: np.ndarray  # the lane's longest silence that has ended; 0 if none has

    @classmethod
    def begin(cls, ledger: Ledger, round: int) -> LaneSilences:
        heard = np.full_like(ledger.last_serials, round)
        longest = np.zeros_like(ledger.last_serials)
        return cls(round, ledger.lane_ids, ledger.last_serials.copy(), heard, longest)

    def after_round(self, ledger: Ledger, round: int) -> LaneSilences:
        """Return the silences as `round` begins."""
        before = self
        if len(self.lane_ids) < len(ledger.lane_ids):
            before = self._with_new_lanes(ledger)
        reported = ledger.last_serials != before.last_serials
        ended_silences = np.where(reported, round - before.heard, 0)
        return LaneSilences(
            since=self.since,
            lane_ids=ledger.lane_ids,
            last_serials=ledger.last_serials.copy(),
            heard=np.where(reported, round, before.heard),
            longest=np.maximum(before.longest, ended_silences),
        )

    def _with_new_lanes(self, ledger: Ledger) -> LaneSilences:
        """Add the ledger's new lanes, as if they had been silent since the watch began."""
        known = ledger.ranks(self.lane_ids)
        last_serials = np.full_like(ledger.last_serials, -1)
        last_serials[known] = self.last_serials
        heard = np.full_like(ledger.last_serials, self.since)
        heard[known] = self.heard
        longest = np.zeros_like(ledger.last_serials)
        longest[known] = self.longest
        return LaneSilences(self.since, ledger.lane_ids, last_serials, heard, longest)

    def stuck(self, round: int, workers: Mapping[int, tuple[int, int]]) -> dict[int, SilentLanes]:
        """Return the stuck lanes, by worker.

        `workers` has each worker's count of lanes, and the round in which the worker was opened.
        """
        if round - self.since < _FEWEST_ROUNDS or not workers or not self.longest.any():
            return {}
        silences = {}
        for worker, (lanes, opened) in workers.items():
            lane_ids = tickets.id_of_lane(worker, np.arange(lanes))
            positions = self.lane_ids.searchsorted(lane_ids).clip(max=len(self.lane_ids) - 1)
            heard = np.where(
                self.lane_ids[positions] == lane_ids, self.heard[positions], self.since
            )
            silences[worker] = round - np.maximum(heard, opened)
        usual = np.percentile(self.longest[self.longest > 0], 75)
        shortest = min(silent.min() for silent in silences.values())
        limit = _limit(max(usual, shortest), _FEWEST_ROUNDS)
        stuck = {}
        for worker, silent in silences.items():
            stuck_lanes = np.flatnonzero(silent >= limit)
            if len(stuck_lanes):
                stuck[worker] = SilentLanes(stuck_lanes.tolist(), int(silent[stuck_lanes].min()))
        return stuck
