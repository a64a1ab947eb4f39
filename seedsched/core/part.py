"""What each part of a run's state can do, so that the run is copied and saved by one loop."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from typing import Any, TypeVar

from seedsched.core.level_ids import Catalog

P = TypeVar("P", bound="Part")


class Part(ABC):
    """An attribute of `RunState` that is rolled back, saved and loaded with the run.

    A snapshot holds the part's state under the attribute's name.
    """

    def copy(self: P) -> P:
        """Return a copy that later changes to this part do not affect."""
        return copy.deepcopy(self)

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any], catalog: Catalog) -> None:
        """Fill a new part. Raise if the state does not fit the levels of the `catalog`."""
