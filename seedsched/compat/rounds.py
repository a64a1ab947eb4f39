"""Ends a round every so many steps, for a script that knows nothing of rounds."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from seedsched.compat.vector import ProcgenStyleVector
from seedsched.core.catalog import Catalog
from seedsched.errors import InvalidArgumentError
from seedsched.experiments.run_log import RunLog
from seedsched.run.handle import Run
from seedsched.run.rows import Episode, RoundSummary

_LONGEST_WAIT = 2048  # steps past a round's length; then it ends with no scores, and a warning


class Rounds:
    envs: ProcgenStyleVector

    def __init__(self, run: Run, length: int | None) -> None:
        self.run, self.length = run, length
        self.log: RoundsLog | None = None
        self._wait = 0
        self._catalog: Catalog | None = None  # of the config that `_wait` is about
        self._live = run.config.updates == "live"
        self.current = run.round

    def end_if_due(self, scored: bool = False) -> None:
        """Scores come after a rollout's last step, so a strategy that needs them waits."""
        if self.length is None or self.envs.round_steps < self.length:
            return
        if self._catalog is not self.run._link.catalog:
            self._wait = _LONGEST_WAIT if self.run.config.strategy.learner_score() else 0
            self._catalog = self.run._link.catalog
        if scored or self.envs.round_steps >= self.length + self._wait:
            self.end()

    def end(self) -> None:
        """Processes that share the run all name the round, so that it ends only once."""
        assert self.envs.worker is not None
        self.envs.worker.flush()
        round = None if self._live else self.current  # a live run also turns rounds by itself
        if self.log is None:
            self.began(self.run.advance(round=round))
            return
        if round is not None:  # a faster process may have ended several
            round = max(round, self.run.round - 1)
        self.began(RunLog.advance(self.log, round=round))

    def began(self, summary: RoundSummary) -> RoundSummary:
        self.current, self.envs.round_steps = summary.round, 0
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
        return self._rounds.began(super().advance(env_steps, **more))

    def _count_steps(self, episodes: Sequence[Episode]) -> tuple[int, bool]:
        envs, workers = self._rounds.envs, self._run.status(top=0).workers
        assert envs.worker is not None
        steps = envs.unlogged_steps
        if self._rounds.length is None:  # a script that ends the rounds keeps its processes in step
            return steps * sum(worker.lanes for worker in workers), True
        others = sum(episode.length for episode in episodes if episode.worker != envs.worker.number)
        return steps * envs.num_envs + others, len(workers) == 1

    def _move_log(self) -> None:
        self._rounds.envs.unlogged_steps = 0
        super()._move_log()
