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


class StrategyProcess:
    """The process of one run. It starts at the first call; once stopped, it stays so."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.stopped: str | None = None  # the reason
        self._called_at: float | None = None
        self._child: subprocess.Popen[bytes] | None = None

    @property
    def busy_seconds(self) -> float:
        """How long the call in hand has taken so far."""
        called_at = self._called_at
        return 0.0 if called_at is None else time.monotonic() - called_at

    def build(self, config: StrategyConfig, context: Context) -> Sampler:
        """Use this in place of `StrategyConfig.build`."""
        self._config = config
        return _RemoteSampler(self, config, context)

    def _start(self) -> subprocess.Popen[bytes]:
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self._child = subprocess.Popen(
                python_command(f"{__name__}:child_main"),
                stdin=theirs.fileno(),
                stdout=sys.stderr,
                env={"OPENBLAS_NUM_THREADS": "1"} | os.environ,
                close_fds=False,  # or an open gRPC channel can abort the child (grpc/grpc#43055)
                start_new_session=True,  # Ctrl-C is for the daemon, which then drains
            )
        self._pipe.send(self.timeout)
        return self._child

    def call(self, calls: list[Call]) -> Any:
        """Make the calls on the strategy, in order, and return the last one's result."""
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
        """Return the child's answer. If there is none, the process is stopped."""
        child, name = self._child or self._start(), self._config.name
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
        """End the process, from any thread. A call in hand then fails with `reason`."""
        self.stopped = self.stopped or reason
        if self._child is not None:
            self._child.kill()
            self._child.wait()


class _RemoteSampler(Sampler):
    """Stands in for the strategy. It keeps the last state, so a dead one can still be exported."""

    def __init__(self, process: StrategyProcess, config: StrategyConfig, context: Context) -> None:
        self._process = process
        self._state: dict[str, Any] | None = None
        # Calls with no result wait for the next one that has, so a rollback needs no process.
        classes = {name: cloudpickle.dumps(registry.find(name)) for name in config.custom_names()}
        self._waiting: list[Call] = [("build", (classes, config.model_dump(mode="json"), context))]

    def _ask(self, method: str, *arguments: object) -> Any:
        result = self._process.call([*self._waiting, (method, arguments)])
        self._waiting = []
        return result

    def set_conditions(self, conditions: Conditions) -> None:
        self._waiting.append(("set_conditions", (conditions,)))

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
        self._waiting.append(("load_state_dict", (state,)))

    def inherit(self, past: LevelHistory) -> None:
        self._state = None
        self._ask("inherit", past)


class _HostedStrategy:
    _name = ""

    def _build(self, classes: dict[str, bytes], config: dict[str, Any], context: Context) -> None:
        self._name = config["name"]
        # They come from the daemon's own registry, never from a client.
        for name in classes.keys() - registry.strategies().keys():
            registry.add(name, pickle.loads(classes[name]))
        self._sampler = StrategyConfig(**config).build(context)

    def _state_dict(self) -> dict[str, Any]:
        state = self._sampler.state_dict()
        snapshot.measure(state)  # raises here for what the daemon could not even unpickle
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
            place = ([f for f in frames if "/numpy/" not in f.filename] or frames)[-1]
            message = (
                f"strategy {self._name!r} raised {type(error).__name__}: {error} "
                f"(in {place.name}, {place.filename}, line {place.lineno})"
            )
            return pickle.dumps((DaemonError.__name__, message))


def child_main() -> None:
    pipe = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # A service manager signals every process at once, and the daemon needs this one to drain.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with contextlib.suppress(EOFError, OSError):  # the daemon is gone
        timeout, strategy = pipe.recv(), _HostedStrategy()
        while True:
            calls = pipe.recv()
            # If the daemon is killed while this hangs, the kernel ends this process too.
            signal.alarm(int(timeout) + 5)
            answer = strategy.answer(calls)
            signal.alarm(0)
            pipe.send_bytes(answer)
