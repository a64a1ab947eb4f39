"""Each setting in `train.config` is applied or refused."""

import functools

import pytest
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter
from support import cartpole

import seedsched
from seedsched.config.config import ConfigFile
from seedsched.rllib import obsolete_keys, with_curriculum
from seedsched.rllib.algorithm import checked_plan
from seedsched.rllib.train import build_config


def configured(settings, game="CartPole-v1", **options):
    curriculum = {"levels": [{"env_name": game, "num_levels": 4}]}
    file = ConfigFile.from_dict({"curriculum": curriculum, "train": {"config": settings}})
    return build_config(file, **options)


def test_an_old_config_gets_all_its_refusals_in_one_message():
    advice = {
        "num_workers": "use num_env_runners",
        "sgd_minibatch_size": "use minibatch_size",
        "observation_filter": "use normalize_observations",
        "model": "use model_config",
        "lrr": "did you mean 'lr'",
        "env_config": "num_levels",
        "model_config.post_fcnet_hiddens": "use head_fcnet_hiddens",
    }
    settings = {
        "num_workers": 2,
        "sgd_minibatch_size": 256,
        "observation_filter": "MeanStdFilter",
        "model": {"custom_model": "impala_cnn"},
        "lrr": 0.1,
        "env_config": {"num_levels": 0, "paint_vel_info": False},
        "model_config": {"post_fcnet_hiddens": [8], "fcnet_hiddens": [8]},
    }
    with pytest.raises(seedsched.ConfigError) as refusal:
        configured(settings, "coinrun")
    said = dict(line.strip().split(": ", 1) for line in str(refusal.value).splitlines()[1:])
    assert said.keys() == advice.keys()
    assert all(words in said[key] for key, words in advice.items())


def test_current_keys_are_applied():
    config = configured({"minibatch_size": 16, "model_config": {"fcnet_hiddens": [24]}})
    assert (config.minibatch_size, config.model_config["fcnet_hiddens"]) == (16, [24])


def test_every_successor_exists():
    configs = [PPOConfig(), APPOConfig(), DQNConfig()]
    for successor in obsolete_keys.SUCCESSORS.values():
        assert any(hasattr(config, successor.partition(".")[0]) for config in configs), successor


@pytest.mark.parametrize("config_class", [PPOConfig, APPOConfig, DQNConfig])
def test_every_key_that_rllib_marks_as_retired_has_advice(config_class):
    config = config_class()
    rllibs_mark = -1
    retired = [key for key, value in vars(config).items() if value == rllibs_mark]
    public = [key for key in retired if not key.startswith("_")]
    assert [key for key in public if not obsolete_keys.advice(key, config)] == []


def test_a_partial_as_the_connector_function_is_accepted_after_with_curriculum():
    def connector(env, spaces, device, clip):
        return MeanStdFilter(clip_by_value=clip)

    config = with_curriculum(PPOConfig(), cartpole())
    config.env_runners(env_to_module_connector=functools.partial(connector, clip=5.0))
    assert checked_plan(config).config is config


def test_a_config_in_python_is_refused_for_what_has_no_effect():
    config = PPOConfig().env_runners(observation_filter="MeanStdFilter")
    with pytest.raises(seedsched.ConfigError, match=r"no effect.*observation_filter"):
        with_curriculum(config, cartpole())
