"""The number in [0, 1) behind each draw: a low-discrepancy sequence over (worker, lane, ordinal).

Each set bit of the three indices contributes one binary fraction, and the fractions are XORed.
They are the series of x^j / p(x)^k over GF(2), with p = x for the ordinal, x + 1 for the lane
and x² + x + 1 for the worker. By partial fractions, 2^a ordinals of 2^b lanes then fall one in
each of 2^(a+b) equal cells, and workers cost at most a factor of two. Unlike golden-ratio steps,
no lane count resonates, and no draw needs to know how many workers or lanes there are.
"""

from __future__ import annotations

import functools
import hashlib

import numpy as np

from seedsched.core.tickets import LANE_BITS, ORDINAL_BITS, WORKER_BITS

_BITS = 52
_HALF = ORDINAL_BITS // 2


def derive(*parts: int | str) -> int:
    """64 well-mixed bits from a seed and labels; neighbouring seeds share nothing."""
    text = "/".join(map(str, parts)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


def _fractions(polynomial: int, count: int) -> list[int]:
    degree = polynomial.bit_length() - 1
    fractions: list[int] = []
    power = 1
    while len(fractions) < count:
        power = functools.reduce(
            int.__xor__, (power << i for i in range(degree + 1) if polynomial >> i & 1)
        )
        for numerator in reversed(range(degree)):
            rest, quotient = 1 << _BITS + numerator, 0
            while (shift := rest.bit_length() - power.bit_length()) >= 0:
                quotient |= 1 << shift
                rest ^= power << shift
            fractions.append(quotient)
    return fractions[:count]


def _table(fractions: list[int]) -> np.ndarray:
    table = np.zeros(1, dtype=np.int64)
    for fraction in fractions:
        table = np.concatenate([table, table ^ fraction])
    return table


_ORDINAL_LOW = _table(_fractions(0b10, ORDINAL_BITS)[:_HALF])
_ORDINAL_HIGH = _table(_fractions(0b10, ORDINAL_BITS)[_HALF:])
_LANE = _table(_fractions(0b11, LANE_BITS))
_WORKER = _table(_fractions(0b111, WORKER_BITS))


def points(offset: int, worker: int, lanes: np.ndarray, ordinals: np.ndarray) -> np.ndarray:
    """The sequence, turned by `offset`, which makes each single point uniform."""
    bits = _ORDINAL_LOW[ordinals & (1 << _HALF) - 1] ^ _ORDINAL_HIGH[ordinals >> _HALF]
    bits ^= _LANE[lanes] ^ _WORKER[worker]
    return (bits + offset % (1 << _BITS) & (1 << _BITS) - 1) * 2.0**-_BITS
