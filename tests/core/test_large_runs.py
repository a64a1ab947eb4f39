"""What keeps large runs and large rounds cheap must give the results of the plain way."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import config, play, probabilities

import seedsched
from seedsched.core import tickets
from seedsched.core.ledger import ClosedTickets
from seedsched.strategies import learning_progress


def progressing(monkeypatch, few_levels):
    monkeypatch.setattr(learning_progress, "_FEW_LEVELS", few_levels)
    run, rng = seedsched.Scheduler(config(30, "learning_progress")), np.random.default_rng(0)
    worker = run.worker(0, 8)
    for round in range(12):
        with worker.rollout():
            for index, level in enumerate(worker.levels):
                assignment = seedsched.Assignment(
                    level, tickets.pack(round, 0, 0, index), 0, 0, index
                )
                worker.report(assignment, 0, 5, success=bool(rng.random() < round * index / 330))
        run.advance()
    return run


def test_learning_progress_draws_by_the_same_shares_in_a_large_run(monkeypatch):
    expected = probabilities(progressing(monkeypatch, 30))
    run = progressing(monkeypatch, 0)
    twin = seedsched.Scheduler.restore(run.snapshot())
    np.testing.assert_allclose(probabilities(run), expected)
    assert expected.max() > 3 * expected.min()

    drawn, again = (
        [a.level_index for a in play(r, [r.worker(0, 64)], 1, 150)] for r in (run, twin)
    )
    assert drawn == again
    errors = np.bincount(drawn) / len(drawn) - expected
    assert np.abs(errors / np.sqrt(expected / len(drawn))).max() < 4


def test_a_run_past_the_limit_of_max_probability_still_plays_and_warns():
    capped = {"name": "frontier", "max_probability": 0.1}
    staged = {"name": "stages", "stages": [{"pools": [0], "strategy": capped}]}
    run = seedsched.Scheduler(config(10_001, staged, updates="live"))
    assert len(play(run, [run.worker(0)])) == 2
    assert any("its limit is 10,000" in text for text in run.status().warnings)


@given(st.lists(st.sets(st.tuples(st.integers(0, 4), st.integers(0, 9))), max_size=8))
def test_closed_tickets_are_a_set_that_forgets_old_rounds(batches):
    closed, expected = ClosedTickets(), set()
    for now, batch in enumerate(batches, 2**16 - 3):  # the round's bits wrap around
        new = np.array([tickets.pack(now - age, 0, 0, n) for age, n in batch], np.int64)
        known = closed.has(new)
        assert known.tolist() == [ticket in expected for ticket in new.tolist()]
        before, count = closed.copy(), len(closed)
        closed.add(new[~known])
        closed.keep_last(2, now)
        expected = {t for t in expected | set(new.tolist()) if tickets.age(t, now) <= 2}
        assert closed.in_order().tolist() == sorted(expected)
        assert len(before) == count


@pytest.mark.parametrize("place", [0, 2500, -1])
def test_a_late_score_finds_its_episode_anywhere_in_a_live_runs_log(place):
    run = seedsched.Scheduler(config(updates="live"))
    worker = run.worker(0)
    with worker.rollout():
        played = [worker.next_level() for _ in range(3000)]
        for assignment in played:
            worker.report(assignment, 1.0, 2)
    run.report_score(played[place], 3.0, steps=2)
    episodes = run.advance(episodes=True).episodes
    assert {e.ticket: e.score for e in episodes if e.score} == {played[place].ticket: 1.5}
