from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from seedsched.cli import common

app = typer.Typer(
    help="List, export, import and delete a daemon's runs.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
Name = Annotated[str, typer.Argument(help="The run's name.")]


@app.command("list")
def list_runs(
    address: common.Address = None,
    token_file: common.TokenFile = None,
    tls_ca: common.TlsCa = None,
    timeout: common.Timeout = 60,
    json: common.Json = False,
) -> None:
    """List the runs."""
    with common.connect(address, token_file, tls_ca, timeout) as client:
        runs = client.list_runs()
    if json:
        common.print_json({"runs": [dataclasses.asdict(run) for run in runs]})
    elif runs:
        columns = ["name", "round", "levels", "episodes", "strategy", "updates"]
        common.show(common.table(columns, ([getattr(r, name) for name in columns] for r in runs)))
        for run in runs:
            if run.fault:
                print(f"{run.name}{' is set aside' if run.set_aside else ''}: {run.fault}")
    else:
        print(f"The daemon at {client.address} has no runs.")


@app.command("export")
def export_run(
    name: Name,
    file: Annotated[Path, typer.Argument(help="Where to write the snapshot.")],
    address: common.Address = None,
    token_file: common.TokenFile = None,
    tls_ca: common.TlsCa = None,
    timeout: common.Timeout = 600,
) -> None:
    """Save a run's snapshot to a file."""
    from seedsched.storage import atomic

    with common.connect(address, token_file, tls_ca, timeout) as client:
        atomic.write_bytes(file, client.open_run(name).snapshot())


@app.command("import")
def import_run(
    name: Name,
    file: Annotated[Path, typer.Argument(help="A snapshot.")],
    replace: Annotated[bool, typer.Option("--replace", help="Replace a run of that name.")] = False,
    address: common.Address = None,
    token_file: common.TokenFile = None,
    tls_ca: common.TlsCa = None,
    timeout: common.Timeout = 600,
) -> None:
    """Create a run from a snapshot."""
    blob = file.read_bytes()
    with common.connect(address, token_file, tls_ca, timeout) as client:
        print(
            f"Imported {name!r} at round {client.restore_run(name, blob, replace=replace).round}."
        )


@app.command("delete")
def delete_run(
    name: Name,
    address: common.Address = None,
    token_file: common.TokenFile = None,
    tls_ca: common.TlsCa = None,
    timeout: common.Timeout = 60,
) -> None:
    """Delete a run with all its state."""
    with common.connect(address, token_file, tls_ca, timeout) as client:
        client.delete_run(name)
    print(f"Deleted {name!r}.")
