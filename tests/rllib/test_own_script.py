"""`with_curriculum` in a script of the user's own gets what `seedsched train` gets."""

import pytest
from counter import Counter, Remembering, true_return
from ray import tune
from rllib_support import ppo
from support import built, cli, write_yaml

import seedsched
from seedsched.rllib import curriculum_callback, with_curriculum

HELD_OUT = [{"env_name": "counter", "start_level": 1, "num_levels": 4}]  # returns of 1 to 4


def levels(*names):
    return {"levels": [{"env_name": name, "start_level": 100, "num_levels": 20} for name in names]}


def counter():
    tune.register_env("counter", Counter)
    return ppo().environment("counter")


def test_out_gets_a_report_with_the_evaluations(tmp_path):
    config = counter().evaluation(evaluation_interval=1)
    with_curriculum(config, levels("counter"), out=tmp_path / "run", evaluation_levels=HELD_OUT)
    with built(config) as algorithm:
        algorithm.train()
        algorithm.save_to_path(tmp_path / "checkpoint")
        for _ in range(2):
            algorithm.restore_from_path(tmp_path / "checkpoint")
            algorithm.train()
    assert list(seedsched.load_study(tmp_path / "run").evaluations["mean"]) == [2.5, 2.5]
    cli("report", tmp_path / "run", "-o", tmp_path / "report.html")
    assert "counter" in (tmp_path / "report.html").read_text()


def test_a_trials_folder_gets_a_report(tmp_path):
    settings = tune.RunConfig(storage_path=str(tmp_path), stop={"training_iteration": 1}, verbose=0)
    space = with_curriculum(counter(), levels("counter"))
    [trial] = tune.Tuner("PPO", param_space=space, run_config=settings).fit()
    cli("report", trial.path, "-o", tmp_path / "report.html")
    assert "counter" in (tmp_path / "report.html").read_text()


def test_a_pool_that_names_another_environment_is_refused():
    with pytest.raises(seedsched.ConfigError, match="env_name: counter"):
        with_curriculum(counter(), levels("CartPole-v1")).build_algo()


def test_both_ways_at_once_are_refused():
    config = counter().callbacks(curriculum_callback(levels("counter")))
    with pytest.raises(seedsched.ConfigError, match="leave that out"):
        with_curriculum(config, levels("counter"))


@pytest.mark.parametrize("env", [Counter, Remembering])
def test_the_creator_is_called_again_only_if_episodes_would_differ(env):
    with built(with_curriculum(ppo().environment(env), levels(env.__name__))) as algorithm:
        algorithm.train()
        before = Counter.made
        algorithm.train()
        assert (Counter.made > before) == (env is Remembering)
        for episode in algorithm.last_episodes:
            assert episode.episode_return == true_return(episode.level.start_level)


def test_evaluate_follows_the_evaluation_config(tmp_path):
    changes = {"explore": False, "env_config": {"scale": 10}}
    config = counter().evaluation(evaluation_interval=1, evaluation_config=changes)
    with_curriculum(config, levels("counter"), out=tmp_path / "run", evaluation_levels=HELD_OUT)
    with (
        built(config) as algorithm,
        pytest.warns(seedsched.SeedschedWarning, match="changes 'scale'"),
    ):
        assert algorithm.train()["evaluation"]["env_runners"]["episode_return_mean"] == 25
        checkpoint = algorithm.save_to_path(tmp_path / "checkpoint")
    result = seedsched.evaluate(checkpoint)
    assert (result.mean, result.options.greedy) == (25, True)
    assert not seedsched.evaluate(checkpoint, greedy=False).options.greedy


def test_ids_that_differ_only_in_their_mission_train_together():
    names = [f"minigrid:MiniGrid-{kind}CrossingS9N1-v0" for kind in ("Simple", "Lava")]
    with (
        pytest.warns(seedsched.SeedschedWarning, match="mission"),
        built(with_curriculum(ppo(), levels(*names))) as algorithm,
    ):
        assert algorithm.train()["num_env_steps_sampled_lifetime"] == 120


def test_train_evaluates_on_another_id_too(tmp_path):
    evaluation = {"levels": [HELD_OUT[0] | {"env_name": "counter:TenTimes-v0"}]}
    settings = {"num_env_runners": 0, "train_batch_size_per_learner": 128, "num_epochs": 1}
    train = {"iterations": 1, "evaluation": evaluation, "config": settings}
    file = write_yaml(tmp_path / "run.yaml", curriculum=levels("counter:Counter-v0"), train=train)
    assert "after iteration 1: 25" in cli("train", file, "--out", tmp_path / "run").stdout
