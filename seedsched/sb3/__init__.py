"""Stable-Baselines3 with a curriculum."""

from seedsched.errors import missing_extra

try:
    import stable_baselines3  # noqa: F401
except ImportError:
    raise missing_extra("Stable-Baselines3", "sb3") from None

from seedsched.sb3.callback import CurriculumCallback
from seedsched.sb3.checkpoints import load, save
from seedsched.sb3.vec_env import LevelVecEnv, ProcgenVecEnv

__all__ = ["CurriculumCallback", "LevelVecEnv", "ProcgenVecEnv", "load", "save"]
