"""A Gymnasium vector environment with one sub-environment for each lane of a worker."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike

from seedsched.config.config import Inexact
from seedsched.core.levels import Level
from seedsched.envs.arguments import build_lanes
from seedsched.envs.engines.base import Info
from seedsched.envs.engines.gym_engine import MakeEnv
from seedsched.envs.factory import Wrap
from seedsched.envs.lanes import Autoreset, Lanes
from seedsched.envs.saving import State
from seedsched.errors import ConfigError, InvalidArgumentError, MissingDependencyError
from seedsched.evaluation.results import Evaluation
from seedsched.run.worker import Worker

if TYPE_CHECKING:
    from gymnasium.vector import AutoresetMode


def describe_vector(vector: VectorEnv, lanes: Lanes, mode: AutoresetMode) -> None:
    """Set the attributes that Gymnasium asks of a vector environment."""
    vector.num_envs = len(lanes.numbers)
    vector.metadata = {"render_modes": ["rgb_array"], "render_fps": 15, "autoreset_mode": mode}
    vector.single_observation_space = lanes.engine.observation_space
    vector.single_action_space = lanes.engine.action_space
    vector.observation_space = batch_space(vector.single_observation_space, vector.num_envs)
    vector.action_space = batch_space(vector.single_action_space, vector.num_envs)


def _autoreset_mode(given: AutoresetMode | str) -> AutoresetMode:
    if not hasattr(gym.vector, "AutoresetMode"):
        raise MissingDependencyError(
            f"LevelVectorEnv and ProcgenVectorEnv need Gymnasium 1.1 or later, and this is "
            f"{gym.__version__}. Upgrade it, or use seedsched.compat.ProcgenEnv or a LevelEnv"
        )
    modes = {mode.name.lower(): mode for mode in gym.vector.AutoresetMode}
    for name, mode in modes.items():
        if given in (name, mode, mode.value):
            return mode
    raise ConfigError(f"autoreset_mode should be one of {[*modes]}, got {given!r}")


class LevelVectorEnv(VectorEnv):
    """A vector environment that plays the levels of all a worker's lanes, and reports them.

        envs = LevelVectorEnv(run.worker(0, lanes=8))
        observations, info = envs.reset()
        with envs.worker.rollout():  # batches the calls, which matters with a daemon
            envs.step(envs.action_space.sample())

    It needs Gymnasium 1.1 or later.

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
        levels: Or `Level`s or seeds to play in turn. The levels of `run.config.held_out(100)` are
            played as the run's environment was built. A reset's seed says where the list starts.
        render_mode: None, or "rgb_array".
        num_envs: The number of lanes without a worker. `n` above may then be a list.
        autoreset_mode: With "next_step", a lane starts its next level on the step after its
            episode ends, and ignores that step's action. With "same_step" it starts at once. With
            "disabled" it waits for `reset(options={"reset_mask": ended})`.
        **options: For Procgen, such as `use_backgrounds=False`; or else for `gymnasium.make`.
            Any environment takes `max_episode_steps`.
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
        autoreset_mode: AutoresetMode | str = "next_step",
        **options: Any,
    ) -> None:
        self.autoreset_mode = _autoreset_mode(autoreset_mode)
        self._lanes = build_lanes(
            worker,
            make_env,
            cast(Autoreset, self.autoreset_mode.name.lower()),
            num_envs=num_envs,
            wrap=wrap,
            env_name=env_name,
            distribution_mode=distribution_mode,
            start_level=start_level,
            levels=levels,
            render_mode=render_mode,
            takes_values=True,
            **options,
        )
        describe_vector(self, self._lanes, self.autoreset_mode)
        self.render_mode = render_mode
        self._all_lanes = np.ones(self.num_envs, bool)

    @property
    def engine(self) -> str:
        """What plays the levels, such as "procgen", "envpool" or "gymnasium"."""
        return self._lanes.engine.spec.label

    @property
    def worker(self) -> Worker | None:
        """The worker whose lanes these are; None without a curriculum."""
        return self._lanes.worker

    @property
    def envs(self) -> list[Any]:
        """Each lane's environment, as on SyncVectorEnv. For Procgen, it has `render()` alone."""
        return lane_views(self._lanes)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        """Start a level on every lane. Running episodes that have taken a step count as truncated.

        The first reset after a load restarts nothing.
        """
        if isinstance(seed, int | np.integer):
            seed = int(seed)
            super().reset(seed=seed)
        columns = {
            name: self._per_lane(name, value)
            for name, value in (options or {}).items()
            if value is not None
        }
        mask = columns.pop("reset_mask", None)
        options_by_slot = [
            {name: column[slot] for name, column in columns.items()}
            for slot in range(self.num_envs)
        ]
        env_infos = self._lanes.reset(self._per_lane("seed", seed), options_by_slot, mask)
        return self._lanes.engine.observe(), self._infos(env_infos)

    def _per_lane(self, name: str, value: object) -> list[Any]:
        """Return a reset's argument with an entry for each lane. A single value is repeated."""
        if not isinstance(value, list | tuple | range | np.ndarray):
            return [value] * self.num_envs
        if len(value) != self.num_envs:
            raise InvalidArgumentError(f"{name} has {len(value)} entries for {self.num_envs} lanes")
        return list(value)

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, Info]:
        """Take one step on every lane, and report the episodes that it ends to the worker.

        Ctrl-C takes effect once the step is complete, so that the state can still be saved.
        """
        rewards, terminated, truncated, env_infos, ended = self._lanes.step(actions)
        if ended and self.autoreset_mode is gym.vector.AutoresetMode.SAME_STEP:
            for slot, (info, observation) in ended.items():
                env_infos[slot] = {"final_obs": observation, "final_info": info} | env_infos[slot]
        return self._lanes.engine.observe(), rewards, terminated, truncated, self._infos(env_infos)

    def _infos(self, env_infos: dict[int, Info]) -> Info:
        """Return Gymnasium's batched info: an array for each key, and its mask under `_key`."""
        infos: Info = {}
        for slot, info in env_infos.items():
            self._add_info(infos, info, slot)
        all_lanes = self._all_lanes.copy()
        for key, column in self._lanes.facts.items():
            infos[key] = column.copy()
            infos["_" + key] = all_lanes
        return infos

    def abandon(self) -> None:
        """Give up the running episodes, so that they do not count. Call `reset()` after this."""
        self._lanes.abandon()

    def evaluation(self) -> Evaluation:
        """Return what an environment with no worker has played, for `RunLog.evaluation`.

        The result is measured beneath any wrappers, and each level counts once. It covers the
        episodes since the last `evaluation()`, or since a `reset()` last restarted the lanes. So
        that short episodes are not favoured, only whole passes over the list of levels count.
        Before the first pass is complete, each lane counts as many episodes as the slowest has
        finished.

        Raises:
            InvalidArgumentError: The environment has a worker, a lane has finished no episode,
                episodes outlasted a time limit that training had, or resets leave it unclear which
                episodes count.
        """
        return self._lanes.evaluation()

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
            last_values: The values of the observations after the last step. Or leave this out,
                and give `values` one more row.
            gamma: Your trainer's discount.
            gae_lambda: The λ of your trainer's advantage estimate. `gamma` and `gae_lambda` are
                required, unless the strategy's score does not use them.
            rewards: What the critic is trained on, after any normalising or clipping; or "raw"
                for the environment's own. It is required, unless the score is of the policy.
            logits: The policy's, shaped (steps, lanes, actions). Only the policy scores need them.

        Raises:
            InvalidArgumentError: An array has the wrong shape, and nothing was reported. Or an
                episode has a number that is not finite, and only the other episodes were scored.
        """
        self._lanes.report_values(
            values, last_values, gamma=gamma, gae_lambda=gae_lambda, rewards=rewards, logits=logits
        )

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        return tuple(self._lanes.engine.render(slot) for slot in range(self.num_envs))

    def state_dict(self) -> State:
        """Return all that `load_state_dict` needs to continue every episode, even half way.

        Raises:
            InexactError: A step was cut short, by an error or a signal other than one Ctrl-C.
        """
        return self._lanes.state_dict()

    def load_state_dict(self, state: State, *, inexact: Inexact | None = None) -> Any:
        """Continue from a `state_dict()`, and return the observations to act on.

        Load the run's own state first. If this raises, the environment is as it was. The first
        `reset()` after it restarts nothing.

        Args:
            state: What `state_dict()` returned.
            inexact: With "allow", go on with a warning under other settings, and start the
                episodes anew if the environment does not replay them from their seeds and actions.

        Raises:
            SnapshotError: The state is damaged, or of other lanes or settings.
            InexactError: The environment does not replay the episodes.
        """
        self._lanes.load_state_dict(state, inexact)
        self.closed = False
        return self._lanes.engine.observe() if self._lanes.started else None

    def close_extras(self, **kwargs: object) -> None:
        if hasattr(self, "_lanes"):  # Gymnasium also closes a vector whose constructor raised
            self._lanes.close()


def lane_views(lanes: Lanes) -> list[Any]:
    """Return each lane's environment. If the engine has none, return an object with `render()`."""
    engine = lanes.engine
    return [
        engine.env(slot) or SimpleNamespace(render=partial(engine.render, slot))
        for slot in range(len(lanes.numbers))
    ]


class ProcgenVectorEnv(LevelVectorEnv):
    """Procgen as a Gymnasium vector environment, with one sub-environment for each lane.

        envs = ProcgenVectorEnv(run.worker(0, lanes=64), use_backgrounds=False)

    It takes the arguments of `LevelVectorEnv`, and Procgen's options such as `use_backgrounds`.
    """
