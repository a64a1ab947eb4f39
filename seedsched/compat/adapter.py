"""What the drop-ins that wrap a gym3 environment have in common."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from seedsched.compat.gym3_env import ProcgenGym3Env
from seedsched.config.config import Inexact
from seedsched.errors import InvalidArgumentError, SeedschedWarning
from seedsched.evaluation.results import Evaluation
from seedsched.logs.run_log import RunLog
from seedsched.run.run import Run
from seedsched.run.worker import Worker

if TYPE_CHECKING:
    import gym3

Gym3Env: TypeAlias = "ProcgenGym3Env | gym3.Env"


class Adapter:
    """Gives a gym3 environment another interface, and passes on what concerns the curriculum."""

    metadata = {  # noqa: RUF012
        "render.modes": ["human", "rgb_array"],
        "video.frames_per_second": 15,
        "render_modes": ["rgb_array"],
        "render_fps": 15,
    }
    reward_range = (-np.inf, np.inf)

    def __init__(self, env: Gym3Env) -> None:
        self.env = env
        self._drop_ins = _drop_ins_within(env)
        self.render_mode = self._drop_ins[0].render_mode if self._drop_ins else None

    def _only_drop_in(self) -> ProcgenGym3Env:
        if len(self._drop_ins) != 1:
            raise InvalidArgumentError(
                f"this wraps {len(self._drop_ins)} of seedsched's ProcgenGym3Envs, but the call "
                "needs exactly one; make the call on the ProcgenGym3Env that you mean"
            )
        return self._drop_ins[0]

    @property
    def unwrapped(self) -> Adapter:
        """The environment itself, as `gym`'s wrappers expect."""
        return self

    @property
    def run(self) -> Run | None:
        """The curriculum. None for unlimited levels."""
        return self._only_drop_in().run

    @property
    def worker(self) -> Worker | None:
        """This environment's handle of `run`."""
        return self._only_drop_in().worker

    @property
    def log(self) -> RunLog | None:
        """The `RunLog` that serves `out` and `on_scalars`, or None."""
        return self._only_drop_in().log

    def seed(self, seed: int | None = None, index: int | None = None) -> list[None]:
        """Do nothing. Trainers call this, but only `rand_seed` seeds Procgen."""
        if index is not None:
            raise InvalidArgumentError(
                "seed(level, index) exists only in level-replay's fork of Procgen. Here the "
                'curriculum chooses the levels: pass num_levels and strategy="plr", and remove the '
                "sampler. To play chosen levels, use seedsched.envs.ProcgenVectorEnv(levels=...)"
            )
        if seed is not None and not all(env.has_seed for env in self._drop_ins):
            message = "this seed is ignored, as in Procgen. To repeat a run, pass rand_seed"
            warnings.warn(message, SeedschedWarning, stacklevel=2)
        return [None] * self.env.num

    def report_values(
        self, values: ArrayLike | None = None, last_values: ArrayLike | None = None, **more: Any
    ) -> None:
        """Do as `ProcgenGym3Env.report_values`."""
        self._only_drop_in().report_values(values, last_values, **more)

    def evaluation(self) -> Evaluation:
        """Do as `ProcgenGym3Env.evaluation`."""
        return self._only_drop_in().evaluation()

    def state_dict(self) -> dict[str, Any]:
        """Do as `ProcgenGym3Env.state_dict`."""
        return self._only_drop_in().state_dict()

    def load_state_dict(self, state: dict[str, Any], *, inexact: Inexact | None = None) -> None:
        """Do as `ProcgenGym3Env.load_state_dict`. `reset()` then returns what to act on."""
        self._only_drop_in().load_state_dict(state, inexact=inexact)

    def close(self) -> None:
        """Free the environments. The episodes of an unfinished round still reach the log."""
        for env in self._drop_ins:
            env.close()


def _drop_ins_within(env: Gym3Env) -> list[ProcgenGym3Env]:
    """Return the `ProcgenGym3Env`s beneath gym3's wrappers."""
    if isinstance(env, ProcgenGym3Env):
        return [env]
    if hasattr(env, "env"):  # a wrapper
        return _drop_ins_within(env.env)
    drop_ins = []
    for part in getattr(env, "envs", []):  # a `ConcatEnv`
        drop_ins += _drop_ins_within(part)
    return drop_ins
