"""The figures of `summary.json`: each strategy's evaluations, summed up over seeds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypedDict

import numpy as np

from seedsched.experiments.results import Evaluation, PoolResult
from seedsched.experiments.statistics import Summary, bootstrap_interval, summarize


class Figures(TypedDict):
    mean: float
    mean_interval: list[float]
    worst_tenth: float
    worst_tenth_interval: list[float]


class Comparison(Summary):
    """One strategy's entry."""

    worst_tenth: float
    worst_tenth_interval: list[float]
    pools: dict[str, Figures]


def _figures(results: Sequence[Evaluation | PoolResult]) -> Figures:
    means, tails = np.array([(result.mean, result.worst_tenth) for result in results]).T
    return Figures(
        mean=float(means.mean()),
        mean_interval=bootstrap_interval(means, np.mean),
        worst_tenth=float(tails.mean()),
        worst_tenth_interval=bootstrap_interval(tails, np.mean),
    )


def compare(evaluations: Mapping[str, Sequence[Evaluation]]) -> dict[str, Comparison]:
    """`evaluations` has, for each strategy, one for each seed."""
    summaries = summarize({name: [e.mean for e in each] for name, each in evaluations.items()})
    compared = {}
    for name, each in evaluations.items():
        overall = _figures(each)
        pools = dict.fromkeys(pool for evaluation in each for pool in evaluation.pools)
        compared[name] = Comparison(
            **summaries[name],
            worst_tenth=overall["worst_tenth"],
            worst_tenth_interval=overall["worst_tenth_interval"],
            pools={p: _figures([e.pools[p] for e in each if p in e.pools]) for p in pools},
        )
    return compared
