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
    from seedsched.config.config import ConfigFile
    from seedsched.core.levels import Pool, TaskEntry


def init(
    file: Annotated[Path, typer.Argument(help="The config to write.")] = Path("run.yaml"),
) -> None:
    """Write a commented config to start from.

    Its JSON Schema is written beside it, for editors.
    """
    from seedsched.config.schema import FILE_NAME, schema_text

    template = resources.files("seedsched.config").joinpath("template.yaml").read_text("utf-8")
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        with open(file, "x", encoding="utf-8") as config_file:
            config_file.write(template)
    except FileExistsError:
        raise seedsched.RunExistsError(f"{file} already exists; give another name") from None
    file.with_name(FILE_NAME).write_text(schema_text(), encoding="utf-8")
    print(f"Wrote {file} and {FILE_NAME}. Next: seedsched train {file} --out runs/first")


def check(
    file: common.ConfigPath, overrides: common.Overrides = None, json: common.Json = False
) -> None:
    """Validate a config, and list its levels.

    The strategy's options are listed too, defaults included.
    """
    from seedsched.config.config import ConfigFile

    config_file = ConfigFile.load(file, overrides or ())
    config = config_file.curriculum
    config.check_playable()
    slow_reason = config.why_slow()
    if slow_reason:  # an error here, although such a run still opens, with a warning
        raise ConfigError(f"{file}: strategy: {slow_reason}")
    _check_trainable(config_file)

    if json:
        levels = [dataclasses.asdict(level) for level in config.level_set()]
        common.print_json(config.to_dict() | {"levels": levels})
    else:
        _print_config(file, config)


def _check_trainable(config_file: ConfigFile) -> None:
    """Check RLlib's settings and the environments, as far as the installed packages allow."""
    from seedsched.core.games import GAMES

    config = config_file.curriculum
    train = config_file.train
    all_procgen = all(pool.env_name in GAMES for pool in config.levels)
    # Importing RLlib takes seconds, so ask RLlib only about what nothing else can judge: its own
    # settings, and the spaces of an environment other than Procgen.
    train_keys = train.model_fields_set
    has_rllib_keys = not train_keys.isdisjoint({"config", "algorithm", "make_env"})
    trains_other_env = bool(train_keys) and not all_procgen
    if (has_rllib_keys or trains_other_env) and _installed("ray", "torch"):
        from seedsched.rllib import local_ray
        from seedsched.rllib.train import build_config

        local_ray.quiet_rllib()
        common.allow_local_imports()
        try:
            with contextlib.redirect_stdout(sys.stderr):  # an environment may print
                build_config(config_file)
        except MissingDependencyError as error:
            common.warn(f"this machine cannot train this config: {error}")
    elif not all_procgen and not train.make_env and _installed("gymnasium"):
        from seedsched.envs.factory import EnvFactory

        EnvFactory().engine(config.level_set().trial_levels(), 1).close()


def _print_config(file: Path, config: seedsched.Config) -> None:
    from seedsched.core.levels import game_label

    level_count = sum(pool.size for pool in config.levels)
    print(
        f"{file} is valid: {level_count} levels of a budget of {config.budget}, "
        f"strategy {config.strategy.name}"
    )
    for stage_label, strategy in _strategies(config.strategy.model_dump(mode="json")):
        options = [f"{key}={value}" for key, value in strategy.items() if key != "name"]
        if options or stage_label:
            options_text = textwrap.shorten(", ".join(options), 1000) if options else "no options"
            print(f"  {stage_label}{strategy['name']}: {options_text}")
    for pool in config.levels:
        print(f"  {game_label(*pool.game)}: {_describe_pool(pool)}")
    if config.metrics:
        print(f"  metrics: {', '.join(config.metrics)}")


def _describe_pool(pool: Pool) -> str:
    if pool.tasks:
        parts = [f"{pool.size} tasks ({_task_names(pool.tasks)})"]
    else:
        seeds = pool.start_levels()
        parts = [f"{pool.size} levels, from {seeds.min()} to {seeds.max()}"]
    if pool.held_out_tasks:
        parts.append(f"held out: {_task_names(pool.held_out_tasks)}")
    for name, cells in (pool.columns or {}).items():
        has_text = any(type(cell) is str for cell in cells)
        parts.append(f"column {name} ({'text' if has_text else 'numbers'})")
    return "; ".join(parts)


def _task_names(tasks: Iterable[TaskEntry]) -> str:
    return textwrap.shorten(", ".join(task["name"] for task in tasks), 200, placeholder=" ...")


def _strategies(strategy: dict[str, Any]) -> Iterator[tuple[str, dict[str, object]]]:
    """Yield a label and the options of the strategy or, for `stages`, of each stage's strategy."""
    if strategy["name"] != "stages":
        yield "", strategy
        return
    for index, stage in enumerate(strategy["stages"]):
        yield f"stage {index}, ", stage["strategy"]


def _installed(*packages: str) -> bool:
    try:
        return all(map(importlib.util.find_spec, packages))
    except (ImportError, ValueError):
        return False
