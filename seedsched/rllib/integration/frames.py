"""Keeps a batch's pictures in one place while PPO shuffles it and cuts it into minibatches."""

from __future__ import annotations

from typing import Any

import torch
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns

from seedsched.rllib.integration.scoring import Batch


class SetFramesAside(ConnectorV2):
    """Runs last, and puts row numbers in the pictures' place. RLlib would copy them each epoch."""

    def __init__(self) -> None:
        super().__init__()
        self.frames: torch.Tensor | None = None

    def __call__(self, *, batch: Batch, **kwargs: Any) -> Batch:
        columns = batch[DEFAULT_MODULE_ID]
        seen = columns[Columns.OBS]
        if torch.is_tensor(seen) and seen.ndim >= 4 and Columns.SEQ_LENS not in columns:
            self.frames, columns[Columns.OBS] = seen, torch.arange(len(seen), device=seen.device)
        return batch

    def put_back(self, minibatch: Batch) -> None:
        if self.frames is not None:
            columns = minibatch[DEFAULT_MODULE_ID]
            columns[Columns.OBS] = self.frames.index_select(0, columns[Columns.OBS])
