"""What seedsched asks of the operating system: cores, ranks, child processes and Ctrl-C."""

from __future__ import annotations

import _signal
import ctypes
import os
import platform
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType

_Handler = Callable[[int, FrameType | None], object]

# Slurm's comes last, since one of its tasks may start several ranks.
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID")

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_KEPT, _LARGEST_BLOCK = 256 << 20, 32 << 20  # bytes; glibc allows no larger block


def usable_cores() -> int:
    import loky

    cores = loky.cpu_count()  # within the affinity mask and a container's quota
    # Slurm enforces its grant only where the cluster is set up to.
    granted = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE", "")
    return max(1, min(cores, int(granted))) if granted.isdecimal() else cores


def rank() -> int:
    """Return this process's rank, as torchrun, MPI or srun gave it; 0 if none did."""
    given = (os.environ.get(name, "") for name in _RANK_VARIABLES)
    return next((int(value) for value in given if value.isdecimal()), 0)


def keep_freed_memory() -> None:
    """Have glibc keep a minibatch's memory for the next one, which then need not be zeroed anew.

    This changes the whole process for good, so only seedsched's own commands call it.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, _KEPT)
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_BLOCK)


def python_command(function: str) -> list[str]:
    """Return the command of a child process that calls `module:function`.

    The child imports what this process would import, whatever its working folder holds.
    """
    module, _, name = function.partition(":")
    script = f"import sys; sys.path[:] = sys.argv[1:]; import {module} as m; m.{name}()"
    return [sys.executable, "-c", script, *map(os.path.abspath, sys.path)]


class defer_interrupts:
    """In this `with` block, the first Ctrl-C waits for the end. A second one does not wait.

    Each step of an environment is such a block, and `signal`'s wrappers would add 30 µs to it.
    """

    _handler: _Handler | None = None
    _pressed = False

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            handler = _signal.getsignal(signal.SIGINT)
            if callable(handler) and not isinstance(handler, defer_interrupts):
                self._handler = handler
                _signal.signal(signal.SIGINT, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        assert self._handler is not None
        self._pressed = not self._pressed
        if not self._pressed:
            _signal.signal(signal.SIGINT, self._handler)
            self._handler(number, frame)

    def __exit__(self, *exception: object) -> None:
        if self._handler is not None:
            _signal.signal(signal.SIGINT, self._handler)
            if self._pressed:
                self._handler(signal.SIGINT, None)
