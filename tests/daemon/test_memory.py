"""The memory that a daemon reserves for a run, against what the run takes."""

import tracemalloc

import numpy as np
import pytest
from support import config

import seedsched
from seedsched.core import snapshot
from seedsched.daemon import memory

LEVELS = 33_000  # just past a power of two, where sum trees waste most
PARTS = 3  # strategy round plays one part of the levels
LANES = LEVELS // PARTS
STAGES = [{"pools": [0], "strategy": "plr", "until": {"round": n}} for n in (1, 2)]
STRATEGIES = [
    "uniform",
    "round_robin",
    "frontier",
    "plr",
    {"name": "plr", "preset": "paper"},
    "learnability",
    "learning_progress",
    "teacher_student",
    {"name": "fixed_weights", "weights": np.linspace(0.1, 1, LEVELS).tolist()},
    {"name": "stages", "stages": [*STAGES, {"pools": [0], "strategy": "frontier"}]},
]


def play_every_level(curriculum):
    run = seedsched.Scheduler(curriculum)
    rng = np.random.default_rng(0)
    worker = run.worker(0, LANES)
    part_of_level = np.arange(LEVELS) // LANES
    for part in [*range(PARTS), *range(PARTS)]:
        run.set_weights(part_of_level == part)
        worker.next_levels()
        outcomes = rng.random(LANES)
        worker.report_lanes(None, outcomes, np.full(LANES, 9), outcomes > 0.5, outcomes)
        run.advance()
    run.set_weights(None)
    run.status()
    return run


@pytest.mark.parametrize("strategy", STRATEGIES, ids=lambda strategy: str(strategy)[:30])
def test_the_estimate_covers_the_run_and_is_not_far_above_it(strategy):
    seedsched.Scheduler(config(2, "frontier"))  # so that the imports are not counted
    curriculum = config(LEVELS, strategy)
    played = play_every_level(curriculum).snapshot()
    tracemalloc.start()
    try:
        run = seedsched.Scheduler.restore(played)
        run.worker(0).next_level()  # which makes the savepoint
        run.status()
        taken = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert taken < memory.of_run(curriculum, retired=0) < 3 * taken


@pytest.mark.parametrize("strategy", ["frontier", "plr"])
def test_the_saved_size_of_a_large_run_is_found_from_a_sample(strategy):
    curriculum = config(2_000_000, strategy)
    _, arrays = snapshot.sizes(seedsched.Scheduler(curriculum).snapshot())
    assert curriculum.size(refine_above=0).saved == pytest.approx(arrays, rel=0.01)
