import os
import signal

import gymnasium as gym
import numpy as np
import psutil
import pytest
import ray
import torch
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.callbacks.callbacks import RLlibCallback
from rllib_support import ppo, trace
from support import alive, built, cartpole, config, wait_until

import seedsched
from seedsched.core.levels import HELD_OUT_START
from seedsched.envs import ProcgenEnv
from seedsched.repro.determinism import deterministic
from seedsched.rllib import CurriculumCallback, ImpalaCNN, SmallCNN, with_curriculum

SEEN = []  # what a test's callback, learner or wrapper has noted


class Spy(RLlibCallback):
    def on_episode_end(self, *, episode, env_runner, **kwargs):
        SEEN.append((env_runner.config.in_evaluation, episode.get_infos(-1)["start_level"]))


class StockAdvantages(PPOTorchLearner):
    """Notes the raw GAE as RLlib has it: its value targets less its values."""

    def _make_batch_if_necessary(self, training_data):
        chunks = [(chunk.get_infos(-1)["ticket"], len(chunk)) for chunk in training_data.episodes]
        batch = super()._make_batch_if_necessary(training_data)
        columns = batch["default_policy"]
        gae = columns["value_targets"] - self.module["default_policy"].compute_values(columns)
        row = 0
        for ticket, length in chunks:
            SEEN.append((ticket, gae[row : row + length].tolist()))
            row += length + 1  # RLlib adds a row after each chunk
        return batch


@pytest.fixture(autouse=True)
def _forget():
    SEEN.clear()


def test_ppo_trains_on_procgen_beside_the_users_callbacks():
    base = (
        ppo(lanes=4, batch=400)
        .callbacks(Spy)
        .evaluation(evaluation_interval=1, evaluation_duration=3)
    )
    with built(with_curriculum(base, config(6, game="starpilot"))) as algorithm:
        daemon = psutil.Process(algorithm.seedsched.job.daemon.current.pid)
        results = [algorithm.train() for _ in range(2)]
        rows = algorithm.curriculum.levels()
    trained = [level for in_evaluation, level in SEEN if not in_evaluation]
    assert algorithm.config.callbacks_class == [CurriculumCallback, Spy]
    assert [row.episodes for row in rows] == [trained.count(level) for level in range(6)]
    evaluated = [level for in_evaluation, level in SEEN if in_evaluation]
    held_out = [HELD_OUT_START + offset for offset in range(3)]
    assert sorted(evaluated) == sorted(held_out * len(results))
    assert all(row.score > 0 for row in rows if row.episodes)
    assert [r["curriculum"]["round"] for r in results] == [1, 2]
    assert results[-1]["curriculum"]["episodes_lifetime"] == len(trained) > 0
    assert not alive(daemon)


def test_scores_are_the_learners_raw_gae_across_iterations():
    base = ppo(batch=45, lambda_=0.9).learners(learner_class=StockAdvantages)
    with built(with_curriculum(base, cartpole(), normalize_returns=True)) as algorithm:
        episodes = []
        for _ in range(5):
            algorithm.train()
            episodes += algorithm.last_episodes
    chunk_tickets = [ticket for ticket, _ in SEEN]
    assert any(chunk_tickets.count(episode.ticket) > 1 for episode in episodes)
    for episode in episodes:
        gae = [a for ticket, chunk in SEEN if ticket == episode.ticket for a in chunk]
        assert len(gae) == episode.length == episode.episode_return
        assert episode.score == pytest.approx(np.abs(gae).mean(), rel=1e-4)


def test_evaluating_without_evaluation_runners_leaves_training_alone():
    with built(with_curriculum(ppo(), cartpole())) as algorithm:
        expected = trace(algorithm, 2)
    with built(with_curriculum(ppo(), cartpole())) as algorithm:
        first = trace(algorithm, 1)
        assert algorithm.evaluate()["env_runners"]["num_episodes"] == 10
        assert first + trace(algorithm, 1) == expected


@pytest.mark.parametrize("network", [SmallCNN, ImpalaCNN])
def test_the_networks_take_uint8(network):
    pixels = torch.randint(0, 256, (2, 64, 64, 3), dtype=torch.uint8)
    module = network()
    assert module(pixels).shape == (2, 256)
    assert torch.equal(module(pixels), module(pixels / 255))


def grey(env):
    return gym.wrappers.FrameStackObservation(gym.wrappers.TransformReward(env, np.sign), 2)


def minigrid(level):
    from minigrid.wrappers import ImgObsWrapper

    return ImgObsWrapper(gym.make(level.env_name, max_steps=20))


@pytest.mark.parametrize(
    ("curriculum", "model_config", "options"),
    [
        (config(4, game="starpilot"), {"use_lstm": True, "max_seq_len": 8}, {"model": "impala"}),
        (config(4, game="starpilot"), {}, {"model": "tiny"}),
        (config(4, game="starpilot"), {"conv_filters": [[8, 8, 8]]}, {}),
        (config(4, game="starpilot"), {}, {"wrap": grey}),
        (
            config(4, {"name": "plr", "score": "max_mc"}, "minigrid:MiniGrid-Empty-5x5-v0", None),
            {},
            {"make_env": minigrid},
        ),
        (cartpole(4, {"name": "plr", "score": "min_margin"}), {}, {}),
    ],
    ids=["impala_lstm", "tiny", "own_filters", "wrapped_procgen", "minigrid", "policy_score"],
)
def test_models_and_environments_train_and_roll_back(curriculum, model_config, options, tmp_path):
    base = ppo(lanes=1, batch=80, num_epochs=1).rl_module(model_config=model_config)
    with built(with_curriculum(base, curriculum, **options)) as algorithm:
        algorithm.train()
        algorithm.save_to_path(tmp_path / "saved")
        expected = trace(algorithm, 2)
        algorithm.restore_from_path(tmp_path / "saved")
        assert trace(algorithm, 2) == expected
        assert any(row.scored for row in algorithm.curriculum.levels())


def test_a_registered_environment_around_procgen_gets_the_levels():
    tune.register_env("mine", lambda _: grey(ProcgenEnv(env_name="maze")))
    base = ppo(lanes=1, batch=200).environment("mine").callbacks(Spy)
    pool = {"env_name": "starpilot", "distribution_mode": "easy", "seeds": [7]}
    with built(with_curriculum(base, {"levels": [pool]})) as algorithm:
        algorithm.train()
    assert set(SEEN) == {(False, 7)}


@pytest.mark.parametrize("lstm", [False, True])
def test_robust_plr_trains_on_replays_alone(lstm):
    class Trained(PPOTorchLearner):
        def _make_batch_if_necessary(self, training_data):
            replayed = sum(len(e) for e in training_data.episodes if e.get_infos(-1)["replay"])
            batch = super()._make_batch_if_necessary(training_data)
            SEEN.append((replayed, int(batch["default_policy"]["loss_mask"].sum())))
            return batch

    base = (
        ppo(batch=240)
        .learners(learner_class=Trained)
        .rl_module(model_config={"use_lstm": lstm, "max_seq_len": 8})
    )
    with built(with_curriculum(base, cartpole(100, "robust_plr"))) as algorithm:
        before = seedsched.fingerprint(algorithm.learner_group.get_weights())
        first, *later = trace(algorithm, 3)
        assert all(e.score is not None for e in algorithm.last_episodes)
    assert first["weights"] == before != later[0]["weights"]
    assert len(SEEN) == 2
    assert all(0 < trained == replayed < 240 for replayed, trained in SEEN)


def train_until(algorithm, condition):
    def train_once():
        algorithm.train()
        return condition()

    wait_until(train_once)


def appo():
    base = APPOConfig().env_runners(num_env_runners=1, num_envs_per_env_runner=2)
    return base.training(train_batch_size_per_learner=100).reporting(min_time_s_per_iteration=1)


def test_appo_is_refused_a_run_with_rounds():
    with pytest.raises(seedsched.ConfigError, match="updates: live"):
        with_curriculum(appo(), cartpole()).build_algo()


def test_appo_feeds_a_live_run(tmp_path):
    with built(with_curriculum(appo(), cartpole(5, updates="live"))) as algorithm:
        train_until(algorithm, lambda: all(row.scored for row in algorithm.curriculum.levels()))
        algorithm.save_to_path(tmp_path)
        with pytest.warns(seedsched.SeedschedWarning, match="depend on timing"):
            algorithm.restore_from_path(tmp_path)
        before = algorithm.curriculum.status().episodes
        wait_until(lambda: algorithm.train()["curriculum"]["episodes_lifetime"] > before)
    assert len(seedsched.evaluate(tmp_path, 2).returns) == 2


def dqn_with(strategy):
    base = DQNConfig().reporting(min_sample_timesteps_per_iteration=100)
    pool = {"env_name": "CartPole-v1", "num_levels": 3, "success_return": 20}
    return with_curriculum(base, {"levels": [pool], "strategy": strategy})


def test_dqn_is_refused_a_strategy_that_needs_scores():
    with pytest.raises(seedsched.ConfigError, match="frontier works with any"):
        dqn_with("plr").build_algo()


def test_an_outcome_strategy_works_with_dqn():
    with built(dqn_with("learnability")) as algorithm:
        assert algorithm.train()["curriculum"]["episodes"] > 0


@pytest.mark.slow
def test_a_killed_runner_is_replaced_and_an_outage_raises_in_the_driver():
    with built(with_curriculum(ppo(runners=2), cartpole(), timeout=2)) as algorithm:
        algorithm.train()
        [pid] = algorithm.env_runner_group.foreach_env_runner(
            lambda _: os.getpid(), local_env_runner=False, remote_worker_ids=[1]
        )
        os.kill(pid, signal.SIGKILL)
        with pytest.warns(seedsched.SeedschedWarning, match="env runner 1 failed"):
            algorithm.train()
        train_until(algorithm, lambda: {e.worker for e in algorithm.last_episodes} == {1, 2})

        algorithm.seedsched.job.daemon.stop()
        with pytest.raises(seedsched.DaemonUnavailableError):
            algorithm.train()


def test_a_checkpoint_restores_into_a_new_run_and_not_the_live_one(client, tmp_path):
    with built(
        with_curriculum(ppo(), cartpole(), client.address, run_name="live job")
    ) as algorithm:
        algorithm.train()
        algorithm.save_to_path(tmp_path / "saved")
        moved = (tmp_path / "saved").rename(tmp_path / "moved")
        copy = Algorithm.from_checkpoint(str(moved))
        # Taking turns in one process disturbs neither.
        for _ in range(2):
            assert trace(copy, 1) == trace(algorithm, 1)
        assert copy.seedsched.job.client.address != client.address
        copy.stop()
    assert client.open_run("live job").round == 3


def test_a_job_inherits_a_run_only_by_restoring_its_checkpoint(client, tmp_path):
    def job():
        return built(with_curriculum(ppo(), cartpole(), client.address, run_name="same name"))

    with job() as first:
        expected = trace(first, 1)
        first.save_to_path(tmp_path)
    with job() as second, pytest.warns(seedsched.SeedschedWarning, match="another job's"):
        assert trace(second, 1) == expected
    assert client.open_run("same name").round == 1
    with job() as resumed:
        resumed.restore_from_path(tmp_path)
        resumed.train()
    rounds = [run.round for run in client.list_runs() if run.name.startswith("same name")]
    assert rounds == [2, 1]


@pytest.mark.slow
def test_tune_gives_each_trial_a_run_and_restores_it(client, tmp_path):
    class CrashOnce(RLlibCallback):
        def on_train_result(self, *, algorithm, **kwargs):
            if (
                algorithm.config.lr == 0.002
                and algorithm.iteration == 3
                and not (tmp_path / "crashed").exists()
            ):
                (tmp_path / "crashed").touch()
                raise RuntimeError("the trial dies")

    space = with_curriculum(
        ppo().callbacks(CrashOnce), cartpole(seed=0), client.address, run_name="sweep"
    )
    settings = tune.RunConfig(
        name="sweep",
        storage_path=str(tmp_path),
        stop={"training_iteration": 4},
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1),
        verbose=0,
    )
    space.training(lr=tune.grid_search([0.001, 0.002]))
    assert tune.Tuner("PPO", param_space=space, run_config=settings).fit().num_errors == 1
    rounds = [run.round for run in client.list_runs() if run.name.startswith("sweep-")]
    assert sorted(rounds) == [3, 4]

    results = tune.Tuner.restore(str(tmp_path / "sweep"), "PPO", resume_errored=True).fit()

    [resumed] = [result for result in results if result.config["lr"] == 0.002]
    with built(with_curriculum(ppo(lr=0.002), cartpole())) as unbroken:
        assert resumed.metrics["fingerprints"] == trace(unbroken, 4)[-1]["fingerprints"]
    assert "curriculum/effective_levels" in resumed.metrics_dataframe
    copy = Algorithm.from_checkpoint(resumed.checkpoint.path)
    assert copy.curriculum.round == 4
    copy.stop()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: with_curriculum(PPOConfig().environment("Pendulum-v1"), cartpole()),
            "Leave it out",
        ),
        (
            lambda: with_curriculum(PPOConfig(), cartpole()).env_runners(sample_timeout_s=5),
            "slow runner",
        ),
        (
            lambda: with_curriculum(
                PPOConfig().environment(env_config={"num_levels": 0}), config()
            ),
            "budget",
        ),
        (lambda: with_curriculum(PPOConfig(), config(), model="imapla"), "did you mean 'impala'"),
    ],
)
def test_settings_that_break_a_promise_are_refused_before_anything_starts(make, message):
    actors = len(ray._private.state.actors())
    with pytest.raises(seedsched.ConfigError, match=message):
        make().build_algo()
    assert len(ray._private.state.actors()) == actors


def test_discrete_observations_are_flattened_and_envs_reach_callbacks():
    def look(*, env, **kwargs):
        SEEN.append(env.envs[0].spec.id)

    base = ppo().callbacks(on_episode_end=look)
    with built(with_curriculum(base, config(5, "plr", "FrozenLake-v1", None))) as algorithm:
        assert algorithm.train()["curriculum"]["episodes"] == len(SEEN)
    assert set(SEEN) == {"FrozenLake-v1"}


class FailsOnce(gym.Wrapper):
    def step(self, action):
        SEEN.append(action)
        if len(SEEN) == 100:
            raise RuntimeError("the simulator crashed")
        return super().step(action)


def test_a_failed_environment_is_replaced_with_a_warning():
    base = ppo().fault_tolerance(restart_failed_sub_environments=True)
    with built(with_curriculum(base, cartpole(strategy="uniform"), wrap=FailsOnce)) as algorithm:
        with pytest.warns(seedsched.SeedschedWarning, match="environment failed"):
            algorithm.train()
        assert algorithm.train()["curriculum"]["episodes"] > 0


def noisy(env):
    rng = np.random.default_rng()
    return gym.wrappers.TransformReward(env, lambda reward: reward + rng.random())


def test_an_environment_that_does_not_replay_resumes_only_if_allowed(tmp_path):
    with built(with_curriculum(ppo(), cartpole(), wrap=noisy)) as algorithm:
        algorithm.train()
        algorithm.save_to_path(tmp_path)
        with pytest.raises(seedsched.InexactError, match="more than its seed"):
            algorithm.restore_from_path(tmp_path)
    with built(with_curriculum(ppo(), cartpole(), wrap=noisy, inexact="allow")) as algorithm:
        with pytest.warns(seedsched.SeedschedWarning, match="start anew"):
            algorithm.restore_from_path(tmp_path)
        assert algorithm.train()["curriculum"]["round"] == 2


def test_the_jobs_own_daemon_is_started_again_and_the_weights_are_the_same():
    def kill_the_daemon(**kwargs):
        pid = os.environ.pop("DOOMED", None)
        if pid:
            os.kill(int(pid), signal.SIGKILL)

    with built(with_curriculum(ppo(), cartpole())) as algorithm:
        expected = trace(algorithm, 3)
    base = ppo().callbacks(on_episode_end=kill_the_daemon)
    with (
        built(with_curriculum(base, cartpole())) as algorithm,
        pytest.warns(seedsched.SeedschedWarning, match="status -9, and it was started again"),
    ):
        rows = trace(algorithm, 1)
        os.environ["DOOMED"] = str(algorithm.seedsched.job.daemon.current.pid)
        assert rows + trace(algorithm, 2) == expected


def test_checkpoints_open_by_uri_and_by_relative_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    remote = "fsspec+memory://bucket/saved"
    with built(with_curriculum(ppo(), cartpole())) as algorithm:
        algorithm.save_to_path("saved")
        algorithm.save_to_path(remote)
    expected = seedsched.evaluate("saved", 2)
    assert seedsched.evaluate((tmp_path / "saved").as_uri(), 2) == expected
    assert seedsched.evaluate(remote, 2) == expected
    assert seedsched.load_policy(remote)(np.zeros(4, np.float32)) in (0, 1)
    with pytest.raises(seedsched.SeedschedError, match="cannot open"):
        seedsched.evaluate("nowhere://saved")
    restored = type(algorithm).from_checkpoint("saved")
    assert restored.train()["curriculum"]["round"] == 1
    restored.stop()


def test_a_job_leaves_the_settings_of_the_users_process_alone():
    def settings():
        cudnn = torch.backends.cudnn
        modes = torch.get_deterministic_debug_mode(), cudnn.deterministic, cudnn.benchmark
        return torch.get_num_threads(), *modes, os.environ.get("CUBLAS_WORKSPACE_CONFIG")

    with deterministic(3):  # which puts back what the test changes
        torch.set_deterministic_debug_mode(0)
        torch.backends.cudnn.deterministic = False
        before = settings()
        config = PPOConfig().env_runners(num_env_runners=0).training(num_epochs=1)
        config.training(train_batch_size_per_learner=128)
        levels = [{"env_name": "CartPole-v1", "num_levels": 3}]
        algorithm = with_curriculum(config, {"levels": levels}).build_algo()
        try:
            algorithm.train()
            system = algorithm.system()
        finally:
            algorithm.stop()
        assert settings() == before
    assert (system["threads"], system["deterministic_algorithms"]) == (1, True)
