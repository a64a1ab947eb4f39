"""Limits that keep one run from exhausting a daemon."""

from __future__ import annotations

from seedsched.errors import InvalidArgumentError

MAX_LEVELS = 1 << 24
MAX_POOLS = 1024
MAX_WORKERS = 1 << 13
MAX_LANES = 1 << 16
# In one round: by the first 4,096 lanes of a worker, and by the others. tickets.py says why.
MAX_DRAWS_PER_LANE, MAX_DRAWS_PER_HIGH_LANE = (1 << 22) - (1 << 17), 1 << 13
MAX_DRAWS_PER_CALL = 1 << 17
MAX_PENDING = 4_000_000  # outcomes that wait for `advance()`; as many fragments again
MAX_STEPS = 2**31 - 1
MAX_RUN_STEPS = 2**62  # of all a run's environments
MAX_MAGNITUDE = 1e100  # of a return or score, so that sums of them stay finite
MAX_METRICS = 32
MAX_PINS = 1 << 14
MAX_PINNED = 1 << 20  # levels, over all pins
MAX_TASKS = 1 << 17  # in a run, as are the next four
MAX_TASK_BYTES, BYTES_PER_TASK = 2 << 20, 192  # the second is added for each task
MAX_FEATURES = 1 << 23  # numbers
MAX_COLUMNS = 32
MAX_COLUMN_BYTES = 4 << 20
MAX_ENVIRONMENTS, MAX_ENVIRONMENT_BYTES = 16, 1 << 14  # descriptions that a run keeps, and each
MAX_PARAM_DEPTH = 4
CAPPED_LEVELS, CAPPED_LEVELS_LIVE = 100_000, 10_000  # beyond these, `max_probability` is slow
MAX_RUNS = 1024
MAX_NAME_LENGTH = 128
MAX_MESSAGE_BYTES = 128 << 20
MAX_SNAPSHOT_BYTES = 2 << 30

# Procgen computes start_level + 1 in a signed 32-bit integer.
MAX_START_LEVEL = 2**31 - 2


def check_run_name(name: str) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise InvalidArgumentError(
            f"a run name must be 1 to {MAX_NAME_LENGTH} printable characters, got {repr(name)[:60]}"
        )
    return name
