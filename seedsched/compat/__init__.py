"""Drop-ins for each way into Procgen, with a curriculum."""

import seedsched.envs  # noqa: F401 - it names the extra to install, if Gymnasium is missing
from seedsched.compat.gym3_env import ProcgenGym3Env
from seedsched.compat.gym_env import make
from seedsched.compat.vec_env import ProcgenEnv, ToBaselinesVecEnv

__all__ = ["ProcgenEnv", "ProcgenGym3Env", "ToBaselinesVecEnv", "make"]
