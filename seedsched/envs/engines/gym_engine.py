"""Plays any seeded Gymnasium environment. It resumes by repeating the actions since reset."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from seedsched.core.hashing import fingerprint
from seedsched.core.levels import Level
from seedsched.core.reports import UNKNOWN
from seedsched.envs.engines.base import Engine, EngineSpec, Step
from seedsched.errors import ConfigError, InexactError, InvalidArgumentError

MakeEnv = Callable[[Level], gym.Env[Any, Any]]


class SeededEngine(Engine):
    """Plays Gymnasium environments: one for each episode, or with `reuse` for each game."""

    def __init__(
        self, spec: EngineSpec, make_env: MakeEnv, reuse: bool, samples: Sequence[Level], lanes: int
    ) -> None:
        self.spec = spec
        self._make_env, self._reuse, self._lanes = make_env, reuse, lanes
        self._kept: dict[tuple[int, object], gym.Env[Any, Any]] = {}
        self._envs: dict[int, gym.Env[Any, Any]] = {}
        self._actions: list[list[Any]] = [[] for _ in range(lanes)]
        spaces = [
            (env.observation_space, env.action_space) for env in (self._env(0, s) for s in samples)
        ]
        for level, other in zip(samples, spaces, strict=True):
            if other != spaces[0]:
                raise ConfigError(
                    f"{samples[0].name or samples[0].env_name} and {level.name or level.env_name} "
                    "have different observation or action spaces, so one run cannot mix them"
                )
        self.observation_space, self.action_space = spaces[0]
        self._batch_actions = batch_space(self.action_space, lanes)
        self._observations: list[Any] = [None] * lanes
        self._returns = np.zeros(lanes)

    def _env(self, lane: int, level: Level) -> gym.Env[Any, Any]:
        reuse = self._reuse and level.name is None  # a task's environment is made for its params
        key = (lane, (level.env_name, level.distribution_mode) if reuse else None)
        old = self._kept.get(key)
        if old is not None and reuse:
            return old
        env = self._make_env(level)
        if not isinstance(env, gym.Env):
            raise ConfigError(f"expected a Gymnasium environment for {level}, got {env!r:.80}")
        if any(env is other for place, other in self._kept.items() if place[0] != lane):
            raise ConfigError("make_env returned one environment for two lanes; make a new one")
        if old is not None and old is not env:
            old.close()
        self._kept[key] = env
        return env

    def start(self, lane: int, level: Level) -> dict[str, Any]:
        env = self._envs[lane] = self._env(lane, level)
        # Around one of our own environments, name the level in full, whatever it was built with.
        options = {"level": level} if getattr(env.unwrapped, "plays_levels", False) else None
        self._observations[lane], info = env.reset(seed=level.start_level, options=options)
        self._actions[lane], self._returns[lane] = [], 0.0
        return info

    def checked(self, actions: Any) -> list[Any]:
        listed = list(iterate(self._batch_actions, actions))
        if len(listed) != self._lanes:
            raise InvalidArgumentError(f"expected {self._lanes} action(s), got {len(listed)}")
        return listed

    def step(
        self, actions: Any, playing: np.ndarray, starts: dict[int, Level], final: bool = True
    ) -> Step:
        flags = np.zeros((2, self._lanes), bool)
        step = Step(np.zeros(self._lanes), flags[0], flags[1], np.full(self._lanes, UNKNOWN), {})
        for lane, action in enumerate(actions):
            if not playing[lane]:
                continue
            taken = action if isinstance(action, int | np.generic) else copy.deepcopy(action)
            self._observations[lane], step.rewards[lane], *ends, info = self._envs[lane].step(
                action
            )
            self._actions[lane].append(taken)
            flags[:, lane] = ends
            success = info.get("is_success", info.get("success"))
            if success is not None:
                step.successes[lane] = bool(success)
            if info:
                step.infos[lane] = info
        self._returns += step.rewards
        step.infos.update({lane: self.start(lane, level) for lane, level in starts.items()})
        return step

    def observe(self) -> Any:
        batch = create_empty_array(self.observation_space, self._lanes)
        return concatenate(self.observation_space, self._observations, batch)

    def observe_lane(self, lane: int) -> Any:
        return copy.deepcopy(self._observations[lane])

    def render(self, lane: int) -> Any:
        return self._envs[lane].render()

    def views(self) -> list[Any]:
        return [self._envs.get(lane) for lane in range(self._lanes)]

    def _outcome(self, lane: int) -> str:
        return fingerprint(self._observations[lane], self._returns[lane])

    def save(self, lane: int) -> dict[str, Any]:
        return {"actions": self._actions[lane][:], "outcome": self._outcome(lane)}

    def check(self, level: Level, state: dict[str, Any]) -> None:
        if not isinstance(state["actions"], list) or not isinstance(state["outcome"], str):
            raise ValueError("it holds no list of actions")

    def load(self, lane: int, level: Level, state: dict[str, Any]) -> None:
        self.start(lane, level)
        for action in state["actions"]:
            self._observations[lane], reward, *_ = self._envs[lane].step(copy.deepcopy(action))
            self._returns[lane] += float(reward)
        self._actions[lane] = state["actions"][:]
        if self._outcome(lane) != state["outcome"]:
            raise InexactError(
                f"repeating {len(state['actions'])} actions on {level} led elsewhere: the "
                "environment depends on more than its seed and actions, or its code, options or "
                "version changed"
            )

    def close(self) -> None:
        for env in self._kept.values():
            env.close()
        self._kept.clear()

    def running_normalizer(self) -> str | None:
        """Return the name of a wrapper whose statistics would go on changing, if there is one."""
        normalizers = (gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward)
        for env in self._kept.values():
            while isinstance(env, gym.Wrapper):
                if isinstance(env, normalizers) and env.update_running_mean:
                    return type(env).__name__
                env = env.env
        return None


def refuse_running_statistics(engine: Engine) -> None:
    if isinstance(engine, SeededEngine) and (name := engine.running_normalizer()):
        raise ConfigError(
            f"{name} keeps statistics across episodes, but each episode has an environment of its "
            "own, so returns, evaluations and resumes would be wrong. Put the wrapper around "
            "seedsched's environment; with RLlib, use normalize_observations or normalize_returns"
        )
