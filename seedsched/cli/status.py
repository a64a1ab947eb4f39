"""`seedsched status`, of a daemon's runs or of run folders."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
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
    parts: list[RenderableType]
    runs: list[dict[str, object]]  # the same for JSON
    faults: dict[str, str]  # why each other run has no status


def status(
    path: Annotated[
        Path | None, typer.Argument(help="A run folder, or a folder of them. [default: a daemon]")
    ] = None,
    address: common.Address = None,
    run: Annotated[str | None, typer.Option(metavar="NAME", help="Show this run alone.")] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh until Ctrl-C.")] = False,
    interval: Annotated[float, typer.Option(min=0.1, help="Seconds between refreshes.")] = 2,
    top: Annotated[
        int, typer.Option(min=0, max=10_000, help="Levels to list; a run folder keeps 20.")
    ] = 5,
    token_file: common.TokenFile = None,
    tls_ca: common.TlsCa = None,
    timeout: common.Timeout = 60,
    json: common.Json = False,
) -> None:
    """Show how runs are going, and what is stuck."""
    if path is None:
        with common.connect(address, token_file, tls_ca, timeout) as client:
            _show(functools.partial(_of_daemon, client, run, top), watch, interval, json)
    elif run or address:
        raise seedsched.InvalidArgumentError("give either PATH, or --address and --run")
    else:
        _show(functools.partial(_of_folders, path, top), watch, interval, json)


def _show(look: Callable[[], Screen], watch: bool, interval: float, json: bool) -> None:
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
            parts, runs, faults = look()
            parts += [f"{name}: no status, because {fault}" for name, fault in faults.items()]
            parts = [Text(part) if isinstance(part, str) else part for part in parts]
            if json:
                faulty = [{"name": name, "fault": fault} for name, fault in faults.items()]
                common.print_json({"runs": runs} | ({"faulty": faulty} if faulty else {}))
            elif live:
                live.update(Group(*parts), refresh=True)
            else:
                common.show(*parts)
            if not watch:
                return
            time.sleep(interval)


def _of_daemon(client: seedsched.Client, name: str | None, top: int) -> Screen:
    found, faults = [] if name is None else [client.status(name, top)], {}
    for run in client.list_runs() if name is None else ():
        try:
            found.append(client.status(run.name, top, wait=False))
        except seedsched.RunNotFoundError:
            continue  # deleted since the list was made
        except seedsched.DaemonUnavailableError:
            raise
        except seedsched.SeedschedError as error:
            faults[run.name] = str(error)
    parts: list[RenderableType] = []
    for each in found:
        pace = f"{each.pending:,} pending, {each.episodes_per_second or 0:,.1f} episodes a second"
        parts += _describe(each, pace, _worker_table(each.workers))
    if not (found or faults):
        parts.append(f"The daemon at {client.address} has no runs.")
    return Screen(parts, [dataclasses.asdict(each) for each in found], faults)


def _of_folders(path: Path, top: int) -> Screen:
    from seedsched.logs.folder_status import FolderStatus
    from seedsched.logs.run_folder import runs_in

    if not (folders := runs_in(path)):
        raise seedsched.InvalidArgumentError(
            f"{path} holds no run folder. A script's own appears when its first round ends. For "
            "a daemon, pass --address"
        )
    found, faults = [], {}
    for folder in folders:
        try:
            found.append(FolderStatus.read(folder, top))
        except seedsched.SeedschedError as error:
            faults[str(folder)] = str(error)
    parts = _describe_folder(found[0]) if len(found) == 1 else _folder_table(found)
    return Screen(parts, [each.to_dict() for each in found], faults)


def _last_round(folder: FolderStatus) -> str:
    return "ended" if folder.closed else f"{folder.seconds_since_round:,.0f} s ago"


def _describe_folder(folder: FolderStatus) -> list[RenderableType]:
    state = "the run has ended" if folder.closed else f"the last round was {_last_round(folder)}"
    figure = f"{'normalised ' * folder.status.normalized}held-out return"
    lines = [f"{figure} {common.number(folder.held_out_return)}", state]
    return _describe(folder.status, f"{folder.env_steps:,} steps", [*lines])


def _folder_table(folders: list[FolderStatus]) -> list[RenderableType]:
    rows = (
        (
            each.status.name,
            each.status.round,
            f"{each.env_steps:,}",
            common.number(each.status.train_return),
            common.number(each.held_out_return),
            _last_round(each),
        )
        for each in folders
    )
    columns = ["run", "round", "steps", "train return", "held-out return", "last round"]
    running = (each.status for each in folders if not each.closed)
    warnings = (f"warning: {run.name}: {text}" for run in running for text in run.warnings)
    return [common.table(columns, rows), *warnings]


def _describe(run: RunStatus, pace: str, more: list[RenderableType]) -> list[RenderableType]:
    return [
        f"{run.name}: round {run.round}, {run.episodes:,} episodes, {pace}, "
        f"{len(run.workers)} worker(s)",
        f"coverage {percent(run.coverage)} ({run.levels_seen:,} of {run.levels:,} levels), "
        f"{run.effective_levels:,.1f} effective levels",
        f"{'normalised ' * run.normalized}train return {common.number(run.train_return)}",
        *run.steering(),
        *([f"{run.probes:,} probes, which are not counted as episodes"] if run.probes else []),
        *more,
        *(f"warning: {warning}" for warning in run.warnings),
        *([common.level_table(run.top_levels)] if run.top_levels else []),
        "",
    ]


def _worker_table(workers: list[WorkerStatus]) -> list[RenderableType]:
    """List the workers or, if there are many, those that have been silent for longest."""
    quiet = sorted(workers, key=lambda each: -(each.last_heard_seconds or float("inf")))
    rows = [
        (
            each.worker,
            each.lanes,
            "not since the restart"
            if each.last_heard_seconds is None
            else f"{each.last_heard_seconds:.0f} s ago",
        )
        for each in sorted(quiet[:_WORKERS_SHOWN], key=lambda each: each.worker)
    ]
    more = len(workers) - len(rows)
    return [
        *([common.table(["worker", "lanes", "last heard"], rows)] if rows else []),
        *([f"and {more} more workers, heard since"] if more else []),
    ]
