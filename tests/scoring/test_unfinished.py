"""`score_unfinished`: each rollout's part of an episode is a score of its own."""

import numpy as np
import pytest
from support import config

import seedsched

PLR = {"name": "plr", "preset": "paper", "score": "one_step_td_error"}


@pytest.mark.parametrize(("unfinished", "expected"), [(False, [9, 9, 3]), (True, [1, 2, 6])])
def test_a_level_has_the_score_of_its_latest_part(unfinished, expected):
    run = seedsched.Scheduler(config(1, PLR | {"score_unfinished": unfinished}))
    worker = run.worker(0)
    scorer = seedsched.RolloutScorer(run, gamma=0.9, gae_lambda=0.9)
    scores = []
    worker.report(worker.next_level(), 0, 1, score=9)
    run.advance()
    assignment = worker.next_level()
    # One episode of three rollouts, each with two steps of the same reward.
    for reward, is_last in ((1, False), (2, False), (6, True)):
        if is_last:
            worker.report(assignment, episode_return=18, length=6)
        scorer.report(
            tickets=np.full((2, 1), assignment.ticket),
            levels=np.zeros((2, 1), int),
            dones=[[False], [is_last]],
            rewards=np.full((2, 1), reward),
            values=np.zeros((3, 1)),
        )
        run.advance()
        scores.append(run.levels()[0].score)
    assert scores == expected


@pytest.mark.parametrize(
    "strategy",
    [
        {"name": "plr", "score": "max_mc", "score_unfinished": True},
        {
            "name": "stages",
            "stages": [{"pools": [0], "strategy": PLR | {"score_unfinished": True}}],
        },
    ],
    ids=["max_mc", "stages"],
)
def test_score_unfinished_is_refused_where_it_cannot_work(strategy):
    with pytest.raises(seedsched.ConfigError, match="score_unfinished"):
        config(1, strategy)
