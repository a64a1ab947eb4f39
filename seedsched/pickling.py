"""Keeps users' and trainers' pickles loading after a class has moved or gained fields."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

T = TypeVar("T")


def pickled_as(module: str) -> Callable[[T], T]:
    """Have pickles name a class or function by this public module, so that its file can move."""

    def decorate(value: T) -> T:
        # `get_type_hints` looks names up in `__module__`, so resolve them before that changes.
        # Users inspect only the classes of the top-level package.
        if isinstance(value, type) and module == "seedsched":
            value.__annotations__ = inspect.get_annotations(value, eval_str=True)
        value.__module__ = module
        return value

    return decorate


def set_slots(row: DataclassInstance, values: list[object]) -> None:
    """Unpickle a dataclass with slots. Fields that the pickle lacks get their defaults."""
    fields = dataclasses.fields(row)
    defaults = [_default_of(field) for field in fields[len(values) :]]
    for field, value in zip(fields, [*values, *defaults], strict=True):
        object.__setattr__(row, field.name, value)


def _default_of(field: dataclasses.Field[object]) -> object:
    return field.default_factory() if callable(field.default_factory) else field.default


def set_fields(row: DataclassInstance, state: dict[str, object]) -> None:
    """Unpickle a dataclass without slots. Fields that the pickle lacks get their defaults."""
    # A plain default is a class attribute, so only the factories need calling.
    defaults = {
        field.name: field.default_factory()
        for field in dataclasses.fields(row)
        if callable(field.default_factory)
    }
    vars(row).update(defaults | state)


class Discarded:
    """Loads in place of a pickled object that nothing reads any more. It is pickled as None."""

    def __new__(cls, *fields: object) -> Discarded:
        return super().__new__(cls)

    def __setstate__(self, state: object) -> None:
        pass

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()
