"""What `engine: auto` means: the makers' library if it can be had, and otherwise EnvPool."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

from seedsched.envs.engines import registry
from seedsched.envs.engines.procgen_files import wheels
from seedsched.envs.engines.rebuilt import import_envpool
from seedsched.errors import MissingDependencyError, SeedschedWarning

# Child processes inherit this, so that they follow their parent without saying it again.
_FELL_BACK = "SEEDSCHED_FELL_BACK_TO_ENVPOOL"
_preferred: ContextVar[str | None] = ContextVar("preferred_engine", default=None)


@contextlib.contextmanager
def preferring(engine: str | None) -> Iterator[None]:
    """Have `auto` mean `engine` if that can run, also within a user's `make_env`."""
    token = _preferred.set(engine or _preferred.get())
    try:
        yield
    finally:
        _preferred.reset(token)


def envpool_runs() -> bool:
    try:
        import_envpool()
    except MissingDependencyError:
        return False
    return True


def cure_for(saved_on: str | None) -> str:
    """The end of a message about a state that was saved on an engine that is not in use."""
    if saved_on != "envpool" or envpool_runs():
        return ""
    return (
        ' (to resume on EnvPool, run `pip install ".[envpool]"` in a clone of seedsched, on '
        "Python 3.11 or later, and install the system's Qt 5)"
    )


def choose(asked: str) -> str:
    """The engine for the `engine` option, loaded. Raises, with the cure, if none can run."""
    if asked != "auto":
        registry.find(asked).load()
        return asked
    if (_preferred.get() == "envpool" or _FELL_BACK in os.environ) and envpool_runs():
        return "envpool"
    try:
        registry.find("procgen").load()
    except MissingDependencyError as error:
        _fall_back(error)
        return "envpool"
    return "procgen"


def fallback_reason(error: MissingDependencyError) -> str:
    """Why EnvPool stands in for a library that failed with `error`. Raises if it cannot."""
    try:
        import_envpool()
    except MissingDependencyError as envpool_error:
        lacks_only_qt = not wheels.exists() and importlib.util.find_spec("envpool")
        raise (envpool_error if lacks_only_qt else error) from None
    if wheels.exists():
        return str(error)
    return f"Procgen's makers have no wheel for {wheels.machine()}"


def _fall_back(error: MissingDependencyError) -> None:
    warnings.warn(
        "playing Procgen on EnvPool, which is several times slower than the makers' library: "
        + fallback_reason(error),
        SeedschedWarning,
        stacklevel=2,
    )
    os.environ[_FELL_BACK] = "1"
