"""Gets and sets the attributes of a lane's own environment.

A change is refused if the next episode would lose it, by getting a new environment.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial

from seedsched.envs.engines.base import Engine, Env
from seedsched.envs.engines.gym_engine import layers_of
from seedsched.errors import InvalidArgumentError


def _holder(engine: Engine, slot: int, name: str) -> Env | None:
    """Return the outermost of the lane's wrappers and environment that has this attribute."""
    for layer in layers_of(engine.env(slot)):
        if name in dir(layer):
            return layer
    return None


def has_attribute(engine: Engine, slot: int, name: str) -> bool:
    return _holder(engine, slot, name) is not None


def get_attribute(engine: Engine, slot: int, name: str) -> object:
    env = engine.env(slot)
    if env is None:
        raise AttributeError(f"Procgen's lanes have no attribute {name!r}")
    value = env.get_wrapper_attr(name)
    if engine.keeps_environments or not inspect.isroutine(value):
        return value
    return partial(_call_getter, engine, slot, name, value)


def set_attribute(engine: Engine, slot: int, name: str, value: object) -> None:
    _check_change_lasts(engine, name)
    holder = _holder(engine, slot, name) or engine.env(slot)
    setattr(holder, name, value)


def _check_change_lasts(engine: Engine, name: str) -> None:
    if not engine.keeps_environments:
        raise InvalidArgumentError(
            f"the effect of {name!r} would be lost, because each episode has a new environment. "
            "Set it in the options or in make_env. Or, for one Gymnasium environment with no "
            "tasks, pass reuse_env=True"
        )


def _call_getter(
    engine: Engine,
    slot: int,
    name: str,
    method: Callable[..., object],
    *args: object,
    **kwargs: object,
) -> object:
    """Call a method, and undo and refuse the call if it was made for its effect.

    A call is for its effect if it returns nothing, or takes arguments and assigns an attribute.
    """
    current = [vars(layer) for layer in layers_of(engine.env(slot))]
    saved = [attributes.copy() for attributes in current]
    result = method(*args, **kwargs)
    assigns = any(
        key not in before or before[key] is not value
        for attributes, before in zip(current, saved, strict=True)
        for key, value in attributes.items()
    )
    has_arguments = bool(args or kwargs)
    if result is None or (assigns and has_arguments):
        for attributes, before in zip(current, saved, strict=True):
            attributes.clear()
            attributes.update(before)
        _check_change_lasts(engine, name)
    return result
