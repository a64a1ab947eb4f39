"""The reports and probes that wait for the end of the round, packed as bytes."""

from __future__ import annotations

import numpy as np

from seedsched.core.ledger import Settled
from seedsched.core.reports import FRAGMENT, OUTCOME, Reports, widened, with_metrics

# The most episodes of a live run that wait to be returned by `advance()`.
LIVE_LOG = 1 << 18


class Waiting:
    def __init__(self) -> None:
        self.metrics, self.dtype = 0, OUTCOME
        self.outcomes = bytearray()  # in a live run, these are already applied
        self.fragments = bytearray()
        self.probes = bytearray()

    @property
    def outcome_count(self) -> int:
        return len(self.outcomes) // self.dtype.itemsize

    @property
    def probe_count(self) -> int:
        return len(self.probes) // self.dtype.itemsize

    @property
    def saved_bytes(self) -> int:
        return len(self.outcomes) + len(self.fragments) + len(self.probes)

    def widen(self, metrics: int) -> None:
        outcomes, probes = self._records(self.outcomes), self._records(self.probes)
        self.metrics, self.dtype = metrics, with_metrics(OUTCOME, metrics)
        self.outcomes = bytearray(self.fitted(outcomes).tobytes())
        self.probes = bytearray(self.fitted(probes).tobytes())

    def fitted(self, outcomes: np.ndarray) -> np.ndarray:
        """With a column for each of the run's metrics."""
        return widened(outcomes, self.metrics)

    def _records(self, data: bytearray) -> np.ndarray:
        return np.frombuffer(bytes(data), self.dtype)

    def add(self, reports: Reports) -> None:
        self.outcomes += self.fitted(reports.outcomes).tobytes()
        self.fragments += reports.fragments.tobytes()

    def add_probes(self, probes: np.ndarray) -> None:
        self.probes += self.fitted(probes).tobytes()

    def log(self, settled: Settled) -> None:
        """Keep a live run's episodes, and give the earlier ones their late scores."""
        self.outcomes += settled.outcomes.tobytes()
        del self.outcomes[: -LIVE_LOG * self.dtype.itemsize]
        if len(settled.late_tickets) and self.outcomes:
            log = np.frombuffer(self.outcomes, self.dtype)
            rows = _last_rows_of(settled.late_tickets, log["ticket"])
            places = np.searchsorted(settled.late_tickets, log["ticket"][rows])
            log["score"][rows] = settled.late_scores[places]

    def reports(self) -> Reports:
        return Reports(self._records(self.outcomes), np.frombuffer(bytes(self.fragments), FRAGMENT))

    def take_reports(self) -> Reports:
        reports, self.outcomes, self.fragments = self.reports(), bytearray(), bytearray()
        return reports

    def sorted_probes(self) -> np.ndarray:
        """In an order that does not depend on which arrived first."""
        probes = self._records(self.probes)
        return probes[np.argsort(probes.view(f"S{self.dtype.itemsize}"))] if len(probes) else probes

    def take_probes(self) -> np.ndarray:
        probes, self.probes = self.sorted_probes().copy(), bytearray()
        return probes


def _last_rows_of(wanted: np.ndarray, log: np.ndarray) -> np.ndarray:
    """A score seldom comes long after its episode, so the search starts at the end of the log."""
    recent = 1024
    while True:
        start = max(0, len(log) - recent)
        rows = start + np.flatnonzero(np.isin(log[start:], wanted))
        if len(rows) >= len(wanted) or not start:
            return rows
        recent *= 4
