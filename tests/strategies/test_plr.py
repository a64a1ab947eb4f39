"""`plr`, against a dense implementation of the paper's formulas, and its options."""

from collections import Counter

import numpy as np
import pytest
from dense_plr import DensePLR
from hypothesis import given
from hypothesis import strategies as st
from support import config, play, probabilities

import seedsched
from seedsched.core.distributions import capped

OPTIONS = st.fixed_dictionaries(
    {
        "transform": st.sampled_from(
            ["rank", "power", "softmax", "greedy", "epsilon_greedy", "top_k"]
        ),
        "temperature": st.sampled_from([0.1, 0.5, 2.0]),
        "staleness": st.sampled_from([0.0, 0.1, 1.0]),
        "smoothing": st.sampled_from([1.0, 0.5]),
        "k": st.integers(1, 5),
    }
)


@pytest.mark.filterwarnings("ignore:.*every score is 0")  # as a few tied scores can be
@given(OPTIONS, st.integers(1, 300), st.integers(1, 40), st.integers(0, 99), st.booleans())
def test_probabilities_and_draws_follow_the_dense_formula(options, size, lanes, seed, ties):
    run = seedsched.Scheduler(config(size, {"name": "plr", **options}, seed=seed))
    worker = run.worker(0, lanes)
    oracle = DensePLR(size, **options)
    rng = np.random.default_rng(seed)
    for _ in range(6):
        drawn = [worker.next_level(lane) for lane in range(lanes) for _ in range(3)]
        scores = (rng.integers(0, 3, len(drawn)) if ties else rng.random(len(drawn))).tolist()
        with worker.rollout():
            for assignment, score in zip(drawn, scores, strict=True):
                worker.report(assignment, 0.0, 1, score=score)
        run.advance()
        oracle.update([(a.level.start_level, s) for a, s in zip(drawn, scores, strict=True)])

        unseen = oracle.last_played == 0
        unseen_share = min(1, 2 * unseen.sum() / len(drawn))
        among_unseen = unseen / max(1, unseen.sum())
        expected = (1 - unseen_share) * oracle.replay_probabilities() + unseen_share * among_unseen
        np.testing.assert_allclose(probabilities(run), expected, atol=1e-12)
        np.testing.assert_allclose([row.score for row in run.levels()], oracle.scores)

    draws = 2048
    counts = np.bincount(run.worker(1, draws).next_levels().level_indices, minlength=size)
    assert np.abs(counts - draws * expected).max() <= 4  # one for each part of the mixture


def test_unseen_levels_come_first_in_an_order_set_by_the_seed():
    def first_visits(seed):
        run = seedsched.Scheduler(config(30, seed=seed))
        return [a.level.start_level for a in play(run, [run.worker(0)], rounds=30, each=1)]

    assert sorted(first_visits(0)) == list(range(30))
    assert first_visits(0) == first_visits(0) != first_visits(1)


def test_the_last_unseen_levels_do_not_take_a_whole_round():
    run = seedsched.Scheduler(config(120))
    worker = run.worker(0, 64)
    seen = {a.level for a in play(run, [worker], each=2)}
    second = [a.level for a in play(run, [worker], each=2)]
    assert 90 <= len(seen) < 120
    assert sum(level not in seen for level in second) <= 2 * (120 - len(seen)) + 1
    assert all(row.episodes for row in run.levels())


@pytest.mark.parametrize("transform", ["power", "rank"])
def test_tied_levels_share_their_draws(transform):
    strategy = {"name": "plr", "transform": transform, "staleness": 0, "smoothing": 1}
    run = seedsched.Scheduler(config(10, strategy))
    tie = {"episode_return": 0.0, "length": 1, "score": 1.0}
    played = play(run, [run.worker(0, 4)], rounds=600, each=1, result=lambda _: tie)
    counts = Counter(a.level for a in played)
    assert len(counts) == 10
    assert max(counts.values()) < 1.5 * min(counts.values())


@given(st.lists(st.floats(0, 1), min_size=1, max_size=30).filter(any), st.floats(0.01, 1))
def test_a_cap_holds_without_changing_the_order(weights, cap):
    before = np.array(weights) / max(weights)
    before /= before.sum()
    after = capped(before, cap)
    assert after.sum() == pytest.approx(1)
    assert after.max() <= max(cap, 1 / len(before)) + 1e-12
    assert (np.diff(after[np.argsort(before, kind="stable")]) >= -1e-12).all()


def test_max_probability_limits_the_top_level():
    run = seedsched.Scheduler(
        config(50, {"name": "plr", "preset": "paper", "max_probability": 0.1})
    )
    play(run, [run.worker(0, 64)], rounds=3)
    assert probabilities(run).max() == pytest.approx(0.1)


def test_scores_of_different_games_are_compared_on_one_scale():
    pools = [
        {"env_name": game, "distribution_mode": "easy", "num_levels": 1}
        for game in ("starpilot", "coinrun")
    ]
    run = seedsched.Scheduler({"levels": pools, "strategy": {"name": "plr", "staleness": 0}})
    scores = {"starpilot": 4.0, "coinrun": 1.0}  # of return ranges 61.5 and 5

    def result(assignment):
        return {"episode_return": 0.0, "length": 1, "score": scores[assignment.level.env_name]}

    play(run, [run.worker(0, 4)], result=result)
    starpilot, coinrun = run.levels()
    smoothing = 0.4  # the default
    assert (starpilot.score, coinrun.score) == (smoothing * 4.0, smoothing * 1.0)
    odds = coinrun.probability / starpilot.probability
    assert odds == pytest.approx(((1 / 5) / (4 / 61.5)) ** 2)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("power", 0.5, 0.4)),
        ({"transform": "power"}, ("power", 0.5, 0.4)),
        ({"temperature": 0.3}, ("power", 0.3, 0.4)),
        ({"temperature": 0.5}, ("power", 0.5, 0.4)),
        ({"transform": "rank"}, ("rank", 0.5, 0.4)),
        ({"preset": "paper"}, ("rank", 0.1, 1)),
        ({"preset": "paper", "smoothing": 0.5}, ("rank", 0.1, 0.5)),
        ({"preset": "default", "temperature": 0.3}, ("power", 0.3, 0.4)),
    ],
)
def test_only_preset_selects_a_preset(options, expected):
    curriculum = config(strategy={"name": "plr", **options})
    strategy = curriculum.strategy
    assert (strategy.transform, strategy.temperature, strategy.smoothing) == expected
    assert seedsched.Config(**curriculum.to_dict()) == curriculum
