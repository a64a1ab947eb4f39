"""Runs under `make test-old-gymnasium`, beside the 0.29.1 that many scripts pin."""

import gymnasium as gym
import numpy as np
import pytest
from support import cartpole

import seedsched
from seedsched import compat, envs

pytestmark = pytest.mark.skipif(gym.__version__ != "0.29.1", reason="needs Gymnasium 0.29.1")


def test_the_drop_in_trains_logs_evaluates_and_resumes(tmp_path):
    venv = compat.ProcgenEnv(2, "starpilot", num_levels=5, steps_per_round=100, out=tmp_path)
    test = compat.ProcgenEnv(2, "starpilot", rand_seed=0)
    for _ in range(300):
        venv.step([9, 0])
        test.step([0, 0])
    venv.load_state_dict(venv.state_dict())
    venv.log.evaluation(test.evaluation(), name="by hand")
    result = seedsched.evaluate(lambda _: np.full(16, 9), 2, config=venv.run.config)
    venv.log.evaluation(result)
    venv.close()
    assert venv.run.round == 3
    assert f",2,{result.mean}," in (tmp_path / "evaluations.csv").read_text()


def test_a_single_environment_plays_a_gymnasium_id():
    run = seedsched.Scheduler(cartpole(5, "uniform"))
    env = envs.LevelEnv(run.worker(0), max_episode_steps=3)
    env.reset()
    assert [env.step(0)[3] for _ in range(3)] == [False, False, True]
    assert seedsched.evaluate(lambda _: np.zeros(16, int), 2, config=run.config).returns == [3, 3]


def test_the_vector_environments_name_the_version_that_they_need():
    with pytest.raises(seedsched.MissingDependencyError, match=r"Gymnasium 1\.1"):
        envs.ProcgenVectorEnv()
