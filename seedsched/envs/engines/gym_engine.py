"""Plays any seeded Gymnasium environment. It resumes by repeating the actions since reset."""

from __future__ import annotations

import contextlib
import copy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from seedsched.core.games import GAMES
from seedsched.core.hashing import fingerprint
from seedsched.core.levels import Level
from seedsched.envs.engines.base import Engine, EngineSpec, Env, Info, Outcome, Step, lanes_where
from seedsched.errors import ConfigError, InexactError, InvalidArgumentError, SeedschedWarning

MakeEnv = Callable[[Level], Env]

NUMERIC_SPACES = (
    gym.spaces.Box,
    gym.spaces.Discrete,
    gym.spaces.MultiDiscrete,
    gym.spaces.MultiBinary,
)
NO_TICKET = -1  # in the infos of an environment that has no worker
_IMMUTABLE_ACTIONS = (int, np.generic)
_STARTS_KEPT = 1000  # levels whose first observation is compared with that of later visits


class PlaysLevels(Env):
    """The base of `LevelEnv`, by which an engine recognises it beneath a user's wrappers."""

    plays_levels = True  # a marker for vectors, which expose attributes but not their environments

    @property
    def engine_spec(self) -> EngineSpec:
        raise NotImplementedError

    @property
    def episode_return(self) -> float:
        raise NotImplementedError

    def pin(self, level: Level) -> None:
        raise NotImplementedError


@dataclass(slots=True)
class _Episode:
    """A lane's episode so far."""

    env: Env
    game: PlaysLevels | None  # Procgen, if it is beneath the user's wrappers
    observation: Any
    info: Info  # of the last step, or of the reset
    has_succeeded: bool | None
    episode_return: float = 0.0
    actions: list[object] = field(default_factory=list)

    def act(self, action: object) -> tuple[float, bool, bool]:
        """Take a step. Return its reward, and whether it terminated and truncated the episode."""
        # The environment or the caller may change a mutable action in place.
        recorded = action if isinstance(action, _IMMUTABLE_ACTIONS) else copy.deepcopy(action)
        self.observation, reward, terminated, truncated, self.info = self.env.step(action)
        self.actions.append(recorded)
        self.episode_return += float(reward)
        if self.info.get("success") is not None:
            self.has_succeeded = bool(self.has_succeeded or self.info["success"])
        return float(reward), terminated, truncated

    def success(self) -> bool | None:
        """Return whether the episode has succeeded, or None if the environment does not tell.

        The info key `success` counts on any step, as in Meta-World. The key `is_success` counts
        only on the last step.
        """
        if not self.actions:
            return None
        at_end = self.info.get("is_success")
        return self.has_succeeded if at_end is None else bool(at_end)

    def checksum(self) -> str:
        return fingerprint(self.observation, np.float64(self.episode_return))


class SeededEngine(Engine):
    """Plays Gymnasium environments.

    Each episode gets a new environment. With `reuse`, a lane keeps an environment for each game.
    """

    def __init__(
        self, spec: EngineSpec, make_env: MakeEnv, reuse: bool, samples: Sequence[Level], lanes: int
    ) -> None:
        self._make_env = make_env
        self._reuse = reuse
        self._lanes = lanes
        self._sample = samples[0]
        self._kept: dict[tuple[int, object], Env] = {}  # all open environments, by lane and game
        self._envs: dict[int, Env] = {}  # each lane's current environment
        first = self._build(0, samples[0])
        self.observation_space = first.observation_space
        self.action_space = first.action_space
        if isinstance(first.unwrapped, PlaysLevels):
            spec = spec._replace(procgen=first.unwrapped.engine_spec.procgen)
        self.spec = spec
        first_spaces = _numeric_parts(self.observation_space), self.action_space
        for level in samples[1:]:
            env = self._build(0, level)
            if (_numeric_parts(env.observation_space), env.action_space) != first_spaces:
                raise ConfigError(
                    f"{samples[0].name or samples[0].env_name} and {level.name or level.env_name} "
                    "have different observation or action spaces, so one run cannot mix them"
                )
        self._batch_actions = batch_space(self.action_space, lanes)
        self._episodes: dict[int, _Episode] = {}  # by lane
        # The fingerprint of each level's first observation. None turns the comparison off: after
        # its one warning, or if a wrapper's statistics change every observation.
        self._starts: dict[tuple[Level, int], str] | None = None if _normalizers(first) else {}

    def _build(self, lane: int, level: Level) -> Env:
        reuse = self._reuse and level.name is None  # a task's environment is made for its params
        game = (level.env_name, level.distribution_mode) if reuse else None
        key = (lane, game)
        if key in self._kept and not reuse:
            self._kept.pop(key).close()  # first, since some simulators allow one in a process
        if key not in self._kept:
            env = self._make_env(level)
            if not isinstance(env, gym.Env):
                raise ConfigError(f"expected a Gymnasium environment for {level}, got {env!r:.80}")
            if any(env is kept for (owner, _), kept in self._kept.items() if owner != lane):
                raise ConfigError(
                    "make_env returned one environment for two lanes; "
                    "build a new environment in each call"
                )
            self._kept[key] = env
        self._envs[lane] = self._kept[key]
        return self._envs[lane]

    def env(self, lane: int) -> Env:
        return self._envs[lane] if lane in self._envs else self._build(lane, self._sample)

    def start(self, lane: int, level: Level) -> Info:
        info = self._reset(lane, level)
        with contextlib.suppress(InvalidArgumentError):  # an observation that has no fingerprint
            self._compare_start(level, self._episodes[lane].observation)
        return info

    def _reset(self, lane: int, level: Level) -> Info:
        env = self._build(lane, level)
        level_env = env.unwrapped if isinstance(env.unwrapped, PlaysLevels) else None
        if level_env is not None:
            level_env.pin(level)
        observation, info = env.reset(seed=level.start_level)
        if info.get("ticket") == NO_TICKET and info.get("start_level") != level.start_level:
            raise ConfigError(
                f"your environment was to play {level}, but the seedsched environment inside it "
                'was not told so. Reset the inner environment with options={"start_level": seed}, '
                "or make your environment a gymnasium.Wrapper"
            )
        game = level_env if level.env_name in GAMES else None
        # Procgen tells of success only at its own end, and an episode may be cut before that.
        has_succeeded = False if self.spec.procgen else None
        self._episodes[lane] = _Episode(env, game, observation, info, has_succeeded)
        return info

    def _compare_start(self, level: Level, observation: object) -> None:
        """Warn, once, if a level's first observation differs from that of an earlier visit."""
        if self._starts is None:
            return
        key = (level, level.start_level)  # tasks are equal whatever their seeds
        if key not in self._starts and len(self._starts) >= _STARTS_KEPT:
            return
        start = fingerprint(observation)
        if self._starts.setdefault(key, start) != start:
            self._starts = None
            warnings.warn(
                f"level {level} has started in two different ways, so the environment depends on "
                "more than the seed of its reset. A level's statistics then mean little, and no "
                "run or evaluation repeats. Seed its other generators with level.start_level",
                SeedschedWarning,
                stacklevel=2,
            )

    def checked(self, actions: object) -> list[object]:
        by_lane = list(iterate(self._batch_actions, actions))
        if len(by_lane) != self._lanes:
            raise InvalidArgumentError(f"expected {self._lanes} action(s), got {len(by_lane)}")
        return by_lane

    def step(
        self,
        actions: list[object],
        playing: np.ndarray,
        starts: dict[int, Level],
        final: bool = True,
    ) -> Step:
        rewards = np.zeros(self._lanes)
        terminated = np.zeros(self._lanes, bool)
        truncated = np.zeros(self._lanes, bool)
        infos = {}
        for lane in lanes_where(playing):
            episode = self._episodes[lane]
            rewards[lane], terminated[lane], truncated[lane] = episode.act(actions[lane])
            if episode.info:
                infos[lane] = episode.info
        for lane, level in starts.items():
            infos[lane] = self.start(lane, level)
        return Step(rewards, terminated, truncated, infos)

    def outcome(self, lane: int, rewards: float) -> Outcome:
        episode = self._episodes[lane]
        # Procgen's scores are compared with published ones, so clipping must not change them.
        episode_return = episode.game.episode_return if episode.game else rewards
        return Outcome(episode_return, episode.success(), episode.info)

    def observe(self) -> Any:
        space = self.observation_space
        observations = [self._episodes[lane].observation for lane in range(self._lanes)]
        if isinstance(space, gym.spaces.Box):  # most are, and NumPy stacks them faster
            batch = np.array(observations)
            if batch.dtype == space.dtype and batch.shape[1:] == space.shape:
                return batch
        return concatenate(space, observations, create_empty_array(space, self._lanes))

    def observe_lane(self, lane: int) -> Any:
        return copy.deepcopy(self._episodes[lane].observation)

    def render(self, lane: int) -> Any:
        return self._envs[lane].render()

    def save(self, lane: int) -> dict[str, Any]:
        episode = self._episodes[lane]
        return {"actions": list(episode.actions), "outcome": episode.checksum()}

    def check(self, level: Level, state: dict[str, Any]) -> None:
        if not isinstance(state["actions"], list) or not isinstance(state["outcome"], str):
            raise ValueError("it holds no list of actions")

    def load(self, lane: int, level: Level, state: dict[str, Any]) -> None:
        self._reset(lane, level)
        episode = self._episodes[lane]
        for action in state["actions"]:
            episode.act(copy.deepcopy(action))
        if episode.checksum() != state["outcome"]:
            raise InexactError(
                f"repeating {len(state['actions'])} actions on {level} led elsewhere: the "
                "environment depends on more than its seed and actions, or its code, options or "
                "version changed"
            )

    def close(self) -> None:
        for env in self._kept.values():
            env.close()
        self._kept.clear()
        self._envs.clear()


def _numeric_parts(space: gym.Space[Any]) -> object:
    """Return a space for comparison, with each part that is not numeric reduced to its type.

    No network is given such parts, as MiniGrid's mission, so they may differ between levels.
    """
    if isinstance(space, gym.spaces.Dict):
        return {key: _numeric_parts(part) for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return [_numeric_parts(part) for part in space]
    return space if isinstance(space, NUMERIC_SPACES) else type(space)


def layers_of(env: Env | None) -> list[Env]:
    """Return an environment's wrappers from the outside in, and then the environment."""
    if isinstance(env, gym.Wrapper):
        return [env, *layers_of(env.env)]
    return [] if env is None else [env]


def _normalizers(env: Env | None) -> list[Env]:
    """Return the wrappers of `env` that keep running statistics."""
    kinds = (gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward)
    # Gymnasium 0.29 cannot freeze the statistics.
    return [
        layer
        for layer in layers_of(env)
        if isinstance(layer, kinds) and getattr(layer, "update_running_mean", True)
    ]


def refuse_running_statistics(engine: Engine) -> None:
    normalizers = _normalizers(engine.env(0))
    if normalizers:
        raise ConfigError(
            f"{type(normalizers[0]).__name__} keeps statistics across episodes, but each episode "
            "has an environment of its own, so returns, evaluations and resumes would be wrong. "
            "Put the wrapper around seedsched's environment; with RLlib, use its MeanStdFilter, or "
            "with_curriculum's normalize_observations or normalize_returns"
        )
