"""The threads that share a step of Procgen. Its own pool wakes the caller after every lane."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable

from seedsched.processes import usable_cores

_PARTS_EACH = 2  # with more than one, whoever is ahead takes over from whoever is behind
_idle_work = threading.Lock()  # so that a fork never copies such work half done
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
            threads = min(usable_cores(), 8, lanes // 8) - 1
        self.threads = max(0, min(threads, lanes - 1))
        count = min(lanes, _PARTS_EACH * (self.threads + 1)) if self.threads else 1
        self.parts = [range(lanes * i // count, lanes * (i + 1) // count) for i in range(count)]
        self._helpers: _Helpers | None = None

    def _running_helpers(self) -> _Helpers:
        if self._helpers is None or self._helpers.process != os.getpid():
            self._helpers = _Helpers(self.threads)
            self._stop = weakref.finalize(self, self._helpers.stop)
        return self._helpers

    def run(self, work: Callable[[range], None]) -> None:
        """Call `work` on each part of the lanes. It is parallel as far as it releases the GIL."""
        if not self.threads:
            return work(self.parts[0])
        try:
            self._running_helpers().share(work, self.parts)
        except BaseException:
            self.close()  # which waits for the parts that are under way
            raise

    def when_idle(self, job: Callable[[], bool]) -> None:
        """From the next step on, have an idle thread call `job` until that returns false."""
        if self.threads:
            self._running_helpers().idle_job = job

    def close(self) -> None:
        if self._helpers is not None:
            self._helpers = None
            self._stop()


class _Helpers:
    """Futures would do, but they add 50 µs to a step."""

    def __init__(self, count: int) -> None:
        self.process = os.getpid()
        self.idle_job: Callable[[], bool] | None = None
        self._left: deque[tuple[Callable[[range], None], range]] = deque()
        self._errors: list[BaseException] = []
        self._calls: queue.SimpleQueue[bool] = queue.SimpleQueue()  # false ends a thread
        self._busy = [threading.Lock() for _ in range(count)]
        self._threads = [
            threading.Thread(target=self._help, args=(busy,), name="seedsched-step", daemon=True)
            for busy in self._busy
        ]
        with contextlib.suppress(RuntimeError):  # none can start once the main thread has ended
            for thread in self._threads:
                thread.start()

    def share(self, work: Callable[[range], None], parts: list[range]) -> None:
        self._left.extend([(work, part) for part in parts])
        for _ in range(len(self._threads) - self._calls.qsize()):
            self._calls.put(True)
        _drain(self._left.popleft)
        for busy in self._busy:  # a thread that has not started is not waited for
            with busy:
                pass
        if self._errors:
            raise self._errors[0]

    def _help(self, busy: threading.Lock) -> None:
        while self._calls.get():
            try:
                with busy:
                    self._take_parts()
                while self._calls.empty() and self._do_idle_job():
                    pass
            except Exception:  # the caller will meet it again, if it needs that work
                self.idle_job = None

    def _take_parts(self) -> None:
        try:
            _drain(self._left.pop)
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
        self._left.clear()
        self.idle_job = None
        for _ in self._threads:
            self._calls.put(False)
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join()


def _drain(take: Callable[[], tuple[Callable[[range], None], range]]) -> None:
    while True:
        try:
            work, part = take()
        except IndexError:
            return
        work(part)
