"""What a worker has yet to tell its run."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

import numpy as np

from seedsched.core.reports import OUTCOME, Reports, widened
from seedsched.errors import FencedError, InvalidArgumentError
from seedsched.run.outcomes import Outcome

BATCH = 1 << 14  # reports in one call
_LENGTHS_KEPT = 1 << 12


class Outbox:
    """Levels are given by their numbers."""

    def __init__(self) -> None:
        self.unsent: list[tuple[int, int, int, float, float, int]] = []
        self.begun: set[int] = set()  # levels that were started, of which the run may not know
        self.reserving: set[int] = set()  # lanes for which the run holds levels in reserve
        self.lengths: deque[tuple[int, int]] = deque(maxlen=_LENGTHS_KEPT)  # of the last tickets
        self._metrics: dict[int, list[float]] = {}  # by ticket

    def add(self, ticket: int, level: int, outcome: Outcome, metrics: list[float] | None) -> None:
        self.unsent.append((ticket, level, *outcome))
        self.lengths.append((ticket, outcome[0]))
        if metrics:
            self._metrics.setdefault(ticket, metrics)

    def deliver(self, send: Callable[[Reports], None]) -> None:
        """If `send` fails, the reports stay, apart from those that can never be taken."""
        size, refusal = BATCH, None
        while self.unsent:
            count = min(size, len(self.unsent))
            try:
                send(Reports(self._records(count)))
            except FencedError:
                self.unsent.clear()
                raise
            except InvalidArgumentError as error:
                if count > 1:  # narrow it down, so that the valid reports still count
                    size = count // 2
                    continue
                refusal, size = error, BATCH
            del self.unsent[:count]
        self._metrics.clear()
        if refusal is not None:
            raise refusal

    def _records(self, count: int) -> np.ndarray:
        records = np.array(self.unsent[:count], OUTCOME)
        if self._metrics:
            records = widened(records, max(map(len, self._metrics.values())))
            for row, ticket in zip(records["metrics"], records["ticket"].tolist(), strict=True):
                values = self._metrics.get(ticket, [])
                row[: len(values)] = values
        return records
