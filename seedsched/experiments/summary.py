"""Each strategy's evaluations summed up over seeds, and the verdict against uniform."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np

from seedsched.core.games import GAMES
from seedsched.core.levels import LevelSet, Pool
from seedsched.evaluation.results import PoolResult
from seedsched.evaluation.statistics import (
    BASELINE,
    ENOUGH_RUNS,
    UNBOUNDED,
    Bounds,
    Interval,
    Summary,
    listed,
    mean_interval,
    summarize,
)
from seedsched.experiments.ranking import Result, rank
from seedsched.experiments.speedup import FEWEST_POINTS, Speedup
from seedsched.run.rows import none_if_nan

_WON_OR_LOST = {"coinrun", "heist", "jumper", "leaper", "maze", "ninja"}  # pay 10 or 0

SAME_TRAINING_RETURN = "the same training return"
_FEWEST_SEEDS = 3  # two can agree by luck, and their interval is then too narrow
_ROUNDS_TO_ZERO_PERCENT = 0.005


class PoolSummary(TypedDict):
    mean: float
    mean_interval: Interval
    worst_tenth: float
    worst_tenth_interval: Interval


class Comparison(Summary):
    """One strategy's entry in `summary.json`. `worst_tenth` is None if any run did not log it."""

    worst_tenth: float | None
    worst_tenth_interval: Interval | None
    pools: dict[str, PoolSummary]
    seeds: list[int]
    normalized: bool  # the levels are of several games, so only `pools` has raw returns
    rank: int
    speedup: float | None
    speedup_interval: Interval
    speedup_target: float | None  # the held-out return that both this strategy and uniform reach
    train_speedup: float | None
    train_speedup_interval: Interval


def possible_returns(config: Mapping[str, Any]) -> Bounds:
    """Return the lowest and highest return that a stored config allows, where known."""
    train = config["train"]
    evaluation = train.get("evaluation") or {}
    held_out_pools = evaluation.get("levels") or ()
    pools = [Pool(**pool) for pool in (*config["curriculum"]["levels"], *held_out_pools)]
    if LevelSet(pools).return_bounds is not None:  # a normalised return can pass 0 and 1
        return UNBOUNDED
    bounds = [_pool_bounds(pool, has_make_env=bool(train.get("make_env"))) for pool in pools]
    return min(low for low, _ in bounds), max(high for _, high in bounds)


def _pool_bounds(pool: Pool, has_make_env: bool) -> Bounds:
    # A user's `make_env` may change the rewards, and fruitbot has negative rewards.
    if has_make_env or pool.env_name not in GAMES or pool.env_name == "fruitbot":
        return pool.return_range or UNBOUNDED
    if pool.env_name in _WON_OR_LOST:
        return 0.0, 10.0
    return 0.0, math.inf


def _pool_summary(results: Sequence[PoolResult], bounds: Bounds) -> PoolSummary:
    means, worst_tenths = np.array([(result.mean, result.worst_tenth) for result in results]).T
    return PoolSummary(
        mean=float(means.mean()),
        mean_interval=listed(mean_interval(means, bounds)),
        worst_tenth=float(worst_tenths.mean()),
        worst_tenth_interval=listed(mean_interval(worst_tenths, bounds)),
    )


def interval_of(speedup: Speedup) -> Interval:
    estimate = speedup.estimate()
    return [none_if_nan(estimate.low), none_if_nan(estimate.high)]


def compare(
    runs: Mapping[str, Sequence[Result]], bounds: Bounds = UNBOUNDED
) -> dict[str, Comparison]:
    """Compare strategies, given the evaluated runs of each on one game."""
    arms = {name: sorted(arm, key=lambda run: run.seed) for name, arm in runs.items()}
    means = {name: [run.figures.mean for run in arm] for name, arm in arms.items()}
    summaries = summarize(means, bounds=bounds)
    standings = rank({"": arms})  # the one game needs no name
    compared = {}
    for name, arm in arms.items():
        worst_tenths = np.array([run.figures.worst_tenth for run in arm])
        known = not np.isnan(worst_tenths).any()
        pools: dict[str, list[PoolResult]] = {}
        for run in arm:
            for pool, result in run.figures.pools.items():
                pools.setdefault(pool, []).append(result)
        against = standings[name].games[""]
        compared[name] = Comparison(
            **summaries[name],
            worst_tenth=float(worst_tenths.mean()) if known else None,
            worst_tenth_interval=listed(mean_interval(worst_tenths, bounds)) if known else None,
            pools={pool: _pool_summary(results, bounds) for pool, results in pools.items()},
            seeds=[run.seed for run in arm],
            normalized=arm[0].figures.normalized,
            rank=standings[name].rank,
            speedup=none_if_nan(against.speedup.value),
            speedup_interval=interval_of(against.speedup),
            speedup_target=none_if_nan(against.speedup.target),
            train_speedup=none_if_nan(against.train_speedup.value),
            train_speedup_interval=interval_of(against.train_speedup),
        )
    return compared


class Verdict(NamedTuple):
    """The answer, in words, to whether a strategy does better than uniform."""

    answer: str
    reason: str
    settled: bool = False  # if not, more runs are needed
    strategy: str = ""
    speed: str = ""  # a sentence on how many steps the strategy saved


def interval_text(interval: Interval | None) -> str:
    """Return "low to high", or "" if there were too few seeds for an interval."""
    return " to ".join(f"{end:.3g}" for end in interval or () if end is not None)


def verdicts(summary: Mapping[str, Comparison]) -> list[Verdict]:
    """Return a verdict for each strategy other than uniform, the best strategy first."""
    curricula = [name for name in summary if name != BASELINE]
    if not curricula:
        return [Verdict("Unknown.", "Only uniform was run, so there is nothing to judge.")]
    return [
        _verdict(name, summary)._replace(strategy=name, speed=_speed(name, summary))
        for name in sorted(curricula, key=lambda name: summary[name]["rank"])
    ]


def _verdict(name: str, summary: Mapping[str, Comparison]) -> Verdict:
    strategy = summary[name]
    uniform = summary.get(BASELINE)
    figure = "normalised held-out return" if strategy["normalized"] else "held-out return"
    reached = f"{name} reached a {figure} of {strategy['mean']:.3g} {_on_seeds(strategy)}"
    if uniform is None:
        return Verdict("Unknown.", f"{reached}, but there is no run of uniform to compare it with.")
    reason = f"{reached}, and uniform {uniform['mean']:.3g} {_on_seeds(uniform)}."
    low, high = strategy["gain_interval"]
    seeds = min(len(strategy["seeds"]), len(uniform["seeds"]))
    if low is None or high is None or seeds < _FEWEST_SEEDS:
        needed = f"A verdict needs {_FEWEST_SEEDS} seeds of each, and 5 or more are better."
        return Verdict("Too few seeds to tell.", f"{reason} {needed}")
    reason += (
        f" The difference is {strategy['gain']:+.3g}, "
        f"with a 95% interval of {interval_text(strategy['gain_interval'])}."
    )
    if strategy["worst_tenth"] is not None and uniform["worst_tenth"] is not None:
        reason += (
            f" On the worst tenth of the levels it reached {strategy['worst_tenth']:.3g}, "
            f"and uniform {uniform['worst_tenth']:.3g}."
        )
    if low > 0:
        return Verdict(f"Yes, {name} helps.", reason, settled=True)
    if high < 0:
        return Verdict(f"No, {name} does worse.", reason, settled=True)
    return Verdict("No clear difference.", f"{reason} More seeds would narrow the interval.")


def _speed(name: str, summary: Mapping[str, Comparison]) -> str:
    """Describe the speed-up in held-out return, or else the speed-up in training return."""
    if BASELINE not in summary:
        return ""
    strategy = summary[name]
    seeds = min(len(strategy["seeds"]), len(summary[BASELINE]["seeds"]))
    if strategy["speedup"] is not None:
        goal = f"a held-out return of {strategy['speedup_target']:.3g}"
        return speed_text(name, goal, strategy["speedup"], strategy["speedup_interval"], seeds)
    needs = f"A held-out speed-up needs {FEWEST_POINTS} evaluations a run, and a clear rise."
    if strategy["train_speedup"] is None:
        return needs
    interval = strategy["train_speedup_interval"]
    in_training = speed_text(name, SAME_TRAINING_RETURN, strategy["train_speedup"], interval, seeds)
    return f"{in_training} {needs}"


def speed_text(name: str, goal: str, speedup: float, interval: Interval, seeds: int) -> str:
    saved = 1 - 1 / speedup
    if saved > _ROUNDS_TO_ZERO_PERCENT:
        steps = f"{saved:.0%} fewer steps than"
    elif saved < -_ROUNDS_TO_ZERO_PERCENT:
        steps = f"{-saved:.0%} more steps than"
    else:
        steps = "as many steps as"
    text = f"To reach {goal}, {name} took {steps} uniform: a speed-up of {speedup:.2f}"
    ends = interval_text(interval)
    if not ends:
        return f"{text}, which may be luck."
    narrow = f", which is too narrow on under {ENOUGH_RUNS} seeds" if seeds < ENOUGH_RUNS else ""
    return f"{text}, with a 95% bootstrap interval of {ends}{narrow}."


def _on_seeds(strategy: Comparison) -> str:
    seeds = len(strategy["seeds"])
    return "on 1 seed" if seeds == 1 else f"on {seeds} seeds"
