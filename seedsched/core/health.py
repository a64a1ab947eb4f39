"""Counts what each round brings, and warns of reports that are missing, late or unused."""

from __future__ import annotations

from dataclasses import dataclass

from seedsched.core.percent import percent

PILE_UP = 10_000  # waiting outcomes before anyone is told to advance

_CURES = {
    "score": "no scores, so it cannot favour any level and acts like uniform. Call the "
    "environment's report_values() after each rollout, pass score= to worker.report(), cover every "
    "step of each episode with run.report_score() or a RolloutScorer, or choose a strategy that "
    "needs none, such as frontier",
    "success": "no episode with a known success, so it cannot tell which levels are solved. "
    "Pass success= to worker.report(), or set success_return on the pool",
}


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
        """Warnings for the round that ends. A lasting fault is repeated at doubling intervals."""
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

    def piled_up(self, pending: int) -> list[str]:
        if pending < max(PILE_UP, 4 * self.largest_round):
            return []
        return [
            "reports are piling up and nobody advances the round, so priorities do not change. "
            "Call run.advance() once per training iteration, or set `updates: live`"
        ]


def concentrated(level: object, probability: float, levels: int) -> list[str]:
    if probability < 0.8 or levels < 2:
        return []
    return [
        f"one level ({level}) takes {percent(probability)} of the draws. "
        "If that is not meant, flatten the weights: built-in strategies take a max_probability"
    ]
