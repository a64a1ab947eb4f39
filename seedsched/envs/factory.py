"""`EnvFactory`: how a run's environments are made, from the user's arguments."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym

from seedsched.config.training import Training
from seedsched.core.environment import LIMIT_OPTION, REUSE_OPTION, EnvironmentSpec
from seedsched.core.games import GAMES
from seedsched.core.hashing import fingerprint
from seedsched.core.levels import Level, LevelSet, one_of_each_game
from seedsched.envs.engines import selection
from seedsched.envs.engines.base import Engine, EngineSpec, Env, Info
from seedsched.envs.engines.gym_engine import MakeEnv, SeededEngine
from seedsched.envs.engines.libenv import ProcgenOptions
from seedsched.errors import ConfigError, InvalidArgumentError, MissingDependencyError
from seedsched.repro import generators
from seedsched.run import arguments
from seedsched.run.view import RunView

Wrap = Callable[[Env], Env]

_GYMNASIUM = EngineSpec("gymnasium", None)
_MAX_COMPARED = 10_000  # training levels; each must be built, which takes about a millisecond


def check_render_mode(render_mode: str | None) -> str | None:
    if render_mode not in (None, "rgb_array"):
        raise ConfigError(f"render_mode should be None or 'rgb_array', got {render_mode!r}")
    return render_mode


@dataclass(frozen=True)
class EnvFactory:
    """How to make a run's environments."""

    options: dict[str, Any] = field(default_factory=dict)  # for Procgen, or for `gymnasium.make`
    make_env: MakeEnv | None = None
    wrap: Wrap | None = None
    render_mode: str | None = None
    isolated: bool = False  # a new environment for every episode, so that episodes are independent
    threads: int | None = None  # the default of Procgen's `num_threads`
    preferred: str | None = None  # the Procgen engine that `auto` takes, if it can run here
    cut_at: int | None = None  # the steps of a `TimeLimit` outside all other wrappers

    def __post_init__(self) -> None:
        for name, function in (("make_env", self.make_env), ("wrap", self.wrap)):
            if function is not None and not callable(function):
                raise InvalidArgumentError(
                    f"{name} should be a function, got {function!r:.60}. A Gymnasium id goes in "
                    "the pool's env_name, and needs no make_env"
                )

    def spec(self, env_name: str) -> EnvironmentSpec:
        return EnvironmentSpec.of_game(
            env_name, self.options, self.make_env, self.wrap, self.cut_at
        )

    def settings(self, env_name: str) -> dict[str, object]:
        """Return the settings that must be the same when a saved state is loaded."""
        spec = self.spec(env_name)
        settings: dict[str, object] = dict(spec.options)
        settings.pop("engine", None)  # the engine has a check of its own
        # Of these, only the presence is compared: a function may be renamed.
        for name in spec.opaque:
            settings[name] = "given"
        if spec.make_env:
            settings["make_env"] = "given"
        if spec.wrap:
            settings["wrap"] = "given"
        return settings

    def describe_to(self, run: RunView) -> None:
        """Tell a run that it is trained in these environments."""
        spec = self.spec(run.catalog.current.pools[0].env_name)
        run.describe_environment(spec)
        run.training.factories[spec.to_json()] = self

    def as_in(self, training: Training) -> EnvFactory:
        """Return this factory, with the settings that it leaves out taken from training."""
        specs = [spec.without_surroundings() for spec in training.specs]
        factories = [
            self._completed(spec, training.factories.get(spec.to_json())) for spec in specs
        ]
        env_name = training.ever.pools[0].env_name
        if len({factory.spec(env_name).to_json() for factory in factories}) > 1:
            raise InvalidArgumentError(
                f"the run's environments were not all built alike ({'; '.join(map(str, specs))}). "
                "Say which to evaluate in, by its options, make_env= or wrap="
            )
        return factories[0] if factories else self

    def _completed(self, spec: EnvironmentSpec, built_here: EnvFactory | None) -> EnvFactory:
        """Complete this factory from `spec`. `built_here` is its factory, if in this process."""
        if self.make_env and not spec.make_env:
            return self  # the function stands for the whole environment
        trained = built_here or EnvFactory(dict(spec.options))
        factory = dataclasses.replace(
            self,
            options=trained.options | self.options,
            make_env=self.make_env or trained.make_env,
            wrap=self.wrap or trained.wrap,
            preferred=trained.preferred,
        )
        missing = [f"the option {name!r}" for name in spec.opaque if name not in factory.options]
        if spec.make_env and not factory.make_env:
            missing.append("make_env=")
        if spec.wrap and not factory.wrap:
            missing.append("wrap=")
        if missing:
            raise InvalidArgumentError(
                f"the run's environments were built in another process, with {spec}. A run stores "
                f"no code, so pass {' and '.join(missing)} as in training"
            )
        return factory

    def look_alikes(self, levels: Sequence[Level], training: LevelSet) -> int | None:
        """Return how many of `levels` start exactly as a training level does.

        None means that there are too many training levels to tell.
        """
        if len(training) > _MAX_COMPARED:
            return None
        samples = one_of_each_game([*training.samples(), *levels])
        factory = dataclasses.replace(self, isolated=True)
        with generators.preserved(), contextlib.closing(factory.engine(samples, 1)) as engine:

            def first_frame(level: Level) -> str:
                engine.start(0, level)
                return fingerprint(level.env_name, engine.observe_lane(0))

            trained_on = {first_frame(level) for level in training}
            return sum(first_frame(level) in trained_on for level in set(levels))

    def engine(self, samples: Sequence[Level], lanes: int) -> Engine:
        """Build an engine. `samples` holds one level of each game and mode that it will play."""
        names = {level.env_name for level in samples}
        options = dict(self.options)
        if self.make_env is None and not names & GAMES.keys():
            reuse = options.get(REUSE_OPTION, False)
            # Without `reuse`, `RecreateOnReset` replaces the environment beneath the wrappers.
            return self._seeded(
                _GYMNASIUM,
                self._gymnasium,
                samples,
                lanes,
                keeps_wrappers=True,
                keeps_environments=reuse,
            )
        if LIMIT_OPTION in options:  # only `gymnasium.make` takes it by itself
            limit = options.pop(LIMIT_OPTION)
            limited = dataclasses.replace(self, options=options, cut_at=self.cut_at or limit)
            return limited.engine(samples, lanes)
        if self.make_env is not None:
            reuse = options.pop(REUSE_OPTION, False)
            if options:
                raise ConfigError(f"make_env builds the environment, so {[*options]} is unused")
            return self._seeded(
                _GYMNASIUM,
                self.make_env,
                samples,
                lanes,
                keeps_wrappers=reuse,
                keeps_environments=reuse,
            )
        if not names <= GAMES.keys():
            raise ConfigError("one run cannot mix Procgen games with other environments")
        return self._procgen(options, samples, lanes)

    def _procgen(self, options: dict[str, Any], samples: Sequence[Level], lanes: int) -> Engine:
        parsed = ProcgenOptions(**{"num_threads": self.threads, **options})
        name = selection.choose(parsed.engine, self.preferred)
        if self.wrap is None and self.cut_at is None:
            return selection.build(name, samples, lanes, parsed)

        # Wrappers need a Gymnasium environment for each lane.
        options = options | {"engine": name}

        def make_game(level: Level) -> Env:
            from seedsched.envs.single import LevelEnv  # which itself imports this module

            return LevelEnv(levels=[level], render_mode=self.render_mode, **options)

        spec = EngineSpec(f"{name}, wrapped", name)
        return self._seeded(
            spec, make_game, samples, lanes, keeps_wrappers=True, keeps_environments=True
        )

    def _seeded(
        self,
        spec: EngineSpec,
        make: MakeEnv,
        samples: Sequence[Level],
        lanes: int,
        *,
        keeps_wrappers: bool,
        keeps_environments: bool,
    ) -> Engine:
        """Build a `SeededEngine`. The flags say what a lane keeps from episode to episode."""
        cut_at = None if self.cut_at is None else arguments.whole(LIMIT_OPTION, self.cut_at, 1)

        def make_wrapped(level: Level) -> Env:
            with selection.preferring(self.preferred):
                env = self.wrap(make(level)) if self.wrap else make(level)
            return gym.wrappers.TimeLimit(env, cut_at) if cut_at else env

        reuse = keeps_wrappers and not self.isolated
        engine = SeededEngine(spec, make_wrapped, reuse, samples, lanes)
        is_one_game_without_tasks = len(samples) == 1 and not samples[0].name
        engine.keeps_environments = keeps_environments and is_one_game_without_tasks
        return engine

    def _gymnasium(self, level: Level) -> Env:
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
        if reuse:
            return env
        options["disable_env_checker"] = True  # the first environment was checked
        return RecreateOnReset(env, lambda: gym.make(level.env_name, **options))


class RecreateOnReset(gym.Wrapper[Any, Any, Any, Any]):
    """Makes a new environment for each episode: some, such as BabyAI's, keep state over a `reset`.

    `can_reuse` is asked at each reset, since its answer may be known only after the first build.
    """

    def __init__(
        self, env: Env, make: Callable[[], Env], can_reuse: Callable[[], bool] = lambda: False
    ) -> None:
        super().__init__(env)
        self._make = make
        self._can_reuse = can_reuse
        self._used = False

    def lend(self) -> Env:
        """Return the inner environment for the caller to play on, and count it as used."""
        self._used = True
        return self.env

    def reset(self, **arguments: Any) -> tuple[Any, Info]:
        if self._used and not self._can_reuse():
            self.env.close()
            self.env = self._make()
        self._used = True
        return self.env.reset(**arguments)
