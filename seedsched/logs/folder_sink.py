"""Writes a log's rounds and evaluations into a run folder."""

from __future__ import annotations

from collections.abc import Sequence

from seedsched.core.hashing import fingerprint
from seedsched.evaluation.results import Evaluation
from seedsched.logs.folder_status import TOP_LEVELS, StatusWriter
from seedsched.logs.pictures import PictureStore
from seedsched.logs.run_folder import PICTURES, RunFolder
from seedsched.logs.sinks import Position, Round, Sink
from seedsched.run.run import Run


class FolderSink(Sink):
    """Appends to a folder that its owner has locked and started. Rows are on disk on return."""

    def __init__(self, folder: RunFolder, run: Run, *, draws_make_env: bool) -> None:
        self.folder = folder
        self._run = run
        self._pictures = PictureStore(folder.path / PICTURES, run, draws_make_env)
        self._status = StatusWriter(folder.path)
        self._noted: set[str] = set()  # keys of run.json that are already set to true
        self._behind_in: str | None = None  # the run's epoch, if the stored status is out of date

    def rounds(self, start: Position, rounds: Sequence[Round]) -> None:
        folder = self.folder
        view = self._run.view
        if not rounds[-1].ended.exact:
            self._note("steps_from_episodes")
        for round in rounds:
            iteration, env_steps = round.end
            outcomes = round.ended.outcomes
            if len(outcomes):
                self._note("starved" if round.ended.starved else "fed")
            folder.log_episodes(iteration - 1, env_steps, outcomes, view.catalog)
            if round.status is not None:
                folder.log_steering(iteration, env_steps, round.status.steering())
                self._status.round(round.status)
            played = [outcomes["level"], outcomes["episode_return"], outcomes["length"]]
            fingerprints = {"levels": fingerprint(played), **round.fingerprints}
            folder.fingerprints.write(iteration, fingerprints, round.ended.history)
            # After the other tables, because this row says that the round is complete.
            folder.log_progress(iteration, env_steps, round.metrics)
            self._behind_in = view.epoch if round.status is None else None
            self._pictures.note(outcomes["level"])

    def _note(self, fact: str) -> None:
        if fact not in self._noted:
            self.folder.amend(**{fact: True})
            self._noted.add(fact)

    def evaluation(self, at: Position, result: Evaluation, name: str) -> None:
        # A job evaluates the same weights again only if its config has changed.
        self.folder.evaluations.add(at.iteration, at.env_steps, result, name, supersedes=True)

    def catch_up(self) -> None:
        """Store the run's status, if the last round did not and no state was loaded since."""
        if self._behind_in == self._run.view.epoch:
            self._status.round(self._run.status(top=TOP_LEVELS))
            self._behind_in = None

    def close(self) -> None:
        self._status.close()
        self._pictures.finish()
