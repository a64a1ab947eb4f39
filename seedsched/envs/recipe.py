"""Chooses the engine for a set of levels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym

from seedsched.core.games import GAMES
from seedsched.core.levels import Level, LevelSet
from seedsched.envs import engine_choice
from seedsched.envs.engine import Engine
from seedsched.envs.procgen_engine import ProcgenEngine
from seedsched.envs.procgen_options import ProcgenOptions
from seedsched.envs.rebuilt import EnvPoolProcgen, RebuiltProcgen
from seedsched.envs.replay_engine import MakeEnv, ReplayEngine
from seedsched.errors import ConfigError, MissingDependencyError

Wrap = Callable[[gym.Env[Any, Any]], gym.Env[Any, Any]]


def samples_of(levels: LevelSet) -> list[Level]:
    """One level of each game and mode."""
    firsts = [levels[offset] for offset in levels.offsets[:-1]]
    return list({(level.env_name, level.distribution_mode): level for level in firsts}.values())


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

    def engine(self, samples: Sequence[Level], lanes: int) -> Engine:
        names = {level.env_name for level in samples}
        if self.make_env is not None:
            if self.options:
                raise ConfigError(
                    f"make_env builds the environment, so {[*self.options]} is unused"
                )
            return self._replay("gymnasium", self.make_env, self.reuse, samples, lanes)
        if not names & GAMES.keys():
            return self._replay("gymnasium", self._gymnasium, True, samples, lanes)
        if not names <= GAMES.keys():
            raise ConfigError("one run cannot mix Procgen games with other environments")
        options = ProcgenOptions(**{"num_threads": self.threads, **self.options})
        with engine_choice.preferring(self.preferred):
            name = engine_choice.choose(options.engine)
        if self.wrap is not None:
            return self._replay(f"{name}, wrapped", self._procgen, True, samples, lanes)
        if name == "procgen" and not options.use_generated_assets:
            return ProcgenEngine(samples, lanes, options)
        episode = EnvPoolProcgen if name == "envpool" else RebuiltProcgen
        label = name if name == "envpool" else "procgen, rebuilt"
        return ReplayEngine(label, lambda level: episode(level, options), False, samples, lanes)

    def _replay(
        self, name: str, make: MakeEnv, reuse: bool, samples: Sequence[Level], lanes: int
    ) -> Engine:
        wrap = self.wrap or (lambda env: env)

        def make_wrapped(level: Level) -> gym.Env[Any, Any]:
            with engine_choice.preferring(self.preferred):
                return wrap(make(level))

        return ReplayEngine(name, make_wrapped, reuse and not self.isolated, samples, lanes)

    def _procgen(self, level: Level) -> gym.Env[Any, Any]:
        from seedsched.envs.single import ProcgenEnv

        mode = level.distribution_mode
        return ProcgenEnv(
            env_name=level.env_name,
            distribution_mode=mode,
            render_mode=self.render_mode,
            **self.options,
        )

    def _gymnasium(self, level: Level) -> gym.Env[Any, Any]:
        rendering: Any = {"render_mode": self.render_mode} if self.render_mode else {}
        try:
            return gym.make(level.env_name, **(self.options | rendering))
        except (gym.error.DependencyNotInstalled, ImportError) as error:
            raise MissingDependencyError(f"cannot make {level.env_name}: {error}") from None
        except gym.error.Error as error:
            raise ConfigError(
                f"cannot make {level.env_name}: {error} If a package registers it, "
                "write the id as 'package:Name-v0'"
            ) from None
        except TypeError as error:
            reason = str(error).partition(" was raised from")[0]
            raise ConfigError(f"{level.env_name} does not take these options: {reason}") from None
