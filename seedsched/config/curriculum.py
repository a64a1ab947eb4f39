"""`seedsched.Config`."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from seedsched.config.pools import expand_pools
from seedsched.config.sections import read_sections
from seedsched.config.strategy_classes import load_classes
from seedsched.core import held_out
from seedsched.core.curriculum import Curriculum
from seedsched.core.levels import Level
from seedsched.core.model import Model, keywords
from seedsched.errors import ConfigError


class Config(Curriculum):
    """A curriculum: the levels that a run may train on, and how it chooses among them.

        Config(levels=[{"env_name": "maze", "num_levels": 200}], strategy="frontier")
        Config.load("run.yaml")

    Attributes:
        levels: A list of pools. Each has an `env_name`, an optional `distribution_mode`, and its
            levels as `num_levels` (from `start_level`), `seeds`, `file`, `tasks` or `tasks_file`. A
            file is read at once, so that the config then means the same on every machine.
        strategy: A name, or a mapping with `name` and the strategy's options. The default is
            "frontier". A name such as "mine:UCB" imports that class.
        metrics: The names of your own figures that episodes report.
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
        load_classes(data.get("strategy"), Path())
        super().__init__(**data)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Config:
        """Read the `curriculum` section of a YAML file. Level files are found beside that file."""
        return read_sections(Path(path), (), Config)[0]

    def held_out(self, count: int = 100) -> list[Level]:
        """Return levels that are in no pool: those that `seedsched.evaluate` plays by default."""
        levels = self.level_set()
        return held_out.default_levels(levels, levels, count)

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


def given_keys(config: ConfigLike, *, must_import: bool) -> dict[str, Any]:
    """As JSON, the keys that a user wrote, with files read and no defaults filled in.

    A daemon may know a strategy's class that this process cannot import.
    """
    if not isinstance(config, Mapping):
        whole = config if isinstance(config, Curriculum) else Config.of(config)
        return {k: v for k, v in whole.to_dict().items() if k in whole.model_fields_set}
    keys = keywords(config, "a config")
    if "levels" in keys:
        keys["levels"] = expand_pools(keys["levels"], Path())
    with contextlib.suppress(*(() if must_import else (ConfigError,))):
        load_classes(keys.get("strategy"), Path())
    return json.loads(json.dumps(keys, default=_plain))


def _plain(value: Any) -> object:
    if isinstance(value, Model):
        return value.model_dump(mode="json")
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, range | set | frozenset):
        return list(value) if isinstance(value, range) else sorted(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise ConfigError(f"a config holds plain data, but this one has {value!r:.60}")
