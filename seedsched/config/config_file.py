"""A whole config file, with the command line's overrides."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from seedsched.config.curriculum import Config
from seedsched.config.sections import read_sections
from seedsched.config.train import TrainConfig
from seedsched.core import held_out
from seedsched.errors import ConfigError


@dataclass(frozen=True)
class ConfigFile:
    curriculum: Config
    train: TrainConfig
    folder: Path | None = field(default=None, compare=False)

    @classmethod
    def load(cls, path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> ConfigFile:
        """Each override is `KEY=VALUE`, with a dotted key such as `train.config.lr`."""
        file = cls(*read_sections(Path(path), overrides, Config), Path(path).parent.resolve())
        if wanted := file.train.evaluation:
            levels = file.curriculum.level_set()
            try:
                held_out.check(levels, levels, wanted.level_set())
            except ConfigError as error:
                raise ConfigError(f"{path}: train.evaluation: {error}") from None
        return file

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> ConfigFile:
        return cls(Config(**data["curriculum"]), TrainConfig(**data["train"]))

    def to_dict(self) -> dict[str, Any]:
        train = self.train.model_dump(mode="json", exclude=None if self.train.sweep else {"sweep"})
        # Keys that earlier releases lacked are left out while unused, so that their runs compare.
        for pool in (train["evaluation"] or {}).get("levels") or ():
            for key in ("tasks", "held_out_tasks", "columns"):
                if pool[key] is None:
                    del pool[key]
        return {"curriculum": self.curriculum.to_dict(), "train": train}
