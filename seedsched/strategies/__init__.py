"""The built-in strategies, and `base.Strategy` for users' own. Importing one registers it."""

from seedsched.strategies import (  # noqa: F401
    baselines,
    frontier,
    learnability,
    learning_progress,
    plr,
    stages,
    teacher_student,
)
