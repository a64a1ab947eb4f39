"""seedsched's vector environment, with the infos and pictures of Procgen's."""

from __future__ import annotations

from typing import Any

import numpy as np

from seedsched.envs.choice import Choice
from seedsched.envs.engines.procgen import ProcgenEngine
from seedsched.envs.engines.procgen_options import FRAME, LARGE_FRAME
from seedsched.envs.engines.protocol import Step
from seedsched.envs.recipe import Recipe
from seedsched.envs.vector import LevelVectorEnv
from seedsched.run.worker import Worker

_NO, _YES = np.uint8(0), np.uint8(1)


class ProcgenStyleVector(LevelVectorEnv):
    def __init__(
        self,
        choice: Choice,
        worker: Worker | None,
        count: int,
        options: dict[str, Any],
        settings: dict[str, object],
    ) -> None:
        """A saved state must have the same `settings`, as well as `options`."""
        self._assemble(Recipe(options).lanes(choice, worker, range(count)), "same_step")
        self._lanes.settings |= settings
        # These are counted within the step, so that no error can come between.
        self.round_steps = self.unlogged_steps = 0

    def _finish_step(self, step: Step, ended: list[int]) -> None:
        super()._finish_step(step, ended)
        self.round_steps += 1
        self.unlogged_steps += 1

    @property
    def torn(self) -> bool:
        return self._lanes.torn

    def forget_steps(self) -> None:
        """The next `report_values` is about the steps from here on."""
        if self._steps:
            self._steps.clear()

    def _infos(self, own: dict[int, dict[str, Any]]) -> Any:
        infos = [
            {"prev_level_seed": seed, "prev_level_complete": _NO, "level_seed": seed}
            for seed in self._lanes.facts["start_level"].astype(np.int32)
        ]
        for lane, info in own.items():
            if final := info.get("final_info"):
                infos[lane]["prev_level_seed"] = np.int32(final["start_level"])
                infos[lane]["prev_level_complete"] = _YES if final.get("success") else _NO
        return infos

    def frames(self) -> np.ndarray:
        return self._observe()

    def just_began(self) -> bool:
        """Whether every lane is at the first frame of an episode."""
        return not self._lanes.lengths.any()

    def large_picture(self, lane: int) -> np.ndarray:
        engine = self._lanes.engine
        if isinstance(engine, ProcgenEngine):
            return engine.large_picture(lane)
        scale = LARGE_FRAME[0] // FRAME[0]  # no other engine can draw larger
        return engine.observe_lane(lane).repeat(scale, 0).repeat(scale, 1)
