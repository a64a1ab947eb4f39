"""The vector environment of an env runner."""

from __future__ import annotations

from typing import Any

from gymnasium.vector import AutoresetMode

from seedsched.envs.choice import Choice
from seedsched.envs.vector import LevelVectorEnv
from seedsched.rllib.integration.observations import splittable
from seedsched.rllib.integration.plan import Plan
from seedsched.run.worker import Worker


class RunnerEnv(LevelVectorEnv):
    """RLlib needs the spaces before the daemon runs, so the worker is bound later."""

    def __init__(self, plan: Plan, lanes: int, worker_index: int = 0) -> None:
        choice = Choice(None, levels=plan.levels.samples())
        unbound = plan.recipe(worker_index).lanes(choice, None, range(lanes))
        self._assemble(unbound, AutoresetMode.NEXT_STEP)

    def bind(self, worker: Worker) -> None:
        """Play `worker`'s levels, and drop the running episodes: their tickets are another's."""
        self._lanes.choice, self._lanes.worker = Choice(worker), worker
        self._lanes.forget_episodes()

    def lane_observation(self, slot: int) -> Any:
        return self._lanes.engine.observe_lane(slot)

    def _observe(self) -> Any:
        return splittable(self.single_observation_space, super()._observe())

    def _infos(self, own: dict[int, dict[str, Any]]) -> Any:
        """One dict a lane, as RLlib wants. Plain numbers pickle far faster than NumPy's."""
        return [own.get(slot, {}) | self._lanes.info(slot) for slot in range(self.num_envs)]
