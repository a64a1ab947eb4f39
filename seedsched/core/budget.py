"""The levels that count toward a run's budget."""

from __future__ import annotations

from typing import Any

import numpy as np

from seedsched.core import snapshot
from seedsched.core.level_ids import Catalog
from seedsched.core.part import Part


class Budget(Part):
    """A level counts from the first episode that starts on it, even after it is retired."""

    def __init__(self, levels: int) -> None:
        self.started = np.zeros(levels, bool)  # by level id

    def count(self, ids: np.ndarray) -> None:
        """Count the levels with these ids toward the budget."""
        self.started[ids] = True

    def retired(self, catalog: Catalog) -> np.ndarray:
        """Return the ids of the levels that have left the pools, but still count."""
        ids = catalog.retired()
        return ids[self.started[ids]]

    def state_dict(self) -> dict[str, Any]:
        return {"started": np.packbits(self.started)}

    def load_state_dict(self, state: dict[str, Any], catalog: Catalog) -> None:
        bits = snapshot.like(state["started"], np.packbits(self.started), "started")
        self.started = np.unpackbits(bits, count=len(catalog.ever)).astype(bool)
