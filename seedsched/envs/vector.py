"""A Gymnasium vector environment with one sub-environment for each lane of a worker."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike

from seedsched.core.levels import Level
from seedsched.core.limits import MAX_LANES
from seedsched.core.reports import UNKNOWN
from seedsched.envs.choice import Choice, check_render_mode
from seedsched.envs.engines.seeded import MakeEnv
from seedsched.envs.lanes import STATE_VERSION, Lanes, ResetNeededError
from seedsched.envs.recipe import Recipe, Wrap
from seedsched.envs.steps import StepMemory
from seedsched.errors import ConfigError, InvalidArgumentError
from seedsched.run import arguments
from seedsched.run.handle import run_of
from seedsched.run.worker import Worker

_MODES = {"next_step": AutoresetMode.NEXT_STEP, "same_step": AutoresetMode.SAME_STEP}


class LevelVectorEnv(VectorEnv[Any, Any, Any]):
    """A vector environment that plays the levels of all a worker's lanes, and reports them.

        envs = LevelVectorEnv(run.worker(0, lanes=8))
        observations, info = envs.reset()
        with envs.worker.rollout():  # batches the calls, which matters with a daemon
            envs.step(envs.action_space.sample())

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
        num_envs: The number of lanes without a worker. `n` above may then be a list.
        autoreset_mode: With "next_step", a lane starts its next level on the step after its
            episode ends, and ignores that step's action. With "same_step" it starts at once.
        **options: For Procgen, such as `use_backgrounds=False`; or else for `gymnasium.make`.
    """

    def __init__(
        self,
        worker: Worker | None = None,
        make_env: MakeEnv | None = None,
        *,
        wrap: Wrap | None = None,
        num_envs: int | None = None,
        env_name: str | None = None,
        distribution_mode: str | None = None,
        start_level: int | None = None,
        levels: Iterable[Level | int] | None = None,
        render_mode: str | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        **options: Any,
    ) -> None:
        choice = Choice(worker, env_name, distribution_mode, start_level, levels)
        if worker is not None and num_envs not in (None, worker.lanes):
            raise ConfigError(f"num_envs is {num_envs}, but the worker has {worker.lanes} lanes")
        count = worker.lanes if worker else arguments.whole("num_envs", num_envs or 1, 1, MAX_LANES)
        recipe = Recipe(options, make_env, wrap, render_mode=check_render_mode(render_mode))
        self.render_mode = render_mode
        self._assemble(recipe.lanes(choice, worker, range(count)), autoreset_mode)

    def _assemble(self, lanes: Lanes, autoreset_mode: AutoresetMode | str) -> None:
        known: dict[Any, AutoresetMode] = {**_MODES, **{mode: mode for mode in _MODES.values()}}
        known |= {mode.value: mode for mode in _MODES.values()}
        if autoreset_mode not in known:
            raise ConfigError(
                f"autoreset_mode should be one of {[*_MODES]}, got {autoreset_mode!r}"
            )
        self._lanes, self.num_envs = lanes, len(lanes.numbers)
        self._same_step = known[autoreset_mode] is AutoresetMode.SAME_STEP
        self._steps = StepMemory(self.num_envs, self._same_step) if lanes.worker else None
        self.metadata = {
            "render_modes": ["rgb_array"],
            "render_fps": 15,
            "autoreset_mode": known[autoreset_mode],
        }
        self.single_observation_space = lanes.engine.observation_space
        self.single_action_space = lanes.engine.action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    @property
    def engine(self) -> str:
        """What plays the levels, such as "procgen", "envpool" or "gymnasium"."""
        return self._lanes.engine.name

    @property
    def worker(self) -> Worker | None:
        """The worker whose lanes these are; None without a curriculum."""
        return self._lanes.worker

    @property
    def plays_in_turn(self) -> bool:
        """Whether it was given a list of `levels`."""
        return self._lanes.choice.has_list

    @property
    def envs(self) -> list[Any]:
        """As on Gymnasium's SyncVectorEnv. For Procgen, each entry has `render()` alone."""
        return self._lanes.engine.views()

    def _batched(self) -> contextlib.AbstractContextManager[Any]:
        return self.worker.rollout() if self.worker else contextlib.nullcontext()

    def _last_level(self, slot: int) -> Level | None:
        last = self._lanes.assignments[slot]
        return last.level if last else None

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Start a level on every lane, and abandon the episodes that are still running."""
        if isinstance(seed, int | np.integer):
            seed = int(seed)
            super().reset(seed=seed)
            seed = range(seed, seed + self.num_envs)
        options = dict(options or {})
        mask = options.pop("reset_mask", None)
        columns = {key: self._each(key, value) for key, value in options.items()}
        seeds, wanted = (
            self._each("seed", seed),
            self._each("reset_mask", True if mask is None else mask),
        )
        levels = {
            slot: self._lanes.choice.at_reset(
                self._last_level(slot),
                seeds[slot],
                {k: v[slot] for k, v in columns.items()},
                slot,
                self.num_envs,
            )
            for slot in range(self.num_envs)
            if wanted[slot] or self._lanes.assignments[slot] is None
        }
        if self._steps and len(levels) == self.num_envs:
            self._steps.clear()
        with self._batched():
            own = {slot: self._lanes.start(slot, level) for slot, level in levels.items()}
        return self._observe(), self._infos(own)

    def _each(self, name: str, value: Any) -> list[Any]:
        if not isinstance(value, list | tuple | range | np.ndarray):
            return [value] * self.num_envs
        if len(value) != self.num_envs:
            raise InvalidArgumentError(f"{name} has {len(value)} entries for {self.num_envs} lanes")
        return list(value)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Take one step on every lane, and report the episodes that it ends to the worker."""
        lanes = self._lanes
        if lanes.assignments[-1] is None:
            raise ResetNeededError("no episode is running; call reset() first")
        with self._batched():
            step, ended = lanes.step(actions)
            if self._steps:
                self._steps.add(lanes, step)
            own = step.infos
            for slot in ended:
                if step.successes[slot] != UNKNOWN:
                    own[slot] = own.get(slot, {}) | {"success": bool(step.successes[slot])}
                if self._same_step:
                    final = own.get(slot, {}) | lanes.info(slot)
                    own[slot] = {"final_obs": lanes.engine.observe_lane(slot), "final_info": final}
                    own[slot] |= lanes.start(slot)
        return self._observe(), step.rewards, step.terminated, step.truncated, self._infos(own)

    def report_values(
        self,
        values: ArrayLike | None = None,
        last_values: ArrayLike | None = None,
        *,
        gamma: float | None = None,
        gae_lambda: float | None = None,
        rewards: ArrayLike | None = None,
        logits: ArrayLike | None = None,
    ) -> None:
        """Score the steps since the last call or `reset()`, for a strategy such as `plr`.

        Call it after each rollout, before `run.advance()`. Under Gymnasium's vector wrappers, call
        it on `envs.unwrapped`. Arrays are NumPy or torch.

        Args:
            values: The critic's value of each observation that was acted on: (steps, lanes).
            last_values: Those of the observations after the last step. Or leave this out, and
                give `values` one more row.
            gamma: Your trainer's discount.
            gae_lambda: The λ of its advantage estimate. Both are required, unless the strategy's
                score does not use them.
            rewards: What the critic is trained on, if you normalise or clip the rewards.
            logits: The policy's, shaped (steps, lanes, actions). Only the policy scores need them.

        Raises:
            InvalidArgumentError: An array has the wrong shape, and nothing was reported. Or an
                episode has a number that is not finite, and only the others were scored.
        """
        if self._steps is None or self.worker is None:
            raise InvalidArgumentError("this environment has no curriculum to report values to")
        self._steps.report(
            run_of(self.worker),
            values,
            last_values,
            gamma=gamma,
            gae_lambda=gae_lambda,
            rewards=rewards,
            logits=logits,
        )

    def _observe(self) -> Any:
        return self._lanes.engine.observe()

    def _infos(self, own: dict[int, dict[str, Any]]) -> dict[str, Any]:
        infos: dict[str, Any] = {}
        for slot, info in own.items():
            self._add_info(infos, info, slot)
        everywhere = np.ones(self.num_envs, bool)
        for key, column in self._lanes.facts.items():
            infos[key], infos["_" + key] = column.copy(), everywhere
        return infos

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        return tuple(self._lanes.engine.render(slot) for slot in range(self.num_envs))

    def state_dict(self) -> dict[str, Any]:
        """Return all that `load_state_dict` needs to continue every episode, even half way."""
        steps = {"steps": self._steps.state_dict()} if self._steps else {}
        return self._lanes.state_dict() | steps

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a `state_dict()`. Load the run's own state first."""
        arguments.saved_state(state, "environment", STATE_VERSION)
        steps = self._steps and self._steps.loaded(state.get("steps"))
        self._lanes.load_state_dict(state)
        self._steps = steps

    def close_extras(self, **kwargs: Any) -> None:
        if hasattr(self, "_lanes"):
            self._lanes.close()


class ProcgenVectorEnv(LevelVectorEnv):
    """Procgen as a Gymnasium vector environment, with one sub-environment for each lane.

        envs = ProcgenVectorEnv(run.worker(0, lanes=64), use_backgrounds=False)

    Args:
        worker: From `run.worker(...)`; None to play without a curriculum.
        **options: Procgen's own, such as `use_backgrounds`, and the keywords of `LevelVectorEnv`.
    """

    def __init__(self, worker: Worker | None = None, **options: Any) -> None:
        super().__init__(worker, **options)
