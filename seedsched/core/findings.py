"""A problem that was found in a run, and the schedule on which it becomes a warning."""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterable
from typing import NamedTuple

_REPEAT_AFTER = 16  # rounds until a warning is repeated; after that, the intervals double


class Kind(enum.Enum):
    NO_SCORES = enum.auto()
    NO_SUCCESSES = enum.auto()
    LATE_REPORTS = enum.auto()
    CONFLICTING_REPORTS = enum.auto()
    NOT_ADVANCING = enum.auto()
    WAITING_FOR_WORKERS = enum.auto()
    SILENT_WORKER = enum.auto()
    STRATEGY_FAILED = enum.auto()
    ABANDONED_LEVELS = enum.auto()
    UNREPORTED_LEVELS = enum.auto()
    UNIFORM = enum.auto()
    CONCENTRATED = enum.auto()
    OUTLIER = enum.auto()
    ONE_STEP_LEVELS = enum.auto()
    MISSING_METRICS = enum.auto()
    OVER_BUDGET = enum.auto()
    SLOW = enum.auto()


Problem = tuple[Kind, object]  # a finding's kind and subject


class Finding(NamedTuple):
    """Findings of the same `kind` and `subject` are one problem, however they are worded."""

    kind: Kind
    text: str
    subject: object = None  # such as the worker, or the number of levels
    grace_rounds: int = 0  # how long the problem must last before it is worth a warning

    @property
    def problem(self) -> Problem:
        return self.kind, self.subject


def texts(findings: Iterable[Finding]) -> list[str]:
    """Return the text of the first finding of each problem."""
    first: dict[Problem, str] = {}
    for finding in findings:
        first.setdefault(finding.problem, finding.text)
    return list(first.values())


class Schedule:
    """Warns of a problem once it has lasted its `grace_rounds`, and then at doubling intervals."""

    def __init__(self) -> None:
        self._first_round: dict[Problem, int] = {}  # in which each problem was found
        self._age_when_warned: dict[Problem, int] = {}  # in rounds, at the last warning

    def due(self, round: int, findings: list[Finding], looked_for: Collection[Kind]) -> list[str]:
        """Return the warnings that are due.

        A known problem is over if its kind was `looked_for`, but it is not among the `findings`.
        """
        current = {finding.problem for finding in findings}
        for problem in self._first_round.keys() - current:
            kind, _ = problem
            if kind in looked_for:
                del self._first_round[problem]
                self._age_when_warned.pop(problem, None)
        warnings = []
        for finding in findings:
            age = round - self._first_round.setdefault(finding.problem, round)
            due_at = finding.grace_rounds
            if finding.problem in self._age_when_warned:
                due_at = max(_REPEAT_AFTER, 2 * self._age_when_warned[finding.problem])
            if age >= due_at:
                self._age_when_warned[finding.problem] = age
                warnings.append(finding.text)
        return warnings

    def past_grace(self, findings: list[Finding]) -> list[Finding]:
        """Return the findings that have no grace period, or that have already been warned of."""
        return [
            finding
            for finding in findings
            if not finding.grace_rounds or finding.problem in self._age_when_warned
        ]
