"""Chooses the engine for a set of levels."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym

from seedsched.core.environment import EnvironmentSpec
from seedsched.core.games import GAMES
from seedsched.core.levels import Level, LevelSet
from seedsched.envs.choice import Choice
from seedsched.envs.engines import registry, selection
from seedsched.envs.engines.procgen_options import ProcgenOptions
from seedsched.envs.engines.protocol import Engine
from seedsched.envs.engines.seeded import MakeEnv, SeededEngine
from seedsched.envs.lanes import Lanes
from seedsched.envs.one_lane import OneLaneEnv
from seedsched.envs.remade import REUSE_OPTION, Remade
from seedsched.errors import ConfigError, MissingDependencyError
from seedsched.run.handle import Run
from seedsched.run.worker import Worker

Wrap = Callable[[gym.Env[Any, Any]], gym.Env[Any, Any]]


@dataclass(frozen=True)
class Recipe:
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

    def describe_to(self, run: Run) -> None:
        """Tell a run that it is trained in these environments."""
        spec = self.spec(run._link.catalog.current)
        run._describe_environment(spec)
        run._link.training.recipes[spec.to_json()] = self

    def engine(self, samples: Sequence[Level], lanes: int) -> Engine:
        """`samples` holds one level of each game and mode that the engine will play."""
        names = {level.env_name for level in samples}
        if self.make_env is not None:
            if self.options:
                raise ConfigError(
                    f"make_env builds the environment, so {[*self.options]} is unused"
                )
            return self._seeded("gymnasium", self.make_env, self.reuse, samples, lanes)
        if not names & GAMES.keys():
            return self._seeded("gymnasium", self._gymnasium, True, samples, lanes)
        if not names <= GAMES.keys():
            raise ConfigError("one run cannot mix Procgen games with other environments")
        options = ProcgenOptions(**{"num_threads": self.threads, **self.options})
        with selection.preferring(self.preferred):
            name = selection.choose(options.engine)
        if self.wrap is not None:
            return self._seeded(f"{name}, wrapped", self._procgen, True, samples, lanes)
        return registry.find(name).build(samples, lanes, options)

    def lanes(self, choice: Choice, worker: Worker | None, numbers: Sequence[int]) -> Lanes:
        def make_engine(preferred: str | None, samples: Sequence[Level]) -> Engine:
            recipe = dataclasses.replace(self, preferred=preferred or self.preferred)
            return recipe.engine(samples, len(numbers))

        game = choice.samples[0].env_name
        spec = EnvironmentSpec.of_game(game, self.options, self.make_env, self.wrap)
        # A function may be renamed, and the engine has a check of its own.
        settings = {name: value for name, value in spec.options.items() if name != "engine"}
        settings |= dict.fromkeys(spec.opaque, "given")
        settings |= {name: "given" for name in ("make_env", "wrap") if getattr(spec, name)}
        return Lanes(make_engine, self.describe_to, choice, worker, numbers, settings)

    def _seeded(
        self, name: str, make: MakeEnv, reuse: bool, samples: Sequence[Level], lanes: int
    ) -> Engine:
        wrap = self.wrap or (lambda env: env)

        def make_wrapped(level: Level) -> gym.Env[Any, Any]:
            with selection.preferring(self.preferred):
                return wrap(make(level))

        return SeededEngine(name, make_wrapped, reuse and not self.isolated, samples, lanes)

    def _procgen(self, level: Level) -> gym.Env[Any, Any]:
        """What a user's wrappers go around."""
        choice = Choice(None, level.env_name, level.distribution_mode, level.start_level)
        lanes = Recipe(self.options).lanes(choice, None, [0])
        return OneLaneEnv(lanes, self.render_mode)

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
        return env if reuse else Remade(env, lambda: gym.make(level.env_name, **options))
