"""A ticket is one int64 that names a draw: its round, worker, lane and ordinal.

Only the round's low 16 bits are kept. A ticket that outlasts those passes for a younger one.
The functions on tickets take integers or arrays of them.

The lane's field holds 4,096 lanes. Each further block of 4,096 has a share of the highest values of
the ordinal's field, which no lane reaches, since that many reports cannot be pending.

Each draw also has a quantile in [0, 1). Those of one ordinal are a scrambled van der Corput
sequence over the lanes. So 2^b lanes fall one in each of 2^b equal cells, and no draw needs to know
how many others there will be.

Each ordinal is scrambled independently. Whether a lane gets to its next ordinal in a round depends
on the lengths of its earlier levels, so any link between the two would bias what is played.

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
_ONE = np.uint64(1)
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


def quantiles(key: str, lanes: np.ndarray, ordinals: np.ndarray) -> np.ndarray:
    """Return the quantile of each lane and ordinal. Those of different keys are independent."""
    shuffle, factor, shift = _random_bits(key, ordinals)
    # Carries run upward, so each bit is flipped by the lower ones and never by the higher.
    # First that shuffles the lanes within each block of 2^b, or some would always share a cell.
    digits = _reversed(_reversed(lanes.astype(np.uint64)) * (shuffle | _ONE))
    fractions = _reversed(digits * (factor | _ONE) + shift)
    return (fractions >> np.uint64(64 - _DIGITS)) * 2.0**-_DIGITS


def _random_bits(key: str, ordinals: np.ndarray) -> np.ndarray:
    """Return three words for each ordinal, from SplitMix64 (Steele et al., 2014)."""
    steps = (3 * ordinals + np.arange(3)[:, None]).astype(np.uint64)
    words = steps * np.uint64(0x9E3779B97F4A7C15) + np.uint64(derive_seed(key))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words ^= words >> np.uint64(shift)
        words *= np.uint64(factor)
    return words ^ words >> np.uint64(31)


def _reversed(words: np.ndarray) -> np.ndarray:
    """Return each word with its 64 bits in the opposite order."""
    return _REVERSED_BYTES.take(words.view(np.uint8)).view(np.uint64).byteswap()
