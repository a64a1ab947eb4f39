"""The base of every config model: frozen, strict about keys, with readable errors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import numpy as np
import pydantic

from seedsched.errors import ConfigError, suggest


class BadValue(ValueError):
    """What a validator raises to blame one key of the model that it checks."""

    def __init__(self, problem: str, key: str, *, names_key: bool = False) -> None:
        super().__init__(problem)
        self.key = key
        self.names_key = names_key  # then the message need not start with the key


def _not_a_flag(value: Any) -> Any:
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

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Any:
        """Return a changed copy, checked as a new one is. pydantic's own would skip every check."""
        return type(self)(**{**dict(self), **(update or {})})

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickle, and give the keys that the pickle lacks their defaults."""
        super().__setstate__(state)
        for name in type(self).model_fields.keys() - vars(self).keys():
            vars(self)[name] = type(self).model_fields[name].get_default(call_default_factory=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if isinstance(data, dict) and cls.model_config.get("extra") == "forbid":
            for key in data:
                if key in cls.refused_keys:
                    raise BadValue(cls.refused_keys[key], key)
                if key not in cls.model_fields:
                    hint = suggest(key, cls.model_fields)
                    raise BadValue(f"unknown key {key!r}; {hint}", str(key), names_key=True)
        return data


def keywords(data: Any, what: str) -> dict[str, Any]:
    """Return `data` as keyword arguments for a model."""
    if not isinstance(data, Mapping):
        raise ConfigError(f"{what} should be a mapping of keys to values, got {data!r:.60}")
    return {str(key): value for key, value in data.items()}


def _config_error(error: pydantic.ValidationError) -> ConfigError:
    first = error.errors(include_url=False)[0]
    path = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in first["loc"]).lstrip(".")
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
    shown = path
    if isinstance(cause := first.get("ctx", {}).get("error"), BadValue):
        path = f"{path}.{cause.key}".strip(".")
        shown = shown if cause.names_key else path
    return ConfigError(f"{shown}: {message}" if shown else message, path)


def differences(old: Any, new: Any, path: str = "") -> list[str]:
    """Return one line for each place where two JSON-like values differ."""
    if old == new:
        return []
    if isinstance(old, dict) and isinstance(new, dict):
        pairs = [(f"{path}.{key}", old.get(key), new.get(key)) for key in {**old, **new}]
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        unequal = (i for i in range(len(old)) if old[i] != new[i])
        pairs = [(f"{path}[{i}]", old[i], new[i]) for i, _ in zip(unequal, range(5), strict=False)]
    else:
        return [f"{path.lstrip('.')}: {old!r:.200} -> {new!r:.200}"]
    return [line for where, a, b in pairs for line in differences(a, b, where)]
