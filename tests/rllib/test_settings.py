"""Each setting in `train.config` is applied or refused."""

import pytest
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from support import cartpole

import seedsched
from seedsched.config.config import ConfigFile
from seedsched.rllib import obsolete_keys, with_curriculum
from seedsched.rllib.plan import Plan, RunnerEnv
from seedsched.rllib.train import build_config

# The kinds of setting that configs for Ray 0.8 have, such as the NeurIPS Procgen starter kit's.
OLD_STYLE = {
    "use_pytorch": True,
    "num_workers": 2,
    "num_envs_per_worker": 12,
    "num_gpus": 0,
    "train_batch_size": 2048,
    "sgd_minibatch_size": 256,
    "num_sgd_iter": 3,
    "lr_schedule": None,
    "vf_share_layers": True,
    "soft_horizon": False,
    "horizon": None,
    "observation_filter": "NoFilter",
    "exploration_config": {"type": "StochasticSampling"},
    "memory_per_worker": 0,
    "env_config": {"use_sequential_levels": False, "paint_vel_info": False},
}


def configured(settings, game="CartPole-v1", **options):
    curriculum = {"levels": [{"env_name": game, "num_levels": 4}]}
    file = ConfigFile.from_dict({"curriculum": curriculum, "train": {"config": settings}})
    return build_config(file, **options)


def test_retired_keys_with_one_successor_are_applied():
    schedule = [[0, 0.01], [1000, 0.001]]
    settings = {
        "sgd_minibatch_size": 16,
        "observation_filter": "MeanStdFilter",
        "model": {"fcnet_hiddens": [24], "post_fcnet_hiddens": [8]},
        "lr": 0.5,
        "lr_schedule": schedule,
    }
    config = configured(settings)
    assert (config.minibatch_size, config.lr) == (16, schedule)
    pipeline = config.build_env_to_module_connector(env=RunnerEnv(Plan(config), 1))
    assert "ObservationNormalizer" in repr(pipeline)
    assert config.model_config["fcnet_hiddens"] == [24]
    assert config.model_config["head_fcnet_hiddens"] == [8]


def test_an_old_config_gets_all_its_refusals_in_one_message():
    mistakes = {
        "clip_rewards": True,
        "horizon": 1000,
        "model": {"custom_model": "impala_cnn"},
        "lrr": 0.1,
        "env_config": {"num_levels": 0, "env_name": "coinrun"},
    }
    with pytest.raises(seedsched.ConfigError) as refusal:
        configured(OLD_STYLE | mistakes, "coinrun")
    assert sorted(line.split(":")[0].strip() for line in str(refusal.value).splitlines()[1:]) == [
        "clip_rewards",
        "env_config.env_name",
        "env_config.num_levels",
        "horizon",
        "lrr",
        "model.custom_model",
    ]
    config = configured(OLD_STYLE, "coinrun")
    assert (config.num_env_runners, config.num_envs_per_env_runner) == (2, 12)
    assert (config.minibatch_size, config.num_epochs) == (256, 3)


def test_a_key_and_its_successor_may_not_disagree():
    with pytest.raises(seedsched.ConfigError, match="keep one"):
        configured({"minibatch_size": 64, "sgd_minibatch_size": 32})


def test_every_successor_exists_and_every_key_that_rllib_marks_as_retired_is_known():
    configs = [PPOConfig(), APPOConfig(), DQNConfig()]
    for successor in obsolete_keys.SUCCESSORS.values():
        assert any(hasattr(config, successor.partition(".")[0]) for config in configs), successor
    marked = {(key, config) for config in configs for key, v in vars(config).items() if v == -1}
    unknown = {
        key for key, config in marked if key[0] != "_" and not obsolete_keys.advice(key, config)
    }
    assert unknown == set()


def test_a_config_in_python_is_refused_for_what_has_no_effect():
    config = PPOConfig().env_runners(observation_filter="MeanStdFilter")
    with pytest.raises(seedsched.ConfigError, match=r"no effect.*observation_filter"):
        with_curriculum(config, cartpole())
