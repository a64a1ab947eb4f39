"""Each strategy's evaluations summed up over seeds, and the verdict against uniform."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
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

_WON_OR_LOST = {"coinrun", "heist", "jumper", "leaper", "maze", "ninja"}  # for 10 or 0

SAME_TRAINING_RETURN = "the same training return"
_FEWEST_SEEDS = 3  # two can agree by luck, and their interval is then too narrow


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
    rank: int
    speedup: float | None
    speedup_interval: Interval
    speedup_target: float | None  # the held-out return that both reach
    train_speedup: float | None
    train_speedup_interval: Interval


def possible_returns(config: Mapping[str, Any]) -> Bounds:
    """Return the lowest and highest return that a stored config allows, where known."""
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


def interval_of(speedup: Speedup) -> Interval:
    return [*map(none_if_nan, speedup.estimate()[1:])]


def compare(
    runs: Mapping[str, Sequence[Result]], bounds: Bounds = UNBOUNDED
) -> dict[str, Comparison]:
    """Compare strategies, given the evaluated runs of each on one game."""
    by_seed = {name: sorted(each, key=lambda run: run.seed) for name, each in runs.items()}
    means = {name: [run.figures.mean for run in each] for name, each in by_seed.items()}
    summaries, standings, compared = summarize(means, bounds=bounds), rank({"": by_seed}), {}
    for name, each in by_seed.items():
        tails = np.array([run.figures.worst_tenth for run in each])
        known = not np.isnan(tails).any()
        pools: dict[str, list[PoolResult]] = {}
        for run in each:
            for pool, result in run.figures.pools.items():
                pools.setdefault(pool, []).append(result)
        _, speedup, train_speedup = standings[name].games[""]
        compared[name] = Comparison(
            **summaries[name],
            worst_tenth=float(tails.mean()) if known else None,
            worst_tenth_interval=listed(mean_interval(tails, bounds)) if known else None,
            pools={pool: _pool_summary(results, bounds) for pool, results in pools.items()},
            seeds=[run.seed for run in each],
            normalized=each[0].figures.normalized,
            rank=standings[name].rank,
            speedup=none_if_nan(speedup.value),
            speedup_interval=interval_of(speedup),
            speedup_target=none_if_nan(speedup.target),
            train_speedup=none_if_nan(train_speedup.value),
            train_speedup_interval=interval_of(train_speedup),
        )
    return compared


class Verdict(NamedTuple):
    answer: str
    reason: str
    settled: bool = False  # if not, more runs are needed
    strategy: str = ""
    speed: str = ""  # how many steps it saved


def interval_text(interval: Interval | None) -> str:
    """Empty where there were too few seeds for one."""
    return " to ".join(f"{end:.3g}" for end in interval or () if end is not None)


def verdicts(summary: Mapping[str, Comparison]) -> list[Verdict]:
    """Return a verdict for each strategy other than uniform."""
    found = [
        _verdict(name, summary)._replace(strategy=name, speed=_speed(name, summary))
        for name in sorted(summary, key=lambda name: summary[name]["rank"])
        if name != BASELINE
    ]
    return found or [Verdict("Unknown.", "Only uniform was run, so there is nothing to judge.")]


def _verdict(name: str, summary: Mapping[str, Comparison]) -> Verdict:
    own, uniform = summary[name], summary.get(BASELINE)
    figure = "normalised held-out return" if own["normalized"] else "held-out return"
    reached = f"{name} reached a {figure} of {own['mean']:.3g} {_on_seeds(own)}"
    if uniform is None:
        return Verdict("Unknown.", f"{reached}, but there is no run of uniform to compare it with.")
    reason = f"{reached}, and uniform {uniform['mean']:.3g} {_on_seeds(uniform)}."
    low, high = own["gain_interval"]
    if low is None or high is None or min(len(own["seeds"]), len(uniform["seeds"])) < _FEWEST_SEEDS:
        needed = f"A verdict needs {_FEWEST_SEEDS} seeds of each, and 5 or more are better."
        return Verdict("Too few seeds to tell.", f"{reason} {needed}")
    reason += (
        f" The difference is {own['gain']:+.3g}, "
        f"with a 95% interval of {interval_text(own['gain_interval'])}."
    )
    if own["worst_tenth"] is not None and uniform["worst_tenth"] is not None:
        reason += (
            f" On the worst tenth of the levels it reached {own['worst_tenth']:.3g}, "
            f"and uniform {uniform['worst_tenth']:.3g}."
        )
    if low > 0:
        return Verdict(f"Yes, {name} helps.", reason, settled=True)
    if high < 0:
        return Verdict(f"No, {name} does worse.", reason, settled=True)
    return Verdict("No clear difference.", f"{reason} More seeds would narrow the interval.")


def _speed(name: str, summary: Mapping[str, Comparison]) -> str:
    if BASELINE not in summary:
        return ""
    own, seeds = summary[name], min(len(summary[x]["seeds"]) for x in (name, BASELINE))
    if own["speedup"] is not None:
        goal = f"a held-out return of {own['speedup_target']:.3g}"
        return speed_text(name, goal, own["speedup"], own["speedup_interval"], seeds)
    needs = f"A held-out speed-up needs {FEWEST_POINTS} evaluations a run, and a clear rise."
    if own["train_speedup"] is None:
        return needs
    interval = own["train_speedup_interval"]
    return (
        f"{speed_text(name, SAME_TRAINING_RETURN, own['train_speedup'], interval, seeds)} {needs}"
    )


def speed_text(name: str, goal: str, speedup: float, interval: Interval, seeds: int) -> str:
    saved = 1 - 1 / speedup
    steps = f"{abs(saved):.0%} {'fewer' if saved > 0 else 'more'} steps than"
    steps = steps if abs(saved) > 0.005 else "as many steps as"
    text = f"To reach {goal}, {name} took {steps} uniform: a speed-up of {speedup:.2f}"
    if not (ends := interval_text(interval)):
        return f"{text}, which may be luck."
    narrow = f", which is too narrow on under {ENOUGH_RUNS} seeds" if seeds < ENOUGH_RUNS else ""
    return f"{text}, with a 95% bootstrap interval of {ends}{narrow}."


def _on_seeds(found: Comparison) -> str:
    return "on 1 seed" if len(found["seeds"]) == 1 else f"on {len(found['seeds'])} seeds"
