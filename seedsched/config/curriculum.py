"""`seedsched.Config`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from seedsched.config.pools import expand_pools
from seedsched.config.sections import read_sections
from seedsched.core.curriculum import Curriculum
from seedsched.core.levels import Level
from seedsched.core.model import keywords


class Config(Curriculum):
    """A curriculum: the levels that a run may train on, and how it chooses among them.

        Config(levels=[{"env_name": "maze", "num_levels": 200}], strategy="plr")
        Config.load("run.yaml")

    Args:
        levels: A list of pools. Each has an `env_name`, an optional `distribution_mode`, and its
            levels as `num_levels` (from `start_level`), `seeds` or `file`. A file is read at
            once, so that the config then means the same on every machine.
        strategy: A name, or a mapping with `name` and the strategy's options. "plr" by default.
        budget: The most levels that all pools together may hold.
        updates: With "rounds", reports wait for `advance()`, and results never depend on timing.
            With "live", they apply as they arrive.
        seed: Seeds the draws.
        ticket_rounds: The rounds after which an episode that was never reported is forgotten.

    Raises:
        ConfigError: A key or a value is not valid. The message names it.
    """

    def __init__(self, /, **data: Any) -> None:
        if "levels" in data:
            data["levels"] = expand_pools(data["levels"], Path())
        super().__init__(**data)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Config:
        """Read the `curriculum` section of a YAML file. Level files are found beside that file."""
        return read_sections(Path(path), (), Config)[0]

    def held_out(self, count: int = 100) -> list[Level]:
        """Return levels that are in no pool: those that `seedsched.evaluate` plays by default."""
        return self.level_set().held_out(count)

    @classmethod
    def of(cls, value: ConfigLike) -> Config:
        """Make a `Config` from a mapping of its keys or a YAML file's path, unless it is one."""
        if isinstance(value, Config):
            return value
        if isinstance(value, str | os.PathLike):
            return cls.load(value)
        return cls(
            **(value.to_dict() if isinstance(value, Curriculum) else keywords(value, "a config"))
        )


ConfigLike = Curriculum | Mapping[str, Any] | str | os.PathLike[str]
