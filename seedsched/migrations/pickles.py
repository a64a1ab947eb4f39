"""Lets stored pickles load, though the classes that they name have moved or changed.

RLlib, torch and Stable-Baselines3 call `pickle.load` themselves, so no unpickler of ours can help.
Instead, when a pickle imports an old module, an import finder makes a stand-in for the module, with
only the names that pickles need.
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

    def set_state(instance: object, state: State) -> None:
        object.__setattr__(instance, "__class__", cls)
        if hasattr(instance, "__setstate__"):
            instance.__setstate__(upgrade(state))
        else:
            vars(instance).update(upgrade(state))

    metaclass = type(cls)  # pydantic's models have their own
    return metaclass(cls.__name__, (cls,), {"__setstate__": set_state, "__module__": __name__})


def _upgrade_config(state: State) -> State:
    return state | {"__pydantic_private__": {"_training": None}}


def _upgrade_strategy_config(state: State) -> State:
    from seedsched.migrations.snapshots import upgrade_strategy

    options = upgrade_strategy(state["__dict__"] | state["__pydantic_extra__"])
    del options["name"]
    return state | {"__pydantic_extra__": options}


def _upgrade_connection(state: State) -> State:
    credentials_class = pkgutil.resolve_name("seedsched.daemon.credentials:Credentials")
    credentials = credentials_class(state["_token"], state["_token_file"])
    credentials.trusted = state["_roots"]
    return state | {"credentials": credentials}


_LINK_KEYS = ("_connection", "name", "epoch")


def _remote_link() -> type:
    """Return a class for old pickles of `RemoteLink`, which lack some of today's attributes.

    An instance fetches them from the daemon on first use, and then becomes a `RemoteLink`. It
    cannot do so while it loads, since the daemon may be gone for good.
    """
    link_class = pkgutil.resolve_name("seedsched.daemon.client:RemoteLink")

    class Unopened(link_class):  # type: ignore[misc,valid-type]
        def __setstate__(self, state: State) -> None:
            self._stored = [state[key] for key in _LINK_KEYS]

        def __getattr__(self, name: str) -> object:
            opened = link_class(*self._stored)
            self.__dict__.update(vars(opened))
            del self._stored
            self.__class__ = link_class
            return getattr(self, name)

        def __reduce__(self) -> tuple[object, ...]:
            return _unopened_link, (), dict(zip(_LINK_KEYS, self._stored, strict=True))

    return Unopened


def _unopened_link() -> object:
    """Pickles of a link that was never opened name this function, so it must keep its name."""
    return object.__new__(_remote_link())


_CATALOGS = "SmallCatalog ImpalaCatalog PaperImpalaCatalog ImpoolaCatalog TinyCatalog"
_NETWORK_PARTS = "TinyCNN PaperImpalaCNN ImpoolaCNN _Residual _EverySecondPixel _GlobalMean"
_SUBCLASSES = "CurriculumAlgorithm CurriculumCallback CurriculumLearner CurriculumRunner"
# Each row has an old module, a new module, and the names that moved from the old to the new.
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
_Loader = Callable[[], object]  # returns what an old name stands for, and imports it only then


def _loader(name: str) -> _Loader:
    return functools.partial(pkgutil.resolve_name, name)


# The old names that were renamed, whose state has changed, or that are gone.
_CHANGED: dict[str, _Loader] = {
    "client.connection:Connection": lambda: _upgrading(
        "seedsched.daemon.connection:Connection", _upgrade_connection
    ),
    "client.remote:RemoteLink": _remote_link,
    "config.curriculum:Config": lambda: _upgrading("seedsched:Config", _upgrade_config),
    "config.strategy_classes:Packed": _loader("seedsched.config.imports:PackedStrategy"),
    "core.catalog:Catalog": lambda: Discarded,  # only a link holds a catalog
    "core.strategies.registry:StrategyConfig": lambda: _upgrading(
        "seedsched.core.registry:StrategyConfig", _upgrade_strategy_config
    ),
    "rllib.configure:_preprocessing": _loader("seedsched.rllib:preprocessing_connectors"),
    "rllib.integration.configure:_preprocessing": _loader(
        "seedsched.rllib:preprocessing_connectors"
    ),
    "rllib.integration.convolutions:Halving": _loader("torch.nn:Conv2d"),
    "rllib.integration.convolutions:Patches": _loader("torch.nn:Conv2d"),
    "rllib.integration.convolutions:PixelPatches": _loader("torch.nn:Conv2d"),
    "rllib.integration.plan:Options": _loader("seedsched.rllib:CurriculumOptions"),
    "rllib.settings:Options": _loader("seedsched.rllib:CurriculumOptions"),
    "training.scores:RolloutScorer": lambda: Discarded,  # in the files of `VecNormalize.save`
    "training.signals:ChunkScorer": lambda: Discarded,
}
_REMOVED_PACKAGES = ("client", "rllib.integration", "training")


@functools.cache
def old_modules() -> dict[str, dict[str, _Loader]]:
    """Return, by each old module's name, a loader for each name that the module held."""
    loaders = dict(_CHANGED)
    for old_module, new_module, names in _MOVED:
        for name in names.split():
            loaders[f"{old_module}:{name}"] = _loader(f"seedsched.{new_module}:{name}")
    modules: dict[str, dict[str, _Loader]] = {f"seedsched.{name}": {} for name in _REMOVED_PACKAGES}
    for path, loader in loaders.items():
        old_module, name = path.split(":")
        modules.setdefault(f"seedsched.{old_module}", {})[name] = loader
    return modules


class OldModuleFinder:
    """Makes the old modules. It is last in `sys.meta_path`, so it never hides a real module."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in old_modules():
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Return None, so that Python creates an ordinary module."""

    def exec_module(self, module: ModuleType) -> None:
        loaders = old_modules()[module.__name__]

        def load(name: str) -> object:
            if name not in loaders:
                raise AttributeError(
                    f"{module.__name__} has no attribute {name!r}. The module was removed, and "
                    "keeps only the names that stored pickles need"
                )
            return vars(module).setdefault(name, loaders[name]())

        vars(module)["__getattr__"] = load


def let_old_pickles_load() -> None:
    sys.meta_path.append(OldModuleFinder())
