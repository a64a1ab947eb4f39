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

# Slurm's variable comes last, since one Slurm task may start several ranks.
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID")

# The parameters of `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_FREED_BYTES_KEPT = 256 << 20
_LARGEST_BLOCK_BYTES = 32 << 20  # glibc allows no larger block


def usable_cores() -> int:
    """Return the number of cores that this process may use."""
    import loky

    cores = loky.cpu_count()  # within the affinity mask and a container's quota
    # Not every Slurm cluster enforces a job's allocation, so the mask may show more cores.
    allocated = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE", "")
    if allocated.isdecimal():
        return max(1, min(cores, int(allocated)))
    return cores


def rank() -> int:
    """Return this process's rank, as torchrun, MPI or srun gave it; 0 if none did."""
    for variable in _RANK_VARIABLES:
        value = os.environ.get(variable, "")
        if value.isdecimal():
            return int(value)
    return 0


def keep_freed_memory() -> None:
    """Have glibc reuse a minibatch's memory for the next minibatch, to save zeroing new pages.

    This changes the whole process for good, so only seedsched's own commands call it.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, _FREED_BYTES_KEPT)
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_BLOCK_BYTES)


def python_command(function: str) -> list[str]:
    """Return the command of a child process that calls `module:function`.

    The child imports what this process would import, whatever its working folder holds.
    """
    module, _, name = function.partition(":")
    script = f"import sys; sys.path[:] = sys.argv[1:]; import {module} as m; m.{name}()"
    return [sys.executable, "-c", script, *map(os.path.abspath, sys.path)]


class defer_interrupts:
    """In this `with` block, the first Ctrl-C is held until the block ends. A second acts at once.

    Each step of an environment is such a block, and the wrappers in `signal` would add 30 µs to a
    step. So this class calls `_signal` directly.
    """

    _handler: _Handler | None = None
    _pressed = False

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            handler = _signal.getsignal(signal.SIGINT)
            if callable(handler) and not isinstance(handler, defer_interrupts):
                self._handler = handler
                _signal.signal(signal.SIGINT, self)

    def __call__(self, signal_number: int, frame: FrameType | None) -> None:
        """Handle SIGINT while the block runs."""
        assert self._handler is not None
        if not self._pressed:
            self._pressed = True
            return
        self._pressed = False  # or `__exit__` would deliver the interrupt again
        _signal.signal(signal.SIGINT, self._handler)
        self._handler(signal_number, frame)

    def __exit__(self, *exception: object) -> None:
        if self._handler is not None:
            _signal.signal(signal.SIGINT, self._handler)
            if self._pressed:
                self._handler(signal.SIGINT, None)
