"""`train.make_env`: a function that a config names."""

from __future__ import annotations

import os
import pkgutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seedsched.errors import ConfigError


def import_from(folder: str) -> None:
    """A module beside the config wins over one of the same name in the working folder."""
    if folder not in sys.path:
        here = os.getcwd()
        sys.path.insert(sys.path.index(here) if here in sys.path else len(sys.path), folder)


@dataclass(frozen=True)
class NamedFunction:
    """Imports on use, so that runners and a later evaluation also look beside the config."""

    name: str
    folder: str | None

    @classmethod
    def checked(cls, name: str, folder: Path | None) -> NamedFunction:
        function = cls(name, str(folder) if folder else None)
        if not callable(function.resolve()):
            raise ConfigError(f"train.make_env: {name} is not a function")
        return function

    def resolve(self) -> Any:
        if self.folder is not None:
            import_from(self.folder)
        try:
            return pkgutil.resolve_name(self.name)
        except (ImportError, AttributeError, ValueError) as error:
            raise ConfigError(
                f"train.make_env: cannot import {self.name}: {error}. Install its module, or put "
                "it beside the config or in the working folder"
            ) from None

    @property
    def __name__(self) -> str:
        return self.name.rpartition(":")[2]

    def __call__(self, *arguments: Any) -> Any:
        return self.resolve()(*arguments)
