"""When a run's workers and trainer were last heard from. Only a daemon keeps these times."""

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

_RATE_WINDOW_SECONDS = 60  # `episodes_per_second` is the mean over this time
_ASSUMED_ROUND_SECONDS = 150  # the length of a round, until the first round has ended

# A run in round 0 is taken to lack calls to `advance()` once its reports reach both numbers.
_NOT_ADVANCING_REPORTS = 500
_NOT_ADVANCING_REPORTS_PER_LANE = 50


@dataclasses.dataclass(slots=True)
class _EpisodeCount:
    second: int
    episodes: int = 0


class Activity:
    """The times of one run's calls. They are not saved, so a restart forgets them."""

    def __init__(self) -> None:
        self.episodes_reported = 0
        self._last_heard: dict[int, float] = {}  # by worker
        self._counts: deque[_EpisodeCount] = deque(maxlen=_RATE_WINDOW_SECONDS + 1)
        self._started = time.monotonic()
        self._round_started = self._started
        self._longest_round: float | None = None
        self._waiting_since: float | None = None  # in `finish_round`

    def heard(self, worker: int, episodes: int = 0) -> None:
        """Note a call from a worker, and the number of episodes that the call reported."""
        now = time.monotonic()
        self._last_heard[worker] = now
        if episodes:
            self.episodes_reported += episodes
            if not self._counts or self._counts[-1].second != int(now):
                self._counts.append(_EpisodeCount(int(now)))
            self._counts[-1].episodes += episodes

    def worker_waits(self) -> None:
        """Note that a worker has finished the round, and waits for the other workers."""
        if self._waiting_since is None:
            self._waiting_since = time.monotonic()

    def round_ended(self) -> None:
        now = time.monotonic()
        self._longest_round = max(self._longest_round or 0, now - self._round_started)
        self._round_started = now
        self._waiting_since = None

    def _silent_seconds(self) -> dict[int, float]:
        """Return the seconds since each worker's last call."""
        now = time.monotonic()
        return {worker: now - heard_at for worker, heard_at in self._last_heard.copy().items()}

    def findings(self, state: RunState, missing: Missing | None) -> Iterator[Finding]:
        """Yield the signs that a worker or the trainer has stalled."""
        now = time.monotonic()
        if missing:
            waited = now - (self._waiting_since or now)
            if waited >= LONG_WAIT:
                text = f"round {state.round} has waited {waited:,.0f} s for {missing}"
                yield Finding(Kind.WAITING_FOR_WORKERS, text)
            return
        too_many = max(_NOT_ADVANCING_REPORTS, _NOT_ADVANCING_REPORTS_PER_LANE * state.open_lanes)
        if state.round == 0 and state.pending >= too_many:
            yield Finding(
                Kind.NOT_ADVANCING,
                f"{state.pending:,} reports wait, and no round has ended yet. Call run.advance() "
                "or worker.finish_round() once per training iteration",
            )
        if state.pending:
            longest = self._longest_round or _ASSUMED_ROUND_SECONDS
            yield from silences.silent_trainer(now - self._round_started, longest)
        yield from silences.silent_workers(self._silent_seconds())

    def annotate(self, status: RunStatus) -> RunStatus:
        """Return the status with the rate of episodes, and the time since each worker's call."""
        now = time.monotonic()
        silent_seconds = self._silent_seconds()
        window_start = now - _RATE_WINDOW_SECONDS
        window_seconds = max(1.0, min(_RATE_WINDOW_SECONDS, now - self._started))
        episodes = sum(
            count.episodes for count in self._counts.copy() if count.second >= window_start
        )
        workers = [
            dataclasses.replace(row, last_heard_seconds=silent_seconds.get(row.worker))
            for row in status.workers
        ]
        return dataclasses.replace(
            status, episodes_per_second=episodes / window_seconds, workers=workers
        )
