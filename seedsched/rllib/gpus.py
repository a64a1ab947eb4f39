"""Refuses GPU requests that Ray would wait for forever, and chooses the device to evaluate on."""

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
    """Raise unless Ray's cluster has the config's GPUs. Before Ray starts, check this machine.

    With `num_learners=0` the learner runs in the driver's process, and so needs a GPU on this
    machine. With `as_trial`, Tune will place the driver itself, on any node.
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
            "learners on one GPU, which NCCL does not allow. Give each learner a whole GPU, or use "
            "one learner"
        )
    learners = max(config.num_learners, 1) if as_trial else config.num_learners
    training_runners = [config.num_gpus_per_env_runner] * config.num_env_runners
    evaluation_runners = [evaluation.num_gpus_per_env_runner] * config.evaluation_num_env_runners
    # The GPUs that each process asks for, by the setting behind the request.
    requests = {
        "num_gpus_per_learner": [config.num_gpus_per_learner] * learners,
        "num_gpus_per_env_runner": training_runners + evaluation_runners,
    }
    needed = _gpus_for([share for shares in requests.values() for share in shares if share])
    if not needed:
        return
    if ray.is_initialized():
        available = ray_internals.most_gpus()
        availability = f"Ray has {available:g}"
    else:
        available = torch.cuda.device_count()
        availability = f"torch finds {available:g}"
    if needed > available:
        settings = " and ".join(setting for setting, shares in requests.items() if any(shares))
        raise ConfigError(
            f"this job needs {needed} GPU(s) in all, but {availability}. Lower {settings}; "
            f"fractions share a GPU, but none is split over two. {_NO_GPU}"
        )


def _gpus_for(shares: list[float]) -> int:
    """Return how many GPUs the processes take, if each goes to the first GPU that has room."""
    free: list[float] = []  # the unused fraction of each GPU
    for share in sorted(shares, reverse=True):
        with_room = [gpu for gpu, room in enumerate(free) if share <= room + 1e-6]
        if with_room:
            free[with_room[0]] -= share
        else:
            new_gpus = math.ceil(share)
            free += [0.0] * (new_gpus - 1)
            free.append(new_gpus - share)
    return len(free)


def on_learners_device(module: RLModule, config: AlgorithmConfig) -> RLModule:
    """Return the module, or a copy on a GPU if the learner uses a GPU and this process has any."""
    if not (config.num_gpus_per_learner and torch.cuda.is_available()):
        return module
    index = config.local_gpu_idx if config.local_gpu_idx < torch.cuda.device_count() else 0
    if ray.is_initialized() and ray.get_runtime_context().get_actor_id():
        # A trial may see GPUs that Ray has given to other trials.
        gpu_ids = ray.get_gpu_ids()
        if not gpu_ids:
            return module
        gpu_id = str(gpu_ids[0])
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        index = visible.split(",").index(gpu_id) if visible else int(gpu_id)
    return copy.deepcopy(module).to(torch.device("cuda", index))
