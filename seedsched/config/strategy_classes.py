"""Strategies named `module:Class`. Only a config that this process reads itself imports one."""

from __future__ import annotations

import contextlib
import os
import pickle
import pkgutil
import re
import sys
import traceback
from pathlib import Path
from typing import NamedTuple

import cloudpickle

from seedsched.config.named_function import import_from
from seedsched.core.strategies import registry
from seedsched.errors import ConfigError

_NAME = re.compile(r"[^\W\d]\w*(\.\w+)*:[^\W\d]\w*(\.\w+)*")


def load_classes(strategy: object, folder: Path) -> None:
    """Register the classes that a strategy names, looking also in `folder` and the working one."""
    for name in registry.names_in(strategy):
        if ":" in name and name not in registry.strategies():
            _load(name, [str(folder.resolve()), os.getcwd()])


def _load(name: str, folders: list[str]) -> None:
    if not _NAME.fullmatch(name) or name.partition(":")[0].endswith(".py"):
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
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = (
            "" if isinstance(error, SyntaxError) else f" ({place.filename}, line {place.lineno})"
        )
        raise ConfigError(
            f"strategy: importing {name} raised {type(error).__name__}: {error}{where}"
        ) from None
    registry.add(name, cls)


def adopt_imported(strategy: object) -> None:
    """Register those of a snapshot's classes that this process has already imported."""
    for name in registry.names_in(strategy):
        module, _, attribute = name.partition(":")
        if attribute and module in sys.modules and name not in registry.strategies():
            with contextlib.suppress(KeyError, ConfigError):
                registry.add(name, vars(sys.modules[module])[attribute])


class Packed(NamedTuple):
    """A class on its way to another process, perhaps on a node that lacks its file.

    It is plain data, so a checkpoint that holds one still opens without the class.
    """

    name: str
    folder: str
    by_value: bytes | None

    def register(self) -> None:
        if self.name in registry.strategies():
            return
        try:
            _load(self.name, [self.folder])
        except ConfigError:
            if self.by_value is None:
                raise
            registry.add(self.name, pickle.loads(self.by_value))


def packed_classes() -> tuple[Packed, ...]:
    """All that were loaded by such a name."""
    return tuple(_pack(name, cls) for name, cls in registry.strategies().items() if ":" in name)


def _pack(name: str, cls: type) -> Packed:
    module, folder, by_value = sys.modules.get(cls.__module__), os.getcwd(), None
    with contextlib.ExitStack() as stack, contextlib.suppress(pickle.PicklingError, TypeError):
        if module is not None and module.__file__:
            file = Path(module.__file__).resolve()
            depth = cls.__module__.count(".") + (file.stem == "__init__")
            folder = str(file.parents[depth])
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        by_value = cloudpickle.dumps(cls)
    return Packed(name, folder, by_value)
