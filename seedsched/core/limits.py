"""Limits that keep one run from exhausting a daemon."""

from __future__ import annotations

from seedsched.errors import InvalidArgumentError

MAX_LEVELS = 1 << 24
MAX_POOLS = 1024
MAX_WORKERS = 1 << 13
MAX_LANES = 1 << 16
# Draws in one round. tickets.py says why the two limits differ.
MAX_DRAWS_PER_LANE = (1 << 22) - (1 << 17)  # for each of a worker's first 4,096 lanes
MAX_DRAWS_PER_HIGH_LANE = 1 << 13  # for each further lane
MAX_DRAWS_PER_CALL = 1 << 17
MAX_PENDING = 4_000_000  # outcomes that wait for `advance()`; fragments have the same limit
MAX_STEPS = 2**31 - 1  # of one episode
MAX_RUN_STEPS = 2**62  # of all a run's environments
MAX_MAGNITUDE = 1e100  # of a return or score, so that sums of them stay finite
MAX_METRICS = 32
MAX_PINS = 1 << 14
MAX_PINNED = 1 << 20  # levels, over all pins

# These hold for all the pools of a run together.
MAX_TASKS = 1 << 17
MAX_TASK_BYTES = 2 << 20  # of JSON
BYTES_PER_TASK = 192  # added to MAX_TASK_BYTES for each task
MAX_FEATURES = 1 << 23  # numbers: levels times features
MAX_COLUMNS = 32
MAX_COLUMN_BYTES = 4 << 20

MAX_ENVIRONMENTS = 16  # descriptions of environments that a run keeps
MAX_ENVIRONMENT_BYTES = 1 << 14  # of each description
MAX_PARAM_DEPTH = 4  # nested lists and mappings in a task's parameters

# With more levels than these, `max_probability` is slow.
CAPPED_LEVELS = 100_000
CAPPED_LEVELS_LIVE = 10_000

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
