"""The number in [0, 1) behind each draw: a scrambled digital net over lanes and ordinals.

A point's binary digits are the XOR of its ordinal's and of one column of Pascal's triangle mod 2
for each set bit of its lane. So 2^a ordinals of 2^b lanes fall one in each of 2^(a+b) equal cells,
and no draw needs to know how many others there will be.

Unscrambled, two points can lie just either side of a cell's edge, and so on the same level. Any two
scrambled points are distributed as under Owen's scrambling: each is uniform within its cell. Draws
then repeat a level no more often than independent ones, whatever the levels' probabilities.
"""

from __future__ import annotations

import hashlib

import numpy as np

from seedsched.core.tickets import LANE_BITS, WORKER_BITS

_DIGITS = 53  # that a float holds
_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)


def derive(*parts: int | str) -> int:
    """64 well-mixed bits from a seed and labels; neighbouring seeds share nothing."""
    text = "/".join(map(str, parts)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


def _digit_table(bits: range) -> np.ndarray:
    """The digits for each value of these bits of a lane. A number's lowest bit is its first."""
    table = np.zeros(1, np.uint64)
    for bit in bits:
        column = sum(1 << row for row in range(_DIGITS) if row & bit == bit)  # Lucas's theorem
        table = np.concatenate([table, table ^ np.uint64(column)])
    return table


_LOW_DIGITS = _digit_table(range(LANE_BITS))
_HIGH_DIGITS = _digit_table(range(LANE_BITS, LANE_BITS + WORKER_BITS))


def points(key: str, lanes: np.ndarray, ordinals: np.ndarray) -> np.ndarray:
    """The point of each lane and ordinal. Those of different keys are independent."""
    digits = _LOW_DIGITS[lanes % len(_LOW_DIGITS)] ^ _HIGH_DIGITS[lanes >> LANE_BITS]
    digits ^= ordinals.astype(np.uint64)
    # Carries run upward, so each digit is flipped by the ones before it and never by later ones.
    digits *= np.uint64(derive(key, "factor") | 1)
    digits += np.uint64(derive(key, "shift"))
    fractions = _REVERSED_BYTES[digits.astype("<u8", copy=False).view(np.uint8)].view(">u8")
    return (fractions >> np.uint64(64 - _DIGITS)) * 2.0**-_DIGITS
