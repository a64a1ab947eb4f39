"""Averages gradients over learners in one fixed order."""

import torch
from ray.rllib.core.learner import Learner
from torch import distributed
from torch.nn.parallel import DistributedDataParallel


def average_in_rank_order(learner: Learner) -> None:
    """Make each sum independent of where DDP has put the gradient.

    DDP regroups the gradients after its first step, and the order in which three or more learners'
    numbers are added depends on the grouping. The first step after a resume would round otherwise.
    """
    if learner.config.num_learners > 2:
        for module in learner.module.values():
            if isinstance(module, DistributedDataParallel):
                module.register_comm_hook(None, _average)


# DDP compares these annotations with the classes, so they must not be postponed.
def _average(_: None, bucket: distributed.GradBucket) -> torch.futures.Future[torch.Tensor]:
    mine = bucket.buffer()
    everyones = [torch.empty_like(mine) for _ in range(distributed.get_world_size())]
    gathered = distributed.all_gather(everyones, mine, async_op=True).get_future()
    return gathered.then(lambda _: sum(everyones[1:], everyones[0]) / len(everyones))
