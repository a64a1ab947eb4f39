"""Lets stored pickles load, though the classes that they name have moved or changed.

RLlib, torch and Stable-Baselines3 call `pickle.load` themselves, so no unpickler of ours can help.
Each old module is instead an entry in `sys.modules`, which holds only the names that pickles need.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable
from types import ModuleType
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


def upgrade_pickled_worker(state: State) -> State:
    """Add each lane's last draw. A ticket of -1 stands for none."""
    return {"_running": [(-1, 0, False)] * state["lanes"]} | state


class Discarded:
    """Stands for an object that nothing reads any more. Pickled again, it is None."""

    def __new__(cls, *fields: object) -> Discarded:
        return super().__new__(cls)

    def __setstate__(self, state: object) -> None:
        pass

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()


def _upgrading(name: str, upgrade: Callable[[State], State]) -> type:
    """Return a class whose pickles load as instances of `name`, with their state upgraded."""
    cls = pkgutil.resolve_name(name)

    def set_state(instance: Any, state: State) -> None:
        object.__setattr__(instance, "__class__", cls)
        getattr(instance, "__setstate__", vars(instance).update)(upgrade(state))

    return type(cls)(cls.__name__, (cls,), {"__setstate__": set_state, "__module__": __name__})


def _config(state: State) -> State:
    return state | {"__pydantic_private__": {"_training": None}}


def _strategy_config(state: State) -> State:
    from seedsched.migrations.snapshots import upgrade_strategy

    options = upgrade_strategy(state["__dict__"] | state["__pydantic_extra__"])
    del options["name"]
    return state | {"__pydantic_extra__": options}


def _rllib_options(state: State) -> State:
    return {"version": 2} | state


def _connection(state: State) -> State:
    from seedsched.daemon.connection import Credentials

    credentials = Credentials(state["_token"], state["_token_file"])
    credentials.trusted = state["_roots"]
    return state | {"credentials": credentials}


_LINK_KEYS = ("_connection", "name", "epoch")


def _remote_link() -> type:
    """Return a class that fetches the rest on first use, since the daemon may be gone for good."""
    from seedsched.daemon.client import RemoteLink

    class Unopened(RemoteLink):
        def __setstate__(self, state: State) -> None:
            self._stored = [state[key] for key in _LINK_KEYS]

        def __getattr__(self, name: str) -> object:
            vars(self).update(vars(RemoteLink(*self._stored)))
            del self._stored
            self.__class__ = RemoteLink  # type: ignore[assignment]
            return getattr(self, name)

        def __reduce__(self) -> tuple[object, ...]:
            return _unopened_link, (), dict(zip(_LINK_KEYS, self._stored, strict=True))

    return Unopened


def _unopened_link() -> object:
    return object.__new__(_remote_link())


_CATALOGS = "SmallCatalog ImpalaCatalog PaperImpalaCatalog ImpoolaCatalog TinyCatalog"
_NETWORK_PARTS = "TinyCNN PaperImpalaCNN ImpoolaCNN _Residual _EverySecondPixel _GlobalMean"
_SUBCLASSES = "CurriculumAlgorithm CurriculumCallback CurriculumLearner CurriculumRunner"
# An old module, the module that now has these of its names, and the names.
_MOVED = [
    ("client.client", "daemon.client", "Client RunInfo"),
    ("config.named_function", "config.imports", "NamedFunction"),
    ("core.host", "core.run_host", "Session"),
    ("core.level", "core.levels", "Level Task"),
    ("core.model", "core.validation", "Model"),
    ("core.pool", "core.levels", "Pool"),
    ("core.strategies.base", "strategies.base", "Strategy"),
    ("core.strategies.base", "core.strategies", "Batch Context StrategyOptions"),
    ("core.strategies.inputs", "core.strategies", "Batch Context"),
    ("core.strategies.options", "core.strategies", "StrategyOptions"),
    ("experiments.results", "evaluation.results", "Evaluation PoolResult"),
    ("rllib.integration.models", "rllib", f"SmallCNN ImpalaCNN {_CATALOGS}"),
    ("rllib.integration.models", "networks", _NETWORK_PARTS),
    ("rllib.integration.normalizers", "rllib", "ObservationNormalizer"),
    ("rllib.integration.observations", "rllib", "NumericObservations"),
    ("rllib.integration.paper_ppo", "rllib", "PaperPPOLearner"),
    ("rllib.integration.subclasses", "rllib", _SUBCLASSES),
    ("rllib.normalizers", "rllib", "ObservationNormalizer"),
    ("rllib.results", "evaluation.results", "Evaluation"),
    ("rllib.runner", "rllib", "CurriculumRunner"),
    ("run.handle", "run.run", "Run"),
    ("run.local", "run.scheduler", "Scheduler"),
]
_options = functools.partial(_upgrading, "seedsched.rllib:CurriculumOptions", _rllib_options)
_connectors = functools.partial(pkgutil.resolve_name, "seedsched.rllib:preprocessing_connectors")
_convolution = functools.partial(pkgutil.resolve_name, "torch.nn:Conv2d")
# An old name, and a function that returns what stands for it.
_CHANGED: dict[str, Callable[[], object]] = {
    "client.connection:Connection": lambda: _upgrading(
        "seedsched.daemon.connection:Connection", _connection
    ),
    "client.remote:RemoteLink": _remote_link,
    "config.curriculum:Config": lambda: _upgrading("seedsched:Config", _config),
    "config.strategy_classes:Packed": lambda: pkgutil.resolve_name(
        "seedsched.config.imports:PackedStrategy"
    ),
    "core.catalog:Catalog": lambda: Discarded,  # only a link holds one
    "core.strategies.registry:StrategyConfig": lambda: _upgrading(
        "seedsched.core.registry:StrategyConfig", _strategy_config
    ),
    "rllib.configure:_preprocessing": _connectors,
    "rllib.integration.configure:_preprocessing": _connectors,
    "rllib.integration.convolutions:Halving": _convolution,
    "rllib.integration.convolutions:Patches": _convolution,
    "rllib.integration.convolutions:PixelPatches": _convolution,
    "rllib.integration.plan:Options": _options,
    "rllib.settings:Options": _options,
    "training.scores:RolloutScorer": lambda: Discarded,  # in the files of `VecNormalize.save`
    "training.signals:ChunkScorer": lambda: Discarded,
}
_REMOVED_PACKAGES = ("client", "rllib.integration", "training")


class _OldModule(ModuleType):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.finders: dict[str, Callable[[], object]] = {}

    def __getattr__(self, name: str) -> object:
        if name not in self.finders:
            raise AttributeError(f"{self.__name__} is gone, and holds only what old pickles name")
        setattr(self, name, self.finders[name]())
        return vars(self)[name]


def register_old_modules() -> None:
    finders = dict(_CHANGED)
    for old, new, names in _MOVED:
        for name in names.split():
            target = f"seedsched.{new}:{name}"
            finders[f"{old}:{name}"] = functools.partial(pkgutil.resolve_name, target)
    modules = {name: _OldModule(f"seedsched.{name}") for name in _REMOVED_PACKAGES}
    for path, finder in finders.items():
        old, name = path.split(":")
        modules.setdefault(old, _OldModule(f"seedsched.{old}")).finders[name] = finder
    sys.modules.update({module.__name__: module for module in modules.values()})
