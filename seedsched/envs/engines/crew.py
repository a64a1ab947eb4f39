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
        self._pool = self._new_pool()
        count = min(lanes, _PARTS_EACH * (self._threads + 1)) if self._threads else 1
        self.parts = [range(lanes * i // count, lanes * (i + 1) // count) for i in range(count)]

    def run(self, work: Callable[[range], None]) -> None:
        """Call `work` on each part of the lanes. It is parallel as far as it releases the GIL."""
        left = collections.deque(self.parts)
        helping: list[Future[None]] = []
        try:
            with contextlib.suppress(RuntimeError):  # pools refuse work once the main thread ends
                helping += (self._pool.submit(_drain, left.pop, work) for _ in range(self._threads))
            _drain(left.popleft, work)
            # A thread that has not begun is not waited for. In a forked child, none ever will.
            for future in [future for future in helping if not future.cancel()]:
                future.result()
        except BaseException:
            # A signal can leave the pool with a thread that it does not know of. Only a shutdown
            # ends that one, and Python would wait for it for ever.
            left.clear()
            self.close()
            self._pool = self._new_pool()
            raise

    def _new_pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(max(1, self._threads), "seedsched-step")

    def close(self) -> None:
        self._pool.shutdown()


def _drain(take: Callable[[], range], work: Callable[[range], None]) -> None:
    while True:
        try:
            part = take()
        except IndexError:
            return
        work(part)
