"""No layout of workers and lanes repeats levels more than independent draws do."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import config, play

import seedsched
from seedsched.core.tickets import quantiles

LEVELS = 200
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


def independent(draws):
    return LEVELS * (1 - (1 - 1 / LEVELS) ** draws)


@settings(max_examples=200)
@given(st.integers(1, 70), st.integers(1, 20), st.text())
def test_within_any_cell_points_are_more_often_in_opposite_halves(lanes, turns, key):
    """That is the condition under which a scrambled net varies less than independent points."""
    u = quantiles(key, np.repeat(np.arange(lanes), turns), np.tile(np.arange(turns), lanes))
    pairs = []
    for depth in range(14):
        counts = np.bincount((u * 2**depth).astype(int))
        pairs.append((counts * (counts - 1)).sum())
    assert all(2 * finer <= coarser for coarser, finer in itertools.pairwise(pairs))


def test_a_point_is_uniform_and_two_are_not_neighbours():
    u = np.array([quantiles(str(key), np.arange(2), np.zeros(2, int)) for key in range(4000)])
    assert np.bincount((u[:, 0] * 8).astype(int)) == pytest.approx([500] * 8, rel=0.15)
    assert np.mean(abs(u[:, 0] - u[:, 1]) < 0.05) < 0.02  # 0.1 for independent points


@pytest.mark.parametrize("strategy", ["uniform", "round_robin"])
@pytest.mark.parametrize(("layout", "turns"), LAYOUTS, ids=str)
def test_lanes_that_have_reported_are_spread_evenly_together(strategy, layout, turns):
    run = seedsched.Scheduler(config(LEVELS, strategy))
    workers, draws = [run.worker(*each) for each in layout.items()], sum(layout.values()) * turns
    play(run, workers, each=turns)
    distinct = np.mean([len({a.level for a in play(run, workers, each=turns)}) for _ in range(20)])
    assert distinct >= independent(draws) + 0.2 * (draws - independent(draws))


@pytest.mark.parametrize("strategy", ["uniform", "round_robin", "frontier", "plr"])
@pytest.mark.parametrize(("layout", "turns"), LAYOUTS, ids=str)
def test_the_first_round_repeats_no_more_than_independent_draws(strategy, layout, turns):
    distinct = []
    for seed in range(40):
        run = seedsched.Scheduler(config(LEVELS, strategy, seed=seed))
        workers = [run.worker(*each) for each in layout.items()]
        lanes = [(worker, lane) for worker in workers for lane in range(worker.lanes)]
        distinct.append(len({worker.next_level(lane).level for worker, lane in lanes * turns}))
    error = np.std(distinct) / len(distinct) ** 0.5
    assert np.mean(distinct) + 3 * error >= independent(len(lanes) * turns)


def test_round_robin_deals_each_level_once_to_any_lanes():
    run = seedsched.Scheduler(config(30, "round_robin"))
    workers = [run.worker(2, 3), run.worker(7, 2)]
    play(run, workers, each=1)
    assert len({a.level for a in play(run, workers, each=6)}) == 30
