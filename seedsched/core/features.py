"""Vectors of features for a pool's levels, packed so that a config can hold millions of numbers."""

from __future__ import annotations

import base64
from collections.abc import Sequence

import numpy as np
import pydantic
from numpy.typing import ArrayLike

from seedsched.core.limits import MAX_FEATURES
from seedsched.core.validation import Int, Model


class Features(Model):
    width: Int = pydantic.Field(ge=1, description="The numbers for each level.")
    float32: str = pydantic.Field(repr=False, description="All rows, little-endian, in base64.")

    @classmethod
    def of(cls, rows: ArrayLike) -> Features:
        try:
            with np.errstate(over="ignore"):
                array = np.asarray(rows).astype("<f4", casting="same_kind")
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"should be a NumPy array or lists, of numbers: {error}") from None
        if array.ndim != 2:
            raise ValueError(f"should have the shape (levels, features), not {array.shape}")
        text = base64.b64encode(array.tobytes()).decode()
        return cls.model_validate({"width": array.shape[1], "float32": text})

    @pydantic.model_validator(mode="after")
    def _check(self) -> Features:
        finite = np.isfinite(self.array()).all(axis=1)
        if not finite.all():
            raise ValueError(f"row {finite.argmin()} has a number that is not finite as a float32")
        return self

    @property
    def size(self) -> int:
        """How many numbers all rows hold. Three float32 take 16 characters of base64."""
        return len(self.float32) * 3 // 16

    def array(self) -> np.ndarray:
        data = base64.b64decode(self.float32, validate=True)
        return np.frombuffer(data, "<f4").reshape(-1, self.width)


def check_features(by_pool: Sequence[Features | None]) -> None:
    """Raise ValueError unless the features of one run's pools make one table, within the limit."""
    widths = [features.width if features else 0 for features in by_pool]
    if len(set(widths)) > 1:
        raise ValueError(f"give every pool as many features for each level; they have {widths}")
    count = sum(features.size for features in by_pool if features)
    if count > MAX_FEATURES:
        raise ValueError(
            f"a run's features are limited to {MAX_FEATURES:,} numbers, not {count:,}. Use fewer "
            "dimensions, or have your strategy load them from a file"
        )
