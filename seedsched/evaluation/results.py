"""The results of an evaluation: its episodes, and their statistics."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from seedsched.core.games import published_returns
from seedsched.core.hashing import fingerprint
from seedsched.core.levels import Level, LevelSet, Pool, game_label
from seedsched.evaluation.statistics import mean_interval

T = TypeVar("T")
Kind = tuple[str, str | None, bool]  # a game, its mode, and whether its levels are tasks

# A policy always gets a batch of ROWS observations, and episode i takes row i % ROWS. So an
# episode's floating-point arithmetic is the same, however many episodes are played at once.
ROWS = 16


class Played(NamedTuple):
    """One evaluation episode."""

    number: int  # the episode's place in the evaluation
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
        weights = _weights([episode.level for episode in played])
        mean = float(np.average([episode.episode_return for episode in played], weights=weights))
        successes = [episode.success for episode in played if episode.success is not None]
        success_rate = None
        if successes:
            is_known = [episode.success is not None for episode in played]
            success_rate = float(np.average(successes, weights=weights[is_known]))
        return cls(len(played), mean, _worst_tenth(played), success_rate)


class Figures(NamedTuple):
    """The part of an `Evaluation` that runs are compared by."""

    mean: float
    worst_tenth: float  # NaN if it is not known
    pools: dict[str, PoolResult]
    normalized: bool = False


@dataclass(frozen=True)
class PlayOptions:
    """The arguments of `evaluate` that decide which actions are taken."""

    seed: int = 0
    greedy: bool = False
    num_envs: int = ROWS
    recurrent: bool = False


@dataclass(frozen=True)
class Evaluation:
    """The result of `seedsched.evaluate`, or of a test environment's `evaluation()`.

    Attributes:
        returns, lengths, successes, levels: One entry for each episode. A success is None where
            neither the pool's `success_return` nor the environment tells.
        mean: The mean return, in which each level counts once, however often it was played.
        normalized: Whether the levels are of several games, each with a known range. `mean`,
            `interval`, `worst_tenth`, `train_mean` and `gap` are then of normalised returns;
            `returns` and `pools` stay raw.
        interval: Student's 95% interval for the mean; None after a single episode.
        normalized_return: The mean return, scaled so that each game's known range runs from 0
            to 1. None if some game has no known range.
        train_mean: The mean return on training levels, with each game and mode weighed as in
            `mean`. None unless those were played.
        gap: `train_mean - mean`.
        look_alikes: How many of the held-out levels start with exactly the same observation as a
            training level. None for other levels, and for a run of over 10,000 levels.
        worst_tenth: The mean return of the tenth of the levels that did worst, rounded up to a
            whole level. A level that was played more than once counts once, with its mean.
        pools: `episodes`, `mean`, `worst_tenth` and `success_rate` for each pool, by its name or
            else its game. A level that is in no pool counts for the pools of its game and mode.
            Each task has an entry of its own.
        environment: JSON that says how the environment was built.
        listed: A fingerprint of the levels, if you listed them.
        on_training: The `Evaluation` on training levels that `train_mean` comes from, or None.
        options: The evaluation's `seed`, `greedy`, `num_envs` and `recurrent`.
    """

    returns: list[float] = dataclasses.field(repr=False)
    lengths: list[int] = dataclasses.field(repr=False)
    successes: list[bool | None] = dataclasses.field(repr=False)
    levels: list[Level] = dataclasses.field(repr=False)
    mean: float
    interval: tuple[float, float] | None
    normalized_return: float | None
    train_mean: float | None = None
    gap: float | None = None
    look_alikes: int | None = None
    worst_tenth: float = math.nan
    pools: dict[str, PoolResult] = dataclasses.field(default_factory=dict)
    normalized: bool = False
    environment: str | None = None
    listed: str | None = None
    on_training: Evaluation | None = dataclasses.field(default=None, repr=False)
    options: PlayOptions = dataclasses.field(default=PlayOptions(), repr=False)

    @classmethod
    def of(
        cls, played: list[Played], training: LevelSet, shares: Mapping[Kind, float] | None = None
    ) -> Evaluation:
        """Summarise the episodes, with the `success_return` and `return_range` of these pools.

        `shares` weighs the games and modes. By default, all levels weigh the same.
        """
        levels = [episode.level for episode in played]
        returns = np.array([episode.episode_return for episode in played])
        weights = _weights(levels, shares)
        pools_by_episode = [_pools_for(level, training) for level in levels]
        played = [
            _with_success(episode, pools)
            for episode, pools in zip(played, pools_by_episode, strict=True)
        ]

        mixes_games = len({level.env_name for level in levels}) > 1
        ranges = [
            _return_range(level, pools, mixes_games)
            for level, pools in zip(levels, pools_by_episode, strict=True)
        ]
        has_ranges = all(ranges)
        low, high = np.array([bounds or (0.0, 1.0) for bounds in ranges]).T
        scaled = (returns - low) / (high - low)
        normalized = mixes_games and has_ranges
        values = scaled if normalized else returns
        on_common_scale = [
            episode._replace(episode_return=value)
            for episode, value in zip(played, values, strict=True)
        ]
        return cls(
            returns=returns.tolist(),
            lengths=[episode.length for episode in played],
            successes=[episode.success for episode in played],
            levels=levels,
            mean=float(np.average(values, weights=weights)),
            interval=mean_interval(values, weights=weights),
            normalized_return=float(np.average(scaled, weights=weights)) if has_ranges else None,
            worst_tenth=_worst_tenth(on_common_scale),
            pools=_by_pool(played, pools_by_episode),
            normalized=normalized,
        )

    def with_training(self, trained: Evaluation) -> Evaluation:
        """Return a copy that has the gap to `trained`, an evaluation on training levels."""
        gap = trained.mean - self.mean
        return dataclasses.replace(self, train_mean=trained.mean, gap=gap, on_training=trained)

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes as plain data, ready for JSON."""
        return dataclasses.asdict(self)


def kind_of(level: Level) -> Kind:
    return level.env_name, level.distribution_mode, level.name is not None


def list_fingerprint(levels: Iterable[Level]) -> str:
    return fingerprint(sorted(set(map(str, levels))))


def equal_shares(levels: Iterable[Level]) -> dict[Kind, float]:
    return dict.fromkeys(map(kind_of, levels), 1.0)


def shares_of(levels: Iterable[Level]) -> dict[Kind, float]:
    """Return the shares under which all these levels weigh the same."""
    return dict(Counter(map(kind_of, set(levels))))


def _weights(levels: Sequence[Level], shares: Mapping[Kind, float] | None = None) -> np.ndarray:
    """Return a weight for each episode, given the level of each.

    Each kind's share is split evenly among its levels, and each level's among its episodes.
    """
    episode_counts = Counter(levels)
    level_counts = shares_of(levels)
    if not shares:
        shares = level_counts
    per_level = {kind: shares[kind] / count for kind, count in level_counts.items()}
    weights = np.array([per_level[kind_of(level)] / episode_counts[level] for level in levels])
    return weights / weights.max()


def _with_success(episode: Played, pools: list[Pool]) -> Played:
    """Judge the episode by the first `success_return` of these pools, if any has one."""
    threshold = _first_given(pool.success_return for pool in pools)
    if threshold is None:
        return episode
    return episode._replace(success=episode.episode_return >= threshold)


def _return_range(level: Level, pools: list[Pool], mixes_games: bool) -> tuple[float, float] | None:
    """Return the range of returns that a pool gives, or else the published range.

    In a mix of games, the modes extreme and memory take the range of hard.
    """
    given = _first_given(pool.return_range for pool in pools)
    if given:
        return given
    mode = level.distribution_mode
    if mixes_games and mode != "easy":
        mode = "hard"
    return published_returns(level.env_name, mode)


def _worst_tenth(played: list[Played]) -> float:
    by_level = defaultdict(list)
    for episode in played:
        by_level[episode.level].append(episode.episode_return)
    means = sorted(sum(returns) / len(returns) for returns in by_level.values())
    return float(np.mean(means[: math.ceil(len(means) / 10)]))


def _by_pool(played: list[Played], pools_by_episode: list[list[Pool]]) -> dict[str, PoolResult]:
    """Summarise the episodes by pool. Each episode's pools are those from `_pools_for`."""
    # By label, and by the pool's first seed, which tells apart pools that share a label.
    groups: dict[tuple[str, int | None], list[Played]] = defaultdict(list)
    for episode, pools in zip(played, pools_by_episode, strict=True):
        level = episode.level
        if level.name is not None:
            groups[level.name, None].append(episode)
        elif pools and pools[0].holds(level):
            groups[_label(level, pools[:1]), pools[0].first_seed].append(episode)
        else:
            groups[_label(level, pools), None].append(episode)

    labels = [label for label, _ in groups]
    results = {}
    for (label, first_seed), episodes in groups.items():
        if first_seed is not None and labels.count(label) > 1:
            label = f"{label} from {first_seed}"
        results[label] = PoolResult.of(episodes)
    return results


def _label(level: Level, pools: list[Pool]) -> str:
    """Return the pools' names if all of them are named, or else the level's game and mode."""
    names = [pool.name for pool in pools if pool.name]
    if names and len(names) == len(pools):
        return " + ".join(dict.fromkeys(names))
    return game_label(level.env_name, level.distribution_mode)


def _pools_for(level: Level, levels: LevelSet) -> list[Pool]:
    """Return the pools of the level's game and mode. Pools that hold the level come first."""
    of_game = [p for p in levels.pools if p.game == (level.env_name, level.distribution_mode)]
    return sorted(of_game, key=lambda pool: not pool.holds(level))


def _first_given(values: Iterable[T | None]) -> T | None:
    return next((value for value in values if value is not None), None)
