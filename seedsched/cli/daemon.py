"""`seedsched serve`, `status` and `runs`."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import seedsched
from seedsched.cli import common
from seedsched.core.diagnostics import percent

if TYPE_CHECKING:
    from seedsched.run.rows import RunStatus

_WORKERS_SHOWN = 12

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
    from seedsched.daemon.server import Settings, run_daemon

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
    settings = Settings(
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


def status(
    address: common.Address = None,
    run: Annotated[str | None, typer.Option(metavar="NAME", help="Show this run alone.")] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh until Ctrl-C.")] = False,
    interval: Annotated[float, typer.Option(min=0.1, help="Seconds between refreshes.")] = 2,
    top: Annotated[int, typer.Option(min=0, max=10_000, help="Levels to list.")] = 5,
    token_file: common.TokenFile = None,
    tls_ca: common.TlsCa = None,
    timeout: common.Timeout = 60,
    json: common.Json = False,
) -> None:
    """Show what a daemon's runs are doing."""
    from rich.console import Console, Group
    from rich.live import Live
    from rich.text import Text

    with contextlib.ExitStack() as stack:
        client = stack.enter_context(common.connect(address, token_file, tls_ca, timeout))
        live = None
        if watch:
            stack.enter_context(contextlib.suppress(KeyboardInterrupt))
            if sys.stdout.isatty() and not json:
                live = stack.enter_context(Live(console=Console(), auto_refresh=False))
        while True:
            found, faults = _statuses(client, run, top)
            parts = [part for each in found for part in _describe_run(each)]
            parts += [f"{name}: no status, because {fault}" for name, fault in faults.items()]
            parts = [
                Text(p) if isinstance(p, str) else p
                for p in parts or [f"The daemon at {client.address} has no runs."]
            ]
            if json:
                document = {"runs": [dataclasses.asdict(each) for each in found]}
                if faults:
                    document["faulty"] = [{"name": n, "fault": f} for n, f in faults.items()]
                common.print_json(document)
            elif live:
                live.update(Group(*parts), refresh=True)
            else:
                common.show(*parts)
            if not watch:
                return
            time.sleep(interval)


def _statuses(
    client: seedsched.Client, name: str | None, top: int
) -> tuple[list[RunStatus], dict[str, str]]:
    """Return the runs that answer, and for each other one the reason why it does not."""
    if name is not None:
        return [client.status(name, top)], {}
    found, faults = [], {}
    for run in client.list_runs():
        try:
            found.append(client.status(run.name, top, wait=False))
        except seedsched.RunNotFoundError:
            continue  # deleted since the list was made
        except seedsched.DaemonUnavailableError:
            raise
        except seedsched.SeedschedError as error:
            faults[run.name] = str(error)
    return found, faults


def _describe_run(run: RunStatus) -> list[Any]:
    # The silent workers are the ones worth seeing.
    quiet = sorted(run.workers, key=lambda w: -(w.last_heard_seconds or float("inf")))[
        :_WORKERS_SHOWN
    ]
    workers = [
        (
            w.worker,
            w.lanes,
            "not since the restart"
            if w.last_heard_seconds is None
            else f"{w.last_heard_seconds:.0f} s ago",
        )
        for w in sorted(quiet, key=lambda w: w.worker)
    ]
    more = len(run.workers) - len(workers)
    return [
        f"{run.name}: round {run.round}, {run.episodes:,} episodes, {run.pending:,} pending, "
        f"{run.episodes_per_second or 0:,.1f} episodes a second, {len(run.workers)} workers",
        f"coverage {percent(run.coverage)} ({run.levels_seen:,} of {run.levels:,} levels), "
        f"{run.effective_levels:,.1f} effective levels",
        f"{'normalised ' * run.normalized}train return {common.number(run.train_return)}",
        *run.steering(),
        *([f"{run.probes:,} probes, which are not counted as episodes"] if run.probes else []),
        *(f"warning: {warning}" for warning in run.warnings),
        *([common.table(["worker", "lanes", "last heard"], workers)] if workers else []),
        *([f"and {more} more workers, heard since"] if more else []),
        *([common.level_table(run.top_levels)] if run.top_levels else []),
        "",
    ]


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
