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
        str,
        typer.Option(
            metavar="HOST:PORT",
            help="The address to listen on, or unix:PATH. Port 0 picks a free port.",
        ),
    ] = "127.0.0.1:7333",
    state_dir: Annotated[
        Path | None, typer.Option(help="Where to keep the runs. [default: under your home folder]")
    ] = None,
    in_memory: Annotated[
        bool, typer.Option("--in-memory", help="Keep nothing on disk: a restart forgets the runs.")
    ] = False,
    config: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="Create a run from this config, named after the file. May be repeated.",
        ),
    ] = None,
    run: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Name the run of a single --config, in place of the file's name."
        ),
    ] = None,
    token_file: common.TokenFile = None,
    allow_anonymous: Annotated[
        bool,
        typer.Option(
            "--allow-anonymous", help="If the daemon has no token, let any client connect."
        ),
    ] = False,
    allow_unencrypted: Annotated[
        bool, typer.Option("--allow-unencrypted", help="Listen beyond loopback without TLS.")
    ] = False,
    tls_cert: Annotated[
        Path | None, typer.Option(help="Your own TLS certificate, in PEM format.")
    ] = None,
    tls_key: Annotated[
        Path | None, typer.Option(help="The private key of --tls-cert, in PEM format.")
    ] = None,
    metrics_listen: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Serve Prometheus metrics at this address."),
    ] = None,
    max_memory: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="Refuse a run that would take the daemon past this much memory, such as 8GiB. "
            "[default: the machine's limit]",
        ),
    ] = None,
    strategy_timeout: Annotated[
        float, typer.Option(help="The most seconds that one call of a custom strategy may take.")
    ] = 30,
    log_format: Annotated[
        LogFormat, typer.Option(help="The format of the log on stderr.")
    ] = LogFormat.json,
    verbose: Annotated[bool, typer.Option("--verbose", help="Log every round.")] = False,
) -> None:
    """Run the daemon, which lets processes share a run."""
    import logging

    import pydantic

    from seedsched import Config, ConfigError
    from seedsched.daemon import monitoring
    from seedsched.daemon.access import find_token
    from seedsched.daemon.server import run_daemon
    from seedsched.daemon.settings import DaemonSettings

    if in_memory and state_dir:
        raise ConfigError(
            "--in-memory keeps nothing on disk; give either --in-memory or --state-dir"
        )
    config_files = config or []
    if run is not None and len(config_files) != 1:
        raise ConfigError("--run names the run of a --config, so give exactly one --config")
    runs = {run or file.stem: Config.load(file) for file in config_files}
    if len(runs) < len(config_files):
        raise ConfigError(
            "two --config files have the same name, and each run is named after its file; "
            "rename one file"
        )
    try:
        max_bytes = int(pydantic.TypeAdapter(pydantic.ByteSize).validate_python(max_memory or 0))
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
        max_memory=max_bytes or None,
        strategy_timeout=strategy_timeout,
    )
    log_level = logging.DEBUG if verbose else logging.INFO
    monitoring.configure_logs(log_format is LogFormat.json, log_level)
    run_daemon(settings, lambda address: print(f"listening on {address}", flush=True))


@runs_app.command("list")
def list_runs(
    address: common.Address = None,
    token_file: common.TokenFile = None,
    tls_ca: common.TlsCa = None,
    timeout: common.Timeout = 60,
    json: common.Json = False,
) -> None:
    """List the daemon's runs."""
    with common.connect(address, token_file, tls_ca, timeout) as client:
        runs = client.list_runs()
    if json:
        common.print_json({"runs": [dataclasses.asdict(run) for run in runs]})
    elif runs:
        columns = ["name", "round", "levels", "episodes", "strategy", "updates"]
        rows = [[getattr(run, column) for column in columns] for run in runs]
        common.show(common.table(columns, rows))
        for run in runs:
            if run.fault:
                subject = f"{run.name} is set aside" if run.set_aside else run.name
                print(f"{subject}: {run.fault}")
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
    file: Annotated[
        Path, typer.Argument(help="A snapshot, such as `seedsched runs export` writes.")
    ],
    replace: Annotated[
        bool, typer.Option("--replace", help="Replace an existing run of the same name.")
    ] = False,
    address: common.Address = None,
    token_file: common.TokenFile = None,
    tls_ca: common.TlsCa = None,
    timeout: common.Timeout = 600,
) -> None:
    """Create a run from a snapshot."""
    snapshot = file.read_bytes()
    with common.connect(address, token_file, tls_ca, timeout) as client:
        run = client.restore_run(name, snapshot, replace=replace)
        print(f"Imported {name!r} at round {run.round}.")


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
