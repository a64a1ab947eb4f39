"""Ends a round every so many steps, for a script that knows nothing of rounds."""

from __future__ import annotations

import os
from typing import Any

from seedsched.errors import InvalidArgumentError
from seedsched.experiments.run_log import RunLog
from seedsched.run.handle import Run
from seedsched.run.pickling import PicklesNoToken
from seedsched.run.rows import RoundSummary
from seedsched.run.worker import Worker

_LONGEST_WAIT = 2048  # steps past a round's length; then it ends with no scores, and a warning


class Rounds(PicklesNoToken):
    worker: Worker

    def __init__(self, run: Run, length: int | None) -> None:
        self.run, self.length = run, length
        self.log: RoundsLog | None = None
        self._wait, self._generation = 0, -1
        self._live = run.config.updates == "live"
        self.current, self.steps = run.round, 0

    def stepped(self) -> None:
        self.steps += 1
        if self._generation != self.run._link.catalog.generation:
            self._wait = _LONGEST_WAIT if self.run.config.strategy.learner_score() else 0
            self._generation = self.run._link.catalog.generation
        self.end_if_due(self._wait)  # scores come after the rollout's last step

    def end_if_due(self, wait: int = 0) -> None:
        if self.length is not None and self.steps >= self.length + wait:
            self.end()

    def end(self) -> None:
        """Processes that share the run all name the round, so that it ends only once."""
        self.worker.flush()
        round = None if self._live else self.current  # a live run also turns rounds by itself
        if self.log is None:
            self.began(self.run.advance(round=round))
        else:
            self.began(RunLog.advance(self.log, new_steps=self.env_steps(), round=round))

    def env_steps(self) -> int:
        """Those of this round, if every worker has taken as many as this one."""
        return self.steps * sum(worker.lanes for worker in self.run.status(top=0).workers)

    def began(self, summary: RoundSummary) -> RoundSummary:
        self.current, self.steps = summary.round, 0
        return summary


class RoundsLog(RunLog):
    """The drop-in's log, which knows how many steps were taken."""

    def __init__(self, folder: str | os.PathLike[str], rounds: Rounds) -> None:
        super().__init__(folder, rounds.run)
        self._rounds = rounds

    def advance(self, env_steps: int | None = None, **more: Any) -> RoundSummary:
        """As `RunLog.advance`, for an environment with `steps_per_round=None`."""
        if self._rounds.length is not None:
            raise InvalidArgumentError(
                "this environment ends its rounds by itself. To log figures, call "
                "venv.log.scalars({...}); to end the rounds yourself, pass steps_per_round=None"
            )
        if env_steps is None and more.get("new_steps") is None:
            more["new_steps"] = self._rounds.env_steps()
        return self._rounds.began(super().advance(env_steps, **more))
