"""Watches a run from round to round, and lists what is wrong with it as findings."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from seedsched.core import snapshot
from seedsched.core.findings import Finding, Kind, Schedule
from seedsched.core.ledger import Ledger
from seedsched.core.level_checks import RunFacts, check_levels
from seedsched.core.level_ids import Catalog
from seedsched.core.part import Part
from seedsched.core.silences import LaneSilences

# Reports are piling up once the waiting outcomes reach all three of these.
_PILE_UP = 10_000
_PILE_UP_PER_LANE = 32
_PILE_UP_ROUNDS = 4  # times the episodes of the largest round so far

# Checking the levels costs O(levels), so a run must first have done enough other work to hide that
# cost. Work is counted in episodes.
_WORK_PER_ROUND = 64
_LEVELS_CHECKED_PER_WORK = 16

# The kinds that are looked for in every round.
_KINDS_OF_REPORTS = (Kind.NO_SCORES, Kind.NO_SUCCESSES, Kind.LATE_REPORTS, Kind.CONFLICTING_REPORTS)


@dataclass
class ReportCounts:
    """A snapshot stores these counts under the names of the fields."""

    # Rounds in a row that had episodes, but no score, or no episode with a known success.
    rounds_without_score: int = 0
    rounds_without_success: int = 0
    largest_round: int = 0  # in episodes
    # Counts of this round.
    episodes: int = 0
    scores: int = 0
    successes: int = 0
    fragments: int = 0
    expired: int = 0
    conflicts: int = 0


class Diagnostics(Part):
    """Finds a run's problems. Only `counts` is saved, so after a load every problem is new.

    The argument `needs` is what the strategy needs reported: "score", "success", both or neither.
    """

    def __init__(self) -> None:
        self.counts = ReportCounts()
        self.silences: LaneSilences | None = None  # never changed in place
        self._schedule = Schedule()
        self._work = 0  # since the levels were last checked

    def watch_lanes(self, ledger: Ledger, round: int) -> None:
        if self.silences is None:
            self.silences = LaneSilences.begin(ledger, round)
        else:
            self.silences = self.silences.after_round(ledger, round)

    def count_round(self) -> None:
        counts = self.counts
        if counts.episodes:
            counts.rounds_without_score += 1
            counts.rounds_without_success += 1
        if counts.scores:
            counts.rounds_without_score = 0
        if counts.successes:
            counts.rounds_without_success = 0

    def end_round(
        self, round: int, strategy: str, needs: set[str], levels: int, facts: Callable[[], RunFacts]
    ) -> list[str]:
        """Return the warnings that are due as `round` begins. Call `count_round` first."""
        counts = self.counts
        findings = [*self.missing_signals(strategy, needs), *self._lost_reports()]
        self._work += counts.episodes + _WORK_PER_ROUND
        kinds_checked: tuple[Kind, ...] = _KINDS_OF_REPORTS
        if round % 2 == 0 and _LEVELS_CHECKED_PER_WORK * self._work >= levels:
            kinds_checked = tuple(Kind)
            self._work = 0
            findings += check_levels(facts())
        self.counts = ReportCounts(
            counts.rounds_without_score,
            counts.rounds_without_success,
            largest_round=max(counts.largest_round, counts.episodes),
        )
        return self._schedule.due(round, findings, kinds_checked)

    def starved_rounds(self, needs: set[str]) -> int:
        """Return the rounds in a row in which the strategy has lacked what it needs."""
        without_score = self.counts.rounds_without_score if "score" in needs else 0
        without_success = self.counts.rounds_without_success if "success" in needs else 0
        return max(without_score, without_success)

    def missing_signals(self, strategy: str, needs: set[str]) -> Iterator[Finding]:
        counts = self.counts
        if "score" in needs and counts.rounds_without_score:
            yield Finding(
                Kind.NO_SCORES,
                f"for {counts.rounds_without_score} round(s), {strategy} has got no scores, so it "
                "cannot favour any level and acts like uniform. Call the environment's "
                "report_values() after each rollout, pass score= to worker.report(), cover every "
                "step of each episode with run.report_score() or a RolloutScorer, or choose a "
                "strategy that needs none, such as frontier",
                # The fragments that complete a score may come one round later.
                grace_rounds=1 if counts.fragments else 0,
            )
        if "success" in needs and counts.rounds_without_success:
            yield Finding(
                Kind.NO_SUCCESSES,
                f"for {counts.rounds_without_success} round(s), {strategy} has got no episode with "
                "a known success, so it cannot tell which levels are solved. Pass success= to "
                "worker.report(), or set success_return on the pool",
            )

    def _lost_reports(self) -> Iterator[Finding]:
        if self.counts.expired:
            yield Finding(
                Kind.LATE_REPORTS,
                f"{self.counts.expired} report(s) came too late to count, because their lanes had "
                "long gone on to other episodes. Give each environment a lane of its own",
            )
        if self.counts.conflicts:
            yield Finding(
                Kind.CONFLICTING_REPORTS,
                f"{self.counts.conflicts} ticket(s) were reported again with another outcome, and "
                "only the first counts. Processes that share a worker must each use their own "
                "lanes. A restarted worker must repeat its actions to repeat its episodes",
            )

    def pile_up(self, pending: int, lanes: int) -> list[Finding]:
        several_rounds = _PILE_UP_ROUNDS * self.counts.largest_round
        if pending < max(_PILE_UP, _PILE_UP_PER_LANE * lanes, several_rounds):
            return []
        text = (
            "reports are piling up and nobody advances the round, so priorities do not change. "
            "Call run.advance() once per training iteration, or set `updates: live`"
        )
        return [Finding(Kind.NOT_ADVANCING, text)]

    def lasting(self, facts: RunFacts) -> list[Finding]:
        """Return the problems of the levels that have lasted long enough to be shown."""
        return self._schedule.past_grace(check_levels(facts))

    def copy(self) -> Diagnostics:
        clone = copy.copy(self)
        clone.counts = copy.copy(self.counts)
        clone._schedule = copy.deepcopy(self._schedule)
        return clone

    def state_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self.counts)

    def load_state_dict(self, state: dict[str, Any], catalog: Catalog) -> None:
        counts = {name: snapshot.like(count, 0, name) for name, count in state.items()}
        self.counts = ReportCounts(**counts)
