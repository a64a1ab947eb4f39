"""`seedsched status`, of a daemon's runs or of run folders."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

import seedsched
from seedsched.cli import common
from seedsched.core.phrases import percent

if TYPE_CHECKING:
    from rich.console import RenderableType

    from seedsched.logs.folder_status import FolderStatus
    from seedsched.run.rows import RunStatus, WorkerStatus

_WORKERS_SHOWN = 12


class Screen(NamedTuple):
    """What one refresh shows."""

    parts: list[RenderableType]  # lines and tables
    runs: list[dict[str, object]]  # the same statuses, for --json
    faults: dict[str, str]  # by run: why its status could not be read


def status(
    path: Annotated[
        Path | None,
        typer.Argument(help="A run folder, or a folder of run folders. [default: a daemon's runs]"),
    ] = None,
    address: common.Address = None,
    run: Annotated[
        str | None, typer.Option(metavar="NAME", help="Show only this run of the daemon.")
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh until Ctrl-C.")] = False,
    interval: Annotated[float, typer.Option(min=0.1, help="Seconds between refreshes.")] = 2,
    top: Annotated[
        int,
        typer.Option(
            min=0,
            max=10_000,
            help="How many of the most likely levels to list. A run folder keeps 20.",
        ),
    ] = 5,
    token_file: common.TokenFile = None,
    tls_ca: common.TlsCa = None,
    timeout: common.Timeout = 60,
    json: common.Json = False,
) -> None:
    """Show how runs are going, and what is stuck."""
    if path is None:
        with common.connect(address, token_file, tls_ca, timeout) as client:
            _show(functools.partial(_read_daemon, client, run, top), watch, interval, json)
    elif run or address:
        raise seedsched.InvalidArgumentError("give either PATH, or --address and --run")
    else:
        _show(functools.partial(_read_folders, path, top), watch, interval, json)


def _show(read_screen: Callable[[], Screen], watch: bool, interval: float, json: bool) -> None:
    from rich.console import Console, Group
    from rich.live import Live
    from rich.text import Text

    with contextlib.ExitStack() as stack:
        live = None
        if watch:
            stack.enter_context(contextlib.suppress(KeyboardInterrupt))
            if sys.stdout.isatty() and not json:
                live = stack.enter_context(Live(console=Console(), auto_refresh=False))
        while True:
            parts, runs, faults = read_screen()
            parts += [f"{name}: no status, because {fault}" for name, fault in faults.items()]
            parts = [Text(part) if isinstance(part, str) else part for part in parts]
            if json:
                output: dict[str, object] = {"runs": runs}
                if faults:
                    output["faulty"] = [
                        {"name": name, "fault": fault} for name, fault in faults.items()
                    ]
                common.print_json(output)
            elif live:
                live.update(Group(*parts), refresh=True)
            else:
                common.show(*parts)
            if not watch:
                return
            time.sleep(interval)


def _read_daemon(client: seedsched.Client, name: str | None, top: int) -> Screen:
    faults: dict[str, str] = {}
    if name is None:
        statuses, faults = _statuses_of_all_runs(client, top)
    else:
        statuses = [client.status(name, top)]
    parts: list[RenderableType] = []
    for run in statuses:
        rate = run.episodes_per_second or 0
        progress = f"{run.pending:,} pending until the round ends, {rate:,.1f} episodes a second"
        parts += _describe_run(run, progress, _worker_table(run.workers))
    if not statuses and not faults:
        parts.append(f"The daemon at {client.address} has no runs.")
    return Screen(parts, [dataclasses.asdict(run) for run in statuses], faults)


def _statuses_of_all_runs(
    client: seedsched.Client, top: int
) -> tuple[list[RunStatus], dict[str, str]]:
    """Return the statuses that the daemon can give, and the error of each other run."""
    statuses = []
    faults = {}
    for run in client.list_runs():
        try:
            statuses.append(client.status(run.name, top, wait=False))
        except seedsched.RunNotFoundError:
            continue  # deleted since the list was made
        except seedsched.DaemonUnavailableError:
            raise
        except seedsched.SeedschedError as error:
            faults[run.name] = str(error)
    return statuses, faults


def _read_folders(path: Path, top: int) -> Screen:
    from seedsched.logs.folder_status import FolderStatus
    from seedsched.logs.run_folder import runs_in

    folders = runs_in(path)
    if not folders:
        raise seedsched.InvalidArgumentError(
            f"{path} holds no run folder. A script's run folder appears when its first round ends. "
            "For a daemon, pass --address"
        )
    statuses = []
    faults = {}
    for folder in folders:
        try:
            statuses.append(FolderStatus.read(folder, top))
        except seedsched.SeedschedError as error:
            faults[str(folder)] = str(error)
    parts = _describe_folder(statuses[0]) if len(statuses) == 1 else _folder_table(statuses)
    return Screen(parts, [folder_status.to_dict() for folder_status in statuses], faults)


def _last_round(folder: FolderStatus) -> str:
    return "ended" if folder.closed else f"{folder.seconds_since_round:,.0f} s ago"


def _describe_folder(folder: FolderStatus) -> list[RenderableType]:
    state = "the run has ended" if folder.closed else f"the last round was {_last_round(folder)}"
    label = common.return_label("held-out return", folder.status.normalized)
    held_out = f"{label} {common.number(folder.held_out_return)}"
    return _describe_run(folder.status, f"{folder.env_steps:,} steps", [held_out, state])


def _folder_table(folders: list[FolderStatus]) -> list[RenderableType]:
    """Return a table with a row for each run, and the warnings of the unfinished runs."""
    columns = ["run", "round", "steps", "train return", "held-out return", "last round"]
    rows = [
        (
            folder.status.name,
            folder.status.round,
            f"{folder.env_steps:,}",
            common.number(folder.status.train_return),
            common.number(folder.held_out_return),
            _last_round(folder),
        )
        for folder in folders
    ]
    running = [folder.status for folder in folders if not folder.closed]
    warnings = [f"warning: {run.name}: {text}" for run in running for text in run.warnings]
    return [common.table(columns, rows), *warnings]


def _describe_run(
    run: RunStatus, progress: str, details: list[RenderableType]
) -> list[RenderableType]:
    """Return one run's lines. `progress` and `details` differ between a daemon and a folder."""
    parts: list[RenderableType] = [
        f"{run.name}: round {run.round}, {run.episodes:,} episodes, {progress}, "
        f"{len(run.workers)} worker(s)",
        f"coverage {percent(run.coverage)} ({run.levels_seen:,} of {run.levels:,} levels), "
        f"{run.effective_levels:,.1f} effective levels",
        f"{common.return_label('train return', run.normalized)} {common.number(run.train_return)}",
        *run.steering(),
    ]
    if run.probes:
        parts.append(f"{run.probes:,} probes, which are not counted as episodes")
    parts += details
    parts += [f"warning: {warning}" for warning in run.warnings]
    if run.top_levels:
        parts.append(common.level_table(run.top_levels))
    parts.append("")
    return parts


def _worker_table(workers: list[WorkerStatus]) -> list[RenderableType]:
    """List the workers or, if there are many, the workers that have been silent for longest."""
    if not workers:
        return []
    by_silence = sorted(
        workers, key=lambda worker: worker.last_heard_seconds or math.inf, reverse=True
    )
    shown = sorted(by_silence[:_WORKERS_SHOWN], key=lambda worker: worker.worker)
    rows = [(worker.worker, worker.lanes, _last_heard(worker)) for worker in shown]
    parts: list[RenderableType] = [common.table(["worker", "lanes", "last heard"], rows)]
    if len(shown) < len(workers):
        parts.append(f"and {len(workers) - len(shown)} more workers, heard from more recently")
    return parts


def _last_heard(worker: WorkerStatus) -> str:
    if worker.last_heard_seconds is None:
        return "not since the restart"
    return f"{worker.last_heard_seconds:.0f} s ago"
