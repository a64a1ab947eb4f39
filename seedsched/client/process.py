"""`seedsched.serve()`: a daemon in a child process."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import subprocess
import sys
from typing import Any

import cloudpickle

from seedsched.core.strategies.registry import custom_strategies
from seedsched.errors import DaemonError
from seedsched.v1 import access, failures

# The child imports what this process would import, whatever its working folder holds.
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[1:]; import seedsched.server.child as c; c.main()"


class Daemon:
    """A running daemon. It stops on `stop()`, on leaving `with`, and when its parent dies."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._parent = os.getpid()
        # In a session of its own, Ctrl-C does not reach it while the trainer saves a checkpoint.
        self.process = subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP, *map(os.path.abspath, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        atexit.register(self.stop)
        try:
            self.address = self._handshake(settings)
        except BaseException:
            self.stop()
            raise

    def _handshake(self, settings: dict[str, Any]) -> str:
        assert self.process.stdin and self.process.stdout
        # Standard input keeps the token out of the process list.
        with contextlib.suppress(BrokenPipeError), self.process.stdin:
            cloudpickle.dump((self._parent, settings, custom_strategies()), self.process.stdin)
        with self.process.stdout:
            line = next((ln for ln in self.process.stdout if ln.startswith(b'{"seedsched"')), None)
        if line is None:
            raise DaemonError(f"the daemon exited with status {self.process.wait()} as it started")
        answer = json.loads(line)["seedsched"]
        if "error" in answer:
            raise failures.by_name(answer["kind"])(answer["error"])
        return answer["address"]

    @property
    def pid(self) -> int:
        return self.process.pid

    def __repr__(self) -> str:
        return f"<seedsched daemon at {self.address}, pid {self.pid}>"

    def __enter__(self) -> Daemon:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def stop(self) -> None:
        if os.getpid() != self._parent:
            return
        atexit.unregister(self.stop)
        self.process.terminate()
        try:
            self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


def serve(
    listen: str = "127.0.0.1:0",
    *,
    state_dir: access.PathLike | None = None,
    token: str | None = None,
    token_file: access.PathLike | None = None,
    allow_anonymous: bool = False,
    tls_cert: access.PathLike | None = None,
    tls_key: access.PathLike | None = None,
) -> Daemon:
    """Start a daemon and wait until it listens. It knows the strategies registered here."""
    return Daemon(
        {
            "listen": listen,
            "state_dir": state_dir,
            "token": access.find_token(token, token_file),
            "allow_anonymous": allow_anonymous,
            "tls_cert": tls_cert,
            "tls_key": tls_key,
        }
    )
