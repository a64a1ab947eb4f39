"""`Scheduler`: a run in this process."""

from __future__ import annotations

import contextlib
import os
import secrets
import threading
import weakref
from collections.abc import Collection, Iterable, Iterator
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import numpy as np

from seedsched import processes
from seedsched.config.config import Config, ConfigLike
from seedsched.config.imports import adopt_imported
from seedsched.config.training import Training
from seedsched.core import snapshot
from seedsched.core.barrier import Arrival, Barrier, Missing
from seedsched.core.commands import Advance, Begin, OpenWorker, Report, Steer, Steps, command_to_end
from seedsched.core.config import Curriculum
from seedsched.core.level_ids import Catalog
from seedsched.core.registry import LearnerNeeds
from seedsched.core.reports import Reports
from seedsched.core.run_host import RunHost, Session
from seedsched.core.run_state import Advanced, Assigned, Progress, RunState
from seedsched.core.transactions import Transactions
from seedsched.errors import InvalidArgumentError
from seedsched.run import arguments, restore
from seedsched.run.link import WAIT_SECONDS, EarlierJob, ReportedLengths, StepCount
from seedsched.run.rows import RunStatus, status_of
from seedsched.run.run import STATE_VERSION, Run

_ROWS_PER_PAGE = 1 << 16
_ONE_PROCESS = (
    "an in-process Scheduler and its workers cannot be used in another process, where reports "
    "would be lost; use seedsched.serve() and Client.open_run()"
)


class Scheduler(Run):
    """A run in this process, with no daemon. It gives the same levels as a daemon's run.

        run = seedsched.Scheduler({"levels": [{"env_name": "maze", "num_levels": 200}]})
        worker = run.worker(0)
        assignment = worker.next_level()
        worker.report(assignment, episode_return=10.0, length=57, score=0.4)
        run.advance()

    Threads may share it, but other processes may not: for those, use `seedsched.serve()`.
    With no `seed` in the config, each rank of a job gets its rank for a seed.

    Args:
        config: A `Config`, a mapping of its keys, or the path of a YAML file.

    Raises:
        ConfigError: The config, or the strategy that it names, is not valid.
    """

    _rank = 0  # this process's rank, if the config has no seed

    def __init__(self, config: ConfigLike) -> None:
        config = Config.of(config)
        self._rank = 0 if "seed" in config.model_fields_set else processes.rank()
        if self._rank:
            config = config.model_copy(update={"seed": self._rank})
        super().__init__(LocalLink(RunState.new(config)))

    def load_state_dict(
        self, state: dict[str, Any], *, any_seed: bool = False, any_strategy: bool = False
    ) -> None:
        """Do as `Run.load_state_dict`. A rank that was given no seed keeps its rank as seed."""
        if self._rank:
            arguments.saved_state(state, "run", STATE_VERSION)
            tree = restore.read(state.get("snapshot", b""))
            if tree["config"]["seed"] == 0:  # often only rank 0 saves, and all ranks load its state
                tree["config"]["seed"] = self._rank
                state = state | {"snapshot": snapshot.encode(tree)}
        super().load_state_dict(state, any_seed=any_seed, any_strategy=any_strategy)

    @classmethod
    def restore(cls, blob: bytes) -> Scheduler:
        """Make a new scheduler from the bytes that `snapshot()` returned, here or on a daemon.

        Raises:
            SnapshotError: The bytes are damaged or too new, or the strategy is missing or fails.
        """
        config = snapshot.outline(blob).get("config")
        adopt_imported(config.get("strategy") if isinstance(config, dict) else None)
        return cls._from_state(restore.load(blob).state)

    @classmethod
    def _from_state(cls, state: RunState) -> Scheduler:
        scheduler = cls.__new__(cls)
        link = LocalLink(state)
        link.loaded = True
        Run.__init__(scheduler, link)
        return scheduler

    def __reduce__(self) -> tuple[object, ...]:
        if get_spawning_popen() is not None:  # it is being pickled for a child process
            raise InvalidArgumentError(_ONE_PROCESS)
        return type(self).restore, (self.snapshot(),)


def open_to_read(blob: bytes) -> Run:
    """Return a saved run to list and show, even if its strategy's class is missing here."""
    return Scheduler._from_state(restore.load_to_read(blob))


def _refuse_to_send(scheduler: Scheduler) -> NoReturn:
    raise InvalidArgumentError(_ONE_PROCESS)


# A pickle of a scheduler is a copy, which is what a checkpoint wants and a child process does not.
ForkingPickler.register(Scheduler, _refuse_to_send)


class LocalLink:
    """The `Link` to a run in this process."""

    name = "local"
    in_process = True
    loaded = False
    finishes_rounds = False

    def __init__(self, state: RunState) -> None:
        self._lock = threading.Lock()
        self._round_ended = threading.Condition(self._lock)
        self._process = os.getpid()
        self.training = Training(state.catalog.ever, link=weakref.ref(self))
        self.reported_lengths = ReportedLengths()
        self.earlier_job: EarlierJob | None = None
        self.steps = StepCount()
        self._adopt(state)

    def _adopt(self, state: RunState) -> None:
        self.epoch = secrets.token_hex(16)
        self._started: set[int] = set()  # ids of started levels that the budget has yet to count
        self._barrier = Barrier()
        self._transactions = Transactions(RunHost(self.name, state, self.epoch))
        self.steps.start_from(self._host.progress())
        self._follow(state)

    def _follow(self, state: RunState) -> None:
        """Copy the parts of the state that callers read without the lock."""
        self.catalog = state.catalog
        self.live = state.live
        self.training.ever = state.catalog.ever
        self.training.environments = state.environments
        self._needs = state.learner_needs

    @property
    def _host(self) -> RunHost:
        return self._transactions.host

    def __reduce__(self) -> NoReturn:
        raise InvalidArgumentError(_ONE_PROCESS)

    def _locked(self) -> contextlib.AbstractContextManager[object]:
        if os.getpid() != self._process:
            raise InvalidArgumentError(_ONE_PROCESS)
        return self._lock

    def reachable(self) -> bool:
        return os.getpid() == self._process

    def synced(self) -> Catalog:
        return self.catalog

    def config(self) -> Curriculum:
        with self._locked():
            return self._host.state.config

    def learner_needs(self) -> LearnerNeeds:
        return self._needs

    def revision(self, epoch: str, session: Session) -> int:
        with self._locked():
            self._host.check_epoch(epoch)
            self._host.check_session(session.worker, session.session_id)
            return self._host.state.revision

    def open_worker(self, session: Session) -> tuple[int, list[int]]:
        with self._locked():
            return self._transactions.transact([OpenWorker(session)])[0]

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
        with self._locked():
            self._host.check_epoch(epoch)
            self._host.check_session(session.worker, session.session_id)
            return self._host.assign(session, round, lanes, firsts, counts)

    def begin(self, epoch: str, levels: Iterable[int], unsent: set[int]) -> None:
        with self._locked():
            if epoch == self.epoch:
                self._started.update(levels)

    def _count_started(self) -> None:
        """Count the started levels in one command, before the budget is read or saved."""
        if self._started:
            self._transactions.transact([Begin(0, np.array(list(self._started)))])
            self._started.clear()

    def report(
        self,
        epoch: str,
        session: Session | None,
        reports: Reports,
        started: Collection[int] = (),
        idle_lanes: Collection[int] = (),
    ) -> tuple[int, list[str]]:
        worker = session.worker if session else 0
        session_id = session.session_id if session else ""
        with self._locked():
            return self._transactions.transact([Report(reports, epoch, worker, session_id)])[0]

    def steer(self, command: Steer) -> list[str]:
        with self._locked():
            self._count_started()
            [warnings] = self._transactions.transact([command])
            self._follow(self._host.state)
            return warnings

    def advance(self, episodes: bool, round: int | None, steps: Steps) -> Advanced:
        with self._locked():
            self._count_started()
            command = command_to_end(self._host, round, steps)
            if command is not None:
                return self._transactions.transact([command])[0]
            return self._host.ended(round or 0)

    def finish_round(self, epoch: str, arrival: Arrival, episodes: bool) -> Advanced | Missing:
        with self._locked():
            answer = self._arrive(epoch, arrival)
            if isinstance(answer, Missing) and self._round_ended.wait(WAIT_SECONDS):
                answer = self._arrive(epoch, arrival)
            return answer

    def _arrive(self, epoch: str, arrival: Arrival) -> Advanced | Missing:
        self._host.check_epoch(epoch)
        answer = self._barrier.arrive(self._host, arrival)
        if isinstance(answer, Advance):  # this worker is the last to arrive
            self._count_started()
            [answer] = self._transactions.transact([answer])
            self._round_ended.notify_all()
        return answer

    def progress(self) -> Progress:
        with self._locked():
            return self._host.progress()

    def status(self, top: int) -> RunStatus:
        with self._locked():
            return status_of(self._host, top)

    def level_rows(self, retired: bool) -> Iterator[np.ndarray]:
        start = 0
        while True:
            with self._locked():
                page, total = self._host.state.listing(start, _ROWS_PER_PAGE, retired)
            yield page
            start += _ROWS_PER_PAGE
            if start >= total:
                return

    def probabilities(self) -> np.ndarray:
        with self._locked():
            return self._host.state.probabilities().astype(float)

    def snapshot(self) -> bytes:
        with self._locked():
            self._count_started()
            return self._transactions.snapshot()

    def restore(self, blob: bytes) -> None:
        state = restore.load(blob).state
        with self._locked(), processes.defer_interrupts():
            self._adopt(state)
            self.loaded = True
