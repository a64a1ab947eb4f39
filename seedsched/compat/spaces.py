"""Procgen's spaces, as instances of both Gymnasium's classes and the old `gym`'s.

Scripts and their wrappers check `isinstance(space, gym.spaces.Box)` against either library.
"""

from __future__ import annotations

import abc
import functools
import sys
from typing import Any

import gymnasium
import numpy as np

from seedsched.envs.engines.procgen_options import ACTIONS, FRAME


class _NewBeforeOld(abc.ABCMeta):
    def mro(cls) -> list[type]:
        """The two `Dict`s order their bases differently, so Python would refuse to merge them."""
        new, old = cls.__bases__
        return [*dict.fromkeys([cls, *new.__mro__[:-1], *old.__mro__])]


@functools.cache
def _of_both(name: str) -> type:
    new, old = getattr(gymnasium.spaces, name), getattr(sys.modules["gym"].spaces, name)

    def equal(self: object, other: object) -> bool:
        return bool((new if isinstance(other, new) else old).__eq__(self, other))

    def reduce(self: object) -> tuple[object, ...]:  # a pickle must load where there is no gym
        return object.__new__, (new,), vars(self)

    return _NewBeforeOld(name, (new, old), {"__eq__": equal, "__reduce__": reduce})


def _space_class(name: str) -> Any:
    # Importing gym prints a notice, so it counts only if the script has imported it.
    has_gym = sys.modules.get("gym", gymnasium) is not gymnasium
    return _of_both(name) if has_gym else getattr(gymnasium.spaces, name)


def observation_space() -> gymnasium.spaces.Dict:
    return _space_class("Dict")({"rgb": _space_class("Box")(0, 255, FRAME, np.uint8)})


def action_space() -> gymnasium.spaces.Discrete:
    return _space_class("Discrete")(ACTIONS)
