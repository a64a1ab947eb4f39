"""What an evaluation found."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from seedsched.core.games import published_returns
from seedsched.core.levels import Level, LevelSet
from seedsched.rllib.play import Played
from seedsched.training.intervals import mean_interval


@dataclass(frozen=True)
class Evaluation:
    returns: list[float]  # the lists have one entry an episode
    lengths: list[int]
    successes: list[bool | None]
    levels: list[Level]
    mean: float
    interval: tuple[float, float] | None  # 95%, for the mean
    normalized_return: float | None  # where the bounds of every level's game are known
    train_mean: float | None = None  # on as many episodes of the training levels
    gap: float | None = None  # train_mean - mean

    @classmethod
    def of(cls, played: list[Played], training: LevelSet) -> Evaluation:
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
        return dataclasses.asdict(self)
