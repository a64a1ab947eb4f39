"""Checks on what users pass, so that a mistake is refused at the call that made it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from seedsched.core.limits import MAX_MAGNITUDE, MAX_START_LEVEL, MAX_STEPS
from seedsched.core.reports import UNKNOWN
from seedsched.errors import InvalidArgumentError, SnapshotError, suggest

Outcome = tuple[int, float, float, int]  # length, return, score and success, as in a record


def finite(name: str, value: Any) -> float:
    try:
        number = float(value) if not isinstance(value, str | bytes) else None
    except (TypeError, ValueError, OverflowError):
        number = None
    if number is None or not abs(number) <= MAX_MAGNITUDE:
        raise InvalidArgumentError(
            f"{name} must be a finite number (not NaN, and within ±{MAX_MAGNITUDE:g}), "
            f"got {value!r:.60}"
        )
    return number


def whole(name: str, value: Any, low: int = 0, high: int = MAX_STEPS) -> int:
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


def saved_state(state: Any, kind: str, version: int) -> None:
    """Raise unless `state` is what `state_dict()` of a `kind` returned."""
    if not isinstance(state, dict) or state.get("kind") != kind:
        raise SnapshotError(f"this is not the state_dict() of a seedsched {kind}")
    if not isinstance(state.get("version"), int) or state["version"] > version:
        raise SnapshotError(
            f"this {kind} state has format version {state.get('version')}, and this seedsched "
            f"reads up to {version}; upgrade seedsched"
        )


def start_level(value: Any) -> int:
    return whole("start_level", value, 0, MAX_START_LEVEL)


def checked_outcome(
    episode_return: float, length: int, score: float | None, success: bool | None
) -> Outcome:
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
    return length, episode_return, score, UNKNOWN if success is None else int(success)


def checked_metrics(given: Mapping[str, float], declared: Sequence[str]) -> list[float]:
    """Return a value for each declared metric; NaN for one that is missing or None."""
    if not isinstance(given, Mapping):
        raise InvalidArgumentError(f"metrics should be a dict of numbers, got {given!r:.60}")
    for name in given.keys() - set(declared):
        hint = suggest(name, declared) if declared else "it has none"
        raise InvalidArgumentError(
            f"the metric {name!r:.60} is not declared under `metrics` in the config; {hint}"
        )
    return [
        math.nan if given.get(name) is None else finite(f"metric {name!r}", given[name])
        for name in declared
    ]
