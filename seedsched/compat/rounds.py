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

# How many steps past its length a round waits for scores. Then it ends without, and warns.
_MAX_WAIT_FOR_SCORES = 2048


class Rounds:
    """The rounds of one environment, or of several from `make` that share a run.

    Attributes:
        length: The steps of each environment in a round. None if the script ends the rounds.
        any_seed: Whether the run's seed was left to chance, so that a saved seed may replace it.
        workers: The worker of each environment, including closed environments.
        stepping: The workers that have stepped in this round. A spare environment never does.
        steps: The steps of all the environments together, since the round began.
    """

    def __init__(self, run: Run, length: int | None, any_seed: bool = False) -> None:
        self.run = run
        self.length = length
        self.any_seed = any_seed
        self.log: RoundsLog | None = None
        self.workers: list[Worker] = []
        self.stepping: set[int] = set()
        self.open_envs = 0
        self.steps = 0
        self.has_stepped = False
        self._just_loaded = False
        self._live = run.view.live
        self._round = run.round
        # The run's state that one environment has loaded, by each worker that has yet to load.
        self._yet_to_load: dict[int, object] = {}

    def join(self, worker: Worker) -> None:
        self.workers.append(worker)
        self.open_envs += 1

    def leave(self) -> None:
        """Count an environment out. After the last, log the unfinished round and close the log."""
        self.open_envs -= 1
        if self.log is None or self.open_envs:
            return
        with self.log:
            if self.steps and not self._just_loaded and isinstance(self.run, Scheduler):
                self._round = self.run.round
                self._end()

    def count_step(self, worker: int) -> None:
        self.stepping.add(worker)
        self.steps += 1
        self.has_stepped = True
        self._just_loaded = False

    def end_if_due(self, scored: bool = False) -> None:
        """End the round if it has its steps. A strategy that needs scores waits for them."""
        steps_per_env = self.steps / max(1, len(self.stepping))
        if self.length is None or steps_per_env < self.length:
            return
        wait = _MAX_WAIT_FOR_SCORES if self.run.view.learner_needs().score else 0
        if scored or steps_per_env >= self.length + wait:
            self._end()

    def _end(self) -> None:
        """End the round. Each process names the round that it ends, so a round ends only once."""
        for worker in self.workers:
            worker.flush()
        round = None if self._live else self._round  # a live run also ends rounds by itself
        if self.log is None:
            self.began(self.run.advance(round=round))
            return
        if round is not None:  # a faster process may have ended several rounds
            round = max(round, self.run.round - 1)
        # `RoundsLog.advance` is for the script, and refuses rounds of a fixed length.
        self.began(RunLog.advance(self.log, round=round))

    def began(self, summary: RoundSummary) -> RoundSummary:
        """Start counting the steps of the round that has just begun."""
        self._round = summary.round
        self.steps = 0
        self.stepping = set()
        return summary

    def state_dict(self) -> dict[str, Any]:
        return {
            "round": self._round,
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
        self._yet_to_load = {
            peer.number: state["run"] for peer in self.workers if peer is not worker
        }
        self._round = state["round"]
        self._just_loaded = True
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

    def advance(
        self, env_steps: int | None = None, *, new_steps: int | None = None, **options: Any
    ) -> RoundSummary:
        """Do as `RunLog.advance`, for an environment with `steps_per_round=None`."""
        if self._rounds.length is not None:
            raise InvalidArgumentError(
                "this environment ends its rounds by itself. To log figures, call "
                "venv.log.scalars({...}); to end the rounds yourself, pass steps_per_round=None"
            )
        rounds = self._rounds
        if env_steps is None and new_steps is None:
            run_lanes = self._view.progress().lanes
            local_lanes = sum(worker.lanes for worker in rounds.workers)
            if run_lanes > local_lanes:
                # A script that ends the rounds keeps its processes in step, so the lanes of other
                # processes have taken as many steps.
                new_steps = rounds.steps * run_lanes // len(rounds.workers)
        return rounds.began(super().advance(env_steps, new_steps=new_steps, **options))
