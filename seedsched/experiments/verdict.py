"""Says in words whether a strategy did better than uniform sampling."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from seedsched.experiments.statistics import BASELINE, Interval
from seedsched.experiments.summary import Comparison

_FEWEST_SEEDS = 3  # two can agree by luck, and their interval is then too narrow


class Verdict(NamedTuple):
    answer: str
    reason: str
    settled: bool = False  # if not, more runs are needed


def interval_text(interval: Interval | None) -> str:
    """Empty where there were too few seeds for one."""
    return " to ".join(f"{end:.3g}" for end in interval or () if end is not None)


def verdicts(summary: Mapping[str, Comparison]) -> list[Verdict]:
    """One for each strategy other than uniform."""
    found = [_verdict(name, summary) for name in summary if name != BASELINE]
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


def _on_seeds(found: Comparison) -> str:
    return "on 1 seed" if len(found["seeds"]) == 1 else f"on {len(found['seeds'])} seeds"
