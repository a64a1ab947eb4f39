"""The main function of the process that `strategy_process.StrategyProcess` starts."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import traceback
from multiprocessing.connection import Connection
from typing import Any

from seedsched.core import snapshot
from seedsched.core.strategies import Context, StrategyConfig, registry
from seedsched.errors import ConfigError, DaemonError, SeedschedError


class _Strategy:
    _name = ""

    def _build(self, classes: dict[str, bytes], config: dict[str, Any], context: Context) -> None:
        self._name, self._levels = config["name"], context.size
        # They come from the daemon's own registry, never from a client.
        for name in classes.keys() - registry.strategies().keys():
            registry.add(name, pickle.loads(classes[name]))
        self._sampler = StrategyConfig(**config).build(context)

    def _state_dict(self) -> dict[str, Any]:
        state = self._sampler.state_dict()
        _, cost = snapshot.measure(state)
        if cost > snapshot.parse_allowance(self._levels) // 2:  # the config needs its share
            raise ConfigError(
                f"strategy {self._name!r} keeps too many values in lists and dicts for a daemon "
                "to load again; keep them in NumPy arrays"
            )
        return state

    def _call(self, method: str, arguments: tuple[Any, ...]) -> object:
        if method == "build":
            self._build(*arguments)
            return None
        if method == "state_dict":
            return self._state_dict()
        return getattr(self._sampler, method)(*arguments)

    def answer(self, calls: list[tuple[str, tuple[Any, ...]]]) -> bytes:
        """A pickle of (None, the last result), or of (an error's class name, its message)."""
        try:
            results = [self._call(method, arguments) for method, arguments in calls]
            return pickle.dumps((None, results[-1]))
        except SeedschedError as error:
            return pickle.dumps((type(error).__name__, str(error)))
        except BaseException as error:  # even sys.exit() in a strategy only fails its call
            frames = traceback.extract_tb(error.__traceback__)
            place = ([f for f in frames if "/numpy/" not in f.filename] or frames)[-1]
            message = (
                f"strategy {self._name!r} raised {type(error).__name__}: {error} "
                f"(in {place.name}, {place.filename}, line {place.lineno})"
            )
            return pickle.dumps((DaemonError.__name__, message))


def main() -> None:
    pipe = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # A service manager signals every process at once, and the daemon needs this one to drain.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with contextlib.suppress(EOFError, OSError):  # the daemon is gone
        timeout, strategy = pipe.recv(), _Strategy()
        while True:
            calls = pipe.recv()
            # If the daemon is killed while this hangs, the kernel ends this process too.
            signal.alarm(int(timeout) + 5)
            answer = strategy.answer(calls)
            signal.alarm(0)
            pipe.send_bytes(answer)
