"""Gymnasium environments that play the levels a worker is handed."""

from seedsched.errors import missing_extra

try:
    import gymnasium  # noqa: F401
except ImportError:
    raise missing_extra("Gymnasium", "gymnasium") from None

from seedsched.envs.single import LevelEnv, ProcgenEnv
from seedsched.envs.vector import LevelVectorEnv, ProcgenVectorEnv

__all__ = ["LevelEnv", "LevelVectorEnv", "ProcgenEnv", "ProcgenVectorEnv"]
