"""The registry of Procgen engines, and what `engine: auto` chooses."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple

from seedsched.core.levels import Level
from seedsched.envs.engines import libenv, procgen_files, rebuilt
from seedsched.envs.engines.base import Engine, EngineSpec
from seedsched.envs.engines.gym_engine import SeededEngine
from seedsched.envs.engines.libenv import ProcgenOptions
from seedsched.envs.engines.procgen import ProcgenEngine
from seedsched.envs.engines.rebuilt import import_envpool
from seedsched.errors import ConfigError, MissingDependencyError, SeedschedWarning, suggest

# Child processes inherit this, so that they follow their parent without saying it again.
_FELL_BACK = "SEEDSCHED_FELL_BACK_TO_ENVPOOL"
_preferred: ContextVar[str | None] = ContextVar("preferred_engine", default=None)


class EngineEntry(NamedTuple):
    """One way to play Procgen's games."""

    load: Callable[[], object]  # raises MissingDependencyError, with the cure, if it cannot run
    # Takes one level of each game and mode that will be played, the lanes, and the options.
    build: Callable[[Sequence[Level], int, ProcgenOptions], Engine]


_entries: dict[str, EngineEntry] = {}


def register_engine(name: str, entry: EngineEntry) -> None:
    """Add an engine. Those that `entry` builds must have this name in their `spec`."""
    _entries[name] = entry


def find_engine(name: str) -> EngineEntry:
    if name not in _entries:
        raise ConfigError(
            f"engine: unknown value {name!r:.60}; {suggest(name, ['auto', *_entries])}"
        )
    return _entries[name]


def _makers(samples: Sequence[Level], lanes: int, options: ProcgenOptions) -> Engine:
    if options.use_generated_assets:
        return SeededEngine(
            EngineSpec("procgen", "rebuilt"),
            lambda level: rebuilt.RebuiltProcgen(level, options),
            False,
            samples,
            lanes,
        )
    return ProcgenEngine(samples, lanes, options)


def _envpool(samples: Sequence[Level], lanes: int, options: ProcgenOptions) -> Engine:
    return SeededEngine(
        EngineSpec("envpool"),
        lambda level: rebuilt.EnvPoolProcgen(level, options),
        False,
        samples,
        lanes,
    )


register_engine("procgen", EngineEntry(libenv.load, _makers))
register_engine("envpool", EngineEntry(rebuilt.import_envpool, _envpool))


@contextlib.contextmanager
def preferring(engine: str | None) -> Iterator[None]:
    """Have `auto` mean `engine` within a user's `make_env`, which takes no such argument."""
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
    """Return the end of a message about a state that was saved on an engine that is not in use."""
    if saved_on != "envpool" or envpool_runs():
        return ""
    return (
        ' (to resume on EnvPool, run `pip install ".[envpool]"` in a clone of seedsched, on '
        "Python 3.11 or later, and install the system's Qt 5)"
    )


def stand_in() -> str | None:
    """Return the engine that `auto` has had to take in place of the makers' library, if any."""
    return "envpool" if _FELL_BACK in os.environ else None


def choose(asked: str, preferred: str | None = None) -> str:
    """Return the engine for the `engine` option, loaded. Raise, with the cure, if none can run."""
    if asked != "auto":
        find_engine(asked).load()
        return asked
    if "envpool" in (preferred or _preferred.get(), stand_in()) and envpool_runs():
        return "envpool"
    try:
        find_engine("procgen").load()
    except MissingDependencyError as error:
        _fall_back(error)
        return "envpool"
    return "procgen"


def fallback_reason(error: MissingDependencyError) -> str:
    """Return why EnvPool stands in for a library that failed with `error`. Raise if it cannot."""
    try:
        import_envpool()
    except MissingDependencyError as envpool_error:
        lacks_only_qt = not procgen_files.has_wheel() and importlib.util.find_spec("envpool")
        raise (envpool_error if lacks_only_qt else error) from None
    if procgen_files.has_wheel():
        return str(error)
    return f"Procgen's makers have no wheel for {procgen_files.machine()}"


def _fall_back(error: MissingDependencyError) -> None:
    warnings.warn(
        "playing Procgen on EnvPool, which is several times slower than the makers' library: "
        + fallback_reason(error),
        SeedschedWarning,
        stacklevel=2,
    )
    os.environ[_FELL_BACK] = "1"
