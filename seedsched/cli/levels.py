from __future__ import annotations

import contextlib
import dataclasses
import json as json_module
import sys
from pathlib import Path
from typing import Annotated

import typer

import seedsched
from seedsched.cli import common

_COLUMNS = ("episodes", "score", "probability", "mean_return", "mean_length", "success_rate")


def levels(
    path: Annotated[
        Path | None, typer.Argument(help="A run folder, a checkpoint or a snapshot.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .csv or .json file.")
    ] = None,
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
            raise seedsched.InvalidArgumentError("give either PATH or a daemon's run, not both")
        else:
            source = seedsched.Scheduler.restore(checkpoints.snapshot_in(path).read_bytes())
        header = [*(field.name for field in dataclasses.fields(seedsched.Level)), *_COLUMNS]
        rows = (
            [
                *(getattr(row.level, name) for name in header[:3]),
                *(
                    getattr(row, name) if name != "score" or row.scored else None
                    for name in _COLUMNS
                ),
            ]
            for row in source.iter_levels()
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
