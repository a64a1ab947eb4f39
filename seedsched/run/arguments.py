"""Checks on what users pass, so that a mistake is refused at the call that made it."""

from __future__ import annotations

from typing import Any

from seedsched.core.limits import MAX_MAGNITUDE, MAX_START_LEVEL, MAX_STEPS
from seedsched.errors import InvalidArgumentError, SnapshotError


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
