"""The user's code that a config names: `train.make_env`, and `module:Class` strategies.

Code is imported only for a config that this process reads itself, never for a client's config.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import pkgutil
import re
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from seedsched.core import registry
from seedsched.errors import ConfigError
from seedsched.pickling import pickled_as

_MODULE_AND_CLASS = re.compile(r"[^\W\d]\w*(\.\w+)*:[^\W\d]\w*(\.\w+)*")


def import_from(folder: str) -> None:
    """Put `folder` on the import path, ahead of the working folder."""
    if folder in sys.path:
        return
    working_folder = os.getcwd()
    if working_folder in sys.path:
        sys.path.insert(sys.path.index(working_folder), folder)
    else:
        sys.path.append(folder)


@pickled_as("seedsched.config")
@dataclass(frozen=True)
class NamedFunction:
    """A `module:function` that is imported when it is called.

    It keeps the config's folder, so that env runners and a later evaluation find the module too.
    """

    name: str
    folder: str | None

    @classmethod
    def checked(cls, name: str, folder: Path | None) -> NamedFunction:
        function = cls(name, str(folder) if folder else None)
        if not callable(function.resolve()):
            raise ConfigError(f"train.make_env: {name} is not a function")
        return function

    def resolve(self) -> Callable[..., Any]:
        if self.folder is not None:
            import_from(self.folder)
        try:
            return pkgutil.resolve_name(self.name)
        except (ImportError, AttributeError, ValueError) as error:
            raise ConfigError(
                f"train.make_env: cannot import {self.name}: {error}. Install its module, or put "
                "the module beside the config or in the working folder"
            ) from None

    @property
    def __name__(self) -> str:
        return self.name.rpartition(":")[2]

    def __call__(self, *arguments: object) -> Any:
        return self.resolve()(*arguments)


def load_classes(strategy: object, folder: Path) -> None:
    """Import and register a strategy's classes. Also look in `folder` and the working folder."""
    for name in registry.names_in(strategy):
        if ":" in name and name not in registry.strategies():
            _load(name, [str(folder.resolve()), os.getcwd()])


def _load(name: str, folders: list[str]) -> None:
    if not _MODULE_AND_CLASS.fullmatch(name) or name.partition(":")[0].endswith(".py"):
        raise ConfigError(
            f"strategy: {name!r:.100} should be module:Class, such as mine:UCB for mine.py. "
            "Options go beside `name`"
        )
    for folder in folders:
        import_from(folder)
    try:
        cls = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ConfigError(
            f"strategy: cannot import {name}: {error}. Put its module beside the config or in the "
            "working folder, or install it"
        ) from None
    except Exception as error:  # the user's module may raise anything
        where = ""
        if not isinstance(error, SyntaxError):  # whose message already has the file and line
            frame = traceback.extract_tb(error.__traceback__)[-1]
            where = f" ({frame.filename}, line {frame.lineno})"
        raise ConfigError(
            f"strategy: importing {name} raised {type(error).__name__}: {error}{where}"
        ) from None
    registry.add(name, cls)


def adopt_imported(strategy: object) -> None:
    """Register the classes that a snapshot names, if their modules are already imported."""
    for name in registry.names_in(strategy):
        module, _, attribute = name.partition(":")
        if attribute and module in sys.modules and name not in registry.strategies():
            with contextlib.suppress(KeyError, ConfigError):
                registry.add(name, vars(sys.modules[module])[attribute])


class PackedStrategy(NamedTuple):
    """A strategy's class, packed for another process, whose node may lack the class's file.

    The fields are plain data, so a checkpoint that holds them still opens without the class.
    """

    name: str
    folder: str
    by_value: bytes | None  # the pickled class with its code, for when the import fails

    def register(self) -> None:
        if self.name in registry.strategies():
            return
        try:
            _load(self.name, [self.folder])
        except ConfigError:
            if self.by_value is None:
                raise
            registry.add(self.name, pickle.loads(self.by_value))


def packed_classes() -> tuple[PackedStrategy, ...]:
    """Return the strategies that were loaded as `module:Class`, ready for another process."""
    return tuple(_pack(name, cls) for name, cls in registry.strategies().items() if ":" in name)


def _pack(name: str, cls: type) -> PackedStrategy:
    module = sys.modules.get(cls.__module__)
    module_path = getattr(module, "__file__", None)  # a notebook has no file
    folder = os.getcwd()
    by_value = None
    with contextlib.ExitStack() as stack, contextlib.suppress(pickle.PicklingError, TypeError):
        if module is not None and module_path:
            file = Path(module_path).resolve()
            package_depth = cls.__module__.count(".")
            if file.stem == "__init__":
                package_depth += 1
            folder = str(file.parents[package_depth])
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        by_value = cloudpickle.dumps(cls)
    return PackedStrategy(name, folder, by_value)
