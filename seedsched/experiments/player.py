"""What evaluation needs from a policy. Each trainer's adapter supplies one of these."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

# Episode i always takes row i % ROWS of a batch of ROWS, so that its arithmetic is the same
# however many others play beside it.
ROWS = 16


class Seat(NamedTuple):
    """Where one evaluation episode is played. No two running episodes share a lane or a row."""

    number: int  # the episode's place in the evaluation
    lane: int

    @property
    def row(self) -> int:
        return self.number % ROWS


class Sight(NamedTuple):
    """What an environment returned from a reset or a step."""

    observation: Any
    info: dict[str, Any]
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False


class Player(Protocol):
    """Within `playing()`, each episode gets `begin`, then `act` and `observe` in turn."""

    def playing(self) -> AbstractContextManager[None]:
        """Put the policy in evaluation mode for the length of the block."""

    def begin(self, seat: Seat, sight: Sight) -> None:
        """An episode starts. Forget what was remembered of the seat's last one."""

    def act(self, seats: Sequence[Seat]) -> Sequence[Any]:
        """Return one action for each of the running episodes."""

    def observe(self, seat: Seat, sight: Sight) -> None:
        """Take the result of the seat's last action, the episode's final one included."""
