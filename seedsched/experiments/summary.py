"""The figures of `summary.json`: each strategy's evaluations, summed up over seeds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypedDict

import numpy as np

from seedsched.experiments.results import Figures, PoolResult
from seedsched.experiments.statistics import Summary, bootstrap_interval, summarize


class PoolSummary(TypedDict):
    mean: float
    mean_interval: list[float]
    worst_tenth: float
    worst_tenth_interval: list[float]


class Comparison(Summary):
    """One strategy's entry. It has no worst tenth if the folder of one of its runs has none."""

    worst_tenth: float | None
    worst_tenth_interval: list[float] | None
    pools: dict[str, PoolSummary]
    seeds: list[int]


def _pool_summary(results: Sequence[PoolResult]) -> PoolSummary:
    means, tails = np.array([(result.mean, result.worst_tenth) for result in results]).T
    return PoolSummary(
        mean=float(means.mean()),
        mean_interval=bootstrap_interval(means, np.mean),
        worst_tenth=float(tails.mean()),
        worst_tenth_interval=bootstrap_interval(tails, np.mean),
    )


def compare(runs: Mapping[str, Sequence[tuple[int, Figures]]]) -> dict[str, Comparison]:
    """`runs` has, for each strategy, the seed and the last evaluation of each of its runs."""
    by_seed = {name: sorted(each, key=lambda run: run[0]) for name, each in runs.items()}
    summaries = summarize({name: [f.mean for _, f in each] for name, each in by_seed.items()})
    compared = {}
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
            worst_tenth_interval=bootstrap_interval(tails, np.mean) if known else None,
            pools={pool: _pool_summary(results) for pool, results in pools.items()},
            seeds=[seed for seed, _ in each],
        )
    return compared
