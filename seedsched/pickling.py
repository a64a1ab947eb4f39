"""Helps the classes that users' and trainers' pickles name to move, and to gain fields."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
State = dict[str, Any]


def pickled_as(module: str) -> Callable[[T], T]:
    """Have pickles name a class or function by this public module, so that its file can move."""

    def decorate(value: T) -> T:
        # Type hints would be looked up in that module. Users inspect only the top level's.
        if isinstance(value, type) and module == "seedsched":
            value.__annotations__ = inspect.get_annotations(value, eval_str=True)
        value.__module__ = module
        return value

    return decorate


def set_slots(row: Any, values: list[object]) -> None:
    """Unpickle a dataclass with slots. The fields that were added since get their defaults."""
    fields = dataclasses.fields(row)
    added = [f.default_factory() if callable(f.default_factory) else f.default for f in fields]
    for field, value in zip(fields, [*values, *added[len(values) :]], strict=True):
        object.__setattr__(row, field.name, value)


def set_fields(row: object, state: State) -> None:
    """Unpickle a dataclass without slots, in the same way."""
    fields = dataclasses.fields(row)  # type: ignore[arg-type]
    added = {f.name: f.default_factory() for f in fields if callable(f.default_factory)}
    vars(row).update(added | state)


class Discarded:
    """Stands for an object that nothing reads any more. Pickled again, it is None."""

    def __new__(cls, *fields: object) -> Discarded:
        return super().__new__(cls)

    def __setstate__(self, state: object) -> None:
        pass

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()
