"""The snapshot container: a checksummed tree of JSON values and arrays, with no pickle.

    "seedsched\\n" | version: u32 | SHA-256 of the rest | payload size: u64 | zlib(payload)
    payload = JSON size: u64 | JSON | the arrays' bytes, in the order they appear in the JSON

Numbers are little-endian.
"""

from __future__ import annotations

import hashlib
import json
import math
import struct
import zlib
from typing import Any

import numpy as np

from seedsched.core.limits import MAX_SNAPSHOT_BYTES
from seedsched.errors import LimitError, SnapshotError

VERSION = 1
_MAGIC = b"seedsched\n"
_HEAD = struct.Struct("<10sI32s")
_SIZE = struct.Struct("<Q")
_ARRAY, _SCALAR = "$array", "$scalar"
_DTYPES = {"|b1", "|i1", "|u1", *(f"<{k}{n}" for k in "iuf" for n in (2, 4, 8))}


def damaged(reason: object) -> SnapshotError:
    return SnapshotError(f"the snapshot is damaged ({reason}); use another copy or an earlier one")


def encode(tree: dict[str, Any]) -> bytes:
    arrays: list[np.ndarray] = []

    def lift(value: Any) -> Any:
        if isinstance(value, np.generic):
            return {_SCALAR: lift(np.asarray(value))}
        if isinstance(value, np.ndarray) and value.dtype.newbyteorder("<").str in _DTYPES:
            arrays.append(np.ascontiguousarray(value, dtype=value.dtype.newbyteorder("<")))
            return {_ARRAY: [arrays[-1].dtype.str, value.shape]}
        raise SnapshotError(
            f"a snapshot cannot hold {type(value).__name__} values; "
            "a strategy's state must be numeric arrays, numbers, text, lists and dicts"
        )

    text = json.dumps(tree, default=lift, separators=(",", ":")).encode()
    size = _SIZE.size + len(text) + sum(array.nbytes for array in arrays)
    if size > MAX_SNAPSHOT_BYTES:
        raise LimitError(
            f"the snapshot would be {size:,} bytes; the limit is {MAX_SNAPSHOT_BYTES:,}"
        )
    packer = zlib.compressobj(1)
    pieces: list[Any] = [
        _SIZE.pack(len(text)),
        text,
        *(a.reshape(-1).view(np.uint8) for a in arrays),
    ]
    body = b"".join([_SIZE.pack(size), *map(packer.compress, pieces), packer.flush()])
    return _HEAD.pack(_MAGIC, VERSION, hashlib.sha256(body).digest()) + body


def decode(blob: bytes) -> dict[str, Any]:
    if not isinstance(blob, bytes | bytearray | memoryview):
        raise SnapshotError(f"a snapshot is bytes, got {type(blob).__name__}")
    view = memoryview(blob)
    if len(view) < _HEAD.size + _SIZE.size or view[: len(_MAGIC)] != _MAGIC:
        raise SnapshotError("this is not a seedsched snapshot, or its start is damaged")
    _, version, digest = _HEAD.unpack_from(view)
    if not 1 <= version <= VERSION:
        raise SnapshotError(
            f"the snapshot has format version {version}, and this seedsched reads up to "
            f"{VERSION}: it is from a newer release (upgrade seedsched), or damaged"
        )
    body = view[_HEAD.size :]
    if hashlib.sha256(body).digest() != digest:
        raise damaged("its checksum does not match")
    (size,) = _SIZE.unpack_from(body)
    if not _SIZE.size <= size <= MAX_SNAPSHOT_BYTES:
        raise damaged(f"it claims {size:,} bytes")
    try:
        return _parse(zlib.decompressobj().decompress(body[_SIZE.size :], size))
    except (
        zlib.error,
        struct.error,
        ValueError,
        TypeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise damaged(error) from None


def _parse(payload: bytes) -> dict[str, Any]:
    position = _SIZE.size + _SIZE.unpack_from(payload)[0]

    def lower(node: dict[str, Any]) -> Any:
        nonlocal position
        if isinstance(node.get(_SCALAR), np.ndarray):
            return node[_SCALAR][()]
        if _ARRAY not in node:
            return node
        dtype, shape = node[_ARRAY]
        if dtype not in _DTYPES or min(shape, default=0) < 0:
            raise ValueError("bad array header")
        array = np.frombuffer(payload, dtype, math.prod(shape), position)
        position += array.nbytes
        return array.reshape(shape).copy()

    tree = json.loads(payload[_SIZE.size : position], object_hook=lower)
    if position != len(payload) or not isinstance(tree, dict):
        raise ValueError("its parts do not add up")
    return tree


def like(saved: Any, template: Any, name: str) -> Any:
    """`saved`, if it has the type and shape of `template` and is finite; else ValueError."""
    if isinstance(template, np.ndarray):
        fits = isinstance(saved, np.ndarray) and saved.dtype == template.dtype
        fits = fits and saved.shape == template.shape and bool(np.isfinite(saved).all())
    else:
        fits = type(saved) is type(template)
        if fits and isinstance(saved, int | float):
            fits = 0 <= saved < 2**62
    if not fits:
        raise ValueError(f"{name} does not fit the run's config")
    return saved
