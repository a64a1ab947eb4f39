"""The snapshot container: a checksummed tree of JSON values and arrays, with no pickle.

    "seedsched\\n" | version: u32 | SHA-256 of the rest | payload size: u64 | zlib(payload)
    payload = JSON size: u64 | JSON | the arrays' bytes, in the order they appear in the JSON

Numbers are little-endian. `RunState.state_dict` gives the keys of a run's tree.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from seedsched.core.limits import MAX_SNAPSHOT_BYTES
from seedsched.errors import LimitError, SnapshotError

T = TypeVar("T")

VERSION = 7  # when it rises, the version in daemon/database.py must rise too
_MAGIC = b"seedsched\n"
_HEAD = struct.Struct("<10sI32s")
_SIZE = struct.Struct("<Q")
# The JSON keys that stand for an array and for a NumPy scalar.
_ARRAY = "$array"
_SCALAR = "$scalar"
_DTYPES = {"|b1", "|i1", "|u1", "<i2", "<i4", "<i8", "<u2", "<u4", "<u8", "<f2", "<f4", "<f8"}
_PIECE_BYTES = 1 << 20
_MOST_EXPANSION = 256  # `encode` uses zlib's level 1, which cannot compress by more than this


def damaged(reason: object) -> SnapshotError:
    return SnapshotError(f"the snapshot is damaged ({reason}); use another copy or an earlier one")


def _split(tree: dict[str, Any]) -> tuple[bytes, list[np.ndarray]]:
    """Return the JSON of a tree, and the arrays that it refers to."""
    arrays: list[np.ndarray] = []

    def to_json(value: object) -> object:
        if isinstance(value, np.generic):
            return {_SCALAR: to_json(np.asarray(value))}
        if isinstance(value, np.ndarray) and value.dtype.newbyteorder("<").str in _DTYPES:
            arrays.append(np.ascontiguousarray(value, dtype=value.dtype.newbyteorder("<")))
            return {_ARRAY: [arrays[-1].dtype.str, value.shape]}
        kind = f"{value.dtype} array" if isinstance(value, np.ndarray) else type(value).__name__
        raise SnapshotError(
            f"a snapshot cannot hold {kind} values; "
            "a strategy's state must be numeric arrays, numbers, text, lists and dicts"
        )

    return json.dumps(tree, default=to_json, separators=(",", ":")).encode(), arrays


def keeping_scalars(value: object) -> object:
    """Mark each `np.float64`. It is a subclass of float, so JSON would otherwise lose its type."""
    if isinstance(value, dict):
        return {key: keeping_scalars(item) for key, item in value.items()}
    if isinstance(value, list):
        return [keeping_scalars(item) for item in value]
    if isinstance(value, np.float64):
        return {_SCALAR: np.asarray(value)}
    return value


def measure(tree: dict[str, Any]) -> int:
    """Return the bytes that a tree adds to a payload."""
    text, arrays = _split(tree)
    return len(text) + sum(array.nbytes for array in arrays)


def encode(tree: dict[str, Any]) -> bytes:
    text, arrays = _split(tree)
    size = _SIZE.size + len(text) + sum(array.nbytes for array in arrays)
    if size > MAX_SNAPSHOT_BYTES:
        raise LimitError(
            f"the snapshot would be {size:,} bytes; the limit is {MAX_SNAPSHOT_BYTES:,}"
        )
    compressor = zlib.compressobj(1)
    pieces: list[bytes | memoryview] = [_SIZE.pack(len(text)), text]
    pieces += [array.reshape(-1).view(np.uint8).data for array in arrays]
    body = [_SIZE.pack(size), *(compressor.compress(piece) for piece in pieces), compressor.flush()]
    digest = hashlib.sha256()
    for part in body:
        digest.update(part)
    return b"".join([_HEAD.pack(_MAGIC, VERSION, digest.digest()), *body])


class _Payload:
    """A snapshot whose header and checksum are valid. It is decompressed only as it is read."""

    def __init__(self, blob: bytes) -> None:
        if not isinstance(blob, bytes | bytearray | memoryview):
            raise SnapshotError(f"a snapshot is bytes, got {type(blob).__name__}")
        view = memoryview(blob)
        if len(view) < _HEAD.size + _SIZE.size or view[: len(_MAGIC)] != _MAGIC:
            raise SnapshotError("this is not a seedsched snapshot, or its start is damaged")
        _, self.version, digest = _HEAD.unpack_from(view)
        if not 1 <= self.version <= VERSION:
            raise SnapshotError(
                f"the snapshot has format version {self.version}, and this seedsched reads up to "
                f"{VERSION}: it is from a newer release (upgrade seedsched), or damaged"
            )
        body = view[_HEAD.size :]
        if hashlib.sha256(body).digest() != digest:
            raise damaged("its checksum does not match")
        (self.size,) = _SIZE.unpack_from(body)
        if not _SIZE.size <= self.size <= MAX_SNAPSHOT_BYTES:
            raise damaged(f"it claims {self.size:,} bytes")
        self.unread = self.size
        self.compressed_size = len(body)
        self._inputs = (
            body[i : i + _PIECE_BYTES] for i in range(_SIZE.size, len(body), _PIECE_BYTES)
        )
        self._inflater = zlib.decompressobj()

    def pieces(self, count: int) -> Iterator[bytes]:
        """Yield the next `count` bytes of the payload, in pieces."""
        if count > self.unread:
            raise ValueError("its parts do not add up")
        self.unread -= count
        while count:
            data = self._inflater.unconsumed_tail or next(self._inputs, b"")
            piece = self._inflater.decompress(data, min(count, _PIECE_BYTES))
            if not piece and (not data or self._inflater.eof):
                raise ValueError("it is cut short")
            count -= len(piece)
            yield piece

    def text_bytes(self) -> int:
        """Read the length of the JSON, which comes first."""
        (length,) = _SIZE.unpack(b"".join(self.pieces(_SIZE.size)))
        if length > max(_PIECE_BYTES, _MOST_EXPANSION * self.compressed_size):
            raise ValueError(f"it expands to {length:,} bytes of JSON, which seedsched never wrote")
        return length

    def array(self, dtype: str, shape: list[int]) -> np.ndarray:
        count = math.prod(shape) * np.dtype(dtype).itemsize
        array = np.empty(min(count, self.unread), np.uint8)  # a damaged shape may be huge
        position = 0
        for piece in self.pieces(count):
            array[position : position + len(piece)] = np.frombuffer(piece, np.uint8)
            position += len(piece)
        return array.view(dtype).reshape(shape)


@contextlib.contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except (zlib.error, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise damaged(error) from None


def _parse(
    payload: _Payload, read_array: Callable[[str, list[int]], np.ndarray | None]
) -> dict[str, Any]:
    def from_json(node: dict[str, Any]) -> object:
        if isinstance(node.get(_SCALAR), np.ndarray):
            return node[_SCALAR][()]  # the scalar in an array of no dimensions
        if _ARRAY not in node:
            return node
        dtype, shape = node[_ARRAY]
        if dtype not in _DTYPES or not all(type(n) is int and n >= 0 for n in shape):
            raise ValueError("bad array header")
        return read_array(dtype, shape)

    with _as_damage():
        json_bytes = payload.text_bytes()
        tree = json.loads(b"".join(payload.pieces(json_bytes)), object_hook=from_json)
    if not isinstance(tree, dict):
        raise damaged("its parts do not add up")
    return tree


def version_of(blob: bytes) -> int:
    """Return the format version of a snapshot that `decode` or `outline` has accepted."""
    return _HEAD.unpack_from(blob)[1]


def decode(blob: bytes) -> dict[str, Any]:
    payload = _Payload(blob)
    tree = _parse(payload, payload.array)
    if payload.unread:
        raise damaged("its parts do not add up")
    return tree


def outline(blob: bytes) -> dict[str, Any]:
    """Return the tree with None for each array. No array is decompressed."""
    return _parse(_Payload(blob), lambda dtype, shape: None)


def sizes(blob: bytes) -> tuple[int, int]:
    """Return the bytes of the JSON and of the arrays, without reading either."""
    payload = _Payload(blob)
    with _as_damage():
        json_bytes = payload.text_bytes()
    return json_bytes, max(0, payload.unread - json_bytes)


def like(saved: Any, template: T, name: str) -> T:
    """Return `saved`, or raise ValueError unless it has the type and shape of `template`.

    An array must also be finite, and a number must be from 0 to 2**62.
    """
    if isinstance(template, np.ndarray):
        fits = (
            isinstance(saved, np.ndarray)
            and saved.dtype == template.dtype
            and saved.shape == template.shape
            and bool(np.isfinite(saved).all())
        )
    else:
        fits = type(saved) is type(template)
        if fits and isinstance(saved, int | float):
            fits = 0 <= saved < 2**62
    if not fits:
        raise ValueError(f"{name} does not fit the run's config")
    return saved
