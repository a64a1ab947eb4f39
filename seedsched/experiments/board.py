"""Writes scalars for TensorBoard."""

from __future__ import annotations

import re
import socket
import time
from collections.abc import Mapping
from pathlib import Path

FOLDER = "tensorboard"


def own_files(run_folder: Path) -> list[Path]:
    """A user's own writer may share the folder. Its names have no fraction of a second."""
    paths = run_folder.glob(f"{FOLDER}/events.out.tfevents.*")
    return sorted(path for path in paths if re.fullmatch(r"\d{6}", [*path.name.split("."), ""][4]))


class Board:
    """Writes in the caller's thread, so that a full disk raises there.

    tensorboardX's own writer has a thread, which prints a traceback and then blocks its caller.
    """

    def __init__(self, folder: Path, first_step: int | None) -> None:
        """TensorBoard hides what earlier files logged from `first_step` on, if that is given."""
        # Imported here, because tensorboardX imports torch if it can.
        from tensorboardX.proto.event_pb2 import SessionLog
        from tensorboardX.record_writer import RecordWriter

        folder.mkdir(parents=True, exist_ok=True)
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
        self._file = RecordWriter(str(folder / name))
        self._write(file_version="brain.Event:2")
        if first_step is not None:
            self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def _write(self, **fields: object) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._file.write(Event(wall_time=time.time(), **fields).SerializeToString())

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        from tensorboardX.summary import scalar

        for tag, value in scalars.items():
            self._write(step=step, summary=scalar(tag, value))
        self._file.flush()

    def close(self) -> None:
        self._file.close()
