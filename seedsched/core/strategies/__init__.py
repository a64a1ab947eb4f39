"""The strategies. Importing one registers it."""

from seedsched.core.strategies import (  # noqa: F401
    fixed_weights,
    frontier,
    learnability,
    learning_progress,
    plr,
    robust_plr,
    round_robin,
    stages,
    teacher_student,
    uniform,
)
from seedsched.core.strategies.base import Strategy
from seedsched.core.strategies.inheritance import Past
from seedsched.core.strategies.inputs import Batch, Context, Draws
from seedsched.core.strategies.options import StrategyOptions
from seedsched.core.strategies.registry import StrategyConfig, register_strategy

__all__ = [
    "Batch",
    "Context",
    "Draws",
    "Past",
    "Strategy",
    "StrategyConfig",
    "StrategyOptions",
    "register_strategy",
]
