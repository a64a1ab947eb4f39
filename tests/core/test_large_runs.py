"""The shortcuts that keep large runs and large rounds cheap must not change any result."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import config, play, probabilities

import seedsched
from seedsched.core import limits, snapshot, tickets
from seedsched.core.ledger import ClosedTickets
from seedsched.strategies import learning_progress

LEVELS = 30
ROUNDS = 12


def progressing_run(monkeypatch, treat_as_large):
    """Return a `learning_progress` run in which the later levels improve faster."""
    monkeypatch.setattr(learning_progress, "_FEW_LEVELS", 0 if treat_as_large else LEVELS)
    run = seedsched.Scheduler(config(LEVELS, "learning_progress"))
    rng = np.random.default_rng(0)
    worker = run.worker(0, 8)
    for round in range(ROUNDS):
        with worker.rollout():
            for index, level in enumerate(worker.levels):
                ticket = tickets.pack(round, worker=0, lane=0, ordinal=index)
                assignment = seedsched.Assignment(level, ticket, 0, 0, index)
                chance = round * index / ((ROUNDS - 1) * LEVELS)
                worker.report(assignment, 0, 5, success=bool(rng.random() < chance))
        run.advance()
    return run


def drawn_indices(run, per_lane):
    played = play(run, [run.worker(0, 64)], each=per_lane)
    return [assignment.level_index for assignment in played]


def test_learning_progress_draws_by_the_same_shares_in_a_large_run(monkeypatch):
    expected = probabilities(progressing_run(monkeypatch, treat_as_large=False))
    run = progressing_run(monkeypatch, treat_as_large=True)
    np.testing.assert_allclose(probabilities(run), expected)
    assert expected.max() > 3 * expected.min()

    drawn = drawn_indices(run, per_lane=150)
    errors = np.bincount(drawn) / len(drawn) - expected
    standard_errors = np.sqrt(expected / len(drawn))
    assert np.abs(errors / standard_errors).max() < 4


def test_a_large_learning_progress_run_draws_the_same_after_a_restore(monkeypatch):
    run = progressing_run(monkeypatch, treat_as_large=True)
    restored = seedsched.Scheduler.restore(run.snapshot())
    assert drawn_indices(restored, per_lane=20) == drawn_indices(run, per_lane=20)


def test_tiny_pools_do_not_distort_the_close_estimate_of_a_runs_size():
    """Scaling up one small sample, which has a level of every pool, would give far too little."""
    large = {"env_name": "maze", "num_levels": 50_000}
    tiny = [{"env_name": "maze", "seeds": [seed]} for seed in range(50_000, 50_300)]
    stages = [{"pools": [0], "strategy": "teacher_student"}]
    curriculum = seedsched.Config(
        levels=[large, *tiny], strategy={"name": "stages", "stages": stages}
    )
    _, array_bytes = snapshot.sizes(seedsched.Scheduler(curriculum).snapshot())
    assert curriculum.size(refine_above=0).saved == pytest.approx(array_bytes, rel=0.01)


def test_a_run_past_the_limit_of_max_probability_plays_with_a_warning():
    capped = {"name": "frontier", "max_probability": 0.1}
    staged = {"name": "stages", "stages": [{"pools": [0], "strategy": capped}]}
    run = seedsched.Scheduler(config(limits.CAPPED_LEVELS_LIVE + 1, staged, updates="live"))
    assert len(play(run, [run.worker(0)])) == 2
    assert any("its limit is 10,000" in text for text in run.status().warnings)


@given(st.lists(st.sets(st.tuples(st.integers(0, 4), st.integers(0, 9))), max_size=8))
def test_closed_tickets_are_a_set_that_forgets_old_rounds(batches):
    closed = ClosedTickets()
    expected = set()
    first_round = 2**tickets.ROUND_BITS - 3  # so that the round's bits wrap around
    for now, batch in enumerate(batches, first_round):
        new = np.array([tickets.pack(now - age, 0, 0, ordinal) for age, ordinal in batch], np.int64)
        known = closed.has(new)
        assert known.tolist() == [ticket in expected for ticket in new.tolist()]
        before = closed.copy()
        count = len(closed)
        closed.add(new[~known])
        closed.keep_last(2, now)
        expected = {t for t in expected | set(new.tolist()) if tickets.age(t, now) <= 2}
        assert closed.in_order().tolist() == sorted(expected)
        assert len(before) == count


@pytest.mark.parametrize("position", [0, 2500, -1])
def test_a_late_score_finds_its_episode_anywhere_in_a_live_runs_log(position):
    run = seedsched.Scheduler(config(updates="live"))
    worker = run.worker(0)
    with worker.rollout():
        played = [worker.next_level() for _ in range(3000)]
        for assignment in played:
            worker.report(assignment, 1.0, 2)
    run.report_score(played[position], 3.0, steps=2)
    episodes = run.advance(episodes=True).episodes
    assert {e.ticket: e.score for e in episodes if e.score} == {played[position].ticket: 1.5}
