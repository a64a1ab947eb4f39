"""seedsched's vector environment as a Stable-Baselines3 `VecEnv`."""

from __future__ import annotations

from typing import Any

import numpy as np
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.vec_env.base_vec_env import (
    VecEnv,
    VecEnvIndices,
    VecEnvObs,
    VecEnvStepReturn,
)

from seedsched.config.config import Inexact
from seedsched.envs import attributes
from seedsched.envs.arguments import build_lanes
from seedsched.envs.engines.gym_engine import MakeEnv
from seedsched.envs.saving import State
from seedsched.evaluation.results import Evaluation
from seedsched.run.worker import Worker


class LevelVecEnv(VecEnv):
    """A `VecEnv` that plays the levels of all a worker's lanes, in this process.

        envs = LevelVecEnv(run.worker(0, lanes=8))
        test = LevelVecEnv(levels=run.config.held_out(100), num_envs=4)  # for any evaluator

    It takes the arguments of `seedsched.envs.LevelVectorEnv`, apart from `autoreset_mode`.
    """

    plays_levels = True

    def __init__(
        self, worker: Worker | None = None, make_env: MakeEnv | None = None, **options: Any
    ) -> None:
        # evaluate_policy gives leftover episodes to the last lanes, so deal to those lanes first.
        self.lanes = build_lanes(worker, make_env, "same_step", last_slot_first=True, **options)
        self.render_mode = options.get("render_mode")
        self._list_seed = 0
        engine = self.lanes.engine
        super().__init__(len(self.lanes.numbers), engine.observation_space, engine.action_space)

    @property
    def worker(self) -> Worker | None:
        """The worker whose lanes these are; None without a curriculum."""
        return self.lanes.worker

    def reset(self) -> VecEnvObs:
        """Do as `LevelVectorEnv.reset`. A list of `levels` starts over."""
        seeds = self._seeds
        if self.lanes.playlist and self.lanes.playlist.listed:  # so that each evaluation is alike
            if seeds[0] is not None:
                self._list_seed = seeds[0]
            seeds = [self._list_seed] * self.num_envs
        self.reset_infos = self.lanes.infos(self.lanes.reset(seeds, self._options))
        self._reset_seeds()
        self._reset_options()
        return self.lanes.engine.observe()

    def step_async(self, actions: np.ndarray) -> None:
        """Take the actions for `step_wait`."""
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        """Step every lane. Where an episode ends, the info is still that episode's."""
        rewards, terminated, truncated, env_infos, ended = self.lanes.step(self._actions)
        infos = self.lanes.infos(env_infos)
        for lane, (info, observation) in ended.items():
            self.reset_infos[lane] = infos[lane]
            infos[lane] = info | {"terminal_observation": observation}
        only_truncated = (truncated & ~terminated).tolist()
        for info, is_truncated in zip(infos, only_truncated, strict=True):
            info["TimeLimit.truncated"] = is_truncated
        return (
            self.lanes.engine.observe(),
            rewards.astype(np.float32),
            terminated | truncated,
            infos,
        )

    def abandon(self) -> None:
        """Give up the running episodes, so that they do not count. Call `reset()` after this."""
        self.lanes.abandon()

    def evaluation(self) -> Evaluation:
        """Return what the last evaluator played, as `LevelVectorEnv.evaluation` does."""
        return self.lanes.evaluation()

    def state_dict(self) -> State:
        """Return the state of every running episode. `seedsched.sb3.save` calls this."""
        return self.lanes.state_dict()

    def load_state_dict(self, state: State, *, inexact: Inexact | None = None) -> VecEnvObs | None:
        """Do as `seedsched.envs.LevelVectorEnv.load_state_dict`. Load the run's own state first."""
        self.lanes.load_state_dict(state, inexact)
        return self.lanes.engine.observe() if self.lanes.started else None

    def close(self) -> None:
        """Free the environments."""
        self.lanes.close()

    def get_images(self) -> list[np.ndarray | None]:
        """Return a picture of each lane, if `render_mode` is "rgb_array"."""
        render = self.lanes.engine.render
        return [render(lane) if self.render_mode else None for lane in range(self.num_envs)]

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """Return an attribute of each lane's environment."""
        lanes = self._get_indices(indices)
        if attr_name == "render_mode":
            return [self.render_mode for _ in lanes]
        return [attributes.get_attribute(self.lanes.engine, lane, attr_name) for lane in lanes]

    def set_attr(self, attr_name: str, value: object, indices: VecEnvIndices = None) -> None:
        """Set an attribute of each lane's environment. This needs `reuse_env=True`."""
        for lane in self._get_indices(indices):
            attributes.set_attribute(self.lanes.engine, lane, attr_name, value)

    def env_method(
        self, method_name: str, *args: object, indices: VecEnvIndices = None, **kwargs: object
    ) -> list[Any]:
        """Call a method of each lane's environment. A setter needs `reuse_env=True`."""
        return [method(*args, **kwargs) for method in self.get_attr(method_name, indices)]

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        """Say for each lane whether its environment has this wrapper."""
        envs = map(self.lanes.engine.env, self._get_indices(indices))
        return [is_wrapped(env, wrapper_class) for env in envs]


class ProcgenVecEnv(LevelVecEnv):
    """Procgen as a `VecEnv` on the batched engine, which is faster than `SubprocVecEnv`.

        envs = ProcgenVecEnv(run.worker(0, lanes=64), use_backgrounds=False)
        PPO("CnnPolicy", VecMonitor(envs)).learn(100_000, CurriculumCallback(run))

    It takes the arguments of `LevelVecEnv`, and Procgen's options such as `use_backgrounds`.
    """
