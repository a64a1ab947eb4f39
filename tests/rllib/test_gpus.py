"""A request for a missing GPU is refused at once. Ray would wait for the GPU forever."""

from unittest import mock

import pytest
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from rllib_support import ppo
from support import built, cartpole, refused, write_yaml

import seedsched
from seedsched.rllib import ray_internals, with_curriculum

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
    [gpu_setting] = [key for key in request_ if key.startswith("num_gpus")]
    assert f"Lower {gpu_setting}" in refused(command, file, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("request_", REQUESTS, ids=["learners", "runners"])
def test_a_script_is_refused_as_it_builds(request_):
    config = with_curriculum(PPOConfig().update_from_dict(request_), cartpole())
    with pytest.raises(seedsched.ConfigError, match=f"needs {TOO_MANY} GPU"):
        config.build_algo()


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({"num_env_runners": 3, "num_gpus_per_env_runner": 0.6}, "needs 3 GPU"),
        ({"num_learners": 2, "num_gpus_per_learner": 0.5}, "two learners on one GPU"),
    ],
)
def test_fractions_that_cannot_run_are_refused(monkeypatch, request_, cause):
    monkeypatch.setattr(ray_internals, "most_gpus", lambda: 2)
    with pytest.raises(seedsched.ConfigError, match=cause):
        with_curriculum(PPOConfig().update_from_dict(request_), cartpole()).build_algo()


def test_evaluation_leaves_the_seed_that_cuda_is_to_start_from():
    # Until CUDA starts, torch keeps only the last seed that it was given.
    with mock.patch("torch.cuda.manual_seed_all") as noted:
        torch.manual_seed(5)
        seedsched.evaluate(lambda rows: [0] * len(rows), 2, config=cartpole(), env_config={})
    assert noted.call_args.args == (5,)


def test_a_fingerprint_does_not_tell_whether_an_evaluation_started_cuda(tmp_path):
    started = {
        "is_initialized": lambda: True,
        "set_rng_state": lambda *_: None,
        "get_rng_state_all": lambda: [torch.zeros(16, dtype=torch.uint8)],
    }
    with built(with_curriculum(ppo(), cartpole())) as algorithm:
        algorithm.train()
        algorithm.save_to_path(tmp_path)
        with mock.patch.multiple(torch.cuda, **started):
            unbroken = algorithm.train()["fingerprints"]
        algorithm.restore_from_path(tmp_path)
        assert algorithm.train()["fingerprints"] == unbroken


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_learner_in_the_drivers_process_needs_a_gpu_there():
    config = with_curriculum(PPOConfig().learners(num_gpus_per_learner=1), cartpole())
    with pytest.raises(seedsched.ConfigError, match="torch finds no GPU"):
        config.build_algo()


def test_a_runner_in_the_drivers_process_would_not_use_its_gpu():
    config = PPOConfig().env_runners(num_env_runners=0, num_gpus_per_env_runner=1)
    with pytest.raises(seedsched.ConfigError, match="set num_env_runners to 1"):
        with_curriculum(config, cartpole()).build_algo()
