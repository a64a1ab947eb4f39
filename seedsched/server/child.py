"""The main function of the process that `seedsched.serve()` starts."""

from __future__ import annotations

import json
import logging
import os
import pickle
import sys

from seedsched.core.strategies import registry
from seedsched.errors import SeedschedError
from seedsched.server import daemon, logs
from seedsched.transport import failures


def _answer(**fields: str) -> None:
    print("\n" + json.dumps({"seedsched": fields}), flush=True)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the parent reads no further


def main() -> None:
    # The pipe comes from the parent process, never from a client.
    parent, settings, strategies = pickle.load(sys.stdin.buffer)
    logs.configure(as_json=False, level=logging.ERROR)
    try:
        for name, cls in strategies.items():
            registry.add(name, cls)
        daemon.run(daemon.Settings(**settings, parent=parent), lambda at: _answer(address=at))
    except SeedschedError as error:
        _answer(error=str(error), kind=failures.kind_of(error).__name__)
        sys.exit(2)
