"""Checks how an episode is said to have ended."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from seedsched.core.limits import MAX_MAGNITUDE, MAX_STEPS
from seedsched.core.reports import UNKNOWN
from seedsched.errors import InvalidArgumentError, suggest
from seedsched.run import arguments

Outcome = tuple[int, float, float, int]  # length, return, score and success, as in a record


def checked(
    episode_return: float, length: int, score: float | None, success: bool | None
) -> Outcome:
    if type(episode_return) is not float or not abs(episode_return) <= MAX_MAGNITUDE:
        episode_return = arguments.finite("episode_return", episode_return)
    if type(length) is not int or not 0 <= length <= MAX_STEPS:
        length = arguments.whole("length", length)
    if score is None:
        score = math.nan
    elif type(score) is not float or not abs(score) <= MAX_MAGNITUDE:
        score = arguments.finite("score", score)
    if success is not None and success not in (True, False):
        raise InvalidArgumentError(f"success must be True, False or None, got {success!r:.60}")
    return length, episode_return, score, UNKNOWN if success is None else int(success)


def checked_metrics(given: Mapping[str, float], declared: Sequence[str]) -> list[float]:
    """A value for each declared metric; NaN for one that is missing or None."""
    if not isinstance(given, Mapping):
        raise InvalidArgumentError(f"metrics should be a dict of numbers, got {given!r:.60}")
    for name in given.keys() - set(declared):
        hint = suggest(name, declared) if declared else "it has none"
        raise InvalidArgumentError(
            f"the metric {name!r:.60} is not declared under `metrics` in the config; {hint}"
        )
    return [
        math.nan if given.get(name) is None else arguments.finite(f"metric {name!r}", given[name])
        for name in declared
    ]
