"""Notices what goes wrong quietly, and words it."""

from __future__ import annotations

from dataclasses import dataclass

PILE_UP = 10_000  # waiting outcomes before anyone is told to advance

_CURES = {
    "score": "no scores, so it cannot favour any level and acts like uniform. Pass score= to "
    "worker.report(), call run.report_score(), or choose a strategy that needs none, such as "
    "learnability",
    "success": "no episode with a known success, so it cannot favour any level and acts like "
    "uniform. Pass success= to worker.report(), or set success_return on the pool",
}


@dataclass
class Health:
    starved_rounds: int = 0  # in a row, with episodes but without what the strategy needs
    episodes: int = 0  # in this round
    signals: int = 0  # scores, fragments or successes in this round
    expired: int = 0  # in this round
    conflicts: int = 0  # in this round
    largest_round: int = 0

    def end_round(self, strategy: str, needs: str | None) -> list[str]:
        """Warnings for the round that ends. A lasting fault is repeated at doubling intervals."""
        warnings = []
        if self.signals or needs is None:
            self.starved_rounds = 0
        elif self.episodes:
            self.starved_rounds += 1
            if self.starved_rounds & self.starved_rounds - 1 == 0:
                warnings += self.starved(strategy, needs)
        if self.expired:
            warnings.append(
                f"{self.expired} report(s) came too late to count: the ticket had expired, or its "
                "lane had long moved on. For very long episodes, raise ticket_rounds"
            )
        if self.conflicts:
            warnings.append(
                f"{self.conflicts} ticket(s) were reported again with another outcome, and only "
                "the first counts. Processes that share a worker must each use their own lanes"
            )
        self.largest_round = max(self.largest_round, self.episodes)
        self.episodes = self.signals = self.expired = self.conflicts = 0
        return warnings

    def starved(self, strategy: str, needs: str | None) -> list[str]:
        if needs is None or not self.starved_rounds:
            return []
        return [f"for {self.starved_rounds} round(s), {strategy} has got {_CURES[needs]}"]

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
        f"one level ({level}) takes {probability:.0%} of the draws. "
        "To spread them, raise the strategy's temperature or set its max_probability"
    ]
