"""The engines that play Procgen's games, and what `engine: auto` chooses."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

from seedsched.core.levels import Level
from seedsched.envs.engines import libenv, procgen_files
from seedsched.envs.engines.base import Engine, EngineSpec
from seedsched.envs.engines.gym_engine import SeededEngine
from seedsched.envs.engines.libenv import ProcgenOptions
from seedsched.envs.engines.procgen import ProcgenEngine
from seedsched.envs.engines.rebuilt import EnvPoolProcgen, RebuiltProcgen, import_envpool
from seedsched.errors import ConfigError, MissingDependencyError, SeedschedWarning, suggest

# Each raises MissingDependencyError, with the fix, if its engine cannot run.
_LOADERS: dict[str, Callable[[], object]] = {"procgen": libenv.load, "envpool": import_envpool}
_within_make_env: ContextVar[str | None] = ContextVar("preferred_engine", default=None)


def build(name: str, samples: Sequence[Level], lanes: int, options: ProcgenOptions) -> Engine:
    """Build the engine of this name. `samples` has a level of each game and mode to play."""
    if name == "envpool":
        spec = EngineSpec(name, name)
        make_env = functools.partial(EnvPoolProcgen, options=options)
        return SeededEngine(spec, make_env, reuse=False, samples=samples, lanes=lanes)
    if options.use_generated_assets:
        spec = EngineSpec("procgen, rebuilt", name)
        make_rebuilt = functools.partial(RebuiltProcgen, options=options)
        return SeededEngine(spec, make_rebuilt, reuse=False, samples=samples, lanes=lanes)
    return ProcgenEngine(samples, lanes, options)


@contextlib.contextmanager
def preferring(engine: str | None) -> Iterator[None]:
    """Have `auto` mean `engine` within a user's `make_env`, which takes no such argument."""
    token = _within_make_env.set(engine or _within_make_env.get())
    try:
        yield
    finally:
        _within_make_env.reset(token)


def envpool_runs() -> bool:
    try:
        import_envpool()
    except MissingDependencyError:
        return False
    return True


def fix_for(saved_on: str | None) -> str:
    """Return the end of a message about a state that was saved on an engine that is not in use."""
    if saved_on != "envpool" or envpool_runs():
        return ""
    return (
        ' (to resume on EnvPool, run `pip install ".[envpool]"` in a clone of seedsched, on '
        "Python 3.11 or later, and install the system's Qt 5)"
    )


def choose(asked: str, preferred: str | None) -> str:
    """Load the engine that the `engine` option asks for, and return its name.

    Raise, with the fix, if no engine can run.
    """
    if asked == "auto":
        wants_envpool = (preferred or _within_make_env.get()) == "envpool"
        if wants_envpool and envpool_runs():
            return "envpool"
        return _fastest()
    if asked not in _LOADERS:
        raise ConfigError(
            f"engine: unknown value {asked!r:.60}; {suggest(asked, ['auto', *_LOADERS])}"
        )
    _LOADERS[asked]()
    return asked


@functools.cache  # so that a process warns once
def _fastest() -> str:
    try:
        libenv.load()
    except MissingDependencyError as error:
        warnings.warn(
            "playing Procgen on EnvPool, which is several times slower than the official library: "
            + fallback_reason(error),
            SeedschedWarning,
            stacklevel=2,
        )
        return "envpool"
    return "procgen"


def fallback_reason(error: MissingDependencyError) -> str:
    """Return why EnvPool replaces the library that failed with `error`. Raise if EnvPool fails."""
    try:
        import_envpool()
    except MissingDependencyError as envpool_error:
        if not procgen_files.has_wheel() and importlib.util.find_spec("envpool"):
            raise envpool_error from None  # EnvPool is the only choice here, and lacks only Qt
        raise error from None
    if procgen_files.has_wheel():
        return str(error)
    return f"Procgen has no official wheel for {procgen_files.machine()}"
