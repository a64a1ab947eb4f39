"""PPO as the authors of Prioritized Level Replay ran it, where RLlib's differs."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns

from seedsched.pickling import pickled_as
from seedsched.rllib import ray_internals
from seedsched.rllib.learner_connectors import Batch

_ADAM_EPSILON = 1e-5


@pickled_as("seedsched.rllib")
class PaperPPOLearner(PPOTorchLearner):
    """RLlib's PPO learner, changed to match the PLR paper. It needs `with_curriculum`.

        config.learners(learner_class=PaperPPOLearner)

    Values are clipped to within `clip_param` of the old values, and `vf_clip_param` is not used.
    Adam's epsilon is 1e-5. Every epoch is shuffled, and has exactly the batch's number of steps.
    """

    def build(self) -> None:
        super().build()
        pipeline = ray_internals.learner_pipeline(self)
        if pipeline:
            pipeline.append(_ShuffledSteps(self.config.train_batch_size_per_learner))

    def configure_optimizers_for_module(self, module_id: str, config: PPOConfig) -> None:
        parameters = self.get_parameters(self.module[module_id])
        self.register_optimizer(
            module_id=module_id,
            optimizer=torch.optim.Adam(parameters, eps=_ADAM_EPSILON),
            params=parameters,
            lr_or_lr_schedule=config.lr,
        )

    def compute_loss_for_module(
        self, *, module_id: str, config: PPOConfig, batch: dict[str, Any], fwd_out: dict[str, Any]
    ) -> torch.Tensor:
        loss = super().compute_loss_for_module(
            module_id=module_id, config=config, batch=batch, fwd_out=fwd_out
        )
        module = self.module[module_id].unwrapped()
        values = module.compute_values(batch, embeddings=fwd_out.get(Columns.EMBEDDINGS))
        old_values = batch[Columns.VF_PREDS]
        targets = batch[Columns.VALUE_TARGETS]
        clipped = old_values + (values - old_values).clamp(-config.clip_param, config.clip_param)
        errors = (values - targets) ** 2
        paper_value_loss = torch.max(errors, (clipped - targets) ** 2)
        rllib_value_loss = errors.clamp(0, config.vf_clip_param)
        # `loss` already holds RLlib's value loss, so add the difference.
        correction = (paper_value_loss - rllib_value_loss)[batch[Columns.LOSS_MASK]]
        return loss + config.vf_loss_coeff * correction.mean()


class _ShuffledSteps(ConnectorV2):
    """Shuffles the played steps, and drops the row that RLlib adds after each episode's chunk.

    RLlib would take its first epoch in order.
    """

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.steps = steps

    def __call__(self, *, batch: Batch, **kwargs: object) -> Batch:
        columns = batch[DEFAULT_MODULE_ID]
        if Columns.SEQ_LENS in columns:  # a recurrent batch's rows are whole sequences
            return batch
        played = np.flatnonzero(columns[Columns.LOSS_MASK].cpu())
        rows = np.random.permutation(played)[: self.steps]
        return {DEFAULT_MODULE_ID: tree.map_structure(lambda column: column[rows], columns)}
