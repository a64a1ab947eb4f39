"""Shares a step's work between the caller and some threads."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from seedsched.cores import usable_cores

_PARTS_EACH = 2  # with more than one, whoever is ahead takes over from whoever is behind


class Crew:
    """Procgen's own pool is far slower: it wakes the caller after every lane."""

    def __init__(self, lanes: int, threads: int | None) -> None:
        if threads is None:
            threads = min(usable_cores(), 8, lanes // 8) - 1
        self._threads = max(0, min(threads, lanes - 1))
        self._pool = ThreadPoolExecutor(max(1, self._threads), "seedsched-step")
        count = min(lanes, _PARTS_EACH * (self._threads + 1)) if self._threads else 1
        self.parts = [range(lanes * i // count, lanes * (i + 1) // count) for i in range(count)]

    def run(self, work: Callable[[range], None]) -> None:
        """Call `work` on each part of the lanes. It is parallel as far as it releases the GIL."""
        left = collections.deque(self.parts)
        helping: list[Future[None]] = []
        with contextlib.suppress(RuntimeError):  # pools refuse work once the main thread has ended
            helping += (self._pool.submit(_drain, left.pop, work) for _ in range(self._threads))
        try:
            _drain(left.popleft, work)
        finally:
            # A thread that has not begun is not waited for. In a forked child, none ever will.
            begun = [future for future in helping if not future.cancel()]
            errors = [error for future in begun if (error := future.exception())]
        if errors:
            raise errors[0]

    def close(self) -> None:
        self._pool.shutdown()


def _drain(take: Callable[[], range], work: Callable[[range], None]) -> None:
    while True:
        try:
            part = take()
        except IndexError:
            return
        work(part)
