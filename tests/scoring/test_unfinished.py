"""`score_unfinished`: each rollout's part of an episode is a score of its own."""

import numpy as np
import pytest
from support import config

import seedsched

PLR = {"name": "plr", "preset": "paper", "score": "one_step_td_error"}


@pytest.mark.parametrize(("unfinished", "expected"), [(False, [9, 9, 3]), (True, [1, 2, 6])])
def test_a_level_has_the_score_of_its_latest_part(unfinished, expected):
    run = seedsched.Scheduler(config(1, PLR | {"score_unfinished": unfinished}))
    worker, scorer, found = (
        run.worker(0),
        seedsched.RolloutScorer(run, gamma=0.9, gae_lambda=0.9),
        [],
    )
    worker.report(worker.next_level(), 0, 1, score=9)
    run.advance()
    assignment = worker.next_level()
    for reward in (1, 2, 6):
        if reward == 6:
            worker.report(assignment, 18, 6)
        scorer.report(
            tickets=np.full((2, 1), assignment.ticket),
            levels=np.zeros((2, 1), int),
            dones=[[False], [reward == 6]],
            rewards=np.full((2, 1), reward),
            values=np.zeros((3, 1)),
        )
        run.advance()
        found.append(run.levels()[0].score)
    assert found == expected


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
def test_it_is_refused_where_it_cannot_work(strategy):
    with pytest.raises(seedsched.ConfigError, match="score_unfinished"):
        config(1, strategy)
