"""What a run gives its strategy. A level is always an index: its place in `run.levels()`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from seedsched.core.levels import LevelSet


def no_levels() -> np.ndarray:
    return np.empty(0, np.int64)


def renumber(levels: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Translate levels into a subset's own indices, and drop those outside it.

    `numbers` gives each level of the run its index in the subset, in the same order, or -1.
    """
    translated = numbers[levels]
    return translated[translated >= 0]


class Conditions(NamedTuple):
    """The fields of `Context` that change while a run goes on."""

    draws_per_round: int
    stuck: np.ndarray

    def renumbered(self, numbers: np.ndarray) -> Conditions:
        return Conditions(self.draws_per_round, renumber(self.stuck, numbers))


class Context:
    """The facts about a run that a strategy may read, as `self.context`.

    Attributes:
        size: The number of levels.
        levels: The levels themselves: `levels[i]` is the `Level` of index i.
        columns: By name, an array with the pools' `columns`: floats with NaN for blanks, or text.
        seed: The curriculum's seed.
        live: Whether the run has `updates: live`.
        draws_per_round: How many episodes ended in the last round that had any; 0 before it.
        stuck: The sorted levels whose episodes keep being abandoned.
    """

    def __init__(self, levels: LevelSet, seed: int, live: bool) -> None:
        self.levels = levels
        self.size = len(levels)
        self.seed = seed
        self.live = live
        self.draws_per_round = 0
        self.stuck = no_levels()
        bounds = levels.return_bounds
        self._spans = None if bounds is None else bounds[:, 1] - bounds[:, 0]

    @functools.cached_property
    def columns(self) -> dict[str, np.ndarray]:
        return self.levels.columns()

    def common_scale(self, levels: np.ndarray, values: np.ndarray) -> np.ndarray:
        """In a run that mixes games, divide each level's value by its game's range of returns."""
        return values if self._spans is None else values / self._spans[self.levels.pool_of(levels)]


@dataclass(frozen=True)
class Batch:
    """The episodes that ended since the last update, in an order that timing does not affect.

    Attributes:
        levels, returns, lengths, successes: One entry for each episode. A success is 1, 0, or
            -1 where it is unknown.
        played: The distinct levels of those episodes, sorted.
        counts: The number of episodes on each level in `played`.
        groups: For each episode, the place of its level in `played`.
        scored: The distinct levels that got scores, possibly for episodes of earlier batches.
        scores: The mean of the new scores of each level in `scored`.
        abandoned: The level of each episode that was given up. These are in no other field.
        metrics: By the names that the config declares, one value for each episode. It is NaN where
            the episode did not report it.
        probes: For each episode, whether it came from `report_probe`, and so was not trained on.
    """

    levels: np.ndarray
    returns: np.ndarray
    lengths: np.ndarray
    successes: np.ndarray
    played: np.ndarray
    groups: np.ndarray
    counts: np.ndarray
    scored: np.ndarray
    scores: np.ndarray
    abandoned: np.ndarray = field(default_factory=no_levels)
    metrics: dict[str, np.ndarray] = field(default_factory=dict)
    probes: np.ndarray = field(default_factory=no_levels)

    def __post_init__(self) -> None:
        if not len(self.probes):
            object.__setattr__(self, "probes", np.zeros(len(self.levels), bool))

    @classmethod
    def of(
        cls,
        outcomes: np.ndarray,
        late_levels: np.ndarray,
        late_scores: np.ndarray,
        abandoned: np.ndarray | None = None,
        metrics: Sequence[str] = (),
        probes: int = 0,
    ) -> Batch:
        """Group outcome records by level. Late scores are for episodes of earlier batches.

        The first `probes` records are probes.
        """
        levels = outcomes["level"].astype(np.int64)
        played, groups = np.unique(levels, return_inverse=True)
        counts = np.bincount(groups, minlength=len(played))
        has_score = ~np.isnan(outcomes["score"])
        if has_score.all() and not len(late_levels):
            scored, scores = played, np.bincount(groups, outcomes["score"], len(played)) / counts
        else:
            scored, owner = np.unique(np.r_[late_levels, levels[has_score]], return_inverse=True)
            totals = np.bincount(owner, np.r_[late_scores, outcomes["score"][has_score]])
            scores = totals / np.bincount(owner)
        return cls(
            levels,
            # Copies, so that a strategy that edits them does not alter the reported episodes.
            outcomes["episode_return"].copy(),
            outcomes["length"].copy(),
            outcomes["success"].copy(),
            played,
            groups,
            counts,
            scored,
            scores,
            no_levels() if abandoned is None else abandoned,
            {name: outcomes["metrics"][:, i].copy() for i, name in enumerate(metrics)},
            np.arange(len(levels)) < probes,
        )

    def total(self, values: np.ndarray) -> np.ndarray:
        """Given one value for each episode, return their sum for each level in `played`."""
        return np.bincount(self.groups, values, len(self.played))

    def without_probes(self) -> Batch:
        """Return the episodes that were trained on. The scores stay, those of probes included."""
        if not self.probes.any():
            return self
        kept = ~self.probes
        played, groups, counts = np.unique(
            self.levels[kept], return_inverse=True, return_counts=True
        )
        return Batch(
            levels=self.levels[kept],
            returns=self.returns[kept],
            lengths=self.lengths[kept],
            successes=self.successes[kept],
            played=played,
            groups=groups,
            counts=counts,
            scored=self.scored,
            scores=self.scores,
            abandoned=self.abandoned,
            metrics={name: values[kept] for name, values in self.metrics.items()},
        )

    def renumbered(self, numbers: np.ndarray) -> Batch:
        """Keep only the episodes on a subset of the levels, numbered as `renumber` does."""
        kept, played, scored = (numbers[x] >= 0 for x in (self.levels, self.played, self.scored))
        return Batch(
            numbers[self.levels[kept]],
            self.returns[kept],
            self.lengths[kept],
            self.successes[kept],
            numbers[self.played[played]],
            (np.cumsum(played) - 1)[self.groups[kept]],
            self.counts[played],
            numbers[self.scored[scored]],
            self.scores[scored],
            renumber(self.abandoned, numbers),
            {name: values[kept] for name, values in self.metrics.items()},
            self.probes[kept],
        )


class Draws(NamedTuple):
    """A request for levels. The arrays have one entry for each level asked for."""

    u: np.ndarray  # a quantile in [0, 1), which stands in for a random number
    worker: int
    lanes: np.ndarray
    turns: np.ndarray  # how many draws the lane has already made from this distribution
    ranks: np.ndarray  # the lane's place among the run's known lanes; -1 until it has reported
    known_lanes: int  # of all workers together
