"""What a run keeps for its log: how far the log has got."""

from __future__ import annotations

import json
from typing import NamedTuple

from seedsched.errors import InvalidArgumentError

_LONGEST = 256  # as JSON


class LogPosition(NamedTuple):
    """It travels in the run's snapshots, so a resumed log goes on from there, in any folder."""

    iteration: int  # the rounds that were logged
    env_steps: int
    history: str  # a fingerprint of all the rows so far; empty if that is not known

    def to_json(self) -> str:
        return json.dumps(self)

    @classmethod
    def from_json(cls, text: str) -> LogPosition:
        try:
            iteration, env_steps, history = json.loads(text[:_LONGEST])
            counts = all(type(n) is int and 0 <= n <= 2**62 for n in (iteration, env_steps))
            if not counts or not isinstance(history, str):
                raise ValueError("expected two whole numbers and a string")
        except (ValueError, TypeError) as error:
            raise InvalidArgumentError(f"this is no position of a log: {error}") from None
        return cls(iteration, env_steps, history)
