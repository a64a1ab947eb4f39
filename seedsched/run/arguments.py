"""Checks on what users pass, so that a mistake is refused at the call that made it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from seedsched.core.limits import MAX_MAGNITUDE, MAX_START_LEVEL, MAX_STEPS
from seedsched.core.reports import OUTCOME, UNKNOWN, with_metrics
from seedsched.errors import InvalidArgumentError, SnapshotError, suggest

Outcome = tuple[int, float, float, int]  # length, return, score and success, as in a record

MAX_ROUND = 2**62
# Values of NumPy's `dtype.kind`.
_INTEGER_KINDS = "iu"
_TEXT_OR_COMPLEX_KINDS = "USc"


def finite(name: str, value: Any) -> float:
    """Return the argument `name` as a float, or raise if it is not a finite number."""
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) <= MAX_MAGNITUDE:  # written this way so that NaN fails too
        raise InvalidArgumentError(
            f"{name} must be a finite number (not NaN, and within ±{MAX_MAGNITUDE:g}), "
            f"got {value!r:.60}"
        )
    return number


def whole(name: str, value: Any, low: int = 0, high: int = MAX_STEPS) -> int:
    """Return the argument `name` as an int, or raise if it is not a whole number in the range."""
    try:
        number = int(value)
        valid = number == value and low <= number <= high and not isinstance(value, bool)
    except (TypeError, ValueError, OverflowError):
        valid = False
    if not valid:
        raise InvalidArgumentError(
            f"{name} must be a whole number from {low} to {high}, got {value!r:.60}"
        )
    return number


def saved_state(state: object, kind: str, version: int) -> None:
    """Raise unless `state` is the `state_dict()` of a `kind`, in format `version` or older."""
    if not isinstance(state, dict) or state.get("kind") != kind:
        raise SnapshotError(f"this is not the state_dict() of a seedsched {kind}")
    if not isinstance(state.get("version"), int) or state["version"] > version:
        raise SnapshotError(
            f"this {kind} state has format version {state.get('version')}, and this seedsched "
            f"reads up to {version}; upgrade seedsched"
        )


def start_level(value: object) -> int:
    return whole("start_level", value, 0, MAX_START_LEVEL)


def round_number(value: object) -> int:
    return whole("round", value, 0, MAX_ROUND)


def checked_outcome(
    episode_return: float, length: int, score: float | None, success: bool | None
) -> Outcome:
    # This runs for every episode, so plain floats and ints skip the calls of the general checks.
    if type(episode_return) is not float or not abs(episode_return) <= MAX_MAGNITUDE:
        episode_return = finite("episode_return", episode_return)
    if type(length) is not int or not 0 <= length <= MAX_STEPS:
        length = whole("length", length)
    if score is None:
        score = math.nan
    elif type(score) is not float or not abs(score) <= MAX_MAGNITUDE:
        score = finite("score", score)
    if success is not None and success not in (True, False):
        raise InvalidArgumentError(f"success must be True, False or None, got {success!r:.60}")
    success_flag = UNKNOWN if success is None else int(success)
    return length, episode_return, score, success_flag


def checked_metrics(given: Mapping[str, float], declared: Sequence[str]) -> list[float]:
    """Return a value for each declared metric; NaN if the metric is missing or None."""
    _check_declared(given, declared)
    return [
        math.nan if given.get(name) is None else finite(f"metric {name!r}", given[name])
        for name in declared
    ]


def _check_declared(given: Mapping[str, object], declared: Sequence[str]) -> None:
    if not isinstance(given, Mapping):
        raise InvalidArgumentError(f"metrics should be a dict of numbers, got {given!r:.60}")
    undeclared = [name for name in given if name not in declared]
    if undeclared:
        name = undeclared[0]
        hint = suggest(name, declared) if declared else "it has none"
        raise InvalidArgumentError(
            f"the metric {name!r:.60} is not declared under `metrics` in the config; {hint}"
        )


def as_array(
    name: str,
    value: ArrayLike | None,
    dtype: DTypeLike | None,
    shape: tuple[int, ...] | None = None,
) -> np.ndarray:
    """Convert a NumPy, torch or JAX array, on any device, to a NumPy array.

    A last axis of length 1 may follow `shape`, and is dropped. With no `dtype`, the type is kept.
    """
    if value is None:
        raise InvalidArgumentError(f"`{name}` is needed, but was left out")
    if type(value) is np.ndarray and dtype is None and shape in (None, value.shape):
        return value
    if hasattr(value, "detach"):
        tensor = value.detach().cpu()
        if tensor.is_floating_point():
            tensor = tensor.double()  # NumPy has no bfloat16
        value = tensor.numpy()
    elif isinstance(value, list | tuple) and value and hasattr(value[0], "detach"):
        value = [as_array(name, row, None) for row in value]
    array = np.asarray(value)
    if shape is not None:
        if array.shape not in (shape, (*shape, 1)):
            raise InvalidArgumentError(f"{name} should have the shape {shape}, got {array.shape}")
        array = array.reshape(shape)
    return array if dtype is None else array.astype(dtype)


class LaneChoice:
    """The lanes that a call is about, given as a list of lanes or as a mask.

    Attributes:
        lanes: The chosen lanes, none of which is repeated.
    """

    def __init__(self, given: ArrayLike | None, lane_count: int) -> None:
        lanes = np.arange(lane_count) if given is None else as_array("lanes", given, None)
        self._mask = None
        if lanes.dtype == bool:
            self._mask = as_array("a mask of lanes", lanes, None, (lane_count,))
            self.lanes = self._mask.nonzero()[0]
            return
        if lanes.ndim == 2 and 1 in lanes.shape:  # from `np.where`, or torch's `nonzero`
            lanes = lanes.reshape(-1)
        if lanes.ndim != 1 or (len(lanes) and lanes.dtype.kind not in _INTEGER_KINDS):
            raise InvalidArgumentError(
                f"lanes should list whole numbers, or be a mask of {lane_count:,} booleans, "
                f"got {given!r:.60}"
            )
        self.lanes = lanes.astype(np.int64)
        ordered = np.sort(self.lanes, kind="stable")
        if len(lanes) and not 0 <= ordered[0] <= ordered[-1] < lane_count:
            raise InvalidArgumentError(
                f"this worker's lanes are 0 to {lane_count - 1}, got {given!r:.60}"
            )
        repeated = ordered[1:] == ordered[:-1]
        if np.count_nonzero(repeated):
            raise InvalidArgumentError(
                f"lane {ordered[1:][repeated][0]} is listed twice, but plays one episode at a "
                "time. If you meant a mask, give it the type bool"
            )

    def column(self, name: str, given: ArrayLike, allow_nan: bool = False) -> np.ndarray:
        """Return a finite float for each chosen lane. With `allow_nan`, NaN is accepted too.

        If the lanes were given as a mask, `given` may have an entry for the other lanes too.
        """
        try:
            values = as_array(name, given, None)
            if self._mask is not None and values.shape[:1] == self._mask.shape:
                values = values[self.lanes]  # several times as fast as by the mask
            if values.dtype.kind in _TEXT_OR_COMPLEX_KINDS:
                raise TypeError
            values = as_array(name, values, float, self.lanes.shape)
        except InvalidArgumentError:
            raise
        except (TypeError, ValueError):
            raise InvalidArgumentError(f"{name} should be numbers, got {given!r:.60}") from None
        magnitudes = abs(values)
        # Every comparison with NaN is false.
        wrong = magnitudes > MAX_MAGNITUDE if allow_nan else ~(magnitudes <= MAX_MAGNITUDE)
        self.refuse(name, values, wrong, f"finite numbers within ±{MAX_MAGNITUDE:g}")
        return values

    def refuse(self, name: str, values: np.ndarray, wrong: np.ndarray, expected: str) -> None:
        """Raise if any of the values is marked as `wrong`, and name the first such lane."""
        if np.count_nonzero(wrong):
            first = wrong.argmax()
            raise InvalidArgumentError(
                f"{name} must be {expected}, but lane {self.lanes[first]} has {values[first]}"
            )


def checked_outcomes(
    chosen: LaneChoice,
    returns: ArrayLike,
    lengths: ArrayLike,
    successes: ArrayLike | None,
    scores: ArrayLike | None,
    metrics: Mapping[str, ArrayLike] | None,
    declared: Sequence[str],
) -> np.ndarray:
    """Return an `OUTCOME` record for each chosen lane. The caller fills in tickets and levels."""
    metric_columns = len(declared) if metrics else 0
    outcomes = np.empty(len(chosen.lanes), with_metrics(OUTCOME, metric_columns))
    outcomes["episode_return"] = chosen.column("returns", returns)
    steps = chosen.column("lengths", lengths)
    wrong = (steps < 0) | (steps > MAX_STEPS) | (steps != np.floor(steps))
    chosen.refuse("lengths", steps, wrong, f"whole numbers from 0 to {MAX_STEPS}")
    outcomes["length"] = steps
    outcomes["score"] = np.nan if scores is None else chosen.column("scores", scores)
    outcomes["success"] = UNKNOWN
    if successes is not None:
        flags = chosen.column("successes", successes, allow_nan=True)
        not_a_flag = abs(flags * (flags - 1)) > 0  # false for 0, 1 and NaN
        chosen.refuse("successes", flags, not_a_flag, "true, false or NaN")
        outcomes["success"] = np.fmax(flags, UNKNOWN)  # NaN becomes UNKNOWN
    if metrics:
        _check_declared(metrics, declared)
        outcomes["metrics"] = np.nan
        for name, values in metrics.items():
            column = chosen.column(f"metric {name!r}", values, allow_nan=True)
            outcomes["metrics"][:, declared.index(name)] = column
    return outcomes
