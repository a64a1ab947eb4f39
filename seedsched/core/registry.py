"""Finds a strategy by name. A name is only ever looked up here, never imported."""

from __future__ import annotations

import contextlib
import functools
import importlib
import re
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from typing import Any, NamedTuple, TypeVar

import pydantic

from seedsched.core.levels import Pool
from seedsched.core.strategies import Context, Sampler, StrategyOptions
from seedsched.core.validation import BadValue, Model, keywords
from seedsched.errors import ConfigError, suggest

ENTRY_POINT_GROUP = "seedsched.strategies"
_BUILT_IN_PACKAGE = "seedsched.strategies"
_registered: dict[str, type[Sampler]] = {}

S = TypeVar("S", bound=type[Sampler])


@functools.cache
def _register_built_ins() -> None:
    """Import the built-in strategies, which register themselves as users' strategies do."""
    importlib.import_module(_BUILT_IN_PACKAGE)


def register_strategy(name: str) -> Callable[[S], S]:
    """Return a class decorator that lets configs choose a `Strategy` subclass by name.

    Args:
        name: Lower-case letters, digits and underscores. A config then says `strategy: name`.

    Raises:
        ConfigError: The name is invalid or a built-in strategy's, or the class is no `Strategy`.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_]{0,63}", name):
        raise ConfigError(f"a strategy name is lower-case letters, digits and _, got {name!r}")

    return lambda cls: add(name, cls)


def add(name: str, cls: S) -> S:
    """Register a class. The name may also have the form `module:Class`."""
    if not (isinstance(cls, type) and issubclass(cls, Sampler)):
        raise ConfigError(f"strategy {name!r} must be a subclass of seedsched.Strategy")
    if not _is_built_in(cls):
        _register_built_ins()
    if name in _registered and ":" not in name and _is_built_in(_registered[name]):
        raise ConfigError(f"{name!r} is a built-in strategy; choose another name")
    _registered[name] = cls
    return cls


def name_of(cls: type) -> str:
    """Return the name that a strategy's class has, or else register it as `module:Class`."""
    for name, known in strategies().items():
        if known is cls:
            return name
    name = f"{cls.__module__}:{cls.__qualname__}"
    add(name, cls)
    return name


def names_in(strategy: object) -> list[str]:
    """Return the names in a strategy that is still plain data, and in its stages."""
    if isinstance(strategy, str):
        return [strategy.strip()]
    if not isinstance(strategy, Mapping):
        return []
    names = names_in(strategy.get("name"))
    stages = strategy.get("stages")
    if strategy.get("name") == "stages" and isinstance(stages, list | tuple):
        for stage in stages:
            if isinstance(stage, Mapping):
                names += names_in(stage.get("strategy"))
    return names


def strategies() -> dict[str, type[Sampler]]:
    _register_built_ins()
    return dict(_registered)


def _is_built_in(cls: type) -> bool:
    return cls.__module__.startswith(f"{_BUILT_IN_PACKAGE}.")


def custom_strategies() -> dict[str, type[Sampler]]:
    return {name: cls for name, cls in strategies().items() if ":" in name or not _is_built_in(cls)}


def built_in_names() -> set[str]:
    return strategies().keys() - custom_strategies().keys()


def find(name: str) -> type[Sampler]:
    _register_built_ins()
    if ":" in name and name not in _registered:
        raise ConfigError(
            f"unknown strategy {name[:100]!r}: it was not loaded here, and no name from a client "
            "or a snapshot is ever imported. Load a config that names it before seedsched.serve() "
            "or a restore, or give that config to `seedsched serve --config`"
        )
    if name not in _registered:
        installed = {point.name: point for point in metadata.entry_points(group=ENTRY_POINT_GROUP)}
        if name not in installed:
            raise ConfigError(
                f"unknown strategy {name[:100]!r} (a class of your own is written module:Class); "
                f"{suggest(name, {*_registered, *installed})}"
            )
        try:
            register_strategy(name)(installed[name].load())
        except (ImportError, AttributeError) as error:
            raise ConfigError(f"the entry point of strategy {name!r} failed: {error}") from error
    return _registered[name]


def _checked_options(name: str, options: dict[str, Any]) -> StrategyOptions:
    strategy = find(name)
    try:
        return strategy.Options(**options)
    except ConfigError as error:
        raise ConfigError(f"{error} (the strategy is {name})", error.path) from None


class LearnerNeeds(NamedTuple):
    """What a strategy asks of the learner. A worker gets this without having the class."""

    score: str | None  # the name of the score to compute; None if the strategy needs no score
    replays_only: bool  # skip the episodes that were not drawn as replays
    scores_unfinished: bool  # report a score for an episode that has not yet ended


class StrategyConfig(Model):
    """A strategy's name with its options beside it, defaults filled in."""

    model_config = pydantic.ConfigDict(extra="allow")
    name: str

    @pydantic.model_validator(mode="before")
    @classmethod
    def _fill(cls, data: object) -> object:
        if isinstance(data, StrategyConfig):
            return data
        if isinstance(data, Sampler):
            raise ValueError(f"give the class, {type(data).__name__}, and not an instance of it")
        try:
            options = {"name": data} if isinstance(data, str | type) else keywords(data, "it")
            if "name" not in options:
                raise ConfigError("say which strategy: the key `name` is missing")
            given = options.pop("name")
            name = name_of(given) if isinstance(given, type) else str(given).strip()
            if ":" not in name:
                name = name.lower().replace("-", "_")
            return {"name": name, **_checked_options(name, options).model_dump(mode="json")}
        except ConfigError as error:
            raise BadValue(str(error), error.path, names_key=True) from None

    def parsed(self) -> StrategyOptions:
        return find(self.name).Options(**(self.model_extra or {}))

    def check_pools(self, pools: Sequence[Pool]) -> None:
        self.parsed().check_pools(pools)

    def custom_names(self) -> list[str]:
        """Return the names of users' own strategies, among this strategy and those inside it."""
        custom = custom_strategies()
        return [name for name in (self.name, *self.parsed().inner_strategies()) if name in custom]

    def build(self, context: Context) -> Sampler:
        return find(self.name)(self.parsed(), context)

    def learner_score(self) -> str | None:
        fallback = "value_l1" if find(self.name).needs == "score" else None
        return self.parsed().learner_score() or fallback

    def learner_needs(self) -> LearnerNeeds:
        options = self.parsed()
        return LearnerNeeds(
            self.learner_score(), options.replays_only(), options.scores_unfinished()
        )


def shortest_form(full: Mapping[str, object]) -> dict[str, object]:
    """Return a stored strategy's name, with only the options that a user would have to write."""

    def gives_full(form: dict[str, object]) -> bool:
        with contextlib.suppress(ConfigError):  # a required option, or an unknown strategy
            return StrategyConfig(**form).model_dump(mode="json") == full
        return False

    def shortened(form: dict[str, object]) -> dict[str, object]:
        for option in [key for key in full if key != "name"]:
            fewer = {key: value for key, value in form.items() if key != option}
            if gives_full(fewer):
                form = fewer
        return form

    with_preset = {"name": full["name"], "preset": "paper", **full}
    return min(shortened(dict(full)), shortened(with_preset), key=len)
