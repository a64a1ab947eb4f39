"""Runs a user's strategy in its own process, where a hang or a crash harms no other run."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np

from seedsched.core import registry, snapshot
from seedsched.core.registry import StrategyConfig
from seedsched.core.strategies import Batch, Conditions, Context, Draws, LevelHistory, Sampler
from seedsched.daemon import codec
from seedsched.errors import DaemonError, SeedschedError, StorageError
from seedsched.processes import python_command

Call = tuple[str, tuple[object, ...]]  # a method's name, and its arguments

_ALARM_MARGIN_SECONDS = 5  # so that a live daemon times a call out before the child's alarm does


class StrategyProcess:
    """The process of one run's strategy. It starts at the first call, and is never restarted."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.stopped: str | None = None  # why the process was stopped, if it was
        self._called_at: float | None = None
        self._child: subprocess.Popen[bytes] | None = None

    @property
    def busy_seconds(self) -> float:
        """How long the call in progress has taken so far; 0 if there is no call."""
        called_at = self._called_at  # read once, since another thread clears it
        return 0.0 if called_at is None else time.monotonic() - called_at

    def build(self, config: StrategyConfig, context: Context) -> Sampler:
        """Use this in place of `StrategyConfig.build`."""
        self._config = config
        return _RemoteSampler(self, config, context)

    def _start(self) -> subprocess.Popen[bytes]:
        self._pipe, child_end = multiprocessing.Pipe()
        with child_end:
            self._child = subprocess.Popen(
                python_command(f"{__name__}:child_main"),
                stdin=child_end.fileno(),
                stdout=sys.stderr,
                env={"OPENBLAS_NUM_THREADS": "1"} | os.environ,
                close_fds=False,  # or an open gRPC channel can abort the child (grpc/grpc#43055)
                start_new_session=True,  # Ctrl-C is for the daemon, which then drains
            )
        self._pipe.send(self.timeout)
        return self._child

    def call(self, calls: list[Call]) -> Any:
        """Make the calls on the strategy, in order, and return the last call's result."""
        self._called_at = time.monotonic()
        try:
            answer = None if self.stopped else self._exchange(calls)
        finally:
            self._called_at = None
        if answer is None:
            raise StorageError(self.stopped)
        error_name, result = answer
        if error_name is not None:
            raise codec.error_class(error_name)(result)
        return result

    def _exchange(self, calls: list[Call]) -> tuple[str | None, Any] | None:
        """Return the child's answer. If the child hangs or dies, stop it and return None."""
        child = self._child or self._start()
        name = self._config.name
        try:
            self._pipe.send(calls)
            if self._pipe.poll(self.timeout):
                return self._pipe.recv()
            self.stop(
                f"strategy {name!r} hung: it did not answer within {self.timeout:g} s. If it is "
                "only slow, raise the daemon's --strategy-timeout"
            )
        except (EOFError, OSError):
            child.kill()
            self.stop(f"strategy {name!r} crashed: its process ended with status {child.wait()}")
        return None

    def stop(self, reason: str) -> None:
        """End the process, from any thread. A call in progress then fails with `reason`."""
        if not self.stopped:
            self.stopped = reason
        if self._child is not None:
            self._child.kill()
            self._child.wait()


class _RemoteSampler(Sampler):
    """Forwards calls to the strategy's process.

    The last state is kept here, so that the run can still be exported after that process has died.
    """

    def __init__(self, process: StrategyProcess, config: StrategyConfig, context: Context) -> None:
        self._process = process
        self._state: dict[str, Any] | None = None
        classes = {name: cloudpickle.dumps(registry.find(name)) for name in config.custom_names()}
        # A call with no result is sent with the next `_ask`, so a rollback needs no live process.
        self._unsent: list[Call] = [("build", (classes, config.model_dump(mode="json"), context))]

    def _ask(self, method: str, *arguments: object) -> Any:
        result = self._process.call([*self._unsent, (method, arguments)])
        self._unsent = []
        return result

    def set_conditions(self, conditions: Conditions) -> None:
        self._unsent.append(("set_conditions", (conditions,)))

    def update(self, batch: Batch) -> None:
        self._state = None
        self._ask("update", batch)

    def begin_round(self, round: int) -> None:
        self._state = None
        self._ask("begin_round", round)

    def draw(self, draws: Draws) -> np.ndarray:
        return self._ask("draw", draws)

    def replays(self, draws: Draws) -> np.ndarray | None:
        return self._ask("replays", draws)

    def draw_probabilities(self) -> np.ndarray | None:
        return self._ask("draw_probabilities")

    def probabilities_of(self, levels: np.ndarray) -> np.ndarray | None:
        return self._ask("probabilities_of", levels)

    def level_scores(self) -> np.ndarray | None:
        return self._ask("level_scores")

    def signals(self) -> set[str]:
        return self._ask("signals")

    def why_uniform(self) -> str | None:
        return self._ask("why_uniform")

    def stage_number(self) -> int:
        return self._ask("stage_number")

    def state_dict(self) -> dict[str, Any]:
        if self._state is None:
            self._state = self._ask("state_dict")
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = state
        self._unsent.append(("load_state_dict", (state,)))

    def inherit(self, past: LevelHistory) -> None:
        self._state = None
        self._ask("inherit", past)


class _HostedStrategy:
    """The strategy as its own process holds it."""

    _name = ""

    def _build(self, classes: dict[str, bytes], config: dict[str, Any], context: Context) -> None:
        self._name = config["name"]
        # The pickled classes come from the daemon's own registry, never from a client.
        for name in classes.keys() - registry.strategies().keys():
            registry.add(name, pickle.loads(classes[name]))
        self._sampler = StrategyConfig(**config).build(context)

    def _state_dict(self) -> dict[str, Any]:
        state = self._sampler.state_dict()
        snapshot.measure(state)  # refuse a bad state here, since the daemon may not unpickle it
        return state

    def _call(self, method: str, arguments: tuple[Any, ...]) -> object:
        if method == "build":
            self._build(*arguments)
            return None
        if method == "state_dict":
            return self._state_dict()
        return getattr(self._sampler, method)(*arguments)

    def answer(self, calls: list[tuple[str, tuple[Any, ...]]]) -> bytes:
        """Return a pickle of (None, the last result), or of an error's (class name, message)."""
        try:
            results = [self._call(method, arguments) for method, arguments in calls]
            return pickle.dumps((None, results[-1]))
        except SeedschedError as error:
            return pickle.dumps((type(error).__name__, str(error)))
        except BaseException as error:  # even sys.exit() in a strategy only fails its call
            frames = traceback.extract_tb(error.__traceback__)
            outside_numpy = [frame for frame in frames if "/numpy/" not in frame.filename]
            place = outside_numpy[-1] if outside_numpy else frames[-1]
            message = (
                f"strategy {self._name!r} raised {type(error).__name__}: {error} "
                f"(in {place.name}, {place.filename}, line {place.lineno})"
            )
            return pickle.dumps((DaemonError.__name__, message))


def child_main() -> None:
    """Answer the daemon's calls, which arrive on standard input, until the daemon is gone."""
    # Move the pipe off standard input, so that the strategy cannot read from it by accident.
    pipe = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # A service manager signals every process at once, and the daemon needs the strategy to drain.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with contextlib.suppress(EOFError, OSError):  # the daemon is gone
        timeout = pipe.recv()
        strategy = _HostedStrategy()
        while True:
            calls = pipe.recv()
            # If the daemon is killed while a call hangs, the kernel ends this process too.
            signal.alarm(int(timeout) + _ALARM_MARGIN_SECONDS)
            answer = strategy.answer(calls)
            signal.alarm(0)
            pipe.send_bytes(answer)
