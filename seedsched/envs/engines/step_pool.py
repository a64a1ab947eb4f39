"""The threads that share a step of Procgen.

Procgen's own thread pool is not used, because it wakes the caller after every lane.
"""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable

from seedsched.processes import usable_cores

_PARTS_PER_THREAD = 2  # more than one, so that a fast thread can take over from a slow thread
# By default, the caller counts as a thread, and these two bound the number of threads.
_MAX_DEFAULT_THREADS = 8
_MIN_LANES_PER_THREAD = 8

_idle_work = threading.Lock()  # held during an idle job, so that a fork never copies half a job
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_idle_work.acquire,
        after_in_parent=_idle_work.release,
        after_in_child=_idle_work.release,
    )


class StepPool:
    """Splits lanes into `parts`, and works through them with `threads` beside the caller's."""

    def __init__(self, lanes: int, threads: int | None) -> None:
        if threads is None:
            threads = min(usable_cores(), _MAX_DEFAULT_THREADS, lanes // _MIN_LANES_PER_THREAD) - 1
        self.threads = max(0, min(threads, lanes - 1))
        count = min(lanes, _PARTS_PER_THREAD * (self.threads + 1)) if self.threads else 1
        self.parts = [range(lanes * i // count, lanes * (i + 1) // count) for i in range(count)]
        self._helpers: _Helpers | None = None

    def _running_helpers(self) -> _Helpers:
        """Return the helper threads. They start on first use, and again in a forked child."""
        if self._helpers is None or self._helpers.process != os.getpid():
            self._helpers = _Helpers(self.threads)
            self._stop = weakref.finalize(self, self._helpers.stop)
        return self._helpers

    def run(self, work: Callable[[range], None]) -> None:
        """Call `work` on each part of the lanes, in parallel as far as `work` releases the GIL."""
        if not self.threads:
            return work(self.parts[0])
        try:
            self._running_helpers().share(work, self.parts)
        except BaseException:
            self.close()  # which waits for the parts that are under way
            raise

    def when_idle(self, job: Callable[[], bool]) -> None:
        """From the next step on, have an idle thread call `job` until `job` returns False."""
        if self.threads:
            self._running_helpers().idle_job = job

    def close(self) -> None:
        if self._helpers is not None:
            self._helpers = None
            self._stop()


class _Helpers:
    """The threads beside the caller's. `concurrent.futures` would add 50 µs to a step."""

    def __init__(self, count: int) -> None:
        self.process = os.getpid()
        self.idle_job: Callable[[], bool] | None = None
        self._pending: deque[tuple[Callable[[range], None], range]] = deque()
        self._errors: list[BaseException] = []
        self._wakeups: queue.SimpleQueue[bool] = queue.SimpleQueue()  # False ends a thread
        self._busy = [threading.Lock() for _ in range(count)]
        self._threads = [
            threading.Thread(target=self._help, args=(busy,), name="seedsched-step", daemon=True)
            for busy in self._busy
        ]
        with contextlib.suppress(RuntimeError):  # none can start once the main thread has ended
            for thread in self._threads:
                thread.start()

    def share(self, work: Callable[[range], None], parts: list[range]) -> None:
        """Do all the parts. The caller takes them from the front, and helpers from the back."""
        self._pending.extend([(work, part) for part in parts])
        for _ in range(len(self._threads) - self._wakeups.qsize()):
            self._wakeups.put(True)
        _drain(self._pending.popleft)
        for busy in self._busy:  # wait only for the threads that have taken a part
            with busy:
                pass
        if self._errors:
            raise self._errors[0]

    def _help(self, busy: threading.Lock) -> None:
        while self._wakeups.get():
            try:
                with busy:
                    self._take_parts()
                while self._wakeups.empty() and self._do_idle_job():
                    pass
            except Exception:  # if the caller needs the job's result, it will get this error itself
                self.idle_job = None

    def _take_parts(self) -> None:
        try:
            _drain(self._pending.pop)
        except BaseException as error:
            self._errors.append(error)

    def _do_idle_job(self) -> bool:
        job = self.idle_job
        if job is None or not _idle_work.acquire(blocking=False):
            return False
        try:
            return job()
        finally:
            _idle_work.release()

    def stop(self) -> None:
        self._pending.clear()
        self.idle_job = None
        for _ in self._threads:
            self._wakeups.put(False)
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join()


def _drain(take: Callable[[], tuple[Callable[[range], None], range]]) -> None:
    """Take parts and do them, until no part is left."""
    while True:
        try:
            work, part = take()
        except IndexError:
            return
        work(part)
