"""Lets stored pickles load, though the classes that they name have moved or changed.

RLlib, torch and Stable-Baselines3 call `pickle.load` themselves, so no unpickler of ours can help.
A finder instead makes an old module when a pickle imports it, with only the names that it needs.
"""

from __future__ import annotations

import functools
import pkgutil
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from seedsched.pickling import Discarded

State = dict[str, Any]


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


def _connection(state: State) -> State:
    credentials_class = pkgutil.resolve_name("seedsched.daemon.credentials:Credentials")
    credentials = credentials_class(state["_token"], state["_token_file"])
    credentials.trusted = state["_roots"]
    return state | {"credentials": credentials}


_LINK_KEYS = ("_connection", "name", "epoch")


def _remote_link() -> type:
    """Return a class that fetches the rest on first use, since the daemon may be gone for good."""
    link_class = pkgutil.resolve_name("seedsched.daemon.client:RemoteLink")

    class Unopened(link_class):  # type: ignore[misc,valid-type]
        def __setstate__(self, state: State) -> None:
            self._stored = [state[key] for key in _LINK_KEYS]

        def __getattr__(self, name: str) -> object:
            self.__dict__.update(vars(link_class(*self._stored)))
            del self._stored
            self.__class__ = link_class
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
_options = functools.partial(pkgutil.resolve_name, "seedsched.rllib:CurriculumOptions")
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


@functools.cache
def old_modules() -> dict[str, dict[str, Callable[[], object]]]:
    """Return, by each old module's name, a function for each name that it held."""
    finders = dict(_CHANGED)
    for old, new, names in _MOVED:
        for name in names.split():
            target = f"seedsched.{new}:{name}"
            finders[f"{old}:{name}"] = functools.partial(pkgutil.resolve_name, target)
    modules: dict[str, dict[str, Callable[[], object]]] = {
        f"seedsched.{name}": {} for name in _REMOVED_PACKAGES
    }
    for path, finder in finders.items():
        old, name = path.split(":")
        modules.setdefault(f"seedsched.{old}", {})[name] = finder
    return modules


class OldModuleFinder:
    """It comes last in `sys.meta_path`, so it is asked only for modules that have no file."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in old_modules():
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave it to Python."""

    def exec_module(self, module: ModuleType) -> None:
        finders = old_modules()[module.__name__]

        def find(name: str) -> object:
            if name not in finders:
                raise AttributeError(f"{module.__name__} is gone, and holds only what pickles name")
            return vars(module).setdefault(name, finders[name]())

        vars(module)["__getattr__"] = find


def let_old_pickles_load() -> None:
    sys.meta_path.append(OldModuleFinder())
