"""Decides which level each reinforcement-learning worker plays next."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from seedsched import moved
from seedsched.errors import (
    AuthenticationError,
    ConfigError,
    DaemonError,
    DaemonUnavailableError,
    FencedError,
    InexactError,
    InvalidArgumentError,
    LimitError,
    MissingDependencyError,
    RunExistsError,
    RunNotFoundError,
    SeedschedError,
    SeedschedWarning,
    SnapshotError,
    StorageError,
)

__version__ = "0.1.0"

moved.install()

if TYPE_CHECKING:
    from seedsched.client.client import Client
    from seedsched.client.process import Daemon, serve
    from seedsched.config import Config
    from seedsched.core.levels import Level, Task
    from seedsched.core.strategies import Strategy, StrategyOptions, register_strategy
    from seedsched.evaluation import Evaluation, evaluate, load_policy
    from seedsched.experiments.run_log import RunLog
    from seedsched.repro.fingerprints import FingerprintLog, fingerprint
    from seedsched.repro.generators import generator_state, set_generator_state
    from seedsched.run.handle import Run
    from seedsched.run.scheduler import Scheduler
    from seedsched.run.worker import Assignment, Worker
    from seedsched.scoring.rollouts import RolloutScorer

# Names load on first use, so that a worker pays only for what it calls.
_HOMES = {
    "Assignment": "run.worker",
    "Client": "client.client",
    "Config": "config",
    "Daemon": "client.process",
    "Evaluation": "evaluation",
    "FingerprintLog": "repro.fingerprints",
    "Level": "core.levels",
    "RolloutScorer": "scoring.rollouts",
    "Run": "run.handle",
    "RunLog": "experiments.run_log",
    "Scheduler": "run.scheduler",
    "Strategy": "core.strategies",
    "StrategyOptions": "core.strategies",
    "Task": "core.level",
    "Worker": "run.worker",
    "evaluate": "evaluation",
    "fingerprint": "repro.fingerprints",
    "generator_state": "repro.generators",
    "load_policy": "evaluation",
    "register_strategy": "core.strategies",
    "serve": "client.process",
    "set_generator_state": "repro.generators",
}

__all__ = [
    "Assignment",
    "AuthenticationError",
    "Client",
    "Config",
    "ConfigError",
    "Daemon",
    "DaemonError",
    "DaemonUnavailableError",
    "Evaluation",
    "FencedError",
    "FingerprintLog",
    "InexactError",
    "InvalidArgumentError",
    "Level",
    "LimitError",
    "MissingDependencyError",
    "RolloutScorer",
    "Run",
    "RunExistsError",
    "RunLog",
    "RunNotFoundError",
    "Scheduler",
    "SeedschedError",
    "SeedschedWarning",
    "SnapshotError",
    "StorageError",
    "Strategy",
    "StrategyOptions",
    "Task",
    "Worker",
    "evaluate",
    "fingerprint",
    "generator_state",
    "load_policy",
    "register_strategy",
    "serve",
    "set_generator_state",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'seedsched' has no attribute {name!r}")
    value = getattr(importlib.import_module(f"seedsched.{_HOMES[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
