"""Per-level statistics that every run keeps, whatever its strategy."""

from __future__ import annotations

from typing import Any

import numpy as np

from seedsched.core import snapshot
from seedsched.core.strategies.inputs import Batch

LEVEL_ROW = np.dtype(
    [
        ("level", "<i4"),
        ("episodes", "<i8"),
        ("score", "<f8"),  # NaN where a column has no value yet
        ("probability", "<f8"),
        ("mean_return", "<f8"),
        ("mean_length", "<f8"),
        ("success_rate", "<f8"),
    ]
)


class Statistics:
    def __init__(self, size: int) -> None:
        self.episodes = np.zeros(size, np.int64)
        self.steps = np.zeros(size, np.int64)
        self.return_sum = np.zeros(size)
        self.judged = np.zeros(size, np.uint32)  # episodes whose success is known
        self.successes = np.zeros(size, np.uint32)
        self.score = np.zeros(size)
        self.scored = np.zeros(size, bool)

    def update(self, batch: Batch) -> None:
        levels = batch.played
        self.episodes[levels] += batch.counts
        self.steps[levels] += batch.total(batch.lengths).astype(np.int64)
        self.return_sum[levels] += batch.total(batch.returns)
        self.judged[levels] += batch.total(batch.successes >= 0).astype(np.uint32)
        self.successes[levels] += batch.total(batch.successes > 0).astype(np.uint32)
        self.score[batch.scored] = batch.scores
        self.scored[batch.scored] = True

    def rows(self, levels: np.ndarray, scores: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        rows = np.empty(len(levels), LEVEL_ROW)
        rows["level"], rows["episodes"] = levels, self.episodes[levels]
        rows["score"] = np.where(self.scored[levels], scores, np.nan)
        rows["probability"] = probabilities
        with np.errstate(invalid="ignore", divide="ignore"):
            rows["mean_return"] = self.return_sum[levels] / rows["episodes"]
            rows["mean_length"] = self.steps[levels] / rows["episodes"]
            rows["success_rate"] = self.successes[levels] / self.judged[levels]
        return rows

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, template in self.state_dict().items():
            setattr(self, name, snapshot.like(state[name], template, name))
