"""What an evaluation found."""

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

# Episode i always takes row i % ROWS of a batch of ROWS, so that its arithmetic is the same
# however many others play beside it.
ROWS = 16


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
        weights = _weights([p.level for p in played])
        mean = float(np.average([p.episode_return for p in played], weights=weights))
        judged = [p.success for p in played if p.success is not None]
        known = [p.success is not None for p in played]
        rate = float(np.average(judged, weights=weights[known])) if judged else None
        return cls(len(played), mean, _worst_tenth(played), rate)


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
        look_alikes: How many of the held-out levels start with the very observation of a training
            level. None for other levels, and for a run of over 10,000.
        worst_tenth: The mean return of the tenth of the levels that did worst, rounded up to a
            whole level. A level that was played more than once counts once, with its mean.
        pools: `episodes`, `mean`, `worst_tenth` and `success_rate` for each pool, by its name or
            else its game. A level that is in no pool counts for the pools of its game and mode.
            Each task has an entry of its own.
        environment: JSON that says how the environment was built.
        listed: A fingerprint of the levels, if you listed them.
        on_training: The `Evaluation` on training levels that `train_mean` comes from, or None.
        options: Its `seed`, `greedy`, `num_envs` and `recurrent`.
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
        """Sum up the episodes, by the `success_return` and `return_range` of these pools.

        `shares` weighs the games and modes. By default, all levels weigh the same.
        """
        levels, returns = [p.level for p in played], np.array([p.episode_return for p in played])
        weights = _weights(levels, shares)
        pools = [_pools_for(p.level, training) for p in played]
        bars = [_first(pool.success_return for pool in each) for each in pools]
        played = [
            p if bar is None else p._replace(success=p.episode_return >= bar)
            for p, bar in zip(played, bars, strict=True)
        ]
        mixed = len({level.env_name for level in levels}) > 1
        bounds = [_bounds(level, each, mixed) for level, each in zip(levels, pools, strict=True)]
        low, high = np.array([each or (0.0, 1.0) for each in bounds]).T
        scaled, normalized = (returns - low) / (high - low), mixed and all(bounds)
        values = scaled if normalized else returns
        return cls(
            returns.tolist(),
            [p.length for p in played],
            [p.success for p in played],
            levels,
            float(np.average(values, weights=weights)),
            mean_interval(values, weights=weights),
            float(np.average(scaled, weights=weights)) if all(bounds) else None,
            worst_tenth=_worst_tenth(
                [p._replace(episode_return=x) for p, x in zip(played, values, strict=True)]
            ),
            pools=_by_pool(played, pools),
            normalized=normalized,
        )

    def with_training(self, trained: Evaluation) -> Evaluation:
        """Return this evaluation with the gap to one on training levels."""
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
    """Split each kind's share evenly among its levels, and a level's among its episodes."""
    episodes, sizes = Counter(levels), shares_of(levels)
    per_level = {kind: (shares or sizes)[kind] / size for kind, size in sizes.items()}
    weights = np.array([per_level[kind_of(level)] / episodes[level] for level in levels])
    return weights / weights.max()


def _bounds(level: Level, pools: list[Pool], mixed: bool) -> tuple[float, float] | None:
    """Return the range of returns. Among other games, extreme and memory borrow hard's."""
    mode = "hard" if mixed and level.distribution_mode != "easy" else level.distribution_mode
    return _first(pool.return_range for pool in pools) or published_returns(level.env_name, mode)


def _worst_tenth(played: list[Played]) -> float:
    returns = defaultdict(list)
    for episode in played:
        returns[episode.level].append(episode.episode_return)
    means = sorted(sum(each) / len(each) for each in returns.values())
    return float(np.mean(means[: math.ceil(len(means) / 10)]))


def _by_pool(played: list[Played], pools: list[list[Pool]]) -> dict[str, PoolResult]:
    """Sum the episodes up by pool. `pools` has what `_pools_for` gives for each."""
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
    """Return the pools of the level's game and mode, with any that hold the level itself first."""
    of_game = [p for p in levels.pools if p.game == (level.env_name, level.distribution_mode)]
    return sorted(of_game, key=lambda pool: not pool.holds(level))


def _first(values: Iterable[T | None]) -> T | None:
    return next((value for value in values if value is not None), None)
