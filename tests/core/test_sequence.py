"""Draws repeat levels no more than independent draws, and episodes' lengths do not bias them."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import cartpole, config, play

import seedsched
from seedsched.core.tickets import quantiles

LEVELS = 200
# The count of lanes by worker number, and how many levels each lane draws.
LAYOUTS = [
    ({0: 2}, 2),
    ({0: 4}, 8),
    ({0: 55}, 2),
    ({1: 144}, 1),
    ({0: 3, 2: 3}, 5),
    ({0: 8, 1: 8}, 8),
    ({3: 1, 100: 7, 8191: 2}, 6),
    (dict.fromkeys(range(1, 21), 5), 1),
    (dict.fromkeys(range(8), 1), 13),
]


def distinct_if_independent(levels, draws):
    """Return the expected count of distinct levels among independent, uniform draws."""
    return levels * (1 - (1 - 1 / levels) ** draws)


def open_workers(run, layout):
    return [run.worker(number, lanes) for number, lanes in layout.items()]


@settings(max_examples=200)
@given(st.integers(1, 600), st.integers(0, 4_000_000), st.text())
def test_within_any_cell_points_are_more_often_in_opposite_halves(lanes, ordinal, key):
    """That is the condition under which a scrambled net varies less than independent points."""
    u = quantiles(key, np.arange(lanes), np.full(lanes, ordinal))
    pairs = []
    for depth in range(14):
        counts = np.bincount((u * 2**depth).astype(int))
        pairs.append((counts * (counts - 1)).sum())
    assert all(2 * finer <= coarser for coarser, finer in itertools.pairwise(pairs))


@pytest.fixture(scope="module")
def two_lanes():
    """The first quantiles of two lanes, with a row for each of 4,000 keys."""
    return np.array([quantiles(str(key), np.arange(2), np.zeros(2, int)) for key in range(4000)])


def test_a_lanes_quantile_is_uniform(two_lanes):
    eighths = np.bincount((two_lanes[:, 0] * 8).astype(int))
    assert eighths == pytest.approx([len(two_lanes) / 8] * 8, rel=0.15)


def test_the_quantiles_of_two_lanes_are_seldom_close(two_lanes):
    close = abs(two_lanes[:, 0] - two_lanes[:, 1]) < 0.05
    assert np.mean(close) < 0.02  # 0.1 for independent points


@pytest.mark.parametrize("strategy", ["uniform", "round_robin"])
@pytest.mark.parametrize("layout", [layout for layout, _ in LAYOUTS], ids=str)
def test_lanes_that_have_reported_are_spread_evenly_together(strategy, layout):
    lanes = sum(layout.values())
    run = seedsched.Scheduler(config(lanes, strategy))
    workers = open_workers(run, layout)
    play(run, workers, each=1)
    distinct = np.mean([len({a.level for a in play(run, workers, each=1)}) for _ in range(40)])
    assert distinct >= 1.15 * distinct_if_independent(levels=lanes, draws=lanes)


@pytest.mark.parametrize("updates", ["rounds", "live"])
@pytest.mark.parametrize(("lanes", "rounds", "error"), [(1, 1200, 0.05), (1024, 12, 0.015)])
def test_short_levels_are_played_as_often_as_their_probability_says(updates, lanes, rounds, error):
    run = seedsched.Scheduler(cartpole(2, "uniform", updates=updates))
    lengths = np.array([1, 10])  # of an episode, by level
    worker = run.worker(0, lanes)
    steps = np.zeros(lanes)
    levels = worker.next_levels().start_levels
    started = [*levels]
    for _ in range(rounds):
        with worker.rollout():
            for _ in range(8):
                steps += 1
                done = steps >= lengths[levels]
                if done.any():
                    worker.report_lanes(done, steps, steps)
                    levels[done] = worker.next_levels(done).start_levels
                    steps[done] = 0
                    started += [*levels[done]]
        run.advance()
    assert np.mean(started) == pytest.approx(0.5, abs=error)


def test_lanes_that_share_one_level_do_not_go_on_to_share_the_next():
    ahead = seedsched.Scheduler(config(100, "uniform")).worker(0, 4096).upcoming(2)
    assert len(np.unique(ahead, axis=0)) > 2500  # 3,360 for independent draws


@pytest.mark.parametrize("strategy", ["uniform", "round_robin", "frontier", "plr"])
@pytest.mark.parametrize(("layout", "turns"), LAYOUTS, ids=str)
def test_the_first_round_repeats_no_more_than_independent_draws(strategy, layout, turns):
    distinct = []
    for seed in range(40):
        run = seedsched.Scheduler(config(LEVELS, strategy, seed=seed))
        workers = open_workers(run, layout)
        lanes = [(worker, lane) for worker in workers for lane in range(worker.lanes)]
        distinct.append(len({worker.next_level(lane).level for worker, lane in lanes * turns}))
    error = np.std(distinct) / len(distinct) ** 0.5
    assert np.mean(distinct) + 3 * error >= distinct_if_independent(LEVELS, len(lanes) * turns)


def test_round_robin_deals_each_level_once_to_any_lanes():
    run = seedsched.Scheduler(config(30, "round_robin"))
    workers = [run.worker(2, 3), run.worker(7, 2)]
    play(run, workers, each=1)
    assert len({a.level for a in play(run, workers, each=6)}) == 30
