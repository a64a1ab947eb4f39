"""A Stable-Baselines3 model is evaluated behind its own wrappers, or refused."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common import vec_env
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from support import cartpole, config

import seedsched
from seedsched import compat, sb3
from seedsched.envs import LevelEnv

SMALL = {"n_steps": 32, "n_epochs": 1, "seed": 0, "policy_kwargs": {"net_arch": [8]}}


def in_a_dict(env):
    space = gym.spaces.Dict({"state": env.observation_space})
    return gym.wrappers.TransformObservation(env, lambda state: {"state": state}, space)


def flipped(env):
    return gym.wrappers.TransformObservation(env, np.negative, env.observation_space)


def stacked(envs):
    return vec_env.VecNormalize(vec_env.VecFrameStack(vec_env.VecMonitor(envs), 3))


def inputs_of(model):
    """A list that gets each batch that the network is given."""
    seen = []

    def record(module, inputs, output):
        seen.append(output.numpy())

    model.policy.pi_features_extractor.register_forward_hook(record)
    return seen


@pytest.mark.parametrize("wrap", [None, in_a_dict])
def test_evaluate_gives_what_evaluate_policy_does_behind_the_same_wrappers(wrap, tmp_path):
    run = seedsched.Scheduler(cartpole(5, "frontier"))
    envs = stacked(sb3.LevelVecEnv(run.worker(0, 2), wrap=wrap))
    model = PPO("MultiInputPolicy" if wrap else "MlpPolicy", envs, **SMALL)
    log = seedsched.RunLog(tmp_path, run)
    model.learn(128, sb3.CurriculumCallback(run, log=log))
    test = stacked(sb3.LevelVecEnv(levels=run.config.held_out(20), num_envs=3))
    vec_env.sync_envs_normalization(envs, test)
    test.training = False

    mean, _ = evaluate_policy(model, test, 20)
    expected = test.evaluation()
    log.evaluation(expected)
    assert expected.mean == pytest.approx(mean)
    assert len(set(expected.returns)) > 2
    greedy = functools.partial(model.predict, deterministic=True)
    for policy, options in ((model, {"greedy": True}), (greedy, {"recurrent": True})):
        result = seedsched.evaluate(policy, 20, config=run.config, **options)
        assert (result.levels, result.returns) == (expected.levels, expected.returns)


@pytest.mark.filterwarnings("ignore:.*render_mode")
@pytest.mark.parametrize("drop_in", [False, True])
def test_stacked_pictures_reach_the_network_as_in_training(drop_in):
    run = seedsched.Scheduler(config(2, "uniform", "starpilot"))
    if drop_in:
        envs = vec_env.VecExtractDictObs(compat.ProcgenEnv(1, "starpilot", run=run), "rgb")
    else:
        envs = sb3.ProcgenVecEnv(run.worker(0))
    model = PPO("CnnPolicy", vec_env.VecFrameStack(envs, 2), n_steps=64, seed=0)
    test = vec_env.VecFrameStack(sb3.ProcgenVecEnv(levels=run.config.held_out(1)), 2)
    seen = inputs_of(model)
    evaluate_policy(model, test, 1, warn=False)
    expected = [batch[0] for batch in seen]
    seen.clear()
    seedsched.evaluate(model, 1, config=run.config, greedy=True, gap=False)
    np.testing.assert_allclose([batch[0] for batch in seen], expected, atol=1e-4)


@pytest.mark.parametrize("single", [False, True])
def test_evaluation_is_that_of_eval_callbacks_last_call(single):
    run = seedsched.Scheduler(cartpole(5, "frontier"))
    model = PPO("MlpPolicy", sb3.LevelVecEnv(run.worker(0, 2)), **SMALL)
    levels = run.config.held_out(7)
    test = LevelEnv(levels=levels) if single else sb3.LevelVecEnv(levels=levels, num_envs=3)
    quiet = {"verbose": 0, "warn": False}
    scoring = EvalCallback(test, eval_freq=32, n_eval_episodes=7, deterministic=False, **quiet)
    model.learn(192, [sb3.CurriculumCallback(run), scoring])
    assert set(test.evaluation().levels) == set(levels)
    assert test.evaluation().mean == pytest.approx(scoring.last_mean_reward)


@pytest.mark.parametrize("vector", [vec_env.DummyVecEnv, vec_env.SubprocVecEnv])
def test_gymnasium_wrappers_around_ours_must_be_passed(client, vector):
    run = client.open_run("wrapped", cartpole(5, "frontier"))
    worker = run.worker(0)
    envs = vector([lambda: Monitor(flipped(gym.wrappers.TimeLimit(LevelEnv(worker), 60)))])
    model = PPO("MlpPolicy", envs, policy_kwargs={"net_arch": []})
    with torch.no_grad():  # a policy that balances the pole only on flipped observations
        model.policy.action_net.weight[1] = -1000 * torch.tensor([0.1, 0.3, 3, 1])
    with pytest.raises(seedsched.InvalidArgumentError, match="wrap="):
        seedsched.evaluate(model, 2, config=run.config)
    assert seedsched.evaluate(model, 2, config=run.config, wrap=flipped).returns == [60, 60]
    envs.close()
    client.delete_run("wrapped")


def test_a_vector_wrapper_of_the_users_own_is_refused():
    class Mine(vec_env.VecNormalize):
        pass

    run = seedsched.Scheduler(cartpole())
    model = PPO("MlpPolicy", Mine(sb3.LevelVecEnv(run.worker(0))))
    with pytest.raises(seedsched.InvalidArgumentError, match=r"behind Mine.*evaluation\(\)"):
        seedsched.evaluate(model, 2, config=run.config)


@pytest.mark.parametrize("with_callback", [True, False])
@pytest.mark.parametrize(
    "wrapper", [vec_env.VecNormalize, lambda envs: vec_env.VecFrameStack(envs, 2)]
)
def test_a_model_that_has_lost_its_wrappers_is_refused(wrapper, with_callback, tmp_path):
    run = seedsched.Scheduler(cartpole(5, "frontier"))
    model = PPO("MlpPolicy", wrapper(sb3.LevelVecEnv(run.worker(0, 2))), **SMALL)
    model.learn(64, sb3.CurriculumCallback(run) if with_callback else None).save(tmp_path / "m")
    policies = [PPO.load(tmp_path / "m")]
    if with_callback:  # which records the wrappers on the run
        policies.append(lambda batch: model.predict(batch)[0])
    for policy in policies:
        with pytest.raises(seedsched.InvalidArgumentError, match=r"Load it with|Pass the model"):
            seedsched.evaluate(policy, 2, config=run.config)


def test_a_model_that_had_no_wrappers_needs_no_environment(tmp_path):
    run = seedsched.Scheduler(cartpole(5, "frontier"))
    envs = vec_env.VecNormalize(sb3.LevelVecEnv(run.worker(0, 2)), norm_obs=False)
    model = PPO("MlpPolicy", envs, **SMALL).learn(64, sb3.CurriculumCallback(run))
    model.save(tmp_path / "m")
    policies = (model, PPO.load(tmp_path / "m").predict, lambda batch: model.predict(batch)[0])
    results = [seedsched.evaluate(policy, 4, config=run.config).returns for policy in policies]
    assert results[0] == results[1] == results[2]
