"""Refuses GPUs that are not there, which Ray would wait for, and chooses where to evaluate."""

from __future__ import annotations

import copy

import ray
import torch
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.rl_module import RLModule

from seedsched.errors import ConfigError
from seedsched.rllib import ray_internals

_NO_GPU = "`seedsched doctor` shows what torch sees; under Slurm, ask for a GPU with --gpus"


def check_gpus(config: AlgorithmConfig, *, as_trial: bool = False) -> None:
    """Raise unless Ray's cluster, or before there is one this machine, has the config's GPUs.

    A learner in the driver's own process needs one here, unless Tune is to place that as a trial.
    """
    in_driver = config.num_learners == 0 and not as_trial
    if in_driver and config.num_gpus_per_learner and not torch.cuda.device_count():
        raise ConfigError(
            f"num_gpus_per_learner is {config.num_gpus_per_learner:g}, but torch finds no GPU. Set "
            f"it to 0, or set num_learners to 1 for another node's GPU. {_NO_GPU}"
        )
    runners = config.num_env_runners + config.evaluation_num_env_runners
    if config.num_gpus_per_env_runner and not runners:
        raise ConfigError(
            "RLlib gives num_gpus_per_env_runner only to runners in processes of their own, so set "
            "num_env_runners to 1 or more"
        )
    evaluation = config.get_evaluation_config_object() or config
    asked = {
        "num_gpus_per_learner": config.num_gpus_per_learner * max(config.num_learners, as_trial),
        "num_gpus_per_env_runner": config.num_gpus_per_env_runner * config.num_env_runners
        + evaluation.num_gpus_per_env_runner * config.evaluation_num_env_runners,
    }
    if not (total := round(sum(asked.values()), 4)):
        return
    if ray.is_initialized():
        count, place = ray_internals.most_gpus(), "Ray has"
    else:
        count, place = torch.cuda.device_count(), "torch finds"
    if total > count:
        names = " and ".join(name for name, gpus in asked.items() if gpus)
        raise ConfigError(
            f"this job needs {total:g} GPU(s) in all, but {place} {count:g}. Lower {names}; "
            f"a fraction shares one GPU. {_NO_GPU}"
        )


def on_learners_device(module: RLModule, config: AlgorithmConfig) -> RLModule:
    """Return the module, or a copy on the GPU if the learner uses one and this process has one."""
    if not (config.num_gpus_per_learner and torch.cuda.is_available()):
        return module
    index = config.local_gpu_idx if config.local_gpu_idx < torch.cuda.device_count() else 0
    return copy.deepcopy(module).to(torch.device("cuda", index))
