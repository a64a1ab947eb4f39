"""Procgen's spaces, as Gymnasium, the old `gym` and gym3 each want them."""

from __future__ import annotations

import abc
import functools
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np

from seedsched.envs.engines.libenv import ACTIONS, FRAME
from seedsched.errors import MissingDependencyError

if TYPE_CHECKING:
    from gym3.types import ValType

Space = gymnasium.Space[Any]


def old_gym() -> ModuleType | None:
    """Return the old `gym`, only if the script has imported it: an import prints a notice."""
    gym = sys.modules.get("gym")
    return None if gym is gymnasium else gym


class _NewBeforeOld(abc.ABCMeta):
    """Makes a space of both Gymnasium and the old `gym`: scripts test `isinstance` with either."""

    def mro(cls) -> list[type]:
        """Put Gymnasium's classes before the old `gym`'s, with `object` last.

        Python finds no order by itself, since the two `Dict`s list their bases in different orders.
        """
        new, old = cls.__bases__
        return [*dict.fromkeys([cls, *new.__mro__[:-1], *old.__mro__])]


@functools.cache
def _of_both(new: type, old: type) -> type:
    """Return a subclass of both Gymnasium's space class `new` and the old `gym`'s class `old`."""

    def equal(self: object, other: object) -> bool:
        space_class = new if isinstance(other, new) else old
        return bool(space_class.__eq__(self, other))  # type: ignore[call-arg]

    def reduce(self: object) -> tuple[object, ...]:  # a pickle must load where there is no gym
        return object.__new__, (new,), vars(self)

    return _NewBeforeOld(new.__name__, (new, old), {"__eq__": equal, "__reduce__": reduce})


def _space(name: str, *arguments: object) -> Space:
    space_class = getattr(gymnasium.spaces, name)
    gym = old_gym()
    if gym is not None:
        space_class = _of_both(space_class, getattr(gym.spaces, name))
    return space_class(*arguments)


def frame_space() -> Space:
    return _space("Box", 0, 255, FRAME, np.uint8)


def observation_space() -> Space:
    return _space("Dict", {"rgb": frame_space()})


def action_space() -> Space:
    return _space("Discrete", ACTIONS)


def gym3_types() -> tuple[ValType, ValType]:
    """Return gym3's types of an observation and of an action."""
    try:
        from gym3.types import DictType, Discrete, TensorType
    except ImportError:
        raise MissingDependencyError(
            "ob_space, ac_space and gym3's wrappers need gym3. Its requirements would downgrade "
            "NumPy, so run `pip install cffi imageio imageio-ffmpeg glfw moderngl`, and then "
            "`pip install --no-deps gym3`"
        ) from None
    frame = TensorType(Discrete(256, "uint8"), FRAME)
    return DictType(rgb=frame), TensorType(Discrete(ACTIONS, "int32"), ())


def space_of(gym3_type: ValType) -> Space:
    """Return the space of one of gym3's types, which a wrapper may have changed."""
    from gym3.types import DictType, Real

    if isinstance(gym3_type, DictType):
        return _space("Dict", {key: space_of(part) for key, part in gym3_type.items()})
    element = gym3_type.eltype
    shape = gym3_type.shape
    if isinstance(element, Real):
        return _space("Box", -np.inf, np.inf, shape, element.dtype_name)
    if not shape:
        return _space("Discrete", element.n)
    return _space("Box", 0, element.n - 1, shape, element.dtype_name)
