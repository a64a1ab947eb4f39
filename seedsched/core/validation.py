"""The base of every config model: frozen, strict about keys, with readable errors."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar

import numpy as np
import pydantic

from seedsched.errors import ConfigError, suggest

M = TypeVar("M", bound="Model")
_LIST_DIFFERENCES = 5  # the most unequal entries of one list that `differences` shows


class BadValue(ValueError):
    """What a validator raises to blame one key of the model that it checks."""

    def __init__(self, problem: str, key: str, *, names_key: bool = False) -> None:
        super().__init__(problem)
        self.key = key
        self.names_key = names_key  # whether `problem` already names the key


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool | np.bool_):
        raise ValueError("should be a number, not true or false")
    return value.item() if isinstance(value, np.generic) else value


Int = Annotated[int, pydantic.BeforeValidator(_not_a_flag)]
Float = Annotated[float, pydantic.BeforeValidator(_not_a_flag)]
Probability = Annotated[Float, pydantic.Field(ge=0, le=1)]


class Model(pydantic.BaseModel):
    """Raises `ConfigError`, with the path of the bad key, instead of pydantic's own error."""

    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True
    )
    # Keys that users may try, with the reason why each is refused.
    refused_keys: ClassVar[Mapping[str, str]] = {}

    def __init__(self, /, **data: Any) -> None:
        try:
            super().__init__(**data)
        except pydantic.ValidationError as error:
            raise _config_error(error) from None

    # Nested models then skip __init__, so that an error keeps its whole path.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    def model_copy(self: M, *, update: Mapping[str, object] | None = None, deep: bool = False) -> M:
        """Return a changed copy, and validate it. pydantic's own method would skip every check."""
        values = dict(self)
        values.update(update or {})
        return type(self)(**values)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickle, and give the keys that the pickle lacks their defaults."""
        super().__setstate__(state)
        fields = type(self).model_fields
        for name in fields.keys() - self.__dict__.keys():
            self.__dict__[name] = fields[name].get_default(call_default_factory=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: object) -> object:
        if isinstance(data, dict) and cls.model_config.get("extra") == "forbid":
            for key in data:
                if key in cls.refused_keys:
                    raise BadValue(cls.refused_keys[key], key)
                if key not in cls.model_fields:
                    hint = suggest(key, cls.model_fields)
                    raise BadValue(f"unknown key {key!r}; {hint}", str(key), names_key=True)
        return data


def keywords(data: object, what: str) -> dict[str, Any]:
    """Return `data` as keyword arguments for a model."""
    if not isinstance(data, Mapping):
        raise ConfigError(f"{what} should be a mapping of keys to values, got {data!r:.60}")
    return {str(key): value for key, value in data.items()}


def _config_error(error: pydantic.ValidationError) -> ConfigError:
    """Return the first of pydantic's errors, in the words of a config file."""
    first = error.errors(include_url=False)[0]
    steps = [f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"]]
    path = "".join(steps).lstrip(".")
    message = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if first["type"] == "missing":
        message = "this key is required"
    elif first["type"] == "literal_error":
        choices = first["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        message = f"unknown value {first['input']!r:.60}; {suggest(first['input'], choices)}"
    elif first["type"] == "tuple_type":
        message = f"should be a list, got {first['input']!r:.60}"
    elif first["type"] == "model_type":
        message = f"should be a mapping of keys to values, got {first['input']!r:.60}"
    elif first["type"] != "value_error":
        message += f", got {first['input']!r:.60}"
    shown_path = path
    cause = first.get("ctx", {}).get("error")
    if isinstance(cause, BadValue):
        path = f"{path}.{cause.key}".strip(".")
        if not cause.names_key:
            shown_path = path
    if shown_path:
        message = f"{shown_path}: {message}"
    return ConfigError(message, path)


def differences(old: object, new: object, path: str = "") -> list[str]:
    """Return one line for each place where two JSON-like values differ."""
    if old == new:
        return []
    lines = []
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            lines += differences(old.get(key), new.get(key), f"{path}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        unequal = (i for i in range(len(old)) if old[i] != new[i])
        for i in itertools.islice(unequal, _LIST_DIFFERENCES):
            lines += differences(old[i], new[i], f"{path}[{i}]")
    else:
        lines.append(f"{path.lstrip('.')}: {old!r:.200} -> {new!r:.200}")
    return lines
