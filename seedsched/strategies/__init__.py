"""The built-in strategies, which importing registers, and `base.Strategy` for users' own."""

from seedsched.strategies import (  # noqa: F401
    baselines,
    frontier,
    learnability,
    learning_progress,
    plr,
    stages,
    teacher_student,
)
