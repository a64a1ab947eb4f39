"""Saves and loads the episodes of a model's environments, whichever `VecEnv` holds them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper

from seedsched.config.config import Inexact
from seedsched.envs.saving import State
from seedsched.errors import InvalidArgumentError, SnapshotError
from seedsched.run.run import Run, run_of
from seedsched.run.worker import Worker
from seedsched.sb3.vec_env import LevelVecEnv


def wrappers_of(model: BaseAlgorithm) -> list[VecEnvWrapper]:
    """Return the wrappers of a model's vector environment, from the outside in."""
    wrappers = []
    env = model.env
    while isinstance(env, VecEnvWrapper):
        wrappers.append(env)
        env = env.venv
    return wrappers


class ModelEnvs:
    """A `LevelVecEnv`, or a `DummyVecEnv` or `SubprocVecEnv` of `LevelEnv`s.

    Attributes:
        run: A handle of the environments' run. For subprocesses, a copy of the user's handle.
    """

    def __init__(self, model: BaseAlgorithm) -> None:
        self._envs: VecEnv = getattr(model.env, "unwrapped", None)
        self._workers: list[Worker | None] = [None]
        if isinstance(self._envs, LevelVecEnv):
            self._workers = [self._envs.worker]
        elif self._envs is not None and self._envs.has_attr("plays_levels"):
            self._workers = self._envs.get_attr("worker")
        if self._workers[0] is None or not isinstance(model, OnPolicyAlgorithm):
            raise InvalidArgumentError(
                "an exact checkpoint needs an on-policy model, such as PPO or A2C, that trains on "
                "seedsched's environments with a worker, such as sb3.ProcgenVecEnv(worker)"
            )
        self.run = run_of(self._workers[0])
        self._in_process = isinstance(self._envs, LevelVecEnv | DummyVecEnv)

    def use_handle(self, run: Run | None) -> None:
        """Load through the user's own handle, because a load invalidates all other handles."""
        if self._in_process:
            return
        if run is None or run.view.epoch != self.run.view.epoch:
            raise InvalidArgumentError(
                "the environments are in subprocesses, so call load(model, path, run=run)"
            )
        self.run = run

    def state_dict(self) -> State:
        if isinstance(self._envs, LevelVecEnv):
            return self._envs.state_dict()
        return {"each": self._envs.env_method("state_dict")}

    @contextlib.contextmanager
    def loading(self, state: State, inexact: Inexact | None) -> Iterator[Callable[[], bool]]:
        """Yield a function to call once the run is loaded.

        The function loads the episodes, and returns False if they had to restart.
        """
        saved_from_level_vec_env = "each" not in state
        if saved_from_level_vec_env != isinstance(self._envs, LevelVecEnv):
            raise SnapshotError("this model was saved with another kind of VecEnv")
        if isinstance(self._envs, LevelVecEnv):
            with self._envs.lanes.loading(state, inexact) as commit:
                yield commit
        elif len(state["each"]) == self._envs.num_envs:
            yield lambda: self._resume(state["each"], inexact)
        else:
            raise SnapshotError(
                f"this model was saved with {len(state['each'])} environments, "
                f"but now has {self._envs.num_envs}"
            )

    def _resume(self, states: list[State], inexact: Inexact | None) -> bool:
        options: list[State] = [{"resume": [state], "inexact": inexact} for state in states]
        if not self._in_process:  # the load has invalidated the subprocesses' copies of the workers
            workers = [worker for worker in self._workers if worker is not None]
            lane_counts = {worker.number: worker.lanes for worker in workers}
            reopened = {
                worker_number: self.run.worker(worker_number, lanes)
                for worker_number, lanes in lane_counts.items()
            }
            for env_options, worker in zip(options, workers, strict=True):
                env_options["worker"] = reopened[worker.number]
        self._envs.set_options(options)
        self._envs.reset()
        saved_episodes = [state["slots"][0] for state in states]  # each environment has one lane
        saved_tickets = [episode.get("ticket") if episode else None for episode in saved_episodes]
        return saved_tickets == [info["ticket"] for info in self._envs.reset_infos]
