"""Short hashes of nested data, equal exactly when the data is equal bit for bit."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Mapping

import numpy as np

from seedsched.errors import InvalidArgumentError


def fingerprint(*values: object) -> str:
    """Return 16 hex digits for arrays, tensors, numbers and text, nested in lists and dicts."""
    digest = hashlib.sha256()
    feed(digest, values)
    return digest.hexdigest()[:16]


def feed(digest: hashlib._Hash, value: object) -> None:
    """Add a value to a hash, with its type and size, so that unequal values give unequal bytes."""
    if hasattr(value, "detach"):  # a PyTorch tensor
        tensor = value.detach().cpu()
        if "bfloat" in str(tensor.dtype):
            tensor = tensor.float()  # NumPy has no bfloat16, and float32 holds it exactly
        value = tensor.numpy()
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    if isinstance(value, np.ndarray | np.generic | float):
        array = np.asarray(value, order="C")
        digest.update(f"{array.dtype.str}{array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    elif isinstance(value, bytes | str | int) or value is None:
        data = value if isinstance(value, bytes) else str(value).encode()
        digest.update(f"{type(value).__name__}{len(data)}:".encode() + data)
    elif isinstance(value, Mapping):
        feed(digest, [(str(key), value[key]) for key in sorted(value, key=str)])
    elif isinstance(value, list | tuple):
        digest.update(f"[{len(value)}".encode())
        for item in value:
            feed(digest, item)
    elif dataclasses.is_dataclass(value):
        feed(digest, [getattr(value, field.name) for field in dataclasses.fields(value)])
    elif hasattr(value, "state_dict"):
        feed(digest, value.state_dict())
    else:
        raise InvalidArgumentError(f"cannot take the fingerprint of a {type(value).__name__}")


def derive_seed(*parts: int | str) -> int:
    """Return 64 well-mixed bits from a seed and labels; neighbouring seeds share nothing."""
    text = "/".join(map(str, parts)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")
