"""A ticket is one int64 that names a draw. Each draw also has a quantile, which picks its level.

From the highest bits to the lowest, a ticket has these fields:

    round (16 bits) | worker (13 bits) | lane (12 bits) | ordinal (22 bits)

The ordinal counts a lane's draws within one round. Only the round's low 16 bits are kept, so a
ticket that is older than 65,535 rounds passes for a younger ticket.

The lane field holds 4,096 lanes, which are *block* 0. Each further block of 4,096 lanes is marked
by its own range among the highest values of the ordinal field. No lane of block 0 reaches those
values, since so many reports cannot be pending.

A quantile is in [0, 1). For one ordinal, the lanes' quantiles are a scrambled van der Corput
sequence. So 2^b lanes fall one in each of 2^b equal cells, and no draw needs to know how many other
draws there will be.

Each ordinal is scrambled independently. Whether a lane gets to its next ordinal in a round depends
on the lengths of its earlier episodes, so any link between two ordinals would bias what is played.

Unscrambled, two points can lie just either side of a cell's edge, and so on the same level. Any two
scrambled points are distributed as under Owen's scrambling: each is uniform within its cell. Draws
then repeat a level no more often than independent draws, whatever the levels' probabilities.
"""

from __future__ import annotations

from typing import TypeVar

import numpy as np

from seedsched.core.hashing import derive_seed
from seedsched.core.limits import MAX_DRAWS_PER_HIGH_LANE, MAX_DRAWS_PER_LANE

# The functions on tickets take integers or arrays. To serve both at full speed, they multiply by a
# condition where other code would use `if` or `np.where`.
Ints = TypeVar("Ints", int, np.ndarray)

ROUND_BITS = 16
WORKER_BITS = 13
LANE_BITS = 12
ORDINAL_BITS = 22
_ROUND_SHIFT = ORDINAL_BITS + LANE_BITS + WORKER_BITS
_ROUND_MASK = (1 << ROUND_BITS) - 1
_WORKER_MASK = (1 << WORKER_BITS) - 1
_LANE_MASK = (1 << LANE_BITS) - 1
_ORDINAL_MASK = (1 << ORDINAL_BITS) - 1
_WORKER_AND_LANE_BITS = WORKER_BITS + LANE_BITS
_WORKER_AND_LANE_MASK = (1 << _WORKER_AND_LANE_BITS) - 1

_FLOAT_BITS = 53  # the precision of a float64
_ONE = np.uint64(1)
_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)


def pack(round: int, worker: int, lane: Ints, ordinal: Ints) -> Ints:
    """Return the ticket of a draw."""
    block = lane >> LANE_BITS
    block_start = (block > 0) * (MAX_DRAWS_PER_LANE + block * MAX_DRAWS_PER_HIGH_LANE)
    round_field = (round & _ROUND_MASK) << _ROUND_SHIFT
    worker_and_lane = (worker << LANE_BITS) | (lane & _LANE_MASK)
    return round_field | (worker_and_lane << ORDINAL_BITS) | (block_start + ordinal)


def most_draws(lanes: np.ndarray) -> np.ndarray:
    """Return how many ordinals each of these lanes has in a round."""
    return np.where(lanes > _LANE_MASK, MAX_DRAWS_PER_HIGH_LANE, MAX_DRAWS_PER_LANE)


def _block(ticket: Ints) -> Ints:
    """Return the block of 4,096 lanes that the ticket's lane is in."""
    past_block_0 = (ticket & _ORDINAL_MASK) - MAX_DRAWS_PER_LANE
    return (past_block_0 > 0) * past_block_0 // MAX_DRAWS_PER_HIGH_LANE


def round_bits(ticket: Ints) -> Ints:
    """Return the low 16 bits of the round of the draw."""
    return ticket >> _ROUND_SHIFT


def age(ticket: Ints, round: int) -> Ints:
    """Return the rounds since the draw."""
    return (round - round_bits(ticket)) & _ROUND_MASK


def lane_id(ticket: Ints) -> Ints:
    """Return the lane's id among the lanes of all workers. Its fields are block | worker | lane."""
    worker_and_lane = (ticket >> ORDINAL_BITS) & _WORKER_AND_LANE_MASK
    return (_block(ticket) << _WORKER_AND_LANE_BITS) | worker_and_lane


def id_of_lane(worker: int, lane: Ints) -> Ints:
    """Return the `lane_id` that the tickets of this worker and lane have."""
    block = lane >> LANE_BITS
    return (block << _WORKER_AND_LANE_BITS) | (worker << LANE_BITS) | (lane & _LANE_MASK)


def worker_of_id(lane_id: Ints) -> Ints:
    return (lane_id >> LANE_BITS) & _WORKER_MASK


def worker(ticket: Ints) -> Ints:
    return worker_of_id(ticket >> ORDINAL_BITS)


def lane(ticket: Ints) -> Ints:
    lane_in_block = (ticket >> ORDINAL_BITS) & _LANE_MASK
    return (_block(ticket) << LANE_BITS) | lane_in_block


def ordinal(ticket: Ints) -> Ints:
    field = ticket & _ORDINAL_MASK
    rounded_down = field & -MAX_DRAWS_PER_HIGH_LANE  # to a multiple of that power of two
    block_start = (field >= MAX_DRAWS_PER_LANE) * rounded_down
    return field - block_start


def serial(ticket: Ints, round: int) -> Ints:
    """Return an integer that grows with every draw of one lane, across rounds."""
    round_of_draw = round - age(ticket, round)
    return (round_of_draw << ORDINAL_BITS) | ordinal(ticket)


def quantiles(key: str, lanes: np.ndarray, ordinals: np.ndarray) -> np.ndarray:
    """Return the quantile of each lane and ordinal. Different keys give independent quantiles."""
    shuffle, factor, shift = _random_bits(key, ordinals)
    # In a product or a sum, carries run upward, so each bit is flipped only by the lower bits.
    # The first product shuffles each aligned group of 2^b lanes, or else some lanes would always
    # share a cell. The second scrambles the digits. `| _ONE` makes a factor odd, and so invertible.
    digits = _reversed(_reversed(lanes.astype(np.uint64)) * (shuffle | _ONE))
    fractions = _reversed(digits * (factor | _ONE) + shift)
    return (fractions >> np.uint64(64 - _FLOAT_BITS)) * 2.0**-_FLOAT_BITS


def _random_bits(key: str, ordinals: np.ndarray) -> np.ndarray:
    """Return three words for each ordinal, from SplitMix64 (Steele et al., 2014)."""
    steps = (3 * ordinals + np.arange(3)[:, None]).astype(np.uint64)
    words = steps * np.uint64(0x9E3779B97F4A7C15) + np.uint64(derive_seed(key))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words ^= words >> np.uint64(shift)
        words *= np.uint64(factor)
    return words ^ (words >> np.uint64(31))


def _reversed(words: np.ndarray) -> np.ndarray:
    """Return each word with its 64 bits in the opposite order."""
    return _REVERSED_BYTES.take(words.view(np.uint8)).view(np.uint64).byteswap()
