"""Warnings about a run: missing or late reports, and draws that look wrong."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from seedsched.core.config import Curriculum
from seedsched.core.levels import LevelSet
from seedsched.core.statistics import Statistics

PILE_UP = 10_000  # waiting outcomes before anyone is told to advance
_PILE_UP_PER_LANE = 32

_CURES = {
    "score": "no scores, so it cannot favour any level and acts like uniform. Call the "
    "environment's report_values() after each rollout, pass score= to worker.report(), cover every "
    "step of each episode with run.report_score() or a RolloutScorer, or choose a strategy that "
    "needs none, such as frontier",
    "success": "no episode with a known success, so it cannot tell which levels are solved. "
    "Pass success= to worker.report(), or set success_return on the pool",
}

_NAMED = 12  # levels in one warning
_OUTLIER_RATIO = 5
_REPEAT_AFTER = 16  # rounds, and then at doubling intervals


def percent(share: float, decimals: int = 0) -> str:
    """Format a share, but never round it to all or nothing: 199 of 200 is ">99%"."""
    text, least = f"{share:.{decimals}%}", 10 ** -(decimals + 2)
    if 0 < share < 1 and float(text[:-1]) in (0, 100):
        return f"<{least:.{decimals}%}" if share < 0.5 else f">{1 - least:.{decimals}%}"
    return text


def first_few(items: Iterable[object], count: int, most: int, between: str = ", ") -> str:
    """List the first `most` of `count` items, and say how many more there are."""
    more = f" and {count - most:,} more" if count > most else ""
    return between.join(map(str, itertools.islice(items, most))) + more


def format_number(value: float, form: str) -> str:
    """Do as `format`, but round a form such as ".1%" by `percent`."""
    return percent(value, int(form[1])) if form.endswith("%") else format(value, form)


@dataclass
class Health:
    # Rounds in a row that had episodes, but no score, or no episode with a known success.
    rounds_without_score: int = 0
    rounds_without_success: int = 0
    largest_round: int = 0
    # Counts of this round.
    episodes: int = 0
    scores: int = 0
    successes: int = 0
    fragments: int = 0
    expired: int = 0
    conflicts: int = 0

    def end_round(self, strategy: str, needs: set[str]) -> list[str]:
        """Return warnings for the round that ends.

        A lasting fault is repeated at doubling intervals.
        """
        ended = bool(self.episodes)
        self.rounds_without_score = 0 if self.scores else self.rounds_without_score + ended
        self.rounds_without_success = 0 if self.successes else self.rounds_without_success + ended
        due = {
            need for need, count in self._streaks(needs).items() if ended and count & count - 1 == 0
        }
        if self.fragments and self.rounds_without_score == 1:  # the rest may be a round behind
            due.discard("score")
        warnings = self.starved(strategy, due)
        if self.expired:
            warnings.append(
                f"{self.expired} report(s) came too late to count. Either the episode outlasted "
                "ticket_rounds, or its lane played others meanwhile: give each environment its own"
            )
        if self.conflicts:
            warnings.append(
                f"{self.conflicts} ticket(s) were reported again with another outcome, and only "
                "the first counts. Processes that share a worker must each use their own lanes"
            )
        self.largest_round = max(self.largest_round, self.episodes)
        self.episodes = self.scores = self.successes = self.fragments = 0
        self.expired = self.conflicts = 0
        return warnings

    def _streaks(self, needs: set[str]) -> dict[str, int]:
        counts = {"score": self.rounds_without_score, "success": self.rounds_without_success}
        return {need: count for need, count in counts.items() if count and need in needs}

    def starved_rounds(self, needs: set[str]) -> int:
        return max(self._streaks(needs).values(), default=0)

    def starved(self, strategy: str, needs: set[str]) -> list[str]:
        streaks = self._streaks(needs).items()
        return [
            f"for {count} round(s), {strategy} has got {_CURES[need]}" for need, count in streaks
        ]

    def piled_up(self, pending: int, lanes: int) -> list[str]:
        if pending < max(PILE_UP, _PILE_UP_PER_LANE * lanes, 4 * self.largest_round):
            return []
        return [
            "reports are piling up and nobody advances the round, so priorities do not change. "
            "Call run.advance() once per training iteration, or set `updates: live`"
        ]


def concentration_warnings(level: object, probability: float, levels: int) -> list[str]:
    if probability < 0.8 or levels < 2:
        return []
    return [
        f"one level ({level}) takes {percent(probability)} of the draws. "
        "If that is not meant, flatten the weights: built-in strategies take a max_probability"
    ]


class RunFacts(NamedTuple):
    """A run as it stands. The arrays have one entry for each level."""

    config: Curriculum
    round: int
    levels: LevelSet
    statistics: Statistics
    probabilities: np.ndarray  # empty if they are not known
    scores: np.ndarray
    stuck: np.ndarray  # indices
    why_uniform: str | None
    why_slow: str | None
    retired: int  # levels that were trained on, and have left the pools

    def names(self, indices: np.ndarray) -> str:
        return first_few((self.levels[int(i)] for i in indices), len(indices), _NAMED)


class Finding(NamedTuple):
    key: str  # stays the same for as long as it is the same problem
    text: str
    patience: int = 0  # rounds that it must last before it is worth a warning


def _stuck(run: RunFacts) -> Iterator[Finding]:
    if len(run.stuck):
        yield Finding(
            f"stuck {len(run.stuck)}",
            f"every recent episode on {len(run.stuck):,} level(s) was abandoned, so the strategy "
            f"learns nothing about them: {run.names(run.stuck)}. They get "
            f"{percent(run.probabilities[run.stuck].sum())} of the draws. Report such episodes "
            "with the return that they reached, or remove those levels",
        )


def _never_reported(run: RunFacts) -> Iterator[Finding]:
    silent = run.statistics.episodes == 0
    silent[run.stuck] = False
    count, share = int(silent.sum()), run.probabilities[silent].sum()
    fair = count / len(silent)
    if 0 < fair < 1 and share > max(0.2, min(2 * fair, (1 + fair) / 2)):
        yield Finding(
            f"never reported {count}",
            f"{count:,} level(s) take {percent(share)} of the draws, but no episode on them has "
            f"ever been reported: {run.names(np.flatnonzero(silent))}. Unless those episodes are "
            "still running, a worker drops them: have it call worker.abandon()",
            patience=32,  # a long episode can outlast twenty rounds
        )


def _uniform(run: RunFacts) -> Iterator[Finding]:
    episodes = run.statistics.episodes.sum()
    if run.why_uniform and episodes and (run.round >= 4 or episodes >= 100):
        name = run.config.strategy.name
        yield Finding("uniform", f"{name} acts like uniform sampling: {run.why_uniform}")


def _outlier(run: RunFacts) -> Iterator[Finding]:
    top = int(run.probabilities.argmax())
    share, score, others = run.probabilities[top], run.scores[top], run.statistics.scored.copy()
    if share < 0.3 or not others[top]:
        return
    others[top] = False
    runner_up = run.scores[others].max(initial=0)
    if others.sum() >= 3 and runner_up > 0 and score > _OUTLIER_RATIO * runner_up:
        yield Finding(
            f"outlier {top}",
            f"one outlying score holds the run: {run.levels[top]} has {score:.3g} where the next "
            f"level has {runner_up:.3g}, and takes {percent(share)} of the draws. Clip or "
            "normalise the rewards, or set the strategy's max_probability",
            patience=4,
        )


def _one_step(run: RunFacts) -> Iterator[Finding]:
    episodes, steps = run.statistics.episodes, run.statistics.steps
    short = np.flatnonzero((episodes >= 3) & (steps == episodes))
    share = run.probabilities[short].sum()
    # Where most levels are like that, as in a bandit task, it is by design.
    if share >= 0.2 and len(short) < np.count_nonzero(steps > episodes):
        likeliest = short[np.argsort(-run.probabilities[short], kind="stable")]
        yield Finding(
            "one step",
            f"{len(short):,} level(s) that end on their first step take {percent(share)} of the "
            f"draws, and teach nothing: {run.names(likeliest)}. "
            "Leave them out by listing the pool's seeds",
        )


def _silent_metrics(run: RunFacts) -> Iterator[Finding]:
    counts = run.statistics.metric_counts.sum(axis=0)
    silent = [name for name, count in zip(run.config.metrics, counts, strict=True) if not count]
    if silent and run.statistics.episodes.any():
        yield Finding(
            f"metrics {silent}",
            f"no episode has reported {', '.join(silent)}, which the config's `metrics` declares. "
            "Put it in the environment's last info, or pass metrics= to worker.report()",
        )


def _over_budget(run: RunFacts) -> Iterator[Finding]:
    if (total := len(run.levels) + run.retired) > (run.config.budget or 0):
        yield Finding(
            f"budget {total}",
            f"the pools and the retired levels come to {total:,}, over the budget of "
            f"{run.config.budget:,}: episodes ended on levels that were retired as never played. "
            "Reconfigure with fewer levels, or raise `budget`",
        )


def _slow(run: RunFacts) -> Iterator[Finding]:
    if run.why_slow:
        yield Finding("slow", run.why_slow)


def _findings(run: RunFacts) -> list[Finding]:
    of_draws = (_stuck, _never_reported, _uniform, _outlier, _one_step)
    checks = (*(of_draws if len(run.probabilities) else ()), _silent_metrics, _over_budget, _slow)
    return [finding for check in checks for finding in check(run)]


@dataclass
class ProblemTracker:
    """Remembers how long each problem has lasted. No snapshot holds this: it affects no draw."""

    since: dict[str, int] = field(default_factory=dict)  # the round in which it was first found
    warned: dict[str, int] = field(default_factory=dict)  # how old it was at its last warning
    work: int = 0  # done by the run since the last look, in episodes
    assumed_age: int = 0  # of a problem that has not been watched

    def end_round(
        self, round: int, episodes: int, levels: int, facts: Callable[[], RunFacts]
    ) -> list[str]:
        """Return the warnings that are due as `round` begins."""
        # A look costs O(levels), so a large run looks seldom enough to hide that cost.
        self.work += episodes + 64
        if round % 2 or 16 * self.work < levels:
            return []
        self.work, found = 0, _findings(facts())
        self.since = {f.key: self.since.get(f.key, round) for f in found}
        self.warned = {key: age for key, age in self.warned.items() if key in self.since}
        warnings = []
        for key, text, patience in found:
            age = round - self.since[key]
            if age >= (
                max(_REPEAT_AFTER, 2 * self.warned[key]) if key in self.warned else patience
            ):
                self.warned[key] = age
                warnings.append(text)
        return warnings

    def standing(self, facts: RunFacts) -> list[str]:
        """Return the warnings that hold now, for status."""
        found = _findings(facts)
        return [f.text for f in found if f.patience <= self.assumed_age or f.key in self.warned]
