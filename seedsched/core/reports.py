"""What workers and learners send: outcomes, score fragments and abandoned tickets."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from seedsched.core.limits import MAX_MAGNITUDE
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


def with_metrics(dtype: np.dtype, count: int) -> np.dtype:
    """The records of a run with `count` metrics. NaN stands for one that was not reported."""
    return np.dtype([*dtype.descr, ("metrics", "<f8", (count,))]) if count else dtype


def metric_count(records: np.ndarray) -> int:
    return records["metrics"].shape[1] if "metrics" in (records.dtype.names or ()) else 0


def widened(outcomes: np.ndarray, count: int) -> np.ndarray:
    """With room for `count` metrics. Metrics are only ever added at the end."""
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
        outcomes, fragments = self.outcomes, self.fragments
        rules = {}
        if len(outcomes):
            level, score = outcomes["level"], outcomes["score"]
            rules = {
                "a ticket is negative": outcomes["ticket"].min() >= 0,
                "a level is not in this run": level.min() >= 0 and level.max() < num_levels,
                "a length is negative": outcomes["length"].min() >= ABANDONED,
                "a return is not finite": abs(outcomes["episode_return"]).max() <= MAX_MAGNITUDE,
                "a score is not finite": not (abs(score) > MAX_MAGNITUDE).any(),
                "success is not true, false or unknown": (outcomes["success"] >= UNKNOWN).all()
                and outcomes["success"].max() <= 1,
            }
        if count := metric_count(outcomes):
            rules |= {
                "there are more metrics than the config declares": count <= num_metrics,
                "a metric is not finite": not (abs(outcomes["metrics"]) > MAX_MAGNITUDE).any(),
            }
        if len(fragments):
            rules |= {
                "a fragment's ticket is negative": fragments["ticket"].min() >= 0,
                "a fragment's first_step is negative": fragments["first_step"].min() >= 0,
                "a fragment has no steps": fragments["steps"].min() >= 1,
                "a fragment's score is not finite": abs(fragments["total"]).max() <= MAX_MAGNITUDE,
            }
        for problem, holds in rules.items():
            if not holds:
                raise InvalidArgumentError(f"the reports were refused: {problem}")


def to_bytes(records: np.ndarray) -> np.ndarray:
    """Records as a plain array that a snapshot can hold."""
    return np.frombuffer(records.tobytes(), np.uint8)


def from_bytes(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.frombuffer(array.tobytes(), dtype)


def first_of_each(keys: np.ndarray) -> np.ndarray:
    """Which entries of a sorted array differ from the one before."""
    first = np.ones(len(keys), dtype=bool)
    np.not_equal(keys[1:], keys[:-1], out=first[1:])
    return first
