"""Finds an engine by the name that the `engine` option and saved states give it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from seedsched.core.levels import Level
from seedsched.envs.engines import procgen_library, rebuilt
from seedsched.envs.engines.procgen import ProcgenEngine
from seedsched.envs.engines.procgen_options import ProcgenOptions
from seedsched.envs.engines.protocol import Engine
from seedsched.envs.engines.seeded import SeededEngine
from seedsched.errors import ConfigError, suggest


class EngineEntry(NamedTuple):
    """One way to play Procgen's games."""

    load: Callable[[], object]  # raises MissingDependencyError, with the cure, if it cannot run
    # Takes one level of each game and mode that will be played, the lanes, and the options.
    build: Callable[[Sequence[Level], int, ProcgenOptions], Engine]


_entries: dict[str, EngineEntry] = {}


def register(name: str, entry: EngineEntry) -> None:
    """The `name` of the engines that it builds must be this one, or start with it and a comma."""
    _entries[name] = entry


def find(name: str) -> EngineEntry:
    if name not in _entries:
        raise ConfigError(
            f"engine: unknown value {name!r:.60}; {suggest(name, ['auto', *_entries])}"
        )
    return _entries[name]


def family(engine_name: str | None) -> str | None:
    """The registered name within one such as "envpool, wrapped". None for other environments."""
    name = (engine_name or "").partition(",")[0]
    return name if name in _entries else None


def _makers(samples: Sequence[Level], lanes: int, options: ProcgenOptions) -> Engine:
    if options.use_generated_assets:
        return SeededEngine(
            "procgen, rebuilt",
            lambda level: rebuilt.RebuiltProcgen(level, options),
            False,
            samples,
            lanes,
        )
    return ProcgenEngine(samples, lanes, options)


def _envpool(samples: Sequence[Level], lanes: int, options: ProcgenOptions) -> Engine:
    return SeededEngine(
        "envpool", lambda level: rebuilt.EnvPoolProcgen(level, options), False, samples, lanes
    )


register("procgen", EngineEntry(procgen_library.load, _makers))
register("envpool", EngineEntry(rebuilt.import_envpool, _envpool))
