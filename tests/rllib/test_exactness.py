import copy
import json
import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.rl_module.rl_module import RLModule
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from rllib_support import (
    Dawdle,
    busy_cores,
    everything,
    mean_std_filter,
    off_centre,
    ppo,
    resumed_elsewhere,
    trace,
)
from support import built, cartpole, cli, config

import seedsched
from seedsched.rllib import ObservationNormalizer, with_curriculum

LEARNED_RETURN = 100  # on CartPole, where a random policy gets about 22
STARPILOT_MIN, STARPILOT_MAX = 2.5, 64  # the Procgen paper's bounds for normalising, on easy


def saved_at_every_iteration(job, folder, total):
    with built(job) as algorithm:
        rows = []
        paths = []
        for iteration in range(total):
            paths.append(algorithm.save_to_path(folder / str(iteration)))
            rows += trace(algorithm, 1)
    return rows, paths


def test_a_restore_at_every_iteration_in_a_new_process_is_invisible(tmp_path):
    with built(everything()) as never_saved:
        expected = trace(never_saved, 4)
    rows, paths = saved_at_every_iteration(everything(), tmp_path, 4)
    assert rows == expected
    assert resumed_elsewhere(paths, 4) == [expected[start:] for start in range(4)]


@pytest.mark.slow
def test_remote_runners_and_learner_repeat_under_load_and_resume_exactly(tmp_path):
    def job():
        return (
            everything(runners=2).learners(num_learners=1).evaluation(evaluation_num_env_runners=1)
        )

    with built(job()) as algorithm:
        expected = trace(algorithm, 3)
        algorithm.save_to_path(tmp_path)
        expected += trace(algorithm, 3)
    with built(with_dawdling(job())) as algorithm:
        with busy_cores():
            assert trace(algorithm, 2) == expected[:2]
        algorithm.restore_from_path(tmp_path)
        assert trace(algorithm, 3) == expected[3:]


@pytest.mark.slow
def test_twenty_runners_repeat_under_load_and_resume_exactly(tmp_path):
    def job():
        base = ppo(runners=20, lanes=1, batch=400).env_runners(
            env_to_module_connector=mean_std_filter
        )
        return with_curriculum(base, cartpole(), normalize_returns=True)

    with built(job()) as algorithm:
        expected = trace(algorithm, 4)
        algorithm.save_to_path(tmp_path)
        expected += trace(algorithm, 4)
    with built(with_dawdling(job())) as algorithm, busy_cores():
        assert trace(algorithm, 3) == expected[:3]
        algorithm.restore_from_path(tmp_path)
        assert trace(algorithm, 4) == expected[4:]


def with_dawdling(job):
    return job.callbacks([*job.callbacks_class, Dawdle])


def test_procgen_resumes_in_the_middle_of_its_episodes(tmp_path):
    pools = [
        {"env_name": game, "distribution_mode": "easy", "num_levels": 3}
        for game in ("starpilot", "bigfish")
    ]
    job = with_curriculum(ppo(batch=150, num_epochs=1), {"levels": pools}, normalize_returns=True)
    expected, paths = saved_at_every_iteration(job, tmp_path, 4)
    for start in (1, 3):
        restored = Algorithm.from_checkpoint(paths[start])
        assert trace(restored, 4 - start) == expected[start:]
        restored.stop()


@pytest.mark.parametrize(
    ("kind", "name"), [(DQNConfig, "CartPole-v1"), (SACConfig, "Pendulum-v1")], ids=["dqn", "sac"]
)
def test_a_replay_buffer_is_restored_exactly(kind, name, tmp_path):
    job = kind().env_runners(num_env_runners=0, num_envs_per_env_runner=2)
    job.environment(env_config={"max_episode_steps": 15})
    job.reporting(min_sample_timesteps_per_iteration=24, min_time_s_per_iteration=0)
    job.training(num_steps_sampled_before_learning_starts=16, train_batch_size_per_learner=8)
    job.training(target_network_update_freq=10).rl_module(model_config={"fcnet_hiddens": [8]})
    job = with_curriculum(job, config(5, "frontier", name, None))
    expected, paths = saved_at_every_iteration(job, tmp_path, 4)
    assert len({row["weights"] for row in expected}) == 4
    for start in (1, 2):
        restored = Algorithm.from_checkpoint(paths[start])
        assert trace(restored, 4 - start) == expected[start:]
        restored.stop()


def test_half_an_iteration_is_not_saved(tmp_path):
    class Interrupt(RLlibCallback):
        def on_sample_end(self, **_):
            raise KeyboardInterrupt

    with built(with_curriculum(ppo().callbacks(Interrupt), cartpole())) as algorithm:
        with pytest.raises(KeyboardInterrupt):
            algorithm.train()
        with pytest.raises(seedsched.InexactError, match="cut short"):
            algorithm.save_to_path(tmp_path)


def test_state_in_memory_rolls_back_too():
    with built(everything()) as algorithm:
        algorithm.train()
        state = copy.deepcopy(algorithm.get_state())
        expected = trace(algorithm, 2)
        algorithm.set_state(state)
        assert trace(algorithm, 2) == expected


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A checkpoint of the default job, after one iteration."""
    with built(with_curriculum(ppo(), cartpole())) as algorithm:
        algorithm.train()
        return algorithm.save_to_path(tmp_path_factory.mktemp("saved"))


@pytest.mark.parametrize(
    ("job", "error", "message"),
    [
        (
            lambda: with_curriculum(ppo(lanes=2), cartpole()),
            seedsched.InexactError,
            "num_envs_per_env_runner: 3 -> 2",
        ),
        (
            lambda: with_curriculum(ppo(gamma=0.5), cartpole()),
            seedsched.InexactError,
            "gamma: 0.99 -> 0.5",
        ),
        (
            lambda: with_curriculum(ppo(), cartpole(21), inexact="allow"),
            seedsched.SnapshotError,
            "level set changed",
        ),
    ],
    ids=["lanes", "gamma", "levels"],
)
def test_a_restore_into_a_changed_job_is_refused(saved, job, error, message):
    with built(job()) as algorithm:
        with pytest.raises(error, match=message):
            algorithm.restore_from_path(saved)
        assert (algorithm.iteration, algorithm.curriculum.round) == (0, 0)


def test_an_inexact_restore_that_is_allowed_warns_of_each_change(saved):
    with built(with_curriculum(ppo(lanes=2), cartpole(), inexact="allow", threads=2)) as algorithm:
        with pytest.warns(seedsched.SeedschedWarning) as caught:
            algorithm.restore_from_path(saved)
        messages = [str(w.message) for w in caught if w.category is seedsched.SeedschedWarning]
        assert any("threads: 1 -> 2" in message for message in messages)
        [about_lanes] = [message for message in messages if "threads: 1 -> 2" not in message]
        assert "start anew" in about_lanes
        assert algorithm.train()["curriculum"]["round"] == 2


def test_a_damaged_checkpoint_leaves_the_run_as_it_was(saved, tmp_path):
    damaged = shutil.copytree(saved, tmp_path / "damaged")
    snapshot = damaged / "curriculum/scheduler.snapshot"
    snapshot.write_bytes(snapshot.read_bytes()[:-1])
    with built(with_curriculum(ppo(), cartpole(), inexact="allow")) as algorithm:
        for _ in range(2):
            algorithm.curriculum.advance()
        with pytest.raises(seedsched.SnapshotError, match="damaged"):
            algorithm.restore_from_path(damaged)
        assert algorithm.curriculum.round == 2


def test_the_normaliser_merges_runners_into_the_true_moments():
    space = gym.spaces.Box(-np.inf, np.inf, (1,))
    driver, *runners = (ObservationNormalizer(space, None) for _ in range(3))
    iterations, lanes = 5, 20
    data = np.random.default_rng(0).normal(100, 2, (iterations, len(runners), lanes, 1))
    for iteration in data:
        for runner, observations in zip(runners, iteration, strict=True):
            runner(batch={}, episodes=[SingleAgentEpisode(observations=[o]) for o in observations])
        merged = driver.merge_states([runner.get_state() for runner in runners])
        for runner in runners:
            runner.set_state(merged)
    assert merged["all"]["mean"] == pytest.approx(data.mean(), rel=1e-5)
    assert merged["all"]["var"] == pytest.approx(data.var(), rel=1e-2)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """CartPole, learned with MeanStdFilter and a learning rate that has fallen to nearly 0."""
    job = ppo(lanes=8, batch=1000, minibatch_size=125, num_epochs=6, lambda_=0.95)
    job.training(lr=[[0, 0.01], [9000, 0.002], [10000, 1e-6]])
    job.env_runners(env_to_module_connector=mean_std_filter)
    job.environment(env_config={"max_episode_steps": 200})
    job = with_curriculum(job, cartpole(50, "uniform"), wrap=off_centre, normalize_returns=True)
    with built(job) as algorithm:
        for _ in range(11):
            algorithm.train()
        path = algorithm.save_to_path(tmp_path_factory.mktemp("trained"))
        return job, path, [algorithm.train()["fingerprints"] for _ in range(2)]


def test_reward_survives_a_resume_that_weights_and_optimiser_alone_would_spoil(trained, tmp_path):
    job, path, unbroken = trained

    def resumed(**restore):
        means = []
        results = []
        with built(job) as algorithm:
            algorithm.restore_from_path(**restore)
            for _ in range(2):
                means.append(
                    seedsched.evaluate(algorithm.save_to_path(tmp_path), 16, gap=False).mean
                )
                results.append(algorithm.train())
        rate = results[-1]["learners"]["default_policy"]["default_optimizer_learning_rate"]
        return [result["fingerprints"] for result in results], rate, min(means)

    fingerprints, rate, lowest = resumed(path=path)
    # The control loses the filter, and the step count behind the learning rate's schedule.
    _, control_rate, control_lowest = resumed(
        path=f"{path}/learner_group", component="learner_group"
    )

    assert fingerprints == unbroken
    assert control_rate > 1000 * rate
    assert lowest > LEARNED_RETURN
    assert control_lowest < 0.5 * lowest


def test_every_way_to_evaluate_applies_the_filter(trained):
    _, path, _ = trained
    result = seedsched.evaluate(path, 6, greedy=True)
    printed = cli("evaluate", path, "--episodes", 6, "--greedy", "--json").stdout
    assert json.loads(printed)["returns"] == result.returns

    def own_loop(act, reset):
        env = off_centre(gym.make("CartPole-v1", max_episode_steps=200))
        returns = []
        for level in result.levels:
            reset()
            observation, _ = env.reset(seed=level.start_level)
            episode_return = 0
            done = False
            while not done:
                observation, reward, terminated, truncated, _ = env.step(act(observation))
                episode_return += reward
                done = terminated or truncated
            returns.append(episode_return)
        return returns

    policy = seedsched.load_policy(path, greedy=True)
    assert own_loop(policy, policy.reset) == result.returns
    assert result.mean > LEARNED_RETURN

    # The control loads the module alone, without its filter.
    module = RLModule.from_checkpoint(f"{path}/learner_group/learner/rl_module/default_policy")

    def unfiltered(observation):
        output = module.forward_inference({"obs": torch.tensor(observation)[None]})
        return int(output["action_dist_inputs"].argmax())

    assert np.mean(own_loop(unfiltered, lambda: None)) < 0.5 * result.mean


@pytest.mark.parametrize(
    "job",
    [
        everything,
        lambda: with_curriculum(
            ppo(),
            config(5, "uniform", "Pendulum-v1", None),
            wrap=lambda env: gym.wrappers.TimeLimit(env, 9),
        ),
        lambda: with_curriculum(ppo(), config(5, game="starpilot")),
    ],
    ids=["recurrent", "continuous", "procgen"],
)
def test_evaluation_does_not_depend_on_how_many_environments_play(job, tmp_path):
    with built(job().evaluation(evaluation_interval=1, evaluation_duration=18)) as algorithm:
        in_training = algorithm.train()["evaluation"]["env_runners"]["episode_return_mean"]
        algorithm.save_to_path(tmp_path)
        training = {row.level for row in algorithm.curriculum.levels()}
    before = seedsched.generator_state()
    few = seedsched.evaluate(tmp_path, 18, num_envs=3, gap=False)
    many = seedsched.evaluate(tmp_path, 18, num_envs=16, gap=True)
    assert seedsched.generator_state() == before
    assert (few.returns, few.lengths) == (many.returns, many.lengths)
    assert in_training == pytest.approx(many.mean)
    assert not training & set(many.levels)
    assert many.interval[0] < many.mean < many.interval[1]
    assert many.gap == many.train_mean - many.mean
    listed = seedsched.evaluate(tmp_path, levels="3, 7-8")
    assert [level.start_level for level in listed.levels] == [3, 7, 8]
    if many.levels[0].env_name == "starpilot":
        normalized = (many.mean - STARPILOT_MIN) / (STARPILOT_MAX - STARPILOT_MIN)
        assert many.normalized_return == pytest.approx(normalized)
