"""`seedsched init` and `seedsched check`."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import sys
import textwrap
from collections.abc import Iterable, Iterator
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import seedsched
from seedsched.cli import common
from seedsched.errors import ConfigError, MissingDependencyError

if TYPE_CHECKING:
    from seedsched.core.levels import Pool


def init(
    file: Annotated[Path, typer.Argument(help="The config to write.")] = Path("run.yaml"),
) -> None:
    """Write a commented config, and its JSON Schema for editors."""
    from seedsched.config.schema import FILE_NAME, schema_text

    template = resources.files("seedsched.config").joinpath("template.yaml").read_text("utf-8")
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        with open(file, "x", encoding="utf-8") as new:
            new.write(template)
    except FileExistsError:
        raise seedsched.RunExistsError(f"{file} already exists; give another name") from None
    file.with_name(FILE_NAME).write_text(schema_text(), encoding="utf-8")
    print(f"Wrote {file} and {FILE_NAME}. Next: seedsched train {file} --out runs/first")


def check(
    file: common.ConfigPath, overrides: common.Overrides = None, json: common.Json = False
) -> None:
    """Validate a config, and list its levels and the strategy's options in force."""
    from seedsched.config.config import ConfigFile
    from seedsched.core.games import GAMES
    from seedsched.core.levels import game_label

    loaded = ConfigFile.load(file, overrides or ())
    config, train = loaded.curriculum, loaded.train
    config.check_playable()
    if reason := config.why_slow():  # such a run still opens, and warns
        raise ConfigError(f"{file}: strategy: {reason}")
    # Importing RLlib takes seconds, so it is asked only about what it alone can judge.
    other_spaces = train.model_fields_set and any(p.env_name not in GAMES for p in config.levels)
    rllibs = other_spaces or train.model_fields_set & {"config", "algorithm", "make_env"}
    if rllibs and _installed("ray", "torch"):
        from seedsched.rllib import local_ray
        from seedsched.rllib.train import build_config

        local_ray.quiet_rllib()
        common.allow_local_imports()
        try:
            with contextlib.redirect_stdout(sys.stderr):  # an environment may print
                build_config(loaded)
        except MissingDependencyError as error:
            common.warn(f"this machine cannot train it: {error}")
    elif (
        any(pool.env_name not in GAMES for pool in config.levels)
        and not train.make_env
        and _installed("gymnasium")
    ):
        from seedsched.envs.factory import EnvFactory

        EnvFactory().engine(config.level_set().trial_levels(), 1).close()

    if json:
        levels = [dataclasses.asdict(level) for level in config.level_set()]
        common.print_json(config.to_dict() | {"levels": levels})
        return
    count = sum(pool.size for pool in config.levels)
    print(
        f"{file} is valid: {count} levels of a budget of {config.budget}, "
        f"strategy {config.strategy.name}"
    )
    for label, strategy in _strategies(config.strategy.model_dump(mode="json")):
        options = [f"{k}={v}" for k, v in strategy.items() if k != "name"]
        if options or label:
            listed = textwrap.shorten(", ".join(options) or "no options", 1000)
            print(f"  {label}{strategy['name']}: {listed}")
    for pool in config.levels:
        print(f"  {game_label(*pool.game)}: {_describe_pool(pool)}")
    if config.metrics:
        print(f"  metrics: {', '.join(config.metrics)}")


def _describe_pool(pool: Pool) -> str:
    def names(tasks: Iterable[dict[str, Any]]) -> str:
        return textwrap.shorten(", ".join(task["name"] for task in tasks), 200, placeholder=" ...")

    seeds = pool.start_levels()
    parts = [f"{pool.size} levels, from {seeds.min()} to {seeds.max()}"]
    if pool.tasks:
        parts = [f"{pool.size} tasks ({names(pool.tasks)})"]
    if pool.held_out_tasks:
        parts.append(f"held out: {names(pool.held_out_tasks)}")
    for name, cells in (pool.columns or {}).items():
        parts.append(f"column {name} ({'text' if str in map(type, cells) else 'numbers'})")
    return "; ".join(parts)


def _strategies(strategy: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Return the strategy and those of its stages, each with all the options in force."""
    if strategy["name"] != "stages":
        yield "", strategy
        return
    for number, stage in enumerate(strategy["stages"]):
        yield f"stage {number}, ", stage["strategy"]


def _installed(*packages: str) -> bool:
    try:
        return all(map(importlib.util.find_spec, packages))
    except (ImportError, ValueError):
        return False
