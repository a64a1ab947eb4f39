"""What an evaluation found."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from seedsched.core.games import published_returns
from seedsched.core.levels import Level, LevelSet
from seedsched.experiments.statistics import mean_interval


class Played(NamedTuple):
    """One evaluation episode."""

    number: int
    level: Level
    episode_return: float
    length: int
    success: bool | None


@dataclass(frozen=True)
class Evaluation:
    """The result of `seedsched.evaluate`.

    Attributes:
        returns, lengths, successes, levels: One entry for each episode. A success is None where
            the environment does not tell.
        mean: The mean return.
        interval: Student's 95% interval for the mean; None after a single episode.
        normalized_return: The mean return, scaled so that each game's known range runs from 0
            to 1. None if some game has no known range.
        train_mean: The mean return of as many episodes on training levels, if those were played.
        gap: `train_mean - mean`.
    """

    returns: list[float]
    lengths: list[int]
    successes: list[bool | None]
    levels: list[Level]
    mean: float
    interval: tuple[float, float] | None
    normalized_return: float | None
    train_mean: float | None = None
    gap: float | None = None

    @classmethod
    def of(cls, played: list[Played], training: LevelSet) -> Evaluation:
        """Sum up the episodes. The pools of `training` may give their games' ranges of returns."""
        returns = [p.episode_return for p in played]
        given = {pool.game: pool.return_range for pool in training.pools}
        games = [(p.level.env_name, p.level.distribution_mode) for p in played]
        bounds = [given.get(game) or published_returns(*game) for game in games]
        normalized = None
        if None not in bounds:
            low, high = np.array(bounds).T
            normalized = float(((returns - low) / (high - low)).mean())
        return cls(
            returns,
            [p.length for p in played],
            [p.success for p in played],
            [p.level for p in played],
            float(np.mean(returns)),
            mean_interval(returns),
            normalized,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes as plain data, ready for JSON."""
        return dataclasses.asdict(self)
