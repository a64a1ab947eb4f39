"""Starts Ray so that a local run opens no connection beyond loopback."""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import secrets
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from seedsched.errors import ConfigError

_BOOTSTRAP = "ray_bootstrap_config.yaml"
_ANSWER_SECONDS = 10  # after this long without an answer, the cluster counts as lost
_LONGEST_FOLDER = 30  # bytes; Ray adds up to 75 for a socket
# Ray stores larger arguments apart, and warns that an env runner could then not be restarted. A
# runner's arguments hold its spaces, whose bounds are as large as a batch of frames.
_INLINE_BYTES = 8 << 20


def cluster_address(address: str | None) -> str | None:
    """Return the cluster to join. None stands for a private cluster on this machine."""
    return address or os.environ.get("RAY_ADDRESS") or None


def prepare(address: str | None = None) -> None:
    """Turn off Ray's usage statistics, and keep a local Ray on loopback.

    Ray reads these settings as it is imported, so call this before you import Ray.
    """
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if not cluster_address(address):
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # listens on loopback alone
        # Under `uv run`, Ray would copy the working folder, with all its runs, and start each
        # worker through uv. A local worker can simply use this process's Python.
        os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")


def quiet_rllib() -> None:
    """Hide RLlib's notices about its own API changes, and keep its other warnings."""
    notices = ("DeprecationWarning", "new API stack", "Install gputil", "Trainable.setup took")
    for handler in (*logging.getLogger("ray").handlers, *logging.getLogger("ray.rllib").handlers):
        handler.addFilter(lambda record: not any(text in record.getMessage() for text in notices))


@contextlib.contextmanager
def _environment_variable(name: str, value: str) -> Iterator[None]:
    """Set a variable within the block."""
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


@contextlib.contextmanager
def _home_without_probe() -> Iterator[None]:
    """Keep Ray from asking cloud metadata addresses, as it does unless HOME has a bootstrap file.

    The user's home is not ours to write to, so Ray gets a stand-in with links to all its entries.
    """
    home = Path.home()
    if (home / _BOOTSTRAP).exists():
        yield
        return
    with tempfile.TemporaryDirectory(prefix="seedsched-home-") as stand_in:
        with contextlib.suppress(OSError):
            for entry in home.iterdir():
                Path(stand_in, entry.name).symlink_to(entry)
        Path(stand_in, _BOOTSTRAP).write_text("{}\n")
        with _environment_variable("HOME", stand_in):
            yield


@contextlib.contextmanager
def _own_token() -> Iterator[None]:
    """Give Ray a token. Ray would otherwise write a token to HOME, and log an alarming line."""
    given = "RAY_AUTH_TOKEN" in os.environ or "RAY_AUTH_TOKEN_PATH" in os.environ
    if given or (Path.home() / ".ray/auth_token").exists():
        yield
        return
    with _environment_variable("RAY_AUTH_TOKEN", secrets.token_hex(32)):
        yield


@contextlib.contextmanager
def _short_temporary_folder() -> Iterator[None]:
    """Give Ray a short link to a long TMPDIR. A socket's path may have only 107 bytes."""
    folder = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    if len(os.fsencode(folder)) <= _LONGEST_FOLDER:
        yield
        return
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as short:
        Path(short, "t").symlink_to(os.path.abspath(folder))
        with _environment_variable("RAY_TMPDIR", f"{short}/t"):
            yield


@contextlib.contextmanager
def _sigterm_blocked() -> Iterator[None]:
    """Block SIGTERM for good in the processes that start meanwhile, and in their children."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def wait_for_loss() -> None:
    """Return once Ray has lost a node, or has not answered for a few seconds."""
    import ray

    counts: queue.Queue[int] = queue.Queue()

    def count_nodes() -> None:
        # `ray.nodes()` blocks while the cluster is gone, and fails once this process has left it.
        with contextlib.suppress(Exception):
            while ray.is_initialized():
                counts.put(sum(node["Alive"] for node in ray.nodes()))
                time.sleep(0.5)

    threading.Thread(target=count_nodes, daemon=True).start()
    with contextlib.suppress(queue.Empty):
        nodes_at_start = counts.get(timeout=_ANSWER_SECONDS)
        while counts.get(timeout=_ANSWER_SECONDS) >= nodes_at_start:
            pass


@contextlib.contextmanager
def ray_session(
    address: str | None = None, *, shielded: bool = False, **local_options: Any
) -> Iterator[None]:
    """Join the cluster at `address` or RAY_ADDRESS, or else start a private local cluster.

    A `shielded` local Ray outlives a SIGTERM to the whole job, so that you can still save.
    """
    prepare(address)
    import ray

    from seedsched.rllib import ray_internals

    if ray.is_initialized():
        yield
        return
    address = cluster_address(address)
    with contextlib.ExitStack() as stack:
        if address:
            options: dict[str, Any] = {"address": address}
        else:
            stack.callback(ray_internals.forget_token)  # the token is for this cluster alone
            stack.enter_context(_home_without_probe())
            stack.enter_context(ray_internals.launches_that_survive_grpc())
            stack.enter_context(_own_token())
            stack.enter_context(_short_temporary_folder())
            options = {"address": "local", "include_dashboard": False, **local_options}
            options.setdefault("_system_config", {"max_direct_call_object_size": _INLINE_BYTES})
        stack.callback(ray.shutdown)
        shield = shielded and not address
        try:
            with _sigterm_blocked() if shield else contextlib.nullcontext():
                ray.init(logging_level=logging.ERROR, **options)
        except (ConnectionError, ValueError) as error:
            raise ConfigError(
                f"cannot start or join Ray at {address or 'this machine'}: {error}"
            ) from None
        yield
