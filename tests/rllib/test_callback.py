"""`curriculum_callback`. These tests also run on an old Ray, which `with_curriculum` refuses."""

import contextlib
import csv
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import ray
from counter import Counter, Remembering, true_return
from gymnasium.wrappers import DtypeObservation, NormalizeObservation, NormalizeReward
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from support import built, cli, wait_until

import seedsched
from seedsched.daemon.connection import Connection
from seedsched.envs import ProcgenEnv
from seedsched.rllib import curriculum_callback

SEEDS = range(100, 120)
LANES = 3
BATCH_STEPS = 120


def levels(name="counter", **settings):
    pool = {"env_name": name, "start_level": SEEDS.start, "num_levels": len(SEEDS)}
    return {"levels": [pool], **settings}


def ppo(*callbacks, env="counter", runners=0, creator=Counter):
    tune.register_env("counter", creator)
    return (
        PPOConfig()
        .environment(env)
        .env_runners(
            num_env_runners=runners, num_envs_per_env_runner=LANES, num_cpus_per_env_runner=0
        )
        .training(train_batch_size_per_learner=BATCH_STEPS, minibatch_size=60, num_epochs=1)
        .rl_module(model_config={"fcnet_hiddens": [8]})
        .callbacks(list(callbacks))
    )


def check_episodes(algorithm):
    assert len(algorithm.last_episodes) > 10
    for episode in algorithm.last_episodes:
        seed = episode.level.start_level
        assert seed in SEEDS
        assert (episode.episode_return, episode.length) == (true_return(seed), 2 + seed % 3)


def table(path):
    with open(path) as file:
        return list(csv.DictReader(file))


def workers_that_played(algorithm):
    return {episode.worker for episode in algorithm.last_episodes}


def weights_of(algorithm):
    return seedsched.fingerprint(algorithm.learner_group.get_weights())


def evaluated(result):
    return result["env_runners"]["episode_return_mean"]


@pytest.mark.parametrize(
    ("env", "name", "runners"),
    [("counter", "counter", 2), (Counter, "Counter", 0), ("Counter-v0", "Counter-v0", 0)],
    ids=["creator", "class", "id"],
)
def test_the_users_environment_plays_the_levels(env, name, runners):
    with built(ppo(curriculum_callback(levels(name)), env=env, runners=runners)) as algorithm:
        for round in (1, 2):
            figures = algorithm.train()["curriculum"]
            assert figures["round"] == algorithm.curriculum.round == round
            check_episodes(algorithm)
        assert workers_that_played(algorithm) == ({1, 2} if runners else {0})


def test_a_sample_calls_the_daemon_far_less_often_than_it_ends_an_episode(monkeypatch):
    calls = []
    real_call = Connection.call

    def counted(connection, *arguments, **options):
        calls.append(arguments)
        return real_call(connection, *arguments, **options)

    with built(ppo(curriculum_callback(levels()))) as algorithm:
        algorithm.train()
        monkeypatch.setattr(Connection, "call", counted)
        algorithm.train()
        assert len(algorithm.last_episodes) > 30
        assert 0 < len(calls) < 10


def test_episodes_before_an_interrupted_sample_still_count():
    class Interrupt(RLlibCallback):
        ended = 0

        def on_episode_end(self, **_):
            self.ended += 1
            if self.ended == 10:
                raise KeyboardInterrupt

    with built(ppo(curriculum_callback(levels()), Interrupt)) as algorithm:
        with pytest.raises(KeyboardInterrupt):
            algorithm.train()
        assert algorithm.curriculum.status().pending >= 10


def test_procgen_plays_the_levels():
    pool = {"env_name": "starpilot", "distribution_mode": "easy", "start_level": 7, "num_levels": 3}
    # RLlib's own CNN takes only floats.
    tune.register_env("game", lambda config: DtypeObservation(ProcgenEnv(config), np.float32))
    config = ppo(curriculum_callback({"levels": [pool]}), env="game")
    config.rl_module(model_config={"conv_filters": [[4, 8, 8]], "head_fcnet_hiddens": [8]})
    config.training(train_batch_size_per_learner=600)
    with built(config) as algorithm:
        algorithm.train()
        played = {episode.level.start_level for episode in algorithm.last_episodes}
        assert played and played <= {7, 8, 9}


@pytest.mark.parametrize("kind", ["dqn", "appo"])
def test_other_algorithms_train(kind):
    tune.register_env("counter", Counter)
    config = DQNConfig() if kind == "dqn" else APPOConfig()
    config.environment("counter").env_runners(num_env_runners=0)
    config.reporting(min_sample_timesteps_per_iteration=100, min_time_s_per_iteration=0)
    curriculum = levels(updates="rounds" if kind == "dqn" else "live")
    with built(config.callbacks(curriculum_callback(curriculum))) as algorithm:
        algorithm.train()
        assert algorithm.curriculum.status().episodes > 10
        for row in algorithm.curriculum.levels():
            assert not row.episodes or row.mean_return == true_return(row.level.start_level)


def test_the_callback_changes_nothing_else_about_the_algorithm():
    with built(ppo().debugging(seed=3)) as stock:
        stock_settings = stock.config.to_dict()
        stock_weights = weights_of(stock)
    with built(ppo(curriculum_callback(levels())).debugging(seed=3)) as algorithm:
        settings = algorithm.config.to_dict()
        changed = {key for key in settings if repr(settings[key]) != repr(stock_settings.get(key))}
        assert changed == {"callbacks"}
        assert weights_of(algorithm) == stock_weights


@pytest.mark.parametrize("first", [True, False])
def test_the_users_callback_sees_the_round_and_can_steer(first):
    class Steer(RLlibCallback):
        def on_train_result(self, *, algorithm, result, **kwargs):
            result["seen"] = result["curriculum"]["round"]
            algorithm.curriculum.set_weights([1] + [0] * (len(SEEDS) - 1))

    callbacks = [Steer, curriculum_callback(levels(strategy="uniform"))]
    if not first:
        callbacks.reverse()
    with built(ppo(*callbacks)) as algorithm:
        assert [algorithm.train()["seen"] for _ in range(3)] == [1, 2, 3]
        assert {episode.level.start_level for episode in algorithm.last_episodes} == {SEEDS[0]}


def test_episodes_that_rllib_drops_do_not_count():
    config = ppo(curriculum_callback(levels())).env_runners(batch_mode="complete_episodes")
    with built(config.env_runners(gym_env_vectorize_mode=gym.VectorizeMode.SYNC)) as algorithm:
        for _ in range(3):
            algorithm.train()
            check_episodes(algorithm)


def test_the_users_vector_wrappers_and_calls_still_work():
    class Wrap(RLlibCallback):
        def on_environment_created(self, *, env_runner, **kwargs):
            env_runner.env = gym.wrappers.vector.TransformReward(
                env_runner.env, lambda rewards: np.full_like(rewards, -1)
            )

    with built(ppo(curriculum_callback(levels()), Wrap)) as algorithm:
        figures = algorithm.train()["env_runners"]
        assert figures["episode_return_mean"] == pytest.approx(-figures["episode_len_mean"])
        vector = algorithm.env_runner.env.unwrapped
        vector.set_attr("scale", 0)
        assert vector.get_attr("scale") == (0,) * LANES
        assert len(vector.call("observe")) == LANES
        algorithm.train()
        assert not any(episode.episode_return for episode in algorithm.last_episodes)


def test_an_environment_that_fails_is_replaced_if_rllib_is_set_to():
    class Failing(Counter):
        steps = 0

        def step(self, action):
            self.steps += 1
            if self.steps % 45 == 0:
                raise RuntimeError("the simulator is gone")
            return super().step(action)

    config = ppo(curriculum_callback(levels(strategy="uniform")), creator=Failing)
    with built(config.fault_tolerance(restart_failed_sub_environments=True)) as algorithm:
        for _ in range(3):
            algorithm.train()
            check_episodes(algorithm)


def test_the_callback_joins_a_daemon(daemon, client):
    callback = curriculum_callback(levels(), daemon.address, run_name="joined")
    with built(ppo(callback)) as algorithm:
        algorithm.train()
        count = len(algorithm.last_episodes)
    assert client.open_run("joined").status().episodes == count
    client.delete_run("joined")


@pytest.mark.parametrize("way", ["from_checkpoint", "restore_from_path", "restore", "set_state"])
def test_each_way_of_restoring_brings_back_the_scheduler(tmp_path, way):
    config = ppo(curriculum_callback(levels()))
    with contextlib.ExitStack() as stack:
        algorithm = stack.enter_context(built(config))
        for _ in range(2):
            algorithm.train()
        saved = repr(algorithm.curriculum.levels())
        state = algorithm.get_state()
        if way == "restore":
            algorithm.save(str(tmp_path))
        else:
            algorithm.save_to_path(tmp_path)
        algorithm.train()
        assert repr(algorithm.curriculum.levels()) != saved
        if way == "from_checkpoint":
            algorithm = Algorithm.from_checkpoint(str(tmp_path))
            stack.callback(algorithm.stop)
        elif way == "set_state":
            algorithm.set_state(state)
        else:
            getattr(algorithm, way)(str(tmp_path))
        assert repr(algorithm.curriculum.levels()) == saved
        assert algorithm.train()["curriculum"]["round"] == 3
        check_episodes(algorithm)


def test_a_checkpoint_of_other_levels_is_refused(tmp_path):
    with built(ppo(curriculum_callback(levels()))) as algorithm:
        algorithm.train()
        algorithm.save_to_path(tmp_path)
    other = {"levels": [{"env_name": "counter", "num_levels": 5}]}
    with built(ppo(curriculum_callback(other))) as algorithm:
        weights = weights_of(algorithm)
        with pytest.raises(seedsched.SeedschedError, match="levels"):
            algorithm.restore_from_path(str(tmp_path))
        assert weights_of(algorithm) == weights
        assert len(algorithm.curriculum.levels()) == 5


@pytest.mark.parametrize("runners", [0, 2, None], ids=["local", "remote", "training_runner"])
def test_evaluation_plays_held_out_levels_and_leaves_the_run_alone(tmp_path, runners):
    # Four of these are played, with the returns 1, 2, 3 and 4.
    held_out = [{"env_name": "counter", "seeds": [1, 8, 2, 9, 3, 10, 4, 11]}]
    config = ppo(curriculum_callback(levels(), out=tmp_path, evaluation_levels=held_out))
    config.evaluation(evaluation_duration=4)
    if runners is not None:
        config.evaluation(evaluation_interval=100, evaluation_num_env_runners=runners)
    with built(config) as algorithm:
        episodes = 0
        for _ in range(2):
            algorithm.train()
            check_episodes(algorithm)
            episodes += len(algorithm.last_episodes)
            mean = evaluated(algorithm.evaluate())
            if runners:  # RLlib asks a fast remote runner for more episodes than its share
                assert 1 <= mean <= 4
            else:
                assert mean == 2.5
        assert algorithm.curriculum.status().episodes == episodes
    assert [row["mean"] for row in table(tmp_path / "evaluations.csv")] == ["2.5", "2.5"]


def test_a_second_evaluation_at_the_same_steps_is_kept_beside_the_curve(tmp_path):
    config = ppo(curriculum_callback(levels(), out=tmp_path))
    config.evaluation(evaluation_interval=1, evaluation_duration=4)
    with built(config) as algorithm:
        first = evaluated(algorithm.train()["evaluation"])
        second = evaluated(algorithm.evaluate())
    rows = table(tmp_path / "evaluations.csv")
    assert [(row["name"], float(row["mean"])) for row in rows] == [
        ("", first),
        ("number 2", second),
    ]


def test_the_callback_evaluates_on_another_id(tmp_path):
    held_out = [{"env_name": "TenTimes-v0", "start_level": 1, "num_levels": 4}]
    callback = curriculum_callback(levels("Counter-v0"), out=tmp_path, evaluation_levels=held_out)
    config = ppo(callback, env="Counter-v0").evaluation(
        evaluation_interval=1, evaluation_duration=4
    )
    with built(config) as algorithm:
        assert evaluated(algorithm.train()["evaluation"]) == 25
    assert len(table(tmp_path / "evaluations.csv")) == 1


@pytest.mark.parametrize("when", ["while_idle", "as_it_is_called"])
def test_a_runner_that_died_plays_again(when):
    with built(ppo(curriculum_callback(levels(strategy="uniform")), runners=2)) as algorithm:
        algorithm.train()
        process = algorithm.env_runner_group.foreach_env_runner(
            lambda _: ray.get_runtime_context().current_actor, local_env_runner=False
        )[0]
        ray.kill(process, no_restart=False)

        def is_back():
            with contextlib.suppress(ray.exceptions.RayActorError):
                return ray.get(
                    process.apply.remote(lambda runner: not hasattr(runner, "seedsched"))
                )

        if when == "while_idle":
            wait_until(is_back)
        algorithm.train()
        if when == "while_idle":
            assert workers_that_played(algorithm) == {1, 2}

        def both_play():
            algorithm.train()
            return workers_that_played(algorithm) == {1, 2}

        wait_until(both_play)
        check_episodes(algorithm)


def test_an_environment_that_forgets_its_episodes_is_reused():
    with built(ppo(curriculum_callback(levels("Counter")), env=Counter)) as algorithm:
        before = Counter.made
        algorithm.train()
        assert Counter.made == before


def test_an_environment_that_remembers_is_made_anew_for_each_episode():
    with (
        pytest.warns(seedsched.SeedschedWarning, match="each episode gets a new one"),
        built(ppo(curriculum_callback(levels("Remembering")), env=Remembering)) as algorithm,
    ):
        algorithm.train()
        check_episodes(algorithm)


def test_a_normaliser_keeps_its_statistics():
    config = ppo(curriculum_callback(levels()), creator=lambda _: NormalizeObservation(Counter()))
    with built(config) as algorithm:
        algorithm.train()
        check_episodes(algorithm)
        for env in algorithm.env_runner.env.unwrapped.envs:
            assert env.get_wrapper_attr("obs_rms").count > 40


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (lambda: ppo(curriculum_callback(levels(strategy="plr"))), "with_curriculum"),
        (lambda: ppo(curriculum_callback(levels("maze_env"))), "env_name: counter"),
        (lambda: ppo(curriculum_callback(levels("CartPole-v1"))), "env_name: counter"),
        (lambda: ppo(curriculum_callback(levels("coinrun"))), "ProcgenEnv"),
        (
            lambda: ppo(
                curriculum_callback(levels("Counter-v0")), creator=lambda _: gym.make("TenTimes-v0")
            ),
            "env_name: counter",
        ),
        (
            lambda: ppo(
                curriculum_callback(levels(), evaluation_levels=levels("Acrobot-v1")["levels"])
            ),
            "env_name: counter",
        ),
        (
            lambda: ppo(
                curriculum_callback(levels()), creator=lambda _: NormalizeReward(Counter())
            ),
            "no fixed unit",
        ),
        (
            lambda: ppo(
                curriculum_callback(levels()), creator=lambda _: NormalizeObservation(Remembering())
            ),
            "MeanStdFilter",
        ),
        (lambda: ppo(*[curriculum_callback(levels())] * 2), "one curriculum_callback"),
    ],
    ids=[
        "scores",
        "other_name",
        "other_id",
        "game",
        "id_of_the_same_class",
        "evaluation_name",
        "rewards",
        "statistics",
        "twice",
    ],
)
def test_a_mistake_names_its_fix(config, cause):
    with pytest.raises(seedsched.ConfigError, match=cause):
        config().build_algo()


@pytest.mark.skipif(ray.__version__ >= "2.60", reason="needs a Ray that is not tested")
def test_with_curriculum_names_the_callback_on_another_ray():
    with pytest.raises(seedsched.MissingDependencyError, match="curriculum_callback"):
        from seedsched.rllib import with_curriculum

        with_curriculum(ppo(), levels())


def test_out_is_a_run_folder_that_a_resume_continues(tmp_path):
    out = tmp_path / "run"
    held_out = [{"env_name": "counter", "start_level": 1, "num_levels": 4}]
    config = ppo(curriculum_callback(levels(), out=out, evaluation_levels=held_out))
    config.evaluation(evaluation_interval=1, evaluation_duration=4)
    episodes = []
    with built(config) as algorithm:
        algorithm.train()
        episodes += algorithm.last_episodes
        algorithm.save_to_path(tmp_path / "checkpoint")
        algorithm.train()
        algorithm.restore_from_path(str(tmp_path / "checkpoint"))
        algorithm.train()
    with built(config) as algorithm:
        algorithm.restore_from_path(str(tmp_path / "checkpoint"))
        algorithm.train()
        episodes += algorithm.last_episodes
    logged = [int(row["start_level"]) for row in table(out / "episodes.csv")]
    assert logged == [episode.level.start_level for episode in episodes]
    first, second = (int(row["env_steps"]) for row in table(out / "progress.csv"))
    for steps in (first, second - first):
        assert BATCH_STEPS <= steps < BATCH_STEPS + LANES  # the lanes step together
    assert [row["mean"] for row in table(out / "evaluations.csv")] == ["2.5", "2.5"]
    assert "counter" in cli("status", out).stdout


def test_from_checkpoint_continues_the_folder_unless_its_job_is_alive(tmp_path):
    def train_a_copy():
        copy = Algorithm.from_checkpoint(str(tmp_path / "checkpoint"))
        try:
            copy.train()
        finally:
            copy.stop()

    with built(ppo(curriculum_callback(levels(), out=tmp_path / "run"))) as algorithm:
        algorithm.train()
        algorithm.save_to_path(tmp_path / "checkpoint")
        with pytest.warns(seedsched.SeedschedWarning, match="writes none"):
            train_a_copy()
        algorithm.train()
        algorithm.save_to_path(tmp_path / "checkpoint")
    train_a_copy()
    assert len(table(tmp_path / "run/progress.csv")) == 3


def test_a_used_folder_is_refused_or_set_aside(tmp_path):
    def train(**options):
        with built(ppo(curriculum_callback(levels(), out=tmp_path, **options))) as algorithm:
            algorithm.train()

    train()
    with pytest.raises(seedsched.RunExistsError, match="start_again=True"):
        train()
    train(start_again=True)
    assert len(table(tmp_path / "progress.csv")) == 1
    assert len(table(tmp_path / "earlier_1/progress.csv")) == 1


def test_tune_gives_each_trial_a_seed_a_run_folder_and_its_state_back(tmp_path):
    class FailOnce(RLlibCallback):
        def on_train_result(self, *, algorithm, **kwargs):
            mark = tmp_path / "failed"
            if algorithm.iteration == 2 and not mark.exists():
                mark.touch()
                raise RuntimeError("the node is gone")

    settings = tune.RunConfig(
        storage_path=str(tmp_path),
        stop={"training_iteration": 3},
        verbose=0,
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1),
        failure_config=tune.FailureConfig(max_failures=1),
    )
    space = ppo(curriculum_callback(levels()), FailOnce)
    search = tune.TuneConfig(num_samples=2)
    results = tune.Tuner("PPO", param_space=space, run_config=settings, tune_config=search).fit()
    assert results.errors == []
    assert (tmp_path / "failed").exists()
    assert len({result.metrics["curriculum"]["seed"] for result in results}) == 2
    for result in results:
        assert result.metrics["curriculum"]["round"] == 3
        rows = table(Path(result.path, "seedsched", "episodes.csv"))
        rounds = [int(row["round"]) for row in rows]
        assert rounds == sorted(rounds)
        assert set(rounds) == {0, 1, 2}
        assert "counter" in cli("status", result.path).stdout
