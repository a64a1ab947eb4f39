"""The figures of `summary.json`: each strategy's evaluations, summed up over seeds."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

import numpy as np

from seedsched.core.games import GAMES
from seedsched.core.levels import LevelSet, Pool
from seedsched.experiments.results import Figures, PoolResult
from seedsched.experiments.statistics import (
    UNBOUNDED,
    Bounds,
    Interval,
    Summary,
    listed,
    mean_interval,
    summarize,
)

_WON_OR_LOST = {"coinrun", "heist", "jumper", "leaper", "maze", "ninja"}  # for 10 or 0


class PoolSummary(TypedDict):
    mean: float
    mean_interval: Interval
    worst_tenth: float
    worst_tenth_interval: Interval


class Comparison(Summary):
    """One strategy's entry. It has no worst tenth if the folder of one of its runs has none."""

    worst_tenth: float | None
    worst_tenth_interval: Interval | None
    pools: dict[str, PoolSummary]
    seeds: list[int]
    normalized: bool  # the levels are of several games, so only `pools` has raw returns


def possible_returns(config: Mapping[str, Any]) -> Bounds:
    """The lowest and highest return that a stored config's episodes can have, where known."""
    train = config["train"]
    chosen = (train.get("evaluation") or {}).get("levels") or ()
    pools = [Pool(**pool) for pool in (*config["curriculum"]["levels"], *chosen)]
    if LevelSet(pools).return_bounds is not None:  # a normalised return can pass 0 and 1
        return UNBOUNDED
    lows, highs = zip(*_bounds(pools, own_rewards=bool(train.get("make_env"))), strict=True)
    return min(lows), max(highs)


def _bounds(pools: Iterable[Pool], own_rewards: bool) -> Iterable[Bounds]:
    for pool in pools:
        if own_rewards or pool.env_name not in GAMES or pool.env_name == "fruitbot":
            yield pool.return_range or UNBOUNDED
        else:
            yield 0.0, 10.0 if pool.env_name in _WON_OR_LOST else math.inf


def _pool_summary(results: Sequence[PoolResult], bounds: Bounds) -> PoolSummary:
    means, tails = np.array([(result.mean, result.worst_tenth) for result in results]).T
    return PoolSummary(
        mean=float(means.mean()),
        mean_interval=listed(mean_interval(means, bounds)),
        worst_tenth=float(tails.mean()),
        worst_tenth_interval=listed(mean_interval(tails, bounds)),
    )


def compare(
    runs: Mapping[str, Sequence[tuple[int, Figures]]], bounds: Bounds = UNBOUNDED
) -> dict[str, Comparison]:
    """`runs` has, for each strategy, the seed and the last evaluation of each of its runs."""
    by_seed = {name: sorted(each, key=lambda run: run[0]) for name, each in runs.items()}
    means = {name: [figures.mean for _, figures in each] for name, each in by_seed.items()}
    summaries, compared = summarize(means, bounds=bounds), {}
    for name, each in by_seed.items():
        tails = np.array([figures.worst_tenth for _, figures in each])
        known = not np.isnan(tails).any()
        pools: dict[str, list[PoolResult]] = {}
        for _, figures in each:
            for pool, result in figures.pools.items():
                pools.setdefault(pool, []).append(result)
        compared[name] = Comparison(
            **summaries[name],
            worst_tenth=float(tails.mean()) if known else None,
            worst_tenth_interval=listed(mean_interval(tails, bounds)) if known else None,
            pools={pool: _pool_summary(results, bounds) for pool, results in pools.items()},
            seeds=[seed for seed, _ in each],
            normalized=each[0][1].normalized,
        )
    return compared
