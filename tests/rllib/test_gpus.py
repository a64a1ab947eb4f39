"""A GPU that is not there is refused at once. Ray would wait for it without end."""

import pytest
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from support import cartpole, refused, write_yaml

import seedsched
from seedsched.rllib import with_curriculum

TOO_MANY = torch.cuda.device_count() + 1
REQUESTS = [
    {"num_learners": TOO_MANY, "num_gpus_per_learner": 1},
    {"num_env_runners": TOO_MANY, "num_gpus_per_env_runner": 1},
]


@pytest.mark.parametrize("command", ["train", "compare"])
@pytest.mark.parametrize("request_", REQUESTS, ids=["learners", "runners"])
def test_a_command_names_the_setting_and_writes_nothing(tmp_path, command, request_):
    train = {"iterations": 1, "config": request_}
    file = write_yaml(tmp_path / "run.yaml", curriculum=cartpole().to_dict(), train=train)
    assert f"Lower {[*request_][-1]}" in refused(command, file, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("request_", REQUESTS, ids=["learners", "runners"])
def test_a_script_is_refused_as_it_builds(request_):
    config = with_curriculum(PPOConfig().update_from_dict(request_), cartpole())
    with pytest.raises(seedsched.ConfigError, match=f"needs {TOO_MANY} GPU"):
        config.build_algo()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_learner_in_the_drivers_process_needs_a_gpu_there():
    config = with_curriculum(PPOConfig().learners(num_gpus_per_learner=1), cartpole())
    with pytest.raises(seedsched.ConfigError, match="torch finds no GPU"):
        config.build_algo()


def test_a_runner_in_the_drivers_process_would_not_use_its_gpu():
    config = PPOConfig().env_runners(num_env_runners=0, num_gpus_per_env_runner=1)
    with pytest.raises(seedsched.ConfigError, match="set num_env_runners to 1"):
        with_curriculum(config, cartpole()).build_algo()
