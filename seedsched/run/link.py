"""How a handle reaches its run: directly in this process, or over gRPC."""

from __future__ import annotations

import time
import warnings
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from seedsched.config.training import Training
from seedsched.core.barrier import LONG_WAIT, Arrival, Missing
from seedsched.core.commands import Steer, Steps
from seedsched.core.config import Curriculum
from seedsched.core.level_ids import Catalog
from seedsched.core.registry import LearnerNeeds
from seedsched.core.reports import Reports
from seedsched.core.run_host import Session
from seedsched.core.run_state import Advanced, Assigned, Progress
from seedsched.errors import SeedschedWarning, WorkersMissingError
from seedsched.run.rows import RunStatus

_LENGTHS_KEPT = 1 << 14
WAIT_SECONDS = 1.0  # the longest that `Link.finish_round` blocks, and so delays a Ctrl-C


class ReportedLengths:
    """The tickets and lengths of the last episodes that this process reported."""

    def __init__(self) -> None:
        self.single: deque[tuple[int, int]] = deque(maxlen=_LENGTHS_KEPT)
        self._arrays: deque[np.ndarray] = deque()  # the outcomes of calls of `report_lanes`
        self._in_arrays = 0  # how many episodes those arrays hold

    def extend(self, outcomes: np.ndarray) -> None:
        if len(outcomes):
            self._arrays.append(outcomes)
            self._in_arrays += len(outcomes)
            while self._arrays and self._in_arrays - len(self._arrays[0]) >= _LENGTHS_KEPT:
                self._in_arrays -= len(self._arrays.popleft())

    def clear(self) -> None:
        self.single.clear()
        self._arrays = deque()
        self._in_arrays = 0

    def by_ticket(self) -> dict[int, int]:
        lengths = dict(self.single.copy())
        for outcomes in self._arrays.copy():
            lengths.update(outcomes[["ticket", "length"]].tolist())
        return lengths


class StepCount:
    """The environment steps that seedsched's environments have taken through one link.

    Attributes:
        in_round: The steps of each environment in the current round, by its worker and first lane.
        at_load: The steps so far of the state that was last loaded.
    """

    def __init__(self) -> None:
        self.in_round: dict[tuple[int, int], int] = {}
        self.at_load = 0
        self._lanes: set[tuple[int, int]] = set()  # the worker and lane of each counted lane
        self._round = 0
        self._before = 0  # the run's steps when that round began
        self._is_whole = True  # or else some of this round's steps are missing

    def __reduce__(self) -> tuple[object, ...]:  # another process has other environments
        return StepCount, (), {"_round": self._round, "_before": self._before}

    def join(self, worker: int, lanes: Sequence[int]) -> tuple[int, int]:
        """Return the key under which an environment adds its steps to `in_round`."""
        self._lanes.update((worker, lane) for lane in lanes)
        self.in_round.setdefault((worker, lanes[0]), 0)
        return worker, lanes[0]

    def start_from(self, state: Progress) -> None:
        self._restart(state.round, state.steps)
        self.at_load = state.steps

    def follow(self, ended: Advanced) -> None:
        if ended.iteration > self._round:
            self._restart(ended.iteration, ended.steps)

    def _restart(self, round: int, steps: int) -> None:
        self.in_round.update(dict.fromkeys(self.in_round, 0))
        self._before = steps
        self._is_whole = True
        self._round = round

    def recount(self, round: int, steps: int) -> None:
        """Correct the steps that the run had taken when `round` began."""
        if round == self._round:
            self._before = steps

    def so_far(self, round: int | None = None) -> Steps:
        """Return the steps at the end of `round`, if they were counted here and not yet sent."""
        new_steps = sum(self.in_round.values())
        already_sent = round is not None and round < self._round
        if not new_steps or not self._is_whole or already_sent:
            return Steps()
        return Steps(self._before + new_steps, len(self._lanes))

    def of_worker(self, worker: int, lanes: int, round: int) -> int | None:
        """Return a worker's steps in `round`, if the steps of all its lanes were counted here."""
        # The copies let other threads add environments meanwhile.
        counted_lanes = [lane for owner, lane in self._lanes.copy() if owner == worker]
        if len(counted_lanes) < lanes or round != self._round or not self._is_whole:
            return None
        return sum(steps for (owner, _), steps in self.in_round.copy().items() if owner == worker)

    def state_dict(self, key: tuple[int, int]) -> dict[str, int] | None:
        """Return one environment's part. The run may be saved after it has ended another round."""
        state = {"round": self._round, "before": self._before, "new": self.in_round[key]}
        return state if self._is_whole else None

    def load_state_dict(self, key: tuple[int, int], saved: Mapping[str, int] | None) -> None:
        if saved is None:
            self._is_whole = False
            return
        self._round = int(saved.get("round", self._round))
        self._before = int(saved.get("before", self._before))
        self.in_round[key] = int(saved["new"])
        self.at_load = self._before + sum(self.in_round.values())


class EarlierJob(NamedTuple):
    """The epoch and workers of a trained run that `open_run` found when asked to create it."""

    epoch: str
    workers: frozenset[int]


class Link(Protocol):
    """The methods mirror `RunHost`. Each worker passes the epoch in which it was opened."""

    name: str
    epoch: str
    catalog: Catalog  # has every level that an answer from the run has mentioned
    training: Training
    steps: StepCount
    loaded: bool  # whether a state was loaded through this link
    finishes_rounds: bool  # whether a worker of this link has ended a round with `finish_round`
    live: bool
    in_process: bool
    reported_lengths: ReportedLengths
    earlier_job: EarlierJob | None

    def reachable(self) -> bool:
        """Return whether a call would be answered now."""

    def synced(self) -> Catalog:
        """Return the catalog, after asking whether another handle has reconfigured the run."""

    def config(self) -> Curriculum:
        """Return the config of `catalog`."""

    def learner_needs(self) -> LearnerNeeds:
        """Return what the strategy of that config asks of a learner."""

    def revision(self, epoch: str, session: Session) -> int | None:
        """Return a number that changes whenever a draw might; None if asking would cost a call."""

    def open_worker(self, session: Session) -> tuple[int, list[int]]: ...

    def assign(
        self,
        epoch: str,
        session: Session,
        round: int,
        lanes: np.ndarray,
        firsts: np.ndarray,
        counts: np.ndarray,
        ahead: bool,
    ) -> Assigned:
        """Draw levels. Levels fetched `ahead` count toward the budget only once they start."""

    def begin(self, epoch: str, levels: Iterable[int], unsent: set[int]) -> None:
        """Note that episodes start on these levels; or add them to `unsent`, for a later report."""

    def report(
        self,
        epoch: str,
        session: Session | None,
        reports: Reports,
        started: Collection[int] = (),
        idle_lanes: Collection[int] = (),
    ) -> tuple[int, list[str]]:
        """Send reports, and return their round and any warnings.

        `started` has level ids to count toward the budget. `idle_lanes` give up reserved levels.
        """

    def advance(self, episodes: bool, round: int | None, steps: Steps) -> Advanced: ...

    def finish_round(self, epoch: str, arrival: Arrival, episodes: bool) -> Advanced | Missing:
        """Return the round once it has ended; or, after at most `WAIT_SECONDS`, who is missing."""

    def steer(self, command: Steer) -> list[str]:
        """Apply a command, and return its warnings."""

    def progress(self) -> Progress: ...

    def status(self, top: int) -> RunStatus: ...

    def level_rows(self, retired: bool) -> Iterator[np.ndarray]: ...

    def probabilities(self) -> np.ndarray: ...

    def snapshot(self) -> bytes: ...

    def restore(self, blob: bytes) -> None: ...


def wait_for_round(
    link: Link, epoch: str, arrival: Arrival, episodes: bool, timeout: float
) -> Advanced:
    """Ask until the round has ended. Warn of a long wait at doubling intervals."""
    began = time.monotonic()
    warn_after = LONG_WAIT
    while True:
        answer = link.finish_round(epoch, arrival, episodes)
        if not isinstance(answer, Missing):
            break
        waited = time.monotonic() - began
        seconds = min(timeout, warn_after)
        if waited < seconds:
            continue
        problem = (
            f"worker {arrival.worker} has waited {seconds:g} s in "
            f"finish_round(workers={arrival.workers}) for {answer}"
        )
        if link.in_process and answer.unopened:
            problem += ". Other processes cannot reach a Scheduler; open the run on a daemon"
        if waited >= timeout:
            raise WorkersMissingError(f"run {link.name!r}: {problem}")
        warn(link.name, [problem])
        warn_after *= 2
    link.steps.follow(answer)
    link.finishes_rounds = True
    link.earlier_job = None  # the other workers have shown that this is the run's own job
    return answer


def warn(name: str, messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(f"run {name!r}: {message}", SeedschedWarning, stacklevel=3)
