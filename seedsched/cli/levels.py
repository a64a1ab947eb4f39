from __future__ import annotations

import contextlib
import functools
import json as json_module
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import seedsched
from seedsched.cli import common

if TYPE_CHECKING:
    from seedsched.run.rows import LevelRow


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
    """Export the level table as CSV or JSON. A config's `file:` reads either back."""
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
        columns = _columns(source, retired)
        header = list(columns)
        rows = (
            [cell(row) for cell in columns.values()] for row in source.iter_levels(retired=retired)
        )
        out = (
            stack.enter_context(open(output, "w", encoding="utf-8", newline=""))
            if output
            else sys.stdout
        )
        if json or (output and output.suffix.lower() == ".json"):
            out.write(
                json_module.dumps({"levels": [dict(zip(header, row, strict=True)) for row in rows]})
                + "\n"
            )
        else:
            write_rows(out, [header])
            write_rows(out, rows)


def _columns(run: seedsched.Run, retired: bool) -> dict[str, Callable[[LevelRow], object]]:
    """Those that every run has, and then those that this one has use for."""
    from seedsched.experiments.tables import heading

    catalog = run._link.synced()
    columns: dict[str, Callable[[LevelRow], object]] = {
        "env_name": lambda row: row.level.env_name,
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
        columns = {"name": lambda row: row.level.name, **columns}
    if run.status(top=0).probes:
        columns["probes"] = lambda row: row.probes
    if retired:
        columns["retired"] = lambda row: row.retired
    params = dict.fromkeys(key for task in catalog.ever.tasks() for key in task.params)
    own: list[tuple[str, Iterable[str], Callable[[LevelRow], Mapping[str, object]]]] = [
        ("metric", catalog.metrics, lambda row: row.metrics),
        ("table", catalog.current.column_names, lambda row: row.columns),
        ("param", params, lambda row: row.level.params),
    ]
    for kind, names, part in own:
        for name in names:
            columns[heading(name, kind, list(columns))] = functools.partial(_cell, part, name)
    return columns


def _cell(part: Callable[[LevelRow], Mapping[str, object]], name: str, row: LevelRow) -> object:
    return part(row).get(name)
