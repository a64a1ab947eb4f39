"""Pins and weights, by which a user overrides the strategy's draws."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from seedsched.core import limits
from seedsched.core.distributions import Weighted
from seedsched.core.level_ids import Catalog
from seedsched.core.part import Part
from seedsched.core.strategies import Draws, no_levels, renumber
from seedsched.errors import ConfigError, InvalidArgumentError, LimitError

ALL_LANES = -1


class Pinned(NamedTuple):
    worker: int
    lane: int
    levels: np.ndarray
    total: int  # how many levels the pin has; `levels` may list only the first few


@dataclass
class Steering(Part):
    """Pins and weights, by level index. Once loaded, a `Steering` is replaced and never changed."""

    pins: Mapping[tuple[int, int], np.ndarray] = field(default_factory=dict)  # by worker and lane
    weighted: np.ndarray = field(default_factory=no_levels)  # sorted; empty if no weights are set
    weights: np.ndarray = field(default_factory=lambda: np.empty(0))

    def __bool__(self) -> bool:
        return bool(self.pins) or self.overrides

    @property
    def overrides(self) -> bool:
        """Whether weights replace the strategy on every lane that is not pinned."""
        return len(self.weighted) > 0

    @functools.cached_property
    def _by_weight(self) -> Weighted:
        return Weighted(self.weights)

    def with_pin(self, worker: int, lane: int, levels: np.ndarray) -> Steering:
        """Set a pin, or with no levels lift it. Lifting `ALL_LANES` lifts all the worker's pins."""
        if not (0 <= worker < limits.MAX_WORKERS and ALL_LANES <= lane < limits.MAX_LANES):
            raise InvalidArgumentError(
                f"a worker is from 0 to {limits.MAX_WORKERS - 1}, and a lane from 0 to "
                f"{limits.MAX_LANES - 1}"
            )
        if len(levels):
            pins = {**self.pins, (worker, lane): np.unique(levels)}
        elif lane == ALL_LANES:
            pins = {key: pin for key, pin in self.pins.items() if key[0] != worker}
        else:
            pins = {key: pin for key, pin in self.pins.items() if key != (worker, lane)}
        if len(pins) > limits.MAX_PINS or sum(map(len, pins.values())) > limits.MAX_PINNED:
            raise LimitError(
                f"a run holds at most {limits.MAX_PINS:,} pins, with {limits.MAX_PINNED:,} levels "
                "in all; lift some"
            )
        return dataclasses.replace(self, pins=pins)

    def with_weights(self, levels: np.ndarray, weights: np.ndarray) -> Steering:
        """Set the weights, or with no levels hand the choice back to the strategy."""
        if len(levels) != len(weights) or len(np.unique(levels)) < len(levels):
            raise InvalidArgumentError("give each level once, and one weight for each")
        all_valid = (np.isfinite(weights) & (weights >= 0)).all()
        all_zero = len(weights) > 0 and not weights.any()
        if not all_valid or all_zero:
            raise InvalidArgumentError("weights must be finite, not negative, and not all 0")
        kept = np.argsort(levels)
        kept = kept[weights[kept] > 0]
        return Steering(self.pins, levels[kept], weights[kept])

    def redirect(self, draws: Draws, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the levels that replace the strategy's `chosen`, and which were steered."""
        levels = self.weighted[self._by_weight.draw(draws.u)] if self.overrides else chosen.copy()
        steered = np.full(len(levels), self.overrides)
        if not self.pins:
            return levels, steered
        # The worker's pin goes first, so that a lane's own pin overwrites it.
        for lane in (ALL_LANES, *set(draws.lanes.tolist())):
            pin = self.pins.get((draws.worker, lane))
            if pin is not None:
                pinned = slice(None) if lane == ALL_LANES else draws.lanes == lane
                levels[pinned] = pin[(draws.u[pinned] * len(pin)).astype(np.int64)]
                steered[pinned] = True
        return levels, steered

    def probabilities(self, size: int) -> np.ndarray:
        """Return each level's chance on a lane that is not pinned. Weights must be set."""
        return np.bincount(self.weighted, self._by_weight.probabilities(), size)

    def renumbered(self, indices: np.ndarray) -> Steering:
        """Return this steering for the next config. `indices` has each new index, or -1."""
        pins = {key: np.sort(renumber(pin, indices)) for key, pin in self.pins.items()}
        for (worker, _), pin in pins.items():
            if not len(pin):
                raise ConfigError(
                    f"worker {worker} is pinned to levels that would all be retired. First pin it "
                    f"to other levels, or lift the pin with run.pin(worker={worker}, levels=None)"
                )
        kept = indices[self.weighted] >= 0
        if self.overrides and not kept.any():
            raise ConfigError(
                "every level that set_weights favours would be retired. First call "
                "run.set_weights(None)"
            )
        return Steering(pins).with_weights(indices[self.weighted][kept], self.weights[kept])

    def listed(self, most: int) -> list[Pinned]:
        return [Pinned(*key, pin[:most], len(pin)) for key, pin in sorted(self.pins.items())]

    def copy(self) -> Steering:
        return self

    def state_dict(self) -> dict[str, Any]:
        pins = self.listed(limits.MAX_PINNED)
        return {
            "pins": np.array([(p.worker, p.lane, p.total) for p in pins], np.int64).reshape(-1, 3),
            "pinned": np.concatenate([no_levels(), *(pin.levels for pin in pins)]),
            "weighted": self.weighted,
            "weights": self.weights,
        }

    def load_state_dict(self, state: dict[str, Any], catalog: Catalog) -> None:
        size = len(catalog.current)
        rows, pinned, weighted = (
            state[key].astype(np.int64, casting="equiv") for key in ("pins", "pinned", "weighted")
        )
        levels = np.r_[pinned, weighted]
        counts = rows[:, 2]  # a row has a pin's worker, lane and count of levels
        if ((levels < 0) | (levels >= size)).any() or (counts < 1).any():
            raise ValueError("a pin or a weight is on a level outside the run")
        if counts.sum() != len(pinned) or len(rows) > limits.MAX_PINS:
            raise ValueError("the pins do not add up")
        keys = [(worker, lane) for worker, lane, _ in rows.tolist()]
        self.pins = dict(zip(keys, np.split(pinned, np.cumsum(counts)), strict=False))
        checked = self.with_weights(weighted, state["weights"].astype(float, casting="equiv"))
        self.weighted = checked.weighted
        self.weights = checked.weights
