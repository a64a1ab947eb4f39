"""The strategies. Importing one registers it."""

from seedsched.core.strategies import (  # noqa: F401
    fixed_weights,
    learnability,
    learning_progress,
    plr,
    robust_plr,
    round_robin,
    stages,
    teacher_student,
    uniform,
)
from seedsched.core.strategies.base import Batch, Context, Draws, Strategy, StrategyOptions
from seedsched.core.strategies.registry import StrategyConfig, register_strategy

__all__ = [
    "Batch",
    "Context",
    "Draws",
    "Strategy",
    "StrategyConfig",
    "StrategyOptions",
    "register_strategy",
]
