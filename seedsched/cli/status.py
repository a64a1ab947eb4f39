from __future__ import annotations

import contextlib
import dataclasses
import sys
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

import seedsched
from seedsched.cli import common
from seedsched.core.percent import percent

if TYPE_CHECKING:
    from seedsched.run.rows import RunStatus

_WORKERS_SHOWN = 12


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
            parts = [part for each in found for part in _describe(each)]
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
    """The runs that answer, and for each other one the reason why it does not."""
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


def _describe(run: RunStatus) -> list[Any]:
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
