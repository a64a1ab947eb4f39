"""seedsched's vector environment as a Stable-Baselines3 `VecEnv`."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.vec_env.base_vec_env import (
    VecEnv,
    VecEnvIndices,
    VecEnvObs,
    VecEnvStepReturn,
)

from seedsched.config.config import Inexact
from seedsched.envs.engines.gym_engine import MakeEnv
from seedsched.envs.vector import LevelVectorEnv
from seedsched.run.worker import Worker


class _ByLane(LevelVectorEnv):
    infos_by_lane, takes_values = True, False


class LevelVecEnv(VecEnv):
    """A `VecEnv` that plays the levels of all a worker's lanes, in this process.

        envs = LevelVecEnv(run.worker(0, lanes=8))
        test = LevelVecEnv(levels=run.config.held_out(100), num_envs=4)  # for `EvalCallback`

    It takes the arguments of `seedsched.envs.LevelVectorEnv`, apart from `autoreset_mode`.
    """

    def __init__(
        self, worker: Worker | None = None, make_env: MakeEnv | None = None, **options: Any
    ) -> None:
        self.vector = envs = _ByLane(worker, make_env, autoreset_mode="same_step", **options)
        # evaluate_policy gives leftover episodes to the last lanes, so they get leftover levels.
        envs.lanes.level_source.last_slot_first = True
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)

    @property
    def worker(self) -> Worker | None:
        """The worker whose lanes these are; None without a curriculum."""
        return self.vector.worker

    def reset(self) -> VecEnvObs:
        """Start a level on every lane. A list of `levels` starts over."""
        keys = {key for options in self._options for key in options}
        options = {key: [each.get(key) for each in self._options] for key in keys}
        # Any seed starts a list over, so that every evaluation plays the same levels.
        seeds = 0 if self.vector.plays_in_turn else self._seeds
        observations, self.reset_infos = self.vector.reset(seed=seeds, options=options)
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        """Take the actions for `step_wait`."""
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        """Step every lane. Where an episode ends, the info is still that episode's."""
        infos: Any
        observations, rewards, terminated, truncated, infos = self.vector.step(self._actions)
        dones = terminated | truncated
        for lane in dones.nonzero()[0].tolist():
            self.reset_infos[lane] = first = infos[lane]
            infos[lane] = first.pop("final_info") | {"terminal_observation": first.pop("final_obs")}
        for info, cut in zip(infos, (truncated & ~terminated).tolist(), strict=True):
            info["TimeLimit.truncated"] = cut
        return observations, rewards.astype(np.float32), dones, infos

    def state_dict(self) -> dict[str, Any]:
        """Return every episode as it stands. `seedsched.sb3.save` calls this."""
        return self.vector.state_dict()

    def load_state_dict(self, state: dict[str, Any], *, inexact: Inexact | None = None) -> Any:
        """Do as `seedsched.envs.LevelVectorEnv.load_state_dict`. Load the run's own state first."""
        return self.vector.load_state_dict(state, inexact=inexact)

    def close(self) -> None:
        """Free the environments."""
        self.vector.close()

    def get_images(self) -> list[np.ndarray | None]:
        """Return a picture of each lane, if `render_mode` is "rgb_array"."""
        return list(self.vector.render() or [None] * self.num_envs)

    def _targets(self, indices: VecEnvIndices) -> list[Any]:
        """Return each lane's Gymnasium environment.

        Procgen's lanes have none, so the vector stands in.
        """
        views = (self.vector.envs[lane] for lane in self._get_indices(indices))
        return [view if isinstance(view, gym.Env) else self.vector for view in views]

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """Return an attribute of each lane's environment."""
        return [
            getattr(env, attr_name) if env is self.vector else env.get_wrapper_attr(attr_name)
            for env in self._targets(indices)
        ]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Set an attribute of each lane's environment. One from `make_env` lasts an episode."""
        for env in self._targets(indices):
            setattr(env, attr_name, value)

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        """Call a method of each lane's environment."""
        return [method(*args, **kwargs) for method in self.get_attr(method_name, indices)]

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        """Say for each lane whether its environment has this wrapper."""
        return [is_wrapped(env, wrapper_class) for env in self._targets(indices)]


class ProcgenVecEnv(LevelVecEnv):
    """Procgen as a `VecEnv` on the batched engine, which is faster than `SubprocVecEnv`.

        envs = ProcgenVecEnv(run.worker(0, lanes=64), use_backgrounds=False)
        PPO("CnnPolicy", VecMonitor(envs)).learn(100_000, CurriculumCallback(run))

    Args:
        worker: From `run.worker(...)`; None to play without a curriculum.
        **options: Procgen's own, and the keywords of `seedsched.envs.LevelVectorEnv`.
    """

    def __init__(self, worker: Worker | None = None, **options: Any) -> None:
        super().__init__(worker, **options)
