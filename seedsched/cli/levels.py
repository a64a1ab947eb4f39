from __future__ import annotations

import contextlib
import functools
import json as json_module
import math
import sys
from collections.abc import Callable, Container
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import seedsched
from seedsched.cli import common

if TYPE_CHECKING:
    from seedsched.run.rows import LevelRow

    Getter = Callable[[LevelRow], object]

_ABSENT = object()  # a parameter that a task lacks, which is not the same as null


def levels(
    path: Annotated[
        Path | None, typer.Argument(help="A run folder, a checkpoint or a snapshot.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .csv or .json file.")
    ] = None,
    retired: Annotated[
        bool, typer.Option("--all", help="Also the levels that were trained on, and then retired.")
    ] = False,
    address: common.Address = None,
    run: Annotated[
        str | None, typer.Option(metavar="NAME", help="A daemon's run, in place of PATH.")
    ] = None,
    token_file: common.TokenFile = None,
    tls_ca: common.TlsCa = None,
    timeout: common.Timeout = 60,
    json: common.Json = False,
) -> None:
    """Export the level table as CSV or JSON. `file:` and `tasks_file:` read either back."""
    from seedsched.experiments import checkpoints
    from seedsched.experiments.tables import write_rows
    from seedsched.run.scheduler import open_to_read

    with contextlib.ExitStack() as stack:
        source: seedsched.Run
        if path is None:
            client = stack.enter_context(common.connect(address, token_file, tls_ca, timeout))
            names = [run] if run else [each.name for each in client.list_runs()]
            if len(names) != 1:
                raise seedsched.InvalidArgumentError(
                    f"the daemon has {len(names)} runs; name one with --run"
                )
            source = client.open_run(names[0])
        elif run or address:
            raise seedsched.InvalidArgumentError("give either PATH, or --address and --run")
        else:
            source = open_to_read(checkpoints.snapshot_in(path).read_bytes())
        as_json = json or bool(output and output.suffix.lower() == ".json")
        columns = _columns(source, retired, as_json)
        rows = (
            [cell(row) for cell in columns.values()] for row in source.iter_levels(retired=retired)
        )
        out = (
            stack.enter_context(open(output, "w", encoding="utf-8", newline=""))
            if output
            else sys.stdout
        )
        if as_json:
            objects = [
                {key: x for key, x in zip(columns, row, strict=True) if x is not _ABSENT}
                for row in rows
            ]
            out.write(json_module.dumps({"levels": objects}) + "\n")
        else:
            write_rows(out, [list(columns)])
            write_rows(out, rows)


def _columns(run: seedsched.Run, retired: bool, as_json: bool) -> dict[str, Getter]:
    """Return, by heading, the run's statistics, the user's columns and the tasks' parameters."""
    catalog = run._link.synced()
    columns: dict[str, Getter] = {
        "env_name": lambda row: _name(row.level.env_name, as_json),
        "distribution_mode": lambda row: row.level.distribution_mode,
        "start_level": lambda row: None if row.level.name else row.level.start_level,
        "episodes": lambda row: row.episodes,
        "score": lambda row: row.score if row.scored else None,
        "probability": lambda row: None if math.isnan(row.probability) else row.probability,
        "mean_return": lambda row: row.mean_return,
        "mean_length": lambda row: row.mean_length,
        "success_rate": lambda row: row.success_rate,
    }
    if catalog.ever.has_tasks:
        columns = {"name": lambda row: _name(row.level.name, as_json), **columns}
    if run.status(top=0).probes:
        columns["probes"] = lambda row: row.probes
    if retired:
        columns["retired"] = lambda row: row.retired

    # Without this divider, a reader could not tell the metrics from an older export's parameters.
    if catalog.metrics and catalog.ever.has_tasks:
        columns["metrics:"] = lambda row: None
    for key in catalog.metrics:
        columns[_heading(key, "metrics:", columns)] = functools.partial(_metric, key)

    if catalog.current.column_names:
        columns["columns:"] = lambda row: None
    for key in catalog.current.column_names:
        cells = (x for pool in catalog.current.pools for x in (pool.columns or {}).get(key, ()))
        all_text = float not in map(type, cells)
        getter = functools.partial(_column, key, as_json, all_text)
        columns[_heading(key, "columns:", columns)] = getter

    parameters = [item for task in catalog.ever.tasks() for item in task.params.items()]
    not_text = {key for key, value in parameters if not isinstance(value, str)}
    if parameters:
        columns["parameters:"] = lambda row: None
    for key in dict(parameters):
        getter = functools.partial(_parameter, key, as_json, key not in not_text)
        columns[_heading(key, "parameters:", columns)] = getter
    return columns


def _heading(name: str, divider: str, taken: Container[str]) -> str:
    """Return `name`, with a prefix where it would repeat a heading or be read back as another."""
    from seedsched.config.table import PREFIXES, is_index

    mistakable = name in PREFIXES or name.startswith((*PREFIXES.values(), "'")) or is_index(name)
    if name in taken or mistakable or (divider == "metrics:" and name == "name"):
        return PREFIXES[divider] + name
    return name


def _name(name: str | None, as_json: bool) -> str | None:
    """A name is read as text whatever it looks like, so only a leading quote could be mistaken."""
    if name and name[0] in "'\"" and not as_json:
        return json_module.dumps(name, ensure_ascii=False)
    return name


def _metric(key: str, row: LevelRow) -> float | None:
    return row.metrics.get(key)


def _column(key: str, as_json: bool, all_text: bool, row: LevelRow) -> object:
    value = row.columns.get(key)
    return value if as_json or value is None else _csv_cell(value, all_text)


def _parameter(key: str, as_json: bool, all_text: bool, row: LevelRow) -> object:
    if key not in row.level.params:
        return _ABSENT if as_json else None
    value = row.level.params[key]
    return value if as_json else _csv_cell(value, all_text)


def _csv_cell(value: object, all_text: bool) -> object:
    """Return a value as it is, or as JSON where it would be read back as something else."""
    from seedsched.config.table import is_plain_text

    if isinstance(value, bool | int | float):
        return value
    if isinstance(value, str) and all_text and is_plain_text(value):
        return value
    return json_module.dumps(value, ensure_ascii=not str(value).isprintable())
