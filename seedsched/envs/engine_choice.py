"""Whether Procgen's games run on the makers' library or on EnvPool's port."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

from seedsched.envs import procgen_library
from seedsched.envs.procgen_files import wheels
from seedsched.envs.rebuilt import import_envpool
from seedsched.errors import MissingDependencyError, SeedschedWarning

# Child processes inherit this, so that they follow their parent without saying it again.
_FELL_BACK = "SEEDSCHED_FELL_BACK_TO_ENVPOOL"
_preferred: ContextVar[str | None] = ContextVar("preferred_engine", default=None)


def family(engine_name: str | None) -> str | None:
    """`procgen` or `envpool`, from a name such as "envpool, wrapped". None for other engines."""
    name = (engine_name or "").partition(",")[0]
    return name if name in ("procgen", "envpool") else None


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
    if asked == "envpool":
        import_envpool()
        return "envpool"
    wants_envpool = _preferred.get() == "envpool" or _FELL_BACK in os.environ
    if asked == "auto" and wants_envpool and envpool_runs():
        return "envpool"
    try:
        procgen_library.load()
    except MissingDependencyError as error:
        if asked != "auto":
            raise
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
