"""Several learners, as multi-GPU training has them."""

import pytest
from rllib_support import ppo, trace
from support import built, cartpole

import seedsched
from seedsched.rllib import with_curriculum
from seedsched.rllib.learner import on_learners


@pytest.mark.parametrize("learners", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_learners_repeat_and_resume_exactly_with_one_return_normaliser(learners, tmp_path):
    def job():
        base = ppo(batch=80).learners(num_learners=learners, num_cpus_per_learner=0)
        return with_curriculum(base, cartpole(), normalize_returns=True)

    with built(job()) as algorithm:
        expected = trace(algorithm, 2)
        algorithm.save_to_path(tmp_path)
        expected += trace(algorithm, 2)
        assert all(episode.score > 0 for episode in algorithm.last_episodes)
        states = on_learners(algorithm.learner_group, lambda part: part.state_dict()["normalizer"])
    assert len(states) == learners
    assert len({seedsched.fingerprint(state) for state in states}) == 1
    with built(job()) as algorithm:
        assert trace(algorithm, 1) == expected[:1]
        algorithm.restore_from_path(tmp_path)
        assert trace(algorithm, 2) == expected[2:]
