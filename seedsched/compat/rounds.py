"""Ends a round every so many steps, for a script that knows nothing of rounds."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from seedsched.errors import InvalidArgumentError
from seedsched.logs.run_log import RunLog
from seedsched.logs.sinks import OnScalars
from seedsched.run.rows import RoundSummary
from seedsched.run.run import Run
from seedsched.run.scheduler import Scheduler
from seedsched.run.worker import Worker

_LONGEST_WAIT = 2048  # steps past a round's length; then it ends with no scores, and a warning


class Rounds:
    """The rounds of one environment, or of several from `make` that share a run.

    Attributes:
        length: The steps of each environment in a round. None if the script ends the rounds.
        any_seed: Whether the run's seed was left to chance, so that a saved one may replace it.
        workers: One for each environment, closed ones included.
        stepping: The workers that have stepped in this round. A spare environment never does.
        steps: Of all the environments, since the round began.
    """

    def __init__(self, run: Run, length: int | None, any_seed: bool = False) -> None:
        self.run, self.length, self.any_seed = run, length, any_seed
        self.log: RoundsLog | None = None
        self.workers: list[Worker] = []
        self.stepping: set[int] = set()
        self.open_envs = self.steps = 0
        self.has_stepped = self._just_loaded = False
        self._live, self._current = run.view.live, run.round
        self._yet_to_load: dict[int, object] = {}  # by worker, the run's state that another loaded

    def join(self, worker: Worker) -> None:
        self.workers.append(worker)
        self.open_envs += 1

    def leave(self) -> None:
        """After the last environment, log the unfinished round too, and close the log."""
        self.open_envs -= 1
        if self.log is None or self.open_envs:
            return
        with self.log:
            if self.steps and not self._just_loaded and isinstance(self.run, Scheduler):
                self._current = self.run.round
                self._end()

    def count_step(self, worker: int) -> None:
        self.stepping.add(worker)
        self.steps += 1
        self.has_stepped, self._just_loaded = True, False

    def end_if_due(self, scored: bool = False) -> None:
        """End the round if it has its steps. A strategy that needs scores waits for them."""
        steps_of_each = self.steps / max(1, len(self.stepping))
        if self.length is None or steps_of_each < self.length:
            return
        wait = _LONGEST_WAIT if self.run.view.learner_needs().score else 0
        if scored or steps_of_each >= self.length + wait:
            self._end()

    def _end(self) -> None:
        """End the round. Processes that share the run all name it, so that it ends only once."""
        for worker in self.workers:
            worker.flush()
        round = None if self._live else self._current  # a live run also turns rounds by itself
        if self.log is None:
            self.began(self.run.advance(round=round))
            return
        if round is not None:  # a faster process may have ended several
            round = max(round, self.run.round - 1)
        self.began(RunLog.advance(self.log, round=round))

    def began(self, summary: RoundSummary) -> RoundSummary:
        self._current, self.steps, self.stepping = summary.round, 0, set()
        return summary

    def state_dict(self) -> dict[str, Any]:
        return {
            "round": self._current,
            "steps": self.steps,
            "stepping": sorted(self.stepping),
            "run": self.run.state_dict(),
        }

    def load(
        self, state: Mapping[str, Any], worker: Worker, any_seed: bool, any_strategy: bool
    ) -> None:
        """Load the run, once for all its environments: a second load would fence the first."""
        if self._yet_to_load.pop(worker.number, None) == state["run"]:
            return
        self.run.load_state_dict(state["run"], any_seed=any_seed, any_strategy=any_strategy)
        self._yet_to_load = {x.number: state["run"] for x in self.workers if x is not worker}
        self._current, self._just_loaded = state["round"], True
        self.steps = state["steps"]
        self.stepping = set(state["stepping"])


class RoundsLog(RunLog):
    """The drop-in's log, which tells `Rounds` of a round that the script ends."""

    def __init__(
        self,
        folder: str | os.PathLike[str] | None,
        rounds: Rounds,
        settings: Mapping[str, object] | None,
        on_scalars: OnScalars | None,
        start_again: bool,
    ) -> None:
        super().__init__(
            folder, rounds.run, settings=settings, on_scalars=on_scalars, start_again=start_again
        )
        self._rounds = rounds

    def advance(self, env_steps: int | None = None, **more: Any) -> RoundSummary:
        """Do as `RunLog.advance`, for an environment with `steps_per_round=None`."""
        if self._rounds.length is not None:
            raise InvalidArgumentError(
                "this environment ends its rounds by itself. To log figures, call "
                "venv.log.scalars({...}); to end the rounds yourself, pass steps_per_round=None"
            )
        rounds = self._rounds
        if env_steps is None and more.get("new_steps") is None:
            lanes = self._view.progress().lanes
            if lanes > sum(worker.lanes for worker in rounds.workers):
                # A script that ends the rounds keeps its processes in step.
                more["new_steps"] = rounds.steps * lanes // len(rounds.workers)
        return rounds.began(super().advance(env_steps, **more))
