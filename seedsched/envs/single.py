"""A Gymnasium environment on one lane."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

from gymnasium.envs.registration import EnvSpec

from seedsched.config.train import Inexact
from seedsched.core.levels import Level
from seedsched.envs import lane_claims, saving
from seedsched.envs.choice import Choice, check_render_mode
from seedsched.envs.engines.seeded import MakeEnv
from seedsched.envs.one_lane import OneLaneEnv
from seedsched.envs.recipe import Recipe, Wrap
from seedsched.run import arguments
from seedsched.run.worker import Worker


class LevelEnv(OneLaneEnv):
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
        choice = Choice(worker, env_name, distribution_mode, start_level, levels)
        if lane is not None:
            lane = arguments.whole("lane", lane, 0, worker.lanes - 1 if worker else 0)
        recipe = Recipe(options, make_env, wrap, render_mode=check_render_mode(render_mode))
        lanes = recipe.lanes(choice, worker, [lane or 0])
        super().__init__(lanes, render_mode)
        self._lane = lane
        self._claim: lane_claims.LaneClaim | None = None

        def remake(render_mode: str | None = render_mode, **_: object) -> LevelEnv:
            own = {"lane": lanes.numbers[0], "wrap": wrap, "render_mode": render_mode, **options}
            return LevelEnv(lanes.worker, make_env, **own)

        if worker is not None:
            # Tells Gymnasium's checker that equal reset seeds need not give equal episodes.
            self.spec = EnvSpec("seedsched/Curriculum-v0", remake, nondeterministic=True)

    def _take_lane(self) -> None:
        if self.worker is not None:
            self._claim = lane_claims.claim(self.worker, self._lane)
            self._lane = self._lanes.numbers[0] = self._claim.lane

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Start the next level, and abandon an episode that is still running.

        Without a worker, `options={"start_level": n}` or `seed=n` chooses the level.
        """
        self._take_lane()
        return super().reset(seed=seed, options=options)

    def load_state_dict(self, state: dict[str, Any], *, inexact: Inexact | None = None) -> Any:
        """Continue from a `state_dict()`, on its lane, and return the observation to act on.

        Load the run's own state first. `inexact` is as for `LevelVectorEnv.load_state_dict`.
        """
        lane = self._lanes.numbers[0]
        if self.worker is not None and self._lane is None:
            with contextlib.suppress(LookupError, TypeError):  # loading says what is damaged
                lane = state["worker"]["ordinals"][0][0]
        with saving.Load(self._lanes, state, inexact, numbers=[lane]) as load:
            if state["slots"][0] is not None:
                self._lane = lane
            observation = self._commit(load)
        if observation is not None:
            self._take_lane()
        return observation

    def close(self) -> None:
        """Free the environment and its lane."""
        self._claim = None
        super().close()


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
