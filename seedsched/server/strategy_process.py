"""Runs a user's strategy in its own process, where a hang or a crash harms no other run."""

from __future__ import annotations

import multiprocessing
import os
import subprocess
import sys
import time
from typing import Any

import cloudpickle
import numpy as np

from seedsched.core.strategies import StrategyConfig, registry
from seedsched.core.strategies.inheritance import Past
from seedsched.core.strategies.inputs import Batch, Conditions, Context, Draws
from seedsched.core.strategies.sampler import Sampler
from seedsched.errors import StorageError
from seedsched.transport import failures

Call = tuple[str, tuple[object, ...]]  # a method's name, and its arguments

_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[1:]; import seedsched.server.strategy_child as c; c.main()"
)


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
                [sys.executable, "-c", _BOOTSTRAP, *map(os.path.abspath, sys.path)],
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
            raise failures.by_name(error_name)(result)
        return result

    def _exchange(self, calls: list[Call]) -> tuple[str | None, Any] | None:
        """The child's answer. If there is none, the process is stopped."""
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
        """Any thread may call this. A call in hand then fails with `reason`."""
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

    def inherit(self, past: Past) -> None:
        self._state = None
        self._ask("inherit", past)
