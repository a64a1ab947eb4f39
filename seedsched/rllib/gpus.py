"""Refuses GPUs that Ray would wait for without end, and chooses where to evaluate."""

from __future__ import annotations

import copy
import math
import os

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
    if config.num_learners > 1 and 0 < config.num_gpus_per_learner <= 0.5:
        raise ConfigError(
            f"with num_gpus_per_learner={config.num_gpus_per_learner:g}, Ray would put two "
            "learners on one GPU, which NCCL does not allow. Give each a whole GPU, or use one"
        )
    shares = {
        "num_gpus_per_learner": [config.num_gpus_per_learner] * max(config.num_learners, as_trial),
        "num_gpus_per_env_runner": [config.num_gpus_per_env_runner] * config.num_env_runners
        + [evaluation.num_gpus_per_env_runner] * config.evaluation_num_env_runners,
    }
    needed = _gpus_for([share for each in shares.values() for share in each if share])
    if not needed:
        return
    if ray.is_initialized():
        count, place = ray_internals.most_gpus(), "Ray has"
    else:
        count, place = torch.cuda.device_count(), "torch finds"
    if needed > count:
        names = " and ".join(name for name, each in shares.items() if any(each))
        raise ConfigError(
            f"this job needs {needed} GPU(s) in all, but {place} {count:g}. Lower {names}; "
            f"fractions share a GPU, but none is split over two. {_NO_GPU}"
        )


def _gpus_for(shares: list[float]) -> int:
    """Return how many GPUs these processes take, if each goes to the first that has room."""
    free: list[float] = []
    for share in sorted(shares, reverse=True):
        place = next((n for n, room in enumerate(free) if share <= room + 1e-6), None)
        if place is None:
            free += [0.0] * (math.ceil(share) - 1) + [math.ceil(share) - share]
        else:
            free[place] -= share
    return len(free)


def on_learners_device(module: RLModule, config: AlgorithmConfig) -> RLModule:
    """Return the module, or a copy on the GPU if the learner uses one and this process has one."""
    if not (config.num_gpus_per_learner and torch.cuda.is_available()):
        return module
    index = config.local_gpu_idx if config.local_gpu_idx < torch.cuda.device_count() else 0
    if ray.is_initialized() and ray.get_runtime_context().get_actor_id():
        # A trial may see GPUs that Ray has given to others.
        given = [str(each) for each in ray.get_gpu_ids()]
        if not given:
            return module
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        index = visible.split(",").index(given[0]) if visible else int(given[0])
    return copy.deepcopy(module).to(torch.device("cuda", index))
