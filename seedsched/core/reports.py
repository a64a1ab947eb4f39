"""Reports as record arrays: outcomes and score fragments, and the buffers that hold them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from seedsched.core.level_ids import Catalog
from seedsched.core.limits import MAX_MAGNITUDE
from seedsched.core.part import Part
from seedsched.errors import InvalidArgumentError

UNKNOWN = -1  # success was not reported
ABANDONED = -1  # in place of a length: the ticket ends with no outcome

OUTCOME = np.dtype(
    [
        ("ticket", "<i8"),
        ("level", "<i4"),
        ("length", "<i4"),
        ("episode_return", "<f8"),
        ("score", "<f8"),  # NaN when there is none
        ("success", "i1"),
    ]
)
FRAGMENT = np.dtype([("ticket", "<i8"), ("first_step", "<i4"), ("steps", "<i4"), ("total", "<f8")])

_FINITE = (-MAX_MAGNITUDE, MAX_MAGNITUDE)
# By field: the lowest value, the highest value, and the message for a value outside them.
_OUTCOME_RANGES = {
    "ticket": (0, math.inf, "a ticket is negative"),
    "length": (ABANDONED, math.inf, "a length is negative"),
    "episode_return": (*_FINITE, "a return is not finite"),
    "score": (*_FINITE, "a score is not finite"),
    "success": (UNKNOWN, 1, "success is not true, false or unknown"),
    "metrics": (*_FINITE, "a metric is not finite"),
}
_FRAGMENT_RANGES = {
    "ticket": (0, math.inf, "a fragment's ticket is negative"),
    "first_step": (0, math.inf, "a fragment's first_step is negative"),
    "steps": (1, math.inf, "a fragment has no steps"),
    "total": (*_FINITE, "a fragment's score is not finite"),
}
_FEW = 16  # up to this many records or values, NumPy's bulk operations cost more than they save

# The most episodes of a live run that wait to be returned by `advance()`.
LIVE_LOG = 1 << 18


def with_metrics(dtype: np.dtype, count: int) -> np.dtype:
    """Return `dtype` with room for `count` metrics. An unreported metric is NaN."""
    return np.dtype([*dtype.descr, ("metrics", "<f8", (count,))]) if count else dtype


def metric_count(records: np.ndarray) -> int:
    return records["metrics"].shape[1] if "metrics" in (records.dtype.names or ()) else 0


def widened(outcomes: np.ndarray, count: int) -> np.ndarray:
    """Return the outcomes with room for `count` metrics, which are only ever added at the end."""
    known = metric_count(outcomes)
    if known >= count:
        return outcomes
    wide = np.empty(len(outcomes), with_metrics(OUTCOME, count))
    for name in OUTCOME.names or ():
        wide[name] = outcomes[name]
    wide["metrics"] = np.nan
    if known:
        wide["metrics"][:, :known] = outcomes["metrics"]
    return wide


@dataclass(frozen=True)
class Reports:
    outcomes: np.ndarray = field(default_factory=lambda: np.empty(0, OUTCOME))
    fragments: np.ndarray = field(default_factory=lambda: np.empty(0, FRAGMENT))

    def __len__(self) -> int:
        return len(self.outcomes) + len(self.fragments)

    def check(self, num_levels: int, num_metrics: int = 0) -> None:
        """Raise unless every number is in its range."""
        if metric_count(self.outcomes) > num_metrics:
            raise _refusal("there are more metrics than the config declares")
        if len(self.outcomes):
            level = (0, num_levels - 1, "a level is not in this run")
            _check_ranges(self.outcomes, _OUTCOME_RANGES | {"level": level})
        if len(self.fragments):
            _check_ranges(self.fragments, _FRAGMENT_RANGES)


def _check_ranges(records: np.ndarray, ranges: Mapping[str, tuple[float, float, str]]) -> None:
    for name in records.dtype.names or ():
        low, high, problem = ranges[name]
        values = records[name]
        may_be_nan = name in ("score", "metrics")
        if values.size <= _FEW:
            fits = all(
                low <= value <= high or (may_be_nan and math.isnan(value))
                for value in values.ravel().tolist()
            )
        elif may_be_nan:
            fits = not (abs(values) > high).any()  # NaN compares as False
        else:
            fits = low <= values.min() and values.max() <= high
        if not fits:
            raise _refusal(problem)


def _refusal(problem: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"the reports were refused: {problem}")


def to_bytes(records: np.ndarray) -> np.ndarray:
    """Return records as a plain array that a snapshot can hold."""
    return np.frombuffer(records.tobytes(), np.uint8)


def from_bytes(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.frombuffer(array.tobytes(), dtype)


def first_of_each(keys: np.ndarray) -> np.ndarray:
    """Return which entries of a sorted array differ from the previous entry."""
    first = np.ones(len(keys), dtype=bool)
    np.not_equal(keys[1:], keys[:-1], out=first[1:])
    return first


def _copy(records: np.ndarray, target: np.ndarray) -> None:
    """Copy the records to the start of `target`."""
    if len(records) > _FEW:
        # NumPy copies records one field at a time. As raw bytes, they are copied in one pass.
        raw = np.dtype((np.void, records.itemsize))
        records = records.view(raw)
        target = target.view(raw)
    target[: len(records)] = records


class RecordBuffer:
    """A record array that grows at its end, and can be cut at its start."""

    def __init__(self, dtype: np.dtype) -> None:
        self._use(np.empty(0, dtype))

    def _use(self, records: np.ndarray) -> None:
        # The records are `_array[_start:_stop]`, so the three are always set together.
        self._array, self._start, self._stop = records, 0, len(records)
        self.dtype = records.dtype

    def __len__(self) -> int:
        return self._stop - self._start

    def __deepcopy__(self, memo: object) -> RecordBuffer:
        clone = RecordBuffer(self.dtype)
        clone._use(self.records.copy())
        return clone

    @property
    def records(self) -> np.ndarray:
        """A view of the records, which stays valid when the buffer changes."""
        return self._array[self._start : self._stop]

    def _make_room(self, count: int) -> None:
        size = len(self)
        larger = np.empty(2 * size + count + 64, self.dtype)
        _copy(self.records, larger)
        self._array, self._start, self._stop = larger, 0, size

    def extend(self, records: np.ndarray) -> None:
        assert records.dtype == self.dtype
        count = len(records)
        if count:
            if self._stop + count > len(self._array):
                self._make_room(count)
            _copy(records, self._array[self._stop :])
            self._stop += count

    def drop(self, count: int) -> None:
        """Remove the first `count` records."""
        self._start += count

    def take(self) -> np.ndarray:
        """Remove all records, and return them."""
        records = self.records
        self._use(np.empty(0, self.dtype))
        return records

    def widen(self, metrics: int) -> None:
        """Give outcomes room for this many metrics."""
        self._use(widened(self.records, metrics))


class PendingReports(Part):
    """The reports and probes that wait for the end of the round."""

    def __init__(self, live: bool) -> None:
        self.live = live
        self.metrics = 0
        self.outcomes = RecordBuffer(OUTCOME)  # in a live run, these are already applied
        self.fragments = RecordBuffer(FRAGMENT)
        self.probes = RecordBuffer(OUTCOME)

    def widen(self, metrics: int) -> None:
        self.metrics = metrics
        self.outcomes.widen(metrics)
        self.probes.widen(metrics)

    def fitted(self, outcomes: np.ndarray) -> np.ndarray:
        """Return the outcomes with a column for each of the run's metrics."""
        return widened(outcomes, self.metrics)

    def add(self, reports: Reports) -> None:
        self.outcomes.extend(self.fitted(reports.outcomes))
        self.fragments.extend(reports.fragments)

    def add_probes(self, probes: np.ndarray) -> None:
        self.probes.extend(self.fitted(probes))

    def log(self, outcomes: np.ndarray, late_tickets: np.ndarray, late_scores: np.ndarray) -> None:
        """Keep a live run's episodes, and give earlier episodes their late scores."""
        self.outcomes.extend(outcomes)
        self.outcomes.drop(max(0, len(self.outcomes) - LIVE_LOG))
        if len(late_tickets):
            log = self.outcomes.records
            rows = _last_rows_of(late_tickets, log["ticket"])
            log["score"][rows] = late_scores[np.searchsorted(late_tickets, log["ticket"][rows])]

    def reports(self) -> Reports:
        return Reports(self.outcomes.records, self.fragments.records)

    def take_reports(self) -> Reports:
        return Reports(self.outcomes.take(), self.fragments.take())

    def sorted_probes(self) -> np.ndarray:
        """Return a copy of the probes, in an order that does not depend on their arrival."""
        probes = self.probes.records
        if not len(probes):
            return probes
        as_bytes = probes.view(f"S{probes.dtype.itemsize}")
        return probes[np.argsort(as_bytes)]

    def take_probes(self) -> np.ndarray:
        probes = self.sorted_probes()
        self.probes.drop(len(probes))
        return probes

    def state_dict(self) -> dict[str, Any]:
        outcomes = self.outcomes.records
        fragments = self.fragments.records
        if not self.live:
            # Sort and drop repeats, so that the bytes do not depend on the order or on retries.
            _, distinct = np.unique(outcomes["ticket"], return_index=True)
            outcomes = outcomes[distinct]
            _, distinct = np.unique(fragments[["ticket", "first_step"]], return_index=True)
            fragments = fragments[distinct]
        return {
            "outcomes": to_bytes(outcomes),
            "fragments": to_bytes(fragments),
            "probes": to_bytes(self.sorted_probes()),
        }

    def load_state_dict(self, state: dict[str, Any], catalog: Catalog) -> None:
        outcomes = from_bytes(state["outcomes"], self.outcomes.dtype)
        pending = Reports(outcomes, from_bytes(state["fragments"], FRAGMENT))
        probes = from_bytes(state["probes"], self.probes.dtype)
        for reports in (pending, Reports(probes)):
            reports.check(len(catalog.ever), self.metrics)
        self.add(pending)
        self.add_probes(probes)


def _last_rows_of(wanted: np.ndarray, log: np.ndarray) -> np.ndarray:
    """Return the rows of the `wanted` tickets. They are usually recent, so search from the end."""
    window = 1024
    while True:
        start = max(0, len(log) - window)
        rows = start + np.flatnonzero(np.isin(log[start:], wanted))
        if len(rows) >= len(wanted) or start == 0:
            return rows
        window *= 4
