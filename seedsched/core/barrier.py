"""Ends a round once all of a job's workers have finished it.

A barrier is not saved. Waiting workers keep asking, so after a restart they fill a new barrier.
"""

from __future__ import annotations

from typing import NamedTuple

from seedsched.core.commands import Advance
from seedsched.core.phrases import first_few
from seedsched.core.run_host import RunHost, Session, already_trained
from seedsched.core.run_state import Advanced
from seedsched.errors import InvalidArgumentError, RunExistsError

LONG_WAIT = 10  # seconds, after which a worker and the status say who is missing
_WORKERS_LISTED = 16  # in one message


class Arrival(NamedTuple):
    """A worker's notice that it has sent its last report of a round."""

    worker: int
    session_id: str
    round: int
    workers: int  # how many workers take part in the round
    new_steps: int | None  # the worker's environment steps in this round; None if not counted
    found_trained: bool  # the worker asked for a new run, found a trained run, and loaded no state


class Missing(NamedTuple):
    """The workers for which a round waits."""

    opened: list[int]  # the numbers of the workers that are open, but have not arrived
    unopened: int  # how many more workers have yet to be opened

    def __str__(self) -> str:
        parts = []
        if self.opened:
            noun = "worker" if len(self.opened) == 1 else "workers"
            parts.append(f"{noun} {first_few(self.opened, len(self.opened), _WORKERS_LISTED)}")
        if self.unopened:
            parts.append(f"{self.unopened} worker(s) that nobody has opened on this run")
        return " and ".join(parts)


class Barrier:
    """Collects the workers' arrivals. Call its methods only while holding the run's lock."""

    def __init__(self) -> None:
        self._arrivals: dict[int, Arrival] = {}  # by worker
        # The sessions that the last round did not wait for, each with that round's `workers`.
        self._left_out: dict[Session, int] = {}

    def arrive(self, host: RunHost, arrival: Arrival) -> Advanced | Advance | Missing:
        """Record an arrival.

        Returns:
            `Advanced` if the round has already ended, the `Advance` command if this arrival is
            the last, and otherwise the `Missing` workers.
        """
        session = host.check_session(arrival.worker, arrival.session_id)
        self._check(host, session, arrival)
        if host.has_ended(arrival.round):
            return host.ended(arrival.round)
        present = self._present(host)
        for earlier in present.values():
            if earlier.workers != arrival.workers and earlier.worker != arrival.worker:
                raise InvalidArgumentError(
                    f"worker {session.worker} passed workers={arrival.workers} to finish_round(), "
                    f"but worker {earlier.worker} passed {earlier.workers}. All must agree"
                )
        self._arrivals = present | {session.worker: arrival}
        arrivals = self._arrivals.values()
        if len(arrivals) < arrival.workers:
            return self._missing(host, self._arrivals)
        # If only some workers found a trained run, they were restarted. If all did, this is a new
        # job that has opened an earlier job's run.
        if all(each.found_trained for each in arrivals):
            raise RunExistsError(already_trained(host.name))
        absent = (each for each in host.sessions.values() if each.worker not in self._arrivals)
        self._left_out = dict.fromkeys(absent, arrival.workers)
        new_steps = [each.new_steps for each in arrivals if each.new_steps is not None]
        if len(new_steps) < len(arrivals):  # some worker did not count its steps
            return Advance(steps=None)
        return Advance(steps=host.state.steps + sum(new_steps))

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
        """Return the workers for which the round waits; None if no worker is waiting."""
        present = self._present(host)
        if not present:
            return None
        missing = self._missing(host, present)
        return missing if missing.opened or missing.unopened else None

    def _missing(self, host: RunHost, present: dict[int, Arrival]) -> Missing:
        expected = next(iter(present.values())).workers  # all arrivals agree on it
        return Missing(
            opened=sorted(host.sessions.keys() - present),
            unopened=max(0, expected - len(host.sessions)),
        )
