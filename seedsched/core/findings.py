"""A problem that was found in a run, and the schedule on which it becomes a warning."""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterable
from typing import NamedTuple

_REPEAT_AFTER = 16  # rounds, and then at doubling intervals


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


class Finding(NamedTuple):
    """Findings of the same `kind` and `subject` are one problem, however they are worded."""

    kind: Kind
    text: str
    subject: object = None  # such as the worker, or the number of levels
    grace_rounds: int = 0  # how long it must last before it is worth a warning

    @property
    def problem(self) -> tuple[Kind, object]:
        return self.kind, self.subject


def texts(findings: Iterable[Finding]) -> list[str]:
    """Return the text of the first finding of each problem."""
    first: dict[tuple[Kind, object], str] = {}
    for finding in findings:
        first.setdefault(finding.problem, finding.text)
    return list(first.values())


class Schedule:
    """Warns of a problem when its grace is over, and then at doubling intervals."""

    def __init__(self) -> None:
        self._found_in: dict[tuple[Kind, object], int] = {}  # the round
        self._age_when_warned: dict[tuple[Kind, object], int] = {}

    def due(self, round: int, findings: list[Finding], looked_for: Collection[Kind]) -> list[str]:
        """Return the warnings that are due. A problem that was `looked_for` in vain is over."""
        found = {finding.problem for finding in findings}
        for problem in self._found_in.keys() - found:
            if problem[0] in looked_for:
                del self._found_in[problem]
                self._age_when_warned.pop(problem, None)
        warnings = []
        for finding in findings:
            age = round - self._found_in.setdefault(finding.problem, round)
            due_at = finding.grace_rounds
            if finding.problem in self._age_when_warned:
                due_at = max(_REPEAT_AFTER, 2 * self._age_when_warned[finding.problem])
            if age >= due_at:
                self._age_when_warned[finding.problem] = age
                warnings.append(finding.text)
        return warnings

    def past_grace(self, findings: list[Finding]) -> list[Finding]:
        return [f for f in findings if not f.grace_rounds or f.problem in self._age_when_warned]
