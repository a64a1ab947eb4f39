"""Builds the engine and the lanes of an environment from the user's arguments."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym

from seedsched.core.environment import EnvironmentSpec
from seedsched.core.games import GAMES
from seedsched.core.levels import Level, LevelSet
from seedsched.envs.engines import selection
from seedsched.envs.engines.base import Engine, EngineSpec
from seedsched.envs.engines.gym_engine import MakeEnv, SeededEngine
from seedsched.envs.engines.libenv import ProcgenOptions
from seedsched.envs.lanes import Lanes
from seedsched.envs.level_source import LevelSource
from seedsched.errors import ConfigError, MissingDependencyError
from seedsched.run.view import RunView
from seedsched.run.worker import Worker

Wrap = Callable[[gym.Env[Any, Any]], gym.Env[Any, Any]]

REUSE_OPTION = "reuse_env"  # the user vouches that `reset` forgets everything


@dataclass(frozen=True)
class EnvFactory:
    """How to make a run's environments."""

    options: dict[str, Any] = field(default_factory=dict)  # for Procgen, or for `gymnasium.make`
    make_env: MakeEnv | None = None
    wrap: Wrap | None = None
    reuse: bool = False  # whether an environment from `make_env` can play any level of its game
    render_mode: str | None = None
    isolated: bool = False  # a new environment for every episode, so that none affects another
    threads: int | None = None  # the default of Procgen's `num_threads`
    preferred: str | None = None  # the Procgen engine that `auto` takes, if it can run here

    def spec(self, levels: LevelSet) -> EnvironmentSpec:
        return EnvironmentSpec.of(levels, self.options, self.make_env, self.wrap)

    def describe_to(self, run: RunView) -> None:
        """Tell a run that it is trained in these environments."""
        spec = self.spec(run.catalog.current)
        run.describe_environment(spec)
        run.training.factories[spec.to_json()] = self

    def engine(self, samples: Sequence[Level], lanes: int) -> Engine:
        """Build an engine. `samples` holds one level of each game and mode that it will play."""
        names = {level.env_name for level in samples}
        if self.make_env is not None:
            if self.options:
                raise ConfigError(
                    f"make_env builds the environment, so {[*self.options]} is unused"
                )
            return self._seeded(EngineSpec("gymnasium"), self.make_env, self.reuse, samples, lanes)
        if not names & GAMES.keys():
            return self._seeded(EngineSpec("gymnasium"), self._gymnasium, True, samples, lanes)
        if not names <= GAMES.keys():
            raise ConfigError("one run cannot mix Procgen games with other environments")
        options = ProcgenOptions(**{"num_threads": self.threads, **self.options})
        name = selection.choose(options.engine, self.preferred)
        if self.wrap is not None:
            return self._seeded(EngineSpec(name, "wrapped"), self._procgen, True, samples, lanes)
        return selection.find_engine(name).build(samples, lanes, options)

    def lanes(
        self, level_source: LevelSource, worker: Worker | None, numbers: Sequence[int]
    ) -> Lanes:
        def make_engine(preferred: str | None, samples: Sequence[Level]) -> Engine:
            factory = dataclasses.replace(self, preferred=preferred or self.preferred)
            return factory.engine(samples, len(numbers))

        game = level_source.samples[0].env_name
        spec = EnvironmentSpec.of_game(game, self.options, self.make_env, self.wrap)
        # A function may be renamed, and the engine has a check of its own.
        settings = {name: value for name, value in spec.options.items() if name != "engine"}
        settings |= dict.fromkeys(spec.opaque, "given")
        settings |= {name: "given" for name in ("make_env", "wrap") if getattr(spec, name)}
        return Lanes(make_engine, self.describe_to, level_source, worker, numbers, settings)

    def _seeded(
        self, spec: EngineSpec, make: MakeEnv, reuse: bool, samples: Sequence[Level], lanes: int
    ) -> Engine:
        wrap = self.wrap or (lambda env: env)

        def make_wrapped(level: Level) -> gym.Env[Any, Any]:
            with selection.preferring(self.preferred):
                return wrap(make(level))

        return SeededEngine(spec, make_wrapped, reuse and not self.isolated, samples, lanes)

    def _procgen(self, level: Level) -> gym.Env[Any, Any]:
        """Make the environment that a user's wrappers go around."""
        from seedsched.envs.single import LevelEnv  # which itself imports this module

        return LevelEnv(
            env_name=level.env_name,
            distribution_mode=level.distribution_mode,
            start_level=level.start_level,
            render_mode=self.render_mode,
            **self.options,
        )

    def _gymnasium(self, level: Level) -> gym.Env[Any, Any]:
        options = {**self.options, **level.params}
        if self.render_mode:
            options["render_mode"] = self.render_mode
        reuse = options.pop(REUSE_OPTION, False)
        try:
            env = gym.make(level.env_name, **options)
        except (gym.error.DependencyNotInstalled, ImportError) as error:
            raise MissingDependencyError(f"cannot make {level.env_name}: {error}") from None
        except gym.error.Error as error:
            raise ConfigError(
                f"cannot make {level.env_name}: {error} If a package registers it, "
                "write the id as 'package:Name-v0'"
            ) from None
        except TypeError as error:
            task = f"task {level.name!r}: " if level.name else ""
            reason = str(error).partition(" was raised from")[0]
            raise ConfigError(
                f"{task}{level.env_name} does not take these options: {reason}"
            ) from None
        options["disable_env_checker"] = True  # the first was checked
        return env if reuse else RecreateOnReset(env, lambda: gym.make(level.env_name, **options))


class RecreateOnReset(gym.Wrapper[Any, Any, Any, Any]):
    """Makes its environment anew for each episode. Some, such as BabyAI's, outlive a `reset`."""

    def __init__(self, env: gym.Env[Any, Any], make: Callable[[], gym.Env[Any, Any]]) -> None:
        super().__init__(env)
        self._make, self._used = make, False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if self._used:
            self.env.close()
            self.env = self._make()
        self._used = True
        return self.env.reset(seed=seed, options=options)
