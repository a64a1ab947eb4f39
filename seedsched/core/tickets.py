"""A ticket is one int64 that names a draw: its round, worker, lane and ordinal.

Only the round's low 16 bits are kept. Tickets expire long before those repeat.
The functions on tickets take integers or arrays of them.

The lane's field holds 4,096 lanes. Each further block of 4,096 has a share of the highest values of
the ordinal's field, which no lane reaches, since that many reports cannot be pending.

Each draw also has a quantile in [0, 1), from a scrambled digital net over lanes and ordinals.
Its binary digits are the XOR of its ordinal's and of one column of Pascal's triangle mod 2 for each
set bit of its lane. So 2^a ordinals of 2^b lanes fall one in each of 2^(a+b) equal cells, and no
draw needs to know how many others there will be.

Unscrambled, two points can lie just either side of a cell's edge, and so on the same level. Any two
scrambled points are distributed as under Owen's scrambling: each is uniform within its cell. Draws
then repeat a level no more often than independent ones, whatever the levels' probabilities.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from seedsched.core.hashing import derive_seed
from seedsched.core.limits import MAX_DRAWS_PER_HIGH_LANE, MAX_DRAWS_PER_LANE

ORDINAL_BITS, LANE_BITS, WORKER_BITS, ROUND_BITS = 22, 12, 13, 16
_ROUND_SHIFT = ORDINAL_BITS + LANE_BITS + WORKER_BITS
_ROUND_MASK = (1 << ROUND_BITS) - 1
_LANE_MASK, _ORDINAL_MASK = (1 << LANE_BITS) - 1, (1 << ORDINAL_BITS) - 1
_ID_BITS = WORKER_BITS + LANE_BITS

_DIGITS = 53  # that a float holds
_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)


def pack(round: int, worker: Any, lane: Any, ordinal: Any) -> Any:
    block = lane >> LANE_BITS
    return (
        (round & _ROUND_MASK) << _ROUND_SHIFT
        | (worker << LANE_BITS | lane & _LANE_MASK) << ORDINAL_BITS
        | (block > 0) * (MAX_DRAWS_PER_LANE + block * MAX_DRAWS_PER_HIGH_LANE) + ordinal
    )


def most_draws(lanes: np.ndarray) -> np.ndarray:
    """Return how many ordinals each of these lanes has in a round."""
    return np.where(lanes >> LANE_BITS, MAX_DRAWS_PER_HIGH_LANE, MAX_DRAWS_PER_LANE)


def _block(ticket: Any) -> Any:
    past = (ticket & _ORDINAL_MASK) - MAX_DRAWS_PER_LANE
    return (past > 0) * past // MAX_DRAWS_PER_HIGH_LANE


def round_bits(ticket: Any) -> Any:
    return ticket >> _ROUND_SHIFT


def age(ticket: Any, round: int) -> Any:
    """Return the rounds since the draw."""
    return (round - round_bits(ticket)) & _ROUND_MASK


def lane_id(ticket: Any) -> Any:
    """Return worker and lane as one number."""
    return _block(ticket) << _ID_BITS | ticket >> ORDINAL_BITS & (1 << _ID_BITS) - 1


def id_of_lane(worker: int, lane: Any) -> Any:
    return lane >> LANE_BITS << _ID_BITS | worker << LANE_BITS | lane & _LANE_MASK


def worker_of_id(lane_id: Any) -> Any:
    return lane_id >> LANE_BITS & (1 << WORKER_BITS) - 1


def worker(ticket: Any) -> Any:
    return worker_of_id(ticket >> ORDINAL_BITS)


def lane(ticket: Any) -> Any:
    return _block(ticket) << LANE_BITS | ticket >> ORDINAL_BITS & _LANE_MASK


def ordinal(ticket: Any) -> Any:
    field = ticket & _ORDINAL_MASK
    return field - (field >= MAX_DRAWS_PER_LANE) * (field & -MAX_DRAWS_PER_HIGH_LANE)


def serial(ticket: Any, round: int) -> Any:
    """Return a number that grows with every draw of one lane, across rounds."""
    return (round - age(ticket, round)) << ORDINAL_BITS | ordinal(ticket)


def _digit_table(bits: range) -> np.ndarray:
    """Return the digits for each value of these bits of a lane.

    A number's lowest bit is its first.
    """
    table = np.zeros(1, np.uint64)
    for bit in bits:
        column = sum(1 << row for row in range(_DIGITS) if row & bit == bit)  # Lucas's theorem
        table = np.concatenate([table, table ^ np.uint64(column)])
    return table


_LOW_DIGITS = _digit_table(range(LANE_BITS))
_HIGH_DIGITS = _digit_table(range(LANE_BITS, LANE_BITS + WORKER_BITS))


def quantiles(key: str, lanes: np.ndarray, ordinals: np.ndarray) -> np.ndarray:
    """Return the quantile of each lane and ordinal. Those of different keys are independent."""
    digits = _LOW_DIGITS[lanes & _LANE_MASK] ^ _HIGH_DIGITS.take(lanes >> LANE_BITS, mode="wrap")
    digits ^= ordinals.astype(np.uint64)
    # Carries run upward, so each digit is flipped by the ones before it and never by later ones.
    digits *= np.uint64(derive_seed(key, "factor") | 1)
    digits += np.uint64(derive_seed(key, "shift"))
    fractions = _REVERSED_BYTES.take(digits.astype("<u8", copy=False).view(np.uint8)).view(">u8")
    return (fractions >> np.uint64(64 - _DIGITS)) * 2.0**-_DIGITS
