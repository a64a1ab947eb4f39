"""Ends a round once all of a job's workers have finished it.

A barrier is not saved. Waiting workers keep asking, so they fill a new one after a restart.
"""

from __future__ import annotations

from typing import NamedTuple

from seedsched.core.commands import Advance
from seedsched.core.phrases import first_few
from seedsched.core.run_host import RunHost, Session, already_trained
from seedsched.core.run_state import Advanced
from seedsched.errors import InvalidArgumentError, RunExistsError

LONG_WAIT = 10  # seconds, after which a worker and the status say who is missing
_NAMED = 16


class Arrival(NamedTuple):
    """A worker's word that it has sent its last report of a round."""

    worker: int
    session_id: str
    round: int
    workers: int  # how many take part
    new_steps: int | None  # those of its environments in this round, if they were counted
    found_trained: bool  # it asked for a new run, found a trained one, and has loaded no state


class Missing(NamedTuple):
    """The workers for which a round waits."""

    opened: list[int]
    unopened: int

    def __str__(self) -> str:
        parts = []
        if self.opened:
            noun = "worker" if len(self.opened) == 1 else "workers"
            parts.append(f"{noun} {first_few(self.opened, len(self.opened), _NAMED)}")
        if self.unopened:
            parts.append(f"{self.unopened} worker(s) that nobody has opened on this run")
        return " and ".join(parts)


class Barrier:
    """Use it under the run's lock."""

    def __init__(self) -> None:
        self._arrivals: dict[int, Arrival] = {}  # by worker
        # The sessions without which the last round ended, and the `workers` that were enough.
        self._left_out: dict[Session, int] = {}

    def arrive(self, host: RunHost, arrival: Arrival) -> Advanced | Advance | Missing:
        """Return the round if it has ended, the command that ends it now, or who is missing."""
        session = host.check_session(arrival.worker, arrival.session_id)
        self._check(host, session, arrival)
        if host.has_ended(arrival.round):
            return host.ended(arrival.round)
        present = self._present(host)
        for other in present.values():
            if other.workers != arrival.workers and other.worker != arrival.worker:
                raise InvalidArgumentError(
                    f"worker {session.worker} passed workers={arrival.workers} to finish_round(), "
                    f"but worker {other.worker} passed {other.workers}. All must agree"
                )
        self._arrivals = present | {session.worker: arrival}
        arrivals = self._arrivals.values()
        if len(arrivals) < arrival.workers:
            return self._missing(host, self._arrivals)
        # One such worker among others was restarted. If all are so, this is another job.
        if all(each.found_trained for each in arrivals):
            raise RunExistsError(already_trained(host.name))
        absent = (each for each in host.sessions.values() if each.worker not in self._arrivals)
        self._left_out = dict.fromkeys(absent, arrival.workers)
        counted = [each.new_steps for each in arrivals if each.new_steps is not None]
        steps = host.state.steps + sum(counted) if len(counted) == len(arrivals) else None
        return Advance(steps=steps)

    def _check(self, host: RunHost, session: Session, arrival: Arrival) -> None:
        if host.state.live:
            raise InvalidArgumentError(
                "with `updates: live`, reports apply as they arrive, so workers have no round to "
                "finish together. Leave out finish_round(), or use `updates: rounds`"
            )
        if arrival.workers < 1:
            raise InvalidArgumentError("workers must be at least 1")
        if self._left_out.get(session) == arrival.workers:
            raise InvalidArgumentError(
                f"a round has ended without worker {session.worker}, because {arrival.workers} "
                "others had finished it. Pass the number of all workers that call finish_round()"
            )
        if arrival.round < host.state.round - 1:
            raise InvalidArgumentError(
                f"worker {session.worker} has finished round {arrival.round}, but run "
                f"{host.name!r} is already in round {host.state.round}. To go back to an older "
                "checkpoint, load the run's state too. To start afresh, choose another name"
            )

    def _present(self, host: RunHost) -> dict[int, Arrival]:
        """Return this round's arrivals. A worker that was opened again must arrive again."""
        return {
            worker: arrival
            for worker, arrival in self._arrivals.items()
            if arrival.round == host.state.round
            and host.sessions[worker].session_id == arrival.session_id
        }

    def missing(self, host: RunHost) -> Missing | None:
        """Return who is missing; None if nobody waits."""
        present = self._present(host)
        missing = self._missing(host, present) if present else None
        return missing if missing and (missing.opened or missing.unopened) else None

    def _missing(self, host: RunHost, present: dict[int, Arrival]) -> Missing:
        workers = next(iter(present.values())).workers
        return Missing(sorted(host.sessions.keys() - present), max(0, workers - len(host.sessions)))
