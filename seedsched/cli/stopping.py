"""How `seedsched train` answers Ctrl-C and SIGTERM."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

_SAME_SIGNAL_SECONDS = 1  # Slurm and a job's own script may each pass on one SIGTERM


class StopRequest:
    """The first signal ends the run after its iteration, with a checkpoint; a second, at once."""

    def __init__(self, wait_for_loss: Callable[[], None]) -> None:
        """`wait_for_loss` returns once the iteration can no longer be finished."""
        self.signal, self._since, self._wait_for_loss = 0, 0.0, wait_for_loss
        self._training = True
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self.signal:
            self.signal, self._since = number, time.monotonic()
            print("\nStopping after this iteration. Ctrl-C again stops now.", file=sys.stderr)
            threading.Thread(target=self._exit_on_loss, daemon=True).start()
        elif number == signal.SIGINT or time.monotonic() - self._since > _SAME_SIGNAL_SECONDS:
            raise KeyboardInterrupt

    def done(self) -> None:
        """No iteration is running any more, so Ray may go."""
        self._training = False

    def _exit_on_loss(self) -> None:
        self._wait_for_loss()
        if not self._training:
            return
        print(
            "Ray was stopped too, so this iteration is lost. --resume continues from the last "
            "checkpoint",
            file=sys.stderr,
            flush=True,
        )
        os._exit(128 + self.signal)  # any call on Ray would now wait for a minute
