"""What only a clock can tell about a run: its pace, and when its workers last called."""

from __future__ import annotations

import time
from collections import deque

from seedsched.core.status import Status

_WINDOW = 60
_SILENT = 600  # seconds with reports waiting and no advance, before status says so


class Activity:
    def __init__(self) -> None:
        self.reported = 0
        self._heard: dict[int, float] = {}
        self._seconds: deque[list[int]] = deque(maxlen=_WINDOW + 1)  # [second, episodes]
        self._started = self._advanced = time.monotonic()

    def heard(self, worker: int, episodes: int = 0) -> None:
        now = self._heard[worker] = time.monotonic()
        if episodes:
            self.reported += episodes
            if not self._seconds or self._seconds[-1][0] != int(now):
                self._seconds.append([int(now), 0])
            self._seconds[-1][1] += episodes

    def advanced(self) -> None:
        self._advanced = time.monotonic()

    def annotate(self, status: Status) -> Status:
        now = time.monotonic()
        recent = sum(count for second, count in self._seconds if second >= now - _WINDOW)
        warnings = list(status.warnings)
        # Several episodes a lane with no advance yet is worth a look, though not a warning in code.
        lanes = sum(lanes for _, lanes, _ in status.workers)
        overdue = status.pending and now - self._advanced > _SILENT
        unstarted = status.round == 0 and status.pending >= max(500, 50 * lanes)
        if (overdue or unstarted) and not any("advance" in warning for warning in warnings):
            warnings.append(
                f"{status.pending:,} reports wait, and nobody has advanced the round for "
                f"{now - self._advanced:.0f} s. Call run.advance() once per training iteration"
            )
        return status._replace(
            episodes_per_second=recent / max(1.0, min(_WINDOW, now - self._started)),
            workers=[
                (worker, lanes, now - self._heard[worker] if worker in self._heard else None)
                for worker, lanes, _ in status.workers
            ],
            warnings=warnings,
        )
