"""Looks for problems in a run's levels and draws. Each check takes a pass over all the levels."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from seedsched.core.config import Curriculum
from seedsched.core.findings import Finding, Kind
from seedsched.core.levels import LevelSet
from seedsched.core.phrases import first_few, percent
from seedsched.core.statistics import Statistics

_LEVELS_LISTED = 12  # in one warning
_OUTLIER_RATIO = 5  # of the top score to the next
# A long episode may last this many rounds, and this many other episodes may end meanwhile.
_LONG_EPISODES = 32


class RunFacts(NamedTuple):
    """A run as it stands. The arrays have one entry for each level."""

    config: Curriculum
    round: int
    levels: LevelSet
    statistics: Statistics
    probabilities: np.ndarray  # empty if unknown
    scores: np.ndarray
    stuck: np.ndarray  # the indices of the levels whose episodes keep being abandoned
    why_uniform: str | None
    why_slow: str | None
    retired: int  # how many levels were trained on, and have left the pools
    drops_episodes: bool  # more levels were started and never reported than there are lanes

    def names(self, indices: np.ndarray) -> str:
        return first_few((self.levels[int(i)] for i in indices), len(indices), _LEVELS_LISTED)


def _stuck(run: RunFacts) -> Iterator[Finding]:
    if len(run.stuck):
        yield Finding(
            Kind.ABANDONED_LEVELS,
            f"every recent episode on {len(run.stuck):,} level(s) was abandoned, so the strategy "
            f"learns nothing about them: {run.names(run.stuck)}. They get "
            f"{percent(run.probabilities[run.stuck].sum())} of the draws. Report such episodes "
            "with the return that they reached, or remove those levels",
            subject=len(run.stuck),
        )


def _never_reported(run: RunFacts) -> Iterator[Finding]:
    if run.statistics.episodes.sum() < _LONG_EPISODES and not run.drops_episodes:
        return  # the lanes may all be in long episodes
    unreported = run.statistics.episodes == 0
    unreported[run.stuck] = False
    count = int(unreported.sum())
    share = run.probabilities[unreported].sum()
    uniform_share = count / len(unreported)
    # Twice the uniform share, or halfway from the uniform share to 1 if that is less.
    too_much = max(0.2, min(2 * uniform_share, (1 + uniform_share) / 2))
    if 0 < uniform_share < 1 and share > too_much:
        yield Finding(
            Kind.UNREPORTED_LEVELS,
            f"{count:,} level(s) take {percent(share)} of the draws, but no episode on them has "
            f"ever been reported: {run.names(np.flatnonzero(unreported))}. Unless those episodes "
            "are still running, a worker drops them: have it call worker.abandon()",
            subject=count,
            grace_rounds=_LONG_EPISODES,
        )


def _uniform(run: RunFacts) -> Iterator[Finding]:
    episodes = run.statistics.episodes.sum()
    past_the_start = episodes > 0 and (run.round >= 4 or episodes >= 100)
    if run.why_uniform and past_the_start:
        name = run.config.strategy.name
        yield Finding(Kind.UNIFORM, f"{name} acts like uniform sampling: {run.why_uniform}")


def _outlier(run: RunFacts) -> Iterator[Finding]:
    top = int(run.probabilities.argmax())
    share = run.probabilities[top]
    if share < 0.3 or not run.statistics.scored[top]:
        return
    score = run.scores[top]
    others = run.statistics.scored.copy()
    others[top] = False
    runner_up = run.scores[others].max(initial=0)
    if others.sum() >= 3 and runner_up > 0 and score > _OUTLIER_RATIO * runner_up:
        yield Finding(
            Kind.OUTLIER,
            f"one outlying score holds the run: {run.levels[top]} has {score:.3g} where the next "
            f"level has {runner_up:.3g}, and takes {percent(share)} of the draws. Clip or "
            "normalise the rewards, or set the strategy's max_probability",
            subject=top,
            grace_rounds=4,
        )


def _one_step(run: RunFacts) -> Iterator[Finding]:
    episodes = run.statistics.episodes
    steps = run.statistics.steps
    short = np.flatnonzero((episodes >= 3) & (steps == episodes))
    share = run.probabilities[short].sum()
    # If most levels end on their first step, as in a bandit task, they do so by design.
    if share >= 0.2 and len(short) < np.count_nonzero(steps > episodes):
        likeliest = short[np.argsort(-run.probabilities[short], kind="stable")]
        yield Finding(
            Kind.ONE_STEP_LEVELS,
            f"{len(short):,} level(s) that end on their first step take {percent(share)} of the "
            f"draws, and teach nothing: {run.names(likeliest)}. "
            "Leave them out by listing the pool's seeds",
        )


def _silent_metrics(run: RunFacts) -> Iterator[Finding]:
    counts = run.statistics.metric_counts.sum(axis=0)
    silent = [name for name, count in zip(run.config.metrics, counts, strict=True) if not count]
    if silent and run.statistics.episodes.any():
        yield Finding(
            Kind.MISSING_METRICS,
            f"no episode has reported {', '.join(silent)}, which the config's `metrics` declares. "
            "Put it in the environment's last info, or pass metrics= to worker.report()",
            subject=tuple(silent),
        )


def _over_budget(run: RunFacts) -> Iterator[Finding]:
    total = len(run.levels) + run.retired
    if total > (run.config.budget or 0):
        yield Finding(
            Kind.OVER_BUDGET,
            f"the pools and the retired levels come to {total:,}, over the budget of "
            f"{run.config.budget:,}: episodes ended on levels that were retired as never played. "
            "Reconfigure with fewer levels, or raise `budget`",
            subject=total,
        )


def _slow(run: RunFacts) -> Iterator[Finding]:
    if run.why_slow:
        yield Finding(Kind.SLOW, run.why_slow)


def check_levels(run: RunFacts) -> list[Finding]:
    checks = [_silent_metrics, _over_budget, _slow]
    if len(run.probabilities):
        checks = [_stuck, _never_reported, _uniform, _outlier, _one_step, *checks]
    return [finding for check in checks for finding in check(run)]


def check_concentration(levels: LevelSet, likeliest: int, probability: float) -> list[Finding]:
    if probability < 0.8 or len(levels) < 2:
        return []
    text = (
        f"one level ({levels[likeliest]}) takes {percent(probability)} of the draws. "
        "If that is not meant, flatten the weights: built-in strategies take a max_probability"
    )
    return [Finding(Kind.CONCENTRATED, text)]
