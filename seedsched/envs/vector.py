"""A Gymnasium vector environment with one sub-environment for each lane of a worker."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike

from seedsched.config.config import Inexact
from seedsched.core.levels import Level
from seedsched.core.limits import MAX_LANES
from seedsched.core.reports import UNKNOWN
from seedsched.envs import callers, saving
from seedsched.envs.engines.base import Step
from seedsched.envs.engines.gym_engine import MakeEnv
from seedsched.envs.factory import EnvFactory, Wrap
from seedsched.envs.lanes import Lanes, ResetNeededError
from seedsched.envs.level_source import LevelSource, check_render_mode
from seedsched.envs.step_memory import StepMemory
from seedsched.errors import ConfigError, InvalidArgumentError
from seedsched.processes import defer_interrupts
from seedsched.run import arguments
from seedsched.run.worker import Worker

_MODES = {mode.name.lower(): mode for mode in AutoresetMode}


class LaneVectorEnv(VectorEnv[Any, Any, Any]):
    """Gymnasium's vector interface over `Lanes`. Trainers' adapters build on this class."""

    infos_by_lane = False  # give a list with a dict for each lane, not a dict of arrays
    takes_values = True  # false where an adapter scores the rollouts by itself

    def __init__(self, lanes: Lanes, autoreset_mode: AutoresetMode | str) -> None:
        known: dict[Any, AutoresetMode] = {**_MODES, **{mode: mode for mode in _MODES.values()}}
        known |= {mode.value: mode for mode in _MODES.values()}
        if autoreset_mode not in known:
            raise ConfigError(
                f"autoreset_mode should be one of {[*_MODES]}, got {autoreset_mode!r}"
            )
        self.lanes, self.num_envs = lanes, len(lanes.numbers)
        self._everywhere = np.ones(self.num_envs, bool)
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 15}
        self._steps: StepMemory | None = None
        self._use_mode(known[autoreset_mode])
        self.single_observation_space = lanes.engine.observation_space
        self.single_action_space = lanes.engine.action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def _use_mode(self, mode: AutoresetMode) -> None:
        self._mode = self.metadata["autoreset_mode"] = mode
        self.lanes.settings["autoreset_mode"] = mode.name.lower()
        if self.worker is not None and self.takes_values:
            no_gaps = mode is not AutoresetMode.NEXT_STEP
            self._steps = StepMemory(self.worker.view, self.num_envs, no_gaps)

    @property
    def autoreset_mode(self) -> AutoresetMode:
        """When a lane starts its next level. TorchRL's `GymWrapper` turns this to "disabled"."""
        # It resets lanes itself, refuses "next_step", and with "same_step" fails on text in infos.
        if self._mode is not AutoresetMode.DISABLED and callers.under_torchrl():
            self._use_mode(AutoresetMode.DISABLED)
        return self._mode

    @property
    def engine(self) -> str:
        """What plays the levels, such as "procgen", "envpool" or "gymnasium"."""
        return str(self.lanes.engine.spec)

    @property
    def worker(self) -> Worker | None:
        """The worker whose lanes these are; None without a curriculum."""
        return self.lanes.worker

    @property
    def plays_in_turn(self) -> bool:
        """Whether it was given a list of `levels`."""
        return self.lanes.level_source.has_list

    @property
    def envs(self) -> list[Any]:
        """Each lane's environment, as on SyncVectorEnv. For Procgen, it has `render()` alone."""
        return self.lanes.engine.views()

    def _batched(self) -> contextlib.AbstractContextManager[Any]:
        return self.worker.rollout() if self.worker else contextlib.nullcontext()

    def _last_level(self, slot: int) -> Level | None:
        last = self.lanes.assignments[slot]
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
            slot: self.lanes.level_source.at_reset(
                self._last_level(slot),
                seeds[slot],
                {k: v[slot] for k, v in columns.items()},
                slot,
                self.num_envs,
            )
            for slot in range(self.num_envs)
            if wanted[slot] or self.lanes.assignments[slot] is None
        }
        with defer_interrupts(), self._batched():
            self.lanes.end_truncated(levels)
            # Without autoreset, lanes that all end on one step are still within their rollout.
            all_ended = self._waits_for_reset() and not self.lanes.playing.any()
            after_ends = all_ended and mask is not None
            own = self.lanes.reset(levels)
            if self._steps and len(levels) == self.num_envs and not after_ends:
                self._steps.clear()
        return self._observe(), self._infos(own)

    def _waits_for_reset(self) -> bool:
        return self._mode is AutoresetMode.DISABLED and not self.lanes.playing.all()

    def _each(self, name: str, value: Any) -> list[Any]:
        if not isinstance(value, list | tuple | range | np.ndarray):
            return [value] * self.num_envs
        if len(value) != self.num_envs:
            raise InvalidArgumentError(f"{name} has {len(value)} entries for {self.num_envs} lanes")
        return list(value)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Take one step on every lane, and report the episodes that it ends to the worker.

        Ctrl-C takes effect once the step is whole, so that its state can be saved.
        """
        step = self._act(actions)
        infos = self._infos(step.infos)
        return self._observe(), step.rewards, step.terminated, step.truncated, infos

    def _act(self, actions: Any) -> Step:
        if self.lanes.assignments[-1] is None:
            raise ResetNeededError("no episode is running; call reset() first")
        if self._waits_for_reset():
            raise ResetNeededError('an episode has ended; call reset(options={"reset_mask": ...})')
        with defer_interrupts(), self._batched():
            return self.lanes.step(actions, self._finish_step)[0]

    def _finish_step(self, step: Step, ended: list[int]) -> None:
        lanes, own = self.lanes, step.infos
        if self._steps:
            self._steps.add(lanes, step)
        for slot in ended:
            if (success := step.successes.item(slot)) != UNKNOWN:
                own[slot] = own.get(slot, {}) | {"success": bool(success)}
        if ended and self._mode is AutoresetMode.SAME_STEP:
            finals = {slot: self._final(slot, own.get(slot, {})) for slot in ended}
            for slot, first in lanes.start(dict.fromkeys(ended)).items():
                own[slot] = finals[slot] | first

    def _final(self, slot: int, own: dict[str, Any]) -> dict[str, Any]:
        """Return what an info keeps of an episode that is about to be replaced."""
        final_info = own | self.lanes.info(slot)
        return {"final_obs": self.lanes.engine.observe_lane(slot), "final_info": final_info}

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
        if self._steps is None:
            raise InvalidArgumentError("this environment has no curriculum to report values to")
        with defer_interrupts():
            self._steps.report(
                values,
                last_values,
                gamma=gamma,
                gae_lambda=gae_lambda,
                rewards=rewards,
                logits=logits,
            )

    def _observe(self) -> Any:
        return self.lanes.engine.observe()

    def _infos(self, own: dict[int, dict[str, Any]]) -> Any:
        if self.infos_by_lane:
            return [own.get(slot, {}) | self.lanes.info(slot) for slot in range(self.num_envs)]
        infos: dict[str, Any] = {}
        for slot, info in own.items():
            self._add_info(infos, info, slot)
        everywhere = self._everywhere.copy()
        for key, column in self.lanes.facts.items():
            infos[key], infos["_" + key] = column.copy(), everywhere
        return infos

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        return tuple(self.lanes.engine.render(slot) for slot in range(self.num_envs))

    def state_dict(self) -> dict[str, Any]:
        """Return all that `load_state_dict` needs to continue every episode, even half way.

        Raises:
            InexactError: A step was cut short, by an error or a signal other than one Ctrl-C.
        """
        state = saving.state_of(self.lanes)
        return state | {"steps": self._steps.state_dict() if self._steps else None}

    def load_state_dict(self, state: dict[str, Any], *, inexact: Inexact | None = None) -> Any:
        """Continue from a `state_dict()`, and return the observations to act on.

        Load the run's own state first. If this raises, the environment is as it was.

        Args:
            state: What `state_dict()` returned.
            inexact: With "allow", go on with a warning under other settings, and start the
                episodes anew if the environment does not replay them from their seeds and actions.

        Raises:
            SnapshotError: The state is damaged, or of other lanes or settings.
            InexactError: The environment does not replay the episodes.
        """
        with self.loading(state, inexact) as commit, defer_interrupts():
            if not commit():
                self.restart()
        return self._observe() if self.lanes.assignments[-1] else None

    @contextlib.contextmanager
    def loading(
        self, state: dict[str, Any], inexact: Inexact | None, run_is_loaded: bool = True
    ) -> Iterator[Callable[[], bool]]:
        """Raise, or yield a function that finishes the load and says whether episodes go on."""
        with saving.Load(self.lanes, state, inexact, run_is_loaded=run_is_loaded) as load:
            steps = self._steps and self._steps.loaded(load.state.get("steps"))

            def commit() -> bool:
                load.commit()
                self._steps, self.closed = steps, False
                return load.exact

            yield commit

    def restart(self) -> None:
        """Start an episode on every lane, within the rollout that is under way."""
        with self._batched():
            self.lanes.reset(dict.fromkeys(range(self.num_envs)))

    def close_extras(self, **kwargs: Any) -> None:
        if hasattr(self, "lanes"):
            self.lanes.close()


class LevelVectorEnv(LaneVectorEnv):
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
            episode ends, and ignores that step's action. With "same_step" it starts at once. With
            "disabled" it waits for `reset(options={"reset_mask": ended})`.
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
        level_source = LevelSource(worker, env_name, distribution_mode, start_level, levels)
        if worker is not None and num_envs not in (None, worker.lanes):
            raise ConfigError(f"num_envs is {num_envs}, but the worker has {worker.lanes} lanes")
        count = worker.lanes if worker else arguments.whole("num_envs", num_envs or 1, 1, MAX_LANES)
        factory = EnvFactory(options, make_env, wrap, render_mode=check_render_mode(render_mode))
        self.render_mode = render_mode
        super().__init__(factory.lanes(level_source, worker, range(count)), autoreset_mode)


class ProcgenVectorEnv(LevelVectorEnv):
    """Procgen as a Gymnasium vector environment, with one sub-environment for each lane.

        envs = ProcgenVectorEnv(run.worker(0, lanes=64), use_backgrounds=False)

    Args:
        worker: From `run.worker(...)`; None to play without a curriculum.
        **options: Procgen's own, such as `use_backgrounds`, and the keywords of `LevelVectorEnv`.
    """

    def __init__(self, worker: Worker | None = None, **options: Any) -> None:
        super().__init__(worker, **options)
