"""The lanes behind every drop-in, with Procgen's infos and pictures."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from seedsched.envs.engines.base import Step
from seedsched.envs.engines.libenv import FRAME, LARGE_FRAME
from seedsched.envs.engines.procgen import ProcgenEngine
from seedsched.envs.factory import EnvFactory
from seedsched.envs.level_source import LevelSource
from seedsched.envs.vector import LaneVectorEnv
from seedsched.run.worker import Worker

Info = dict[str, Any]
Ended = tuple[int, bool]  # an episode's level, and whether it was completed
LastStep = tuple[float, Ended | None]  # a lane's reward, and the episode that it ended
_NO = np.uint8(0)


class ProcgenLanes(LaneVectorEnv):
    """A vector that remembers its last step, since Procgen answers any number of times about it."""

    def __init__(
        self,
        level_source: LevelSource,
        worker: Worker | None,
        count: int,
        options: dict[str, Any],
        settings: dict[str, object],
    ) -> None:
        """Build the lanes. A saved state must have the same `settings`, as well as `options`."""
        super().__init__(EnvFactory(options).lanes(level_source, worker, range(count)), "same_step")
        self.lanes.settings |= settings
        self.lanes.shows_final = False
        self.count_step: Callable[[], None] = lambda: None
        self.restart()

    def restart(self) -> None:
        super().restart()
        self.forget_steps()
        self.set_last_steps([(0.0, (0, False))] * self.num_envs)  # as in a new Procgen

    def act(self, actions: np.ndarray) -> None:
        self._act(actions)

    def _finish_step(self, step: Step, ended: list[int]) -> None:
        seeds, self.rewards = self.lanes.facts["start_level"], step.rewards
        self._ended = {lane: (seeds.item(lane), step.successes.item(lane) == 1) for lane in ended}
        super()._finish_step(step, ended)
        self.count_step()  # within the step, so that no error can come between

    def _final(self, slot: int, own: Info) -> Info:
        return {}

    def last_steps(self) -> list[LastStep]:
        return [(reward, self._ended.get(i)) for i, reward in enumerate(self.rewards.tolist())]

    def set_last_steps(self, steps: Sequence[LastStep]) -> None:
        self.rewards = np.array([reward for reward, _ in steps])
        self._ended = {lane: ended for lane, (_, ended) in enumerate(steps) if ended}

    def forget_steps(self) -> None:
        """Have the next `report_values` cover the steps from here on."""
        if self._steps:
            self._steps.clear()

    def frames(self) -> np.ndarray:
        return self._observe()

    def firsts(self) -> np.ndarray:
        """Return whether each lane is at the first frame of an episode."""
        return self.lanes.lengths == 0

    def infos(self) -> list[Info]:
        infos: list[Info] = [
            {"prev_level_seed": seed, "prev_level_complete": _NO, "level_seed": seed}
            for seed in self.lanes.facts["start_level"].astype(np.int32)
        ]
        for lane, (seed, complete) in self._ended.items():
            infos[lane].update(
                prev_level_seed=np.int32(seed), prev_level_complete=np.uint8(complete)
            )
        return infos

    def large_picture(self, lane: int) -> np.ndarray:
        engine = self.lanes.engine
        if isinstance(engine, ProcgenEngine):
            return engine.large_picture(lane)
        scale = LARGE_FRAME[0] // FRAME[0]  # no other engine can draw larger
        return engine.observe_lane(lane).repeat(scale, 0).repeat(scale, 1)
