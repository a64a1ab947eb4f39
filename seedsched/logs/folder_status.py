"""How the run in a folder is going. A trainer stores its status there after each round."""

from __future__ import annotations

import dataclasses
import json
import time
from pathlib import Path
from typing import NamedTuple

from seedsched.core.findings import texts
from seedsched.core.silences import silent_trainer
from seedsched.errors import InvalidArgumentError, SnapshotError
from seedsched.logs import checkpoints
from seedsched.logs.run_folder import STATUS, RunFolder
from seedsched.run.rows import RunStatus
from seedsched.run.scheduler import open_to_read

TOP_LEVELS = 20


class StatusWriter:
    def __init__(self, folder: Path) -> None:
        self._path = folder / STATUS
        self._record: dict[str, object] = {}
        self._written_at = time.monotonic()
        self._longest_round = 0.0  # seconds

    def round(self, status: RunStatus) -> None:
        now = time.monotonic()
        self._longest_round = max(self._longest_round, now - self._written_at)
        self._written_at = now
        self._record = {"status": dataclasses.asdict(status), "longest_round": self._longest_round}
        self._write(closed=False)

    def close(self) -> None:
        if self._record and self._path.exists():
            self._write(closed=True)
        self._record = {}

    def _write(self, closed: bool) -> None:
        draft = self._path.with_name(f".{STATUS}.draft")
        draft.write_text(json.dumps(self._record | {"closed": closed}))
        draft.replace(self._path)  # with no wait for the disk, since every round rewrites the file


class FolderStatus(NamedTuple):
    status: RunStatus
    env_steps: int
    held_out_return: float | None  # of the last evaluation; normalised if `status` is
    seconds_since_round: float
    closed: bool  # whether the trainer is known to have closed its log

    @classmethod
    def read(cls, path: Path, top: int) -> FolderStatus:
        folder = RunFolder(path)
        folder.record()  # raises unless this is a run folder
        steps = folder.steps_logged()
        if not steps:
            raise InvalidArgumentError(f"no round has ended in {path} yet")
        idle = max(0.0, time.time() - folder.progress.path.stat().st_mtime)
        try:
            record = json.loads((path / STATUS).read_bytes())
            status = RunStatus.from_dict(record["status"])
            closed = bool(record["closed"])
            if not closed:
                status.warnings.extend(texts(silent_trainer(idle, record["longest_round"])))
        except (OSError, ValueError, LookupError, TypeError):  # it is missing or damaged
            try:
                blob = checkpoints.snapshot_in(path).read_bytes()
            except InvalidArgumentError:
                raise SnapshotError(f"{path} has no status and no checkpoint") from None
            status = open_to_read(blob).status(top)
            closed = False
        status = dataclasses.replace(status, name=str(path), top_levels=status.top_levels[:top])
        last = folder.evaluations.last()
        held_out_return = last.figures.mean if last else None
        return cls(status, steps[-1], held_out_return, idle, closed)

    def to_dict(self) -> dict[str, object]:
        """Return the fields of the status, followed by the other fields."""
        fields = self._asdict()
        status = fields.pop("status")
        return dataclasses.asdict(status) | fields
