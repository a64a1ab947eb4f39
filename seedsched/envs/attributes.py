"""The attributes of a lane's own environment. A change that the next episode loses is refused."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial

from seedsched.envs.engines.base import Engine, Env
from seedsched.envs.engines.gym_engine import layers_of
from seedsched.errors import InvalidArgumentError


def _holder(engine: Engine, slot: int, name: str) -> Env | None:
    """Return the outermost of the lane's wrappers and environment that has this attribute."""
    return next((layer for layer in layers_of(engine.env(slot)) if name in dir(layer)), None)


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
    _check_setter(engine, name)
    setattr(_holder(engine, slot, name) or engine.env(slot), name, value)


def _check_setter(engine: Engine, name: str) -> None:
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

    That is so if it returns nothing, or if it takes arguments and assigns an attribute.
    """
    before = [(vars(layer), vars(layer).copy()) for layer in layers_of(engine.env(slot))]
    result = method(*args, **kwargs)
    assigned = any(
        key not in then or then[key] is not value
        for now, then in before
        for key, value in now.items()
    )
    if result is None or (assigned and (args or kwargs)):
        for now, then in before:
            now.clear()
            now.update(then)
        _check_setter(engine, name)
    return result
