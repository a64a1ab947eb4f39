"""The options of a Procgen environment, checked before Procgen, which aborts, can see them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
import pydantic

from seedsched.core.model import Model, Whole
from seedsched.errors import InvalidArgumentError

FRAME, LARGE_FRAME = (64, 64, 3), (512, 512, 3)
ACTIONS = 15
_VALID = frozenset(range(ACTIONS))
_RENDERING = (
    "center_agent",
    "paint_vel_info",
    "restrict_themes",
    "use_backgrounds",
    "use_generated_assets",
    "use_monochrome_assets",
)
_CHOSEN = "the curriculum chooses the levels, within its budget; set this on a pool instead"


class ProcgenOptions(Model):
    refused_keys: ClassVar[Mapping[str, str]] = {
        "use_sequential_levels": "it adds 997 to the seed at each level's end, "
        "which leaves the budget; remove it",
        "rand_seed": "a level does not depend on it; set the curriculum's seed instead",
        **dict.fromkeys(("num_levels", "start_level", "distribution_mode", "env_name"), _CHOSEN),
    }

    # Procgen's own, with its defaults.
    center_agent: bool = True
    paint_vel_info: bool = False
    restrict_themes: bool = False
    use_backgrounds: bool = True
    use_generated_assets: bool = False
    use_monochrome_assets: bool = False
    num_threads: Whole | None = pydantic.Field(None, ge=0, le=256)

    engine: str = "auto"  # or a name in the registry
    terminate_on_time_limit: bool = False
    cache_bytes: Whole = pydantic.Field(256 << 20, ge=0)

    def rendering(self) -> dict[str, bool]:
        return {name: getattr(self, name) for name in _RENDERING}


def spaces() -> tuple[gym.Space[Any], gym.Space[Any]]:
    return gym.spaces.Box(0, 255, FRAME, np.uint8), gym.spaces.Discrete(ACTIONS)


def checked_actions(actions: Any, count: int) -> np.ndarray:
    """Procgen takes -1 as an order to reset, and reads other stray values as moves."""
    values = np.asarray(actions).reshape(-1)
    whole = len(values) == count and values.dtype.kind in "iu"
    if not whole or not _VALID.issuperset(values.tolist()):
        raise InvalidArgumentError(
            f"expected {count} whole-number action(s) from 0 to {ACTIONS - 1}, got {actions!r:.80}"
        )
    return values
