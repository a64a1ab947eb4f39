"""A drop-in for `procgen.ProcgenEnv`, with a curriculum."""

import seedsched.envs  # noqa: F401 - it names the extra to install, if Gymnasium is missing
from seedsched.compat.procgen_env import ProcgenEnv

__all__ = ["ProcgenEnv"]
