"""Lets a step or a load finish before Ctrl-C takes effect."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from types import FrameType

_Handler = Callable[[int, FrameType | None], object]


class deferred:
    """In this `with` block, the first Ctrl-C waits for the end. A second one does not wait."""

    _handler: _Handler | None = None
    _pressed = False

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            handler = signal.getsignal(signal.SIGINT)
            if callable(handler) and not isinstance(handler, deferred):
                self._handler = handler
                signal.signal(signal.SIGINT, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        assert self._handler is not None
        self._pressed = not self._pressed
        if not self._pressed:
            signal.signal(signal.SIGINT, self._handler)
            self._handler(number, frame)

    def __exit__(self, *exception: object) -> None:
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
            if self._pressed:
                self._handler(signal.SIGINT, None)
