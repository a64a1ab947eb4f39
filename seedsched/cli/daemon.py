"""`seedsched serve` and `runs`."""

from __future__ import annotations

import dataclasses
import enum
from pathlib import Path
from typing import Annotated

import typer

from seedsched.cli import common

runs_app = typer.Typer(
    help="List, export, import and delete a daemon's runs.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
Name = Annotated[str, typer.Argument(help="The run's name.")]


class LogFormat(str, enum.Enum):
    json = "json"
    text = "text"


def serve(
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Or unix:PATH. Port 0 picks one.")
    ] = "127.0.0.1:7333",
    state_dir: Annotated[
        Path | None, typer.Option(help="Where to keep the runs. [default: under your home folder]")
    ] = None,
    in_memory: Annotated[
        bool, typer.Option("--in-memory", help="Keep nothing on disk: a restart forgets the runs.")
    ] = False,
    config: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Create a run, named after the file.")
    ] = None,
    run: Annotated[
        str | None, typer.Option(metavar="NAME", help="Another name for that run.")
    ] = None,
    token_file: common.TokenFile = None,
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="With no token, let anyone in.")
    ] = False,
    allow_unencrypted: Annotated[
        bool, typer.Option("--allow-unencrypted", help="Listen beyond loopback without TLS.")
    ] = False,
    tls_cert: Annotated[Path | None, typer.Option(help="A PEM certificate of your own.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="Its PEM key.")] = None,
    metrics_listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Serve Prometheus metrics.")
    ] = None,
    max_memory: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="Refuse runs past this, such as 8GiB. [default: the machine's limit]",
        ),
    ] = None,
    strategy_timeout: Annotated[
        float, typer.Option(help="Seconds that a user's strategy may take over one call.")
    ] = 30,
    log_format: Annotated[LogFormat, typer.Option(help="Of the log on stderr.")] = LogFormat.json,
    verbose: Annotated[bool, typer.Option("--verbose", help="Log every round.")] = False,
) -> None:
    """Run the daemon."""
    import logging

    import pydantic

    from seedsched import Config, ConfigError
    from seedsched.daemon import monitoring
    from seedsched.daemon.access import find_token
    from seedsched.daemon.server import run_daemon
    from seedsched.daemon.settings import DaemonSettings

    if in_memory and state_dir:
        raise ConfigError("--in-memory keeps nothing in --state-dir; leave one out")
    files = config or []
    if run is not None and len(files) != 1:
        raise ConfigError("--run names the run of one --config")
    runs = {run or file.stem: Config.load(file) for file in files}
    if len(runs) < len(files):
        raise ConfigError("two --config files have the same name, which would name both runs")
    try:
        memory = int(pydantic.TypeAdapter(pydantic.ByteSize).validate_python(max_memory or 0))
    except pydantic.ValidationError:
        raise ConfigError(
            f"--max-memory should be a size such as 8GiB, got {max_memory!r}"
        ) from None
    settings = DaemonSettings(
        listen=listen,
        state_dir=state_dir,
        default_state_dir=not (state_dir or in_memory),
        token=find_token(None, token_file),
        allow_anonymous=allow_anonymous,
        allow_unencrypted=allow_unencrypted,
        tls_cert=tls_cert,
        tls_key=tls_key,
        metrics_listen=metrics_listen,
        runs=runs,
        max_memory=memory or None,
        strategy_timeout=strategy_timeout,
    )
    monitoring.configure_logs(
        log_format is LogFormat.json, logging.DEBUG if verbose else logging.INFO
    )
    run_daemon(settings, lambda address: print(f"listening on {address}", flush=True))


@runs_app.command("list")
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


@runs_app.command("export")
def export_run(
    name: Name,
    file: Annotated[Path, typer.Argument(help="Where to write the snapshot.")],
    address: common.Address = None,
    token_file: common.TokenFile = None,
    tls_ca: common.TlsCa = None,
    timeout: common.Timeout = 600,
) -> None:
    """Save a run's snapshot to a file."""
    from seedsched import files

    with common.connect(address, token_file, tls_ca, timeout) as client:
        files.write_atomically(file, client.open_run(name).snapshot())


@runs_app.command("import")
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


@runs_app.command("delete")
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
