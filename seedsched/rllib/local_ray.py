"""Starts Ray so that a local run opens no connection beyond loopback."""

from __future__ import annotations

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from seedsched.errors import ConfigError

_BOOTSTRAP = "ray_bootstrap_config.yaml"


def prepare(address: str | None = None) -> None:
    """Turn off Ray's usage statistics, and keep a local Ray on loopback.

    Ray reads these settings as it is imported, so call this before that.
    """
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if not (address or os.environ.get("RAY_ADDRESS")):
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # listens on loopback alone


def quiet_rllib() -> None:
    """Hide RLlib's notices about its own API changes, and keep its other warnings."""
    notices = ("DeprecationWarning", "new API stack", "Install gputil", "Trainable.setup took")
    for handler in (*logging.getLogger("ray").handlers, *logging.getLogger("ray.rllib").handlers):
        handler.addFilter(lambda record: not any(text in record.getMessage() for text in notices))


@contextlib.contextmanager
def _home_without_probe() -> Iterator[None]:
    """Ray asks cloud metadata addresses which cloud it is on, unless one file is in HOME.

    The user's home is not ours to write to, so Ray gets a stand-in that links to all of it.
    """
    home, before = Path.home(), os.environ.get("HOME")
    if (home / _BOOTSTRAP).exists():
        yield
        return
    with tempfile.TemporaryDirectory(prefix="seedsched-home-") as stand_in:
        with contextlib.suppress(OSError):
            for entry in home.iterdir():
                Path(stand_in, entry.name).symlink_to(entry)
        Path(stand_in, _BOOTSTRAP).write_text("{}\n")
        os.environ["HOME"] = stand_in
        try:
            yield
        finally:
            del os.environ["HOME"]
            os.environ.update({} if before is None else {"HOME": before})


@contextlib.contextmanager
def ray_session(address: str | None = None, **local_options: Any) -> Iterator[None]:
    """Join the cluster at `address` or RAY_ADDRESS, or else start a private local one."""
    prepare(address)
    import ray

    from seedsched.rllib import internals

    if ray.is_initialized():
        yield
        return
    address = address or os.environ.get("RAY_ADDRESS")
    with contextlib.ExitStack() as stack:
        if address:
            options: dict[str, Any] = {"address": address}
        else:
            stack.callback(internals.forget_token)  # Ray wrote it to the stand-in home
            stack.enter_context(_home_without_probe())
            stack.enter_context(internals.launches_that_survive_grpc())
            options = {"address": "local", "include_dashboard": False, **local_options}
        stack.callback(ray.shutdown)
        try:
            ray.init(logging_level=logging.ERROR, **options)
        except (ConnectionError, ValueError) as error:
            raise ConfigError(
                f"cannot start or join Ray at {address or 'this machine'}: {error}"
            ) from None
        yield
