"""The critic's values of a whole batch, at as little cost in time and memory as can be."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.connectors import learner
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.rl_module import RLModule

_LARGE_BATCH = 1 << 22  # numbers in all its observations
_STOCK_CONNECTORS = {
    learner.AddOneTsToEpisodesAndTruncate,
    learner.AddObservationsFromEpisodesToBatch,
    learner.AddColumnsFromEpisodesToTrainBatch,
    learner.AddTimeDimToBatchAndZeroPad,
    learner.AddStatesFromEpisodesToBatch,
    learner.BatchIndividualItems,
    learner.NumpyToTensor,
}


def sees_what_runners_saw(connectors: list[ConnectorV2]) -> bool:
    """Any other connector may change the observations, and the runners' features would be wrong."""
    return set(map(type, connectors)) <= _STOCK_CONNECTORS


def from_features(
    module: RLModule, columns: dict[str, Any], features: torch.Tensor, rows: int
) -> torch.Tensor:
    """Only the row that RLlib adds after each chunk has to go through the CNN."""
    values = module.compute_values(columns, embeddings=features)
    for added in (~columns[Columns.LOSS_MASK]).nonzero().flatten().split(rows):
        values[added] = module.compute_values({Columns.OBS: columns[Columns.OBS][added]})
    return values


def in_slices(module: RLModule, columns: dict[str, Any], rows: int) -> torch.Tensor:
    """A batch of pictures goes through in slices, so that it needs no more memory than training."""
    if sum(part.numel() for part in tree.flatten(columns[Columns.OBS])) < _LARGE_BATCH:
        return module.compute_values(columns)
    total = len(columns[Columns.REWARDS])

    def cut(start: int, column: Any) -> Any:
        if isinstance(column, dict | tuple):
            return tree.map_structure(functools.partial(cut, start), column)
        by_row = isinstance(column, torch.Tensor | np.ndarray | list) and len(column) == total
        return column[start : start + rows] if by_row else column

    slices = ({k: cut(start, x) for k, x in columns.items()} for start in range(0, total, rows))
    return torch.cat([module.compute_values(part) for part in slices])


@contextlib.contextmanager
def known(module: RLModule, values: torch.Tensor) -> Iterator[None]:
    """Spare RLlib's GAE its own pass over the batch."""
    module.compute_values = lambda batch, **kwargs: values
    try:
        yield
    finally:
        del module.compute_values
