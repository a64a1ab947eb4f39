"""What an evaluation found."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from seedsched.core.games import published_returns
from seedsched.core.levels import Level, LevelSet, Pool, game_label
from seedsched.experiments.statistics import mean_interval

T = TypeVar("T")


class Played(NamedTuple):
    """One evaluation episode."""

    number: int
    level: Level
    episode_return: float
    length: int
    success: bool | None
    last_info: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class PoolResult:
    """The part of an `Evaluation` that was played on one pool's levels."""

    episodes: int
    mean: float
    worst_tenth: float
    success_rate: float | None  # None if no success is known

    @classmethod
    def of(cls, played: list[Played]) -> PoolResult:
        judged = [p.success for p in played if p.success is not None]
        mean = float(np.mean([p.episode_return for p in played]))
        return cls(
            len(played), mean, _worst_tenth(played), float(np.mean(judged)) if judged else None
        )


class Figures(NamedTuple):
    """The part of an `Evaluation` that runs are compared by."""

    mean: float
    worst_tenth: float  # NaN if it is not known
    pools: dict[str, PoolResult]


@dataclass(frozen=True)
class Evaluation:
    """The result of `seedsched.evaluate`.

    Attributes:
        returns, lengths, successes, levels: One entry for each episode. A success is None where
            neither the pool's `success_return` nor the environment tells.
        mean: The mean return.
        interval: Student's 95% interval for the mean; None after a single episode.
        normalized_return: The mean return, scaled so that each game's known range runs from 0
            to 1. None if some game has no known range.
        train_mean: The mean return of as many episodes on training levels, if those were played.
        gap: `train_mean - mean`.
        look_alikes: How many of the held-out levels start with the very observation of a training
            level. None for other levels, and for a run of over 10,000.
        worst_tenth: The mean return of the tenth of the levels that did worst, rounded up to a
            whole level. A level that was played more than once counts once, with its mean.
        pools: `episodes`, `mean`, `worst_tenth` and `success_rate` for each pool, by its name or
            else its game. A level that is in no pool counts for the pools of its game and mode.
            Each task has an entry of its own.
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
    look_alikes: int | None = None
    worst_tenth: float = math.nan
    pools: dict[str, PoolResult] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, played: list[Played], training: LevelSet) -> Evaluation:
        """Sum up the episodes, by the `success_return` and `return_range` of these pools."""
        returns = [p.episode_return for p in played]
        pools = [_pools_for(p.level, training) for p in played]
        bars = [_first(pool.success_return for pool in each) for each in pools]
        played = [
            p if bar is None else p._replace(success=p.episode_return >= bar)
            for p, bar in zip(played, bars, strict=True)
        ]
        bounds = [
            _first(pool.return_range for pool in each)
            or published_returns(p.level.env_name, p.level.distribution_mode)
            for p, each in zip(played, pools, strict=True)
        ]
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
            worst_tenth=_worst_tenth(played),
            pools=_by_pool(played, pools),
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes as plain data, ready for JSON."""
        return dataclasses.asdict(self)


def _worst_tenth(played: list[Played]) -> float:
    returns = defaultdict(list)
    for episode in played:
        returns[episode.level].append(episode.episode_return)
    means = sorted(sum(each) / len(each) for each in returns.values())
    return float(np.mean(means[: math.ceil(len(means) / 10)]))


def _by_pool(played: list[Played], pools: list[list[Pool]]) -> dict[str, PoolResult]:
    """`pools` has what `_pools_for` gives for each episode."""
    groups: dict[tuple[str, int | None], list[Played]] = defaultdict(list)
    for episode, candidates in zip(played, pools, strict=True):
        level = episode.level
        if level.name is not None:
            groups[level.name, None].append(episode)
            continue
        held = bool(candidates) and candidates[0].holds(level)
        names = dict.fromkeys(pool.name for pool in (candidates[:1] if held else candidates))
        label = " + ".join(filter(None, names)) if all(names) else ""
        label = label or game_label(level.env_name, level.distribution_mode)
        groups[label, candidates[0].first_seed if held else None].append(episode)
    labels = [label for label, _ in groups]
    return {
        label if seed is None or labels.count(label) == 1 else f"{label} from {seed}": (
            PoolResult.of(episodes)
        )
        for (label, seed), episodes in groups.items()
    }


def _pools_for(level: Level, levels: LevelSet) -> list[Pool]:
    """The pools of the level's game and mode, with any that hold the level itself first."""
    of_game = [p for p in levels.pools if p.game == (level.env_name, level.distribution_mode)]
    return sorted(of_game, key=lambda pool: not pool.holds(level))


def _first(values: Iterable[T | None]) -> T | None:
    return next((value for value in values if value is not None), None)
