"""When a run's workers and trainer were last heard from. Only a daemon has a clock for that."""

from __future__ import annotations

import dataclasses
import time
from collections import deque
from collections.abc import Iterator

from seedsched.core import silences
from seedsched.core.barrier import LONG_WAIT, Missing
from seedsched.core.findings import Finding, Kind
from seedsched.core.run_state import RunState
from seedsched.run.rows import RunStatus

_WINDOW = 60  # seconds, over which episodes are counted
_FIRST_ROUND = 150  # seconds that a round is taken to last, until one has ended


class Activity:
    def __init__(self) -> None:
        self.reported = 0
        self._heard: dict[int, float] = {}
        self._seconds: deque[list[int]] = deque(maxlen=_WINDOW + 1)  # [second, episodes]
        self._started = self._round_began = time.monotonic()
        self._longest_round: float | None = None
        self._waiting_since: float | None = None  # in `finish_round`

    def heard(self, worker: int, episodes: int = 0) -> None:
        now = self._heard[worker] = time.monotonic()
        if episodes:
            self.reported += episodes
            if not self._seconds or self._seconds[-1][0] != int(now):
                self._seconds.append([int(now), 0])
            self._seconds[-1][1] += episodes

    def waits(self) -> None:
        if self._waiting_since is None:
            self._waiting_since = time.monotonic()

    def round_ended(self) -> None:
        now = time.monotonic()
        self._longest_round = max(self._longest_round or 0, now - self._round_began)
        self._round_began = now
        self._waiting_since = None

    def _silences(self) -> dict[int, float]:
        now = time.monotonic()
        return {worker: now - heard for worker, heard in self._heard.copy().items()}

    def findings(self, state: RunState, missing: Missing | None) -> Iterator[Finding]:
        now = time.monotonic()
        if missing:
            waited = now - (self._waiting_since or now)
            if waited >= LONG_WAIT:
                text = f"round {state.round} has waited {waited:,.0f} s for {missing}"
                yield Finding(Kind.WAITING_FOR_WORKERS, text)
            return
        if state.round == 0 and state.pending >= max(500, 50 * state.open_lanes):
            yield Finding(
                Kind.NOT_ADVANCING,
                f"{state.pending:,} reports wait, and no round has ended yet. Call run.advance() "
                "or worker.finish_round() once per training iteration",
            )
        if state.pending:
            longest = self._longest_round or _FIRST_ROUND
            yield from silences.silent_trainer(now - self._round_began, longest)
        yield from silences.silent_workers(self._silences())

    def annotate(self, status: RunStatus) -> RunStatus:
        now, silent = time.monotonic(), self._silences()
        recent = sum(count for second, count in self._seconds.copy() if second >= now - _WINDOW)
        return dataclasses.replace(
            status,
            episodes_per_second=recent / max(1.0, min(_WINDOW, now - self._started)),
            workers=[
                dataclasses.replace(each, last_heard_seconds=silent.get(each.worker))
                for each in status.workers
            ],
        )
