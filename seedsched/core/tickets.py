"""A ticket is one int64 that names a draw: its round, worker, lane and ordinal.

Only the round's low 16 bits are kept. Tickets expire long before those repeat.
Each function takes integers or arrays of them.
"""

from __future__ import annotations

from typing import Any

ORDINAL_BITS, LANE_BITS, WORKER_BITS, ROUND_BITS = 22, 12, 13, 16
_ROUND_SHIFT = ORDINAL_BITS + LANE_BITS + WORKER_BITS
_ROUND_MASK = (1 << ROUND_BITS) - 1


def pack(round: int, worker: Any, lane: Any, ordinal: Any) -> Any:
    return (
        (round & _ROUND_MASK) << _ROUND_SHIFT
        | (worker << LANE_BITS | lane) << ORDINAL_BITS
        | ordinal
    )


def round_bits(ticket: Any) -> Any:
    return ticket >> _ROUND_SHIFT


def age(ticket: Any, round: int) -> Any:
    """Rounds since the draw."""
    return (round - round_bits(ticket)) & _ROUND_MASK


def slot(ticket: Any) -> Any:
    """Worker and lane as one number."""
    return ticket >> ORDINAL_BITS & (1 << WORKER_BITS + LANE_BITS) - 1


def worker(ticket: Any) -> Any:
    return slot(ticket) >> LANE_BITS


def lane(ticket: Any) -> Any:
    return slot(ticket) & (1 << LANE_BITS) - 1


def ordinal(ticket: Any) -> Any:
    return ticket & (1 << ORDINAL_BITS) - 1


def serial(ticket: Any, round: int) -> Any:
    """A number that grows with every draw of one lane, across rounds."""
    return (round - age(ticket, round)) << ORDINAL_BITS | ordinal(ticket)
