"""Gymnasium environments on one lane of a worker."""

from __future__ import annotations

import contextlib
import gc
import os
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from filelock import BaseFileLock
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector.utils import concatenate, create_empty_array

from seedsched.config.config import Inexact
from seedsched.core.hashing import fingerprint
from seedsched.core.levels import Level
from seedsched.core.reports import UNKNOWN
from seedsched.envs import callers, saving
from seedsched.envs.engines.gym_engine import MakeEnv
from seedsched.envs.factory import EnvFactory, Wrap
from seedsched.envs.lanes import ResetNeededError
from seedsched.envs.level_source import LevelSource, check_render_mode
from seedsched.errors import InvalidArgumentError, SnapshotError
from seedsched.files import try_lock
from seedsched.processes import defer_interrupts
from seedsched.run import arguments
from seedsched.run.worker import Worker

State = dict[str, Any]
_claims: weakref.WeakValueDictionary[tuple[int, str, int], LaneClaim]
_claims = weakref.WeakValueDictionary()


class LevelEnv(gym.Env[Any, Any]):
    """An environment that asks its worker for a level at each reset, and reports each outcome.

        env = LevelEnv(run.worker(0), make_env=lambda level: gym.make("CartPole-v1"))

    Args:
        worker: From `run.worker(...)`. Without one there is no curriculum: it plays held-out
            seeds, or with `reset(options={"start_level": n})` the level that you choose.
        make_env: A function from a `Level` to your own Gymnasium environment. It is called for
            each episode, and the result is reset with `seed=level.start_level`.
        wrap: A function that puts your wrappers around each environment. `state_dict()` then
            covers their state too.
        env_name: The game or Gymnasium id to play without a worker.
        distribution_mode: That game's mode.
        start_level: The one level of it to play.
        levels: Or `Level`s or seeds to play in turn, such as `run.config.held_out(100)`. A reset
            with a seed starts the list over.
        render_mode: None, or "rgb_array".
        lane: Which of the worker's lanes to play. By default, the first that is free at its first
            reset. Environments in different processes must each be given their own.
        **options: For Procgen, such as `use_backgrounds=False`; or else for `gymnasium.make`.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012
    plays_levels = True

    def __init__(
        self,
        worker: Worker | None = None,
        make_env: MakeEnv | None = None,
        *,
        lane: int | None = None,
        wrap: Wrap | None = None,
        env_name: str | None = None,
        distribution_mode: str | None = None,
        start_level: int | None = None,
        levels: Iterable[Level | int] | None = None,
        render_mode: str | None = None,
        **options: Any,
    ) -> None:
        level_source = LevelSource(worker, env_name, distribution_mode, start_level, levels)
        if lane is not None:
            lane = arguments.whole("lane", lane, 0, worker.lanes - 1 if worker else 0)
        factory = EnvFactory(options, make_env, wrap, render_mode=check_render_mode(render_mode))
        lanes = factory.lanes(level_source, worker, [lane or 0])
        self._lanes, self.render_mode = lanes, render_mode
        self.observation_space = lanes.engine.observation_space
        self.action_space = lanes.engine.action_space
        self._lane = lane
        self._claim: LaneClaim | None = None
        self._resets_on_step = self._under_torchrl = False

        def remake(render_mode: str | None = render_mode, **_: object) -> LevelEnv:
            own = {"lane": lanes.numbers[0], "wrap": wrap, "render_mode": render_mode, **options}
            return LevelEnv(lanes.worker, make_env, **own)

        if worker is not None:
            # Tells Gymnasium's checker that equal reset seeds need not give equal episodes.
            self.spec = EnvSpec("seedsched/Curriculum-v0", remake, nondeterministic=True)

    @property
    def worker(self) -> Worker | None:
        """The worker whose lane this is; None without a curriculum."""
        return self._lanes.worker

    @property
    def engine(self) -> str:
        """What plays the levels, such as "procgen", "envpool" or "gymnasium"."""
        return str(self._lanes.engine.spec)

    def _take_lane(self) -> None:
        if self.worker is not None:
            self._claim = _claim_lane(self.worker, self._lane)
            self._lane = self._lanes.numbers[0] = self._claim.lane

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Start the next level, and abandon an episode that is still running.

        Without a worker, `options={"start_level": n}` or `seed=n` chooses the level.

        Within another library's vector, `options={"resume": states}` loads the one of those
        `state_dict()`s that is of this lane. The options may also hold `inexact`.
        """
        self._under_torchrl = callers.under_torchrl()
        if options and "resume" in options:
            return self._resume(**options)
        self._resets_on_step = False
        self._take_lane()
        super().reset(seed=seed)
        last = self._lanes.assignments[0]
        level = self._lanes.level_source.at_reset(last.level if last else None, seed, options)
        self._lanes.end_truncated([0])
        own = self._lanes.reset({0: level})[0]
        return self._lanes.engine.observe_lane(0), own | self._info()

    def _resume(
        self, resume: Sequence[State], inexact: Inexact | None = None, worker: Worker | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Load a state through `reset`, the one call that vectors and wrappers take a start from.

        `worker` replaces a copy that the run's load has fenced.
        """
        if len(resume) > 1:
            own = (self.worker and self.worker.number, self._lane)
            resume = [state for state in resume if _place_of(state) == own]
        if len(resume) != 1:
            raise SnapshotError(
                "not one of these states is of this environment. Give each a worker and its `lane`"
            )
        self._lanes.worker = worker or self.worker
        observation = self.load_state_dict(resume[0], inexact=inexact)
        if observation is None:
            return self.reset()
        # The vector was about to reset an episode that has ended, and no longer knows that.
        self._resets_on_step = not self._lanes.playing[0]
        return observation, self._info()

    def _info(self) -> dict[str, Any]:
        facts = self._lanes.info(0)
        if self._under_torchrl:  # which reads only NumPy's numbers
            return {key: np.array(x) if isinstance(x, int) else x for key, x in facts.items()}
        return facts

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Take one step. If it ends the episode, the outcome is reported to the worker."""
        if self._resets_on_step:
            observation, info = self.reset()
            return observation, 0.0, False, False, info
        if not self._lanes.playing[0]:
            raise ResetNeededError("no episode is running; call reset() first")
        batch: Any = [action]
        if isinstance(self.action_space, gym.spaces.Dict | gym.spaces.Tuple):
            batch = concatenate(self.action_space, batch, create_empty_array(self.action_space, 1))
        step, ended = self._lanes.step(batch)
        info = step.infos.get(0, {}) | self._info()
        if ended and step.successes[0] != UNKNOWN:
            info["success"] = bool(step.successes[0])
        observation = self._lanes.engine.observe_lane(0)
        return (
            observation,
            float(step.rewards[0]),
            bool(step.terminated[0]),
            bool(step.truncated[0]),
            info,
        )

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        if self._lanes.assignments[0] is None:
            raise ResetNeededError("there is nothing to render; call reset() first")
        return self._lanes.engine.render(0)

    def state_dict(self) -> dict[str, Any]:
        """Return all that `load_state_dict` needs to continue this episode, even half way."""
        return saving.state_of(self._lanes)

    def load_state_dict(self, state: dict[str, Any], *, inexact: Inexact | None = None) -> Any:
        """Continue from a `state_dict()`, on its lane, and return the observation to act on.

        Load the run's own state first. `inexact` is as for `LevelVectorEnv.load_state_dict`.
        """
        lane, self._resets_on_step = self._lanes.numbers[0], False
        if self.worker is not None and self._lane is None and (place := _place_of(state)):
            lane = place[1]
        with saving.Load(self._lanes, state, inexact, numbers=[lane]) as load:
            if state["slots"][0] is not None:
                self._lane = lane
            with defer_interrupts():
                load.commit()
                if not load.exact:
                    return self.reset()[0]
        if self._lanes.assignments[0] is None:
            return None
        self._take_lane()
        return self._lanes.engine.observe_lane(0)

    def close(self) -> None:
        """Free the environment and its lane."""
        self._claim = None
        self._lanes.close()


def _place_of(state: State) -> tuple[int, int] | None:
    """Return a state's worker and lane. If it has none, loading it says what is wrong."""
    with contextlib.suppress(LookupError, TypeError):
        return state["worker"]["number"], state["worker"]["ordinals"][0][0]
    return None


class ProcgenEnv(LevelEnv):
    """Procgen as a Gymnasium environment, on one lane of a worker.

        env = ProcgenEnv(run.worker(0), use_backgrounds=False)  # levels from the curriculum
        env = ProcgenEnv(env_name="coinrun", start_level=17)  # or one that you choose

    Args:
        worker: From `run.worker(...)`; None to play without a curriculum.
        lane: Which of the worker's lanes to play. By default, the first that is free at its first
            reset. Environments in different processes must each be given their own.
        **options: Procgen's own, such as `use_backgrounds`, and the keywords of `LevelEnv`.
    """

    def __init__(
        self, worker: Worker | None = None, lane: int | None = None, **options: Any
    ) -> None:
        super().__init__(worker, lane=lane, **options)


class LaneClaim:
    """Keeps other environments off a lane, where they would share levels and tickets."""

    def __init__(self, worker: Worker, lane: int) -> None:
        self.lane = lane
        if worker.view.in_process:
            return
        # The kernel releases a file lock when its process dies, so a replacement finds it free.
        name = f"seedsched-lane-{fingerprint(worker.session_id, lane)}"
        path = Path(tempfile.gettempdir(), name)
        if (lock := try_lock(path)) is None:
            # Taking the next free lane would make the run depend on which process started first.
            raise InvalidArgumentError(
                f"an environment in another process plays lane {lane} of worker {worker.number}, "
                "and the two would get the same levels and tickets. Give each its own lane, as in "
                "[functools.partial(LevelEnv, worker, lane=n) for n in range(worker.lanes)]"
            )
        weakref.finalize(self, _release, lock, os.getpid())

    def __reduce__(self) -> tuple[object, ...]:
        return type(None), ()  # a copy of the environment makes its own claim


def _release(lock: BaseFileLock, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must not end its parent's claim
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()


def _claim_key(worker: Worker, lane: int) -> tuple[int, str, int]:
    return os.getpid(), worker.session_id, lane


def _claim_lane(worker: Worker, lane: int | None) -> LaneClaim:
    """Claim `lane`, or else the first that no environment of this process plays."""
    if lane is None:
        lane = _free_lane(worker)
    if (found := _claims.get(_claim_key(worker, lane))) is None:
        found = _claims[_claim_key(worker, lane)] = LaneClaim(worker, lane)
    return found


def _free_lane(worker: Worker) -> int:
    if _claim_key(worker, 0) in _claims:
        gc.collect()  # or the lane would depend on when a dropped environment is collected
    for lane in range(worker.lanes):
        if _claim_key(worker, lane) not in _claims:
            return lane
    raise InvalidArgumentError(
        f"other environments play all {worker.lanes} lane(s) of worker {worker.number}. Close one, "
        f"or open the worker with a lane for each: run.worker({worker.number}, lanes=...)"
    )
