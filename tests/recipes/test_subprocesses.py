"""Single environments inside other libraries' vectors resume exactly."""

import contextlib
import functools

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common import vec_env
from support import cartpole

import seedsched
from seedsched import sb3
from seedsched.envs import LevelEnv


def env_makers(run):
    worker = run.worker(0, 2)
    return [functools.partial(LevelEnv, worker, lane=lane) for lane in range(2)]


@pytest.fixture
def new_run(client):
    names = []

    def new_run():
        names.append(f"subprocesses-{len(names)}")
        return client.open_run(names[-1], cartpole(5, "frontier"))

    yield new_run
    for name in names:
        client.delete_run(name)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_gymnasiums_vector_resumes_on_the_step_that_ends_an_episode(new_run, mode):
    def vector(run):
        envs = gym.vector.AsyncVectorEnv(env_makers(run), context="spawn", autoreset_mode=mode)
        return contextlib.closing(envs)

    def rest(envs, run):
        return [envs.step([0, 1])[:4] for _ in range(40)], run.advance(episodes=True).episodes

    whole = new_run()
    with vector(whole) as envs:
        envs.reset()
        while True:
            observations, _, terminated, _, _ = envs.step([0, 1])
            if terminated.any():
                break
        env_states = envs.call("state_dict")
        run_state = whole.state_dict()
        expected = rest(envs, whole)
    run = new_run()
    run.load_state_dict(run_state)
    with vector(run) as envs:
        # Each environment finds its own lane's state, in any order.
        resumed_observations, _ = envs.reset(options={"resume": env_states[::-1]})
        np.testing.assert_equal(resumed_observations, observations)
        np.testing.assert_equal(rest(envs, run), expected)


def test_an_environment_refuses_states_of_other_lanes_only():
    first, second = (make() for make in env_makers(seedsched.Scheduler(cartpole(5, "frontier"))))
    first.reset()
    with pytest.raises(seedsched.SnapshotError, match="not one of these states"):
        second.reset(options={"resume": [first.state_dict()] * 2})


@pytest.mark.parametrize("vector", [vec_env.DummyVecEnv, vec_env.SubprocVecEnv])
def test_stable_baselines_resumes(new_run, vector, tmp_path):
    @contextlib.contextmanager
    def training(run):
        envs = vec_env.VecNormalize(vec_env.VecMonitor(vector(env_makers(run))))
        small = {"n_steps": 32, "n_epochs": 1, "device": "cpu", "policy_kwargs": {"net_arch": [8]}}
        with contextlib.closing(envs):
            yield PPO("MlpPolicy", envs, seed=0, **small), sb3.CurriculumCallback(run)

    path = tmp_path / "model.zip"
    whole = new_run()
    with training(whole) as (expected, callback):
        sb3.save(expected.learn(128, callback), path)
        expected.learn(128, callback, reset_num_timesteps=False)
    run = new_run()
    with training(run) as (model, callback):
        if vector is vec_env.SubprocVecEnv:
            with pytest.raises(seedsched.InvalidArgumentError, match="run=run"):
                sb3.load(model, path)
        sb3.load(model, path, run=run)
        model.learn(128, callback, reset_num_timesteps=False)
    assert seedsched.fingerprint(model.policy) == seedsched.fingerprint(expected.policy)
    assert run.levels() == whole.levels()
