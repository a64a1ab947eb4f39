"""`seedsched.serve()`: a daemon in a child process."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import subprocess
from collections.abc import Mapping

import cloudpickle

from seedsched.core.registry import custom_strategies
from seedsched.daemon import access, codec
from seedsched.errors import DaemonError
from seedsched.processes import python_command

_STOP_SECONDS = 30  # a daemon that takes longer to stop is killed


class Daemon:
    """A daemon that `seedsched.serve()` started. Give its `address` to a `Client`.

    It stops on `stop()`, on leaving a `with` block, and when the process that started it dies.
    """

    def __init__(self, settings: Mapping[str, object]) -> None:
        self._parent = os.getpid()
        # A new session keeps Ctrl-C from the daemon, so the trainer can still save a checkpoint.
        self.process = subprocess.Popen(
            python_command("seedsched.daemon.server:child_main"),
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

    def _handshake(self, settings: Mapping[str, object]) -> str:
        """Send the fields of `DaemonSettings` to the child, and return the address it bound."""
        assert self.process.stdin and self.process.stdout
        # Standard input keeps the token out of the process list.
        with contextlib.suppress(BrokenPipeError), self.process.stdin:
            cloudpickle.dump((self._parent, settings, custom_strategies()), self.process.stdin)
        with self.process.stdout:
            # A user's strategy may print as it is imported, so other lines may come first.
            answers = (line for line in self.process.stdout if line.startswith(b'{"seedsched"'))
            line = next(answers, None)
        if line is None:
            raise DaemonError(f"the daemon exited with status {self.process.wait()} as it started")
        answer = json.loads(line)["seedsched"]
        if "error" in answer:
            raise codec.error_class(answer["kind"])(answer["error"])
        return answer["address"]

    @property
    def pid(self) -> int:
        """The id of the daemon's process."""
        return self.process.pid

    def __repr__(self) -> str:
        return f"<seedsched daemon at {self.address}, pid {self.pid}>"

    def __enter__(self) -> Daemon:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Let the daemon finish the calls in progress, and wait until it has exited."""
        if os.getpid() != self._parent:
            return
        atexit.unregister(self.stop)
        self.process.terminate()
        try:
            self.process.wait(_STOP_SECONDS)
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
    allow_unencrypted: bool = False,
    tls_cert: access.PathLike | None = None,
    tls_key: access.PathLike | None = None,
    max_memory: int | None = None,
    strategy_timeout: float = 30.0,
) -> Daemon:
    """Start a daemon in a child process, and wait until it listens.

        with seedsched.serve() as daemon, seedsched.Client(daemon.address) as client:
            run = client.open_run("first", "run.yaml")

    The daemon knows the strategies that were registered in this process before the call.

    Args:
        listen: HOST:PORT or unix:PATH. Port 0 picks a free port, which `daemon.address` gives.
        state_dir: A folder in which runs outlive the daemon. Without it they are in memory only.
        token: What clients must present. By default SEEDSCHED_TOKEN. Without one, only your own
            processes get in.
        token_file: A file that holds the token. By default SEEDSCHED_TOKEN_FILE.
        allow_anonymous: With no token, let anyone in.
        allow_unencrypted: Listen beyond loopback without TLS.
        tls_cert: A PEM certificate, in place of the daemon's self-made certificate beyond loopback.
        tls_key: That certificate's PEM key.
        max_memory: The bytes that all runs must fit in. By default, what the machine or the
            container allows.
        strategy_timeout: The seconds that your own strategy may take over one call. After that
            its run is set aside.

    Raises:
        DaemonError: The address is taken.
        StorageError: The state folder is in use, damaged, or from a newer release.
    """
    return Daemon(
        {
            "listen": listen,
            "state_dir": state_dir,
            "token": access.find_token(token, token_file),
            "allow_anonymous": allow_anonymous,
            "allow_unencrypted": allow_unencrypted,
            "tls_cert": tls_cert,
            "tls_key": tls_key,
            "max_memory": max_memory,
            "strategy_timeout": strategy_timeout,
        }
    )
