"""Reads the arrays that a trainer passes, NumPy's or torch's, and checks their shapes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from seedsched.core.strategies.plr import POLICY_SCORES
from seedsched.errors import InvalidArgumentError


def array(
    name: str,
    value: ArrayLike | None,
    dtype: DTypeLike | None,
    shape: tuple[int, ...] | None = None,
) -> np.ndarray:
    """A `dtype` of None keeps the value's own. A last axis of length 1 may follow `shape`."""
    if value is None:
        raise InvalidArgumentError(f"this score needs `{name}`")
    if hasattr(value, "detach"):
        tensor = value.detach().cpu()
        value = (tensor.double() if tensor.is_floating_point() else tensor).numpy()
    elif isinstance(value, list | tuple) and value and hasattr(value[0], "detach"):
        value = [array(name, row, None) for row in value]
    found = np.asarray(value)
    if shape is not None:
        if found.shape not in (shape, (*shape, 1)):
            raise InvalidArgumentError(f"{name} should have the shape {shape}, got {found.shape}")
        found = found.reshape(shape)
    return found if dtype is None else found.astype(dtype)


class Signals(NamedTuple):
    """What a score is computed from. Each array has a row for each step, and a column a lane."""

    rewards: np.ndarray
    values: np.ndarray  # with one more row, for the observations after the last step
    logits: np.ndarray | None
    raw_rewards: np.ndarray | None  # if `rewards` were normalised

    @classmethod
    def read(
        cls,
        score: str,
        shape: tuple[int, ...],
        *,
        rewards: ArrayLike | None,
        values: ArrayLike | None,
        last_values: ArrayLike | None,
        logits: ArrayLike | None,
        raw_rewards: ArrayLike | None,
    ) -> Signals:
        """Only the arrays that `score` needs must be given."""
        raw = None if raw_rewards is None else array("raw_rewards", raw_rewards, float, shape)
        if score not in POLICY_SCORES:
            gains = array("rewards", rewards, float, shape)
            return cls(gains, _values(values, last_values, shape), None, raw)
        policy = array("logits", logits, float)
        if policy.ndim != 3 or policy.shape[:2] != shape:
            raise InvalidArgumentError(
                f"logits should have the shape {(*shape, 'actions')}, got {policy.shape}"
            )
        return cls(np.zeros(shape), np.zeros((shape[0] + 1, shape[1])), policy, raw)


def _values(values: ArrayLike | None, last: ArrayLike | None, shape: tuple[int, ...]) -> np.ndarray:
    given = array("values", values, float)
    if last is None:
        if given.shape[:1] == shape[:1]:
            raise InvalidArgumentError("pass last_values, or values with one row more than rewards")
        return array("values", given, float, (shape[0] + 1, shape[1]))
    last = array("last_values", array("last_values", last, float).reshape(-1), float, shape[1:])
    return np.vstack([array("values", given, float, shape), last])
