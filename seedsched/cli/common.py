"""Options and output that several commands share."""

from __future__ import annotations

import json
import math
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import seedsched
from seedsched.core.phrases import format_number

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.table import Table

    from seedsched.run.rows import LevelRow

_PROBE_SECONDS = 3
_PIPED_WIDTH = 200  # wide enough that a table in a file or a pipe is not folded

ConfigPath = Annotated[
    Path, typer.Argument(metavar="FILE", help="A YAML config, such as `seedsched init` writes.")
]
Checkpoint = Annotated[
    str,
    typer.Argument(
        metavar="PATH", help="A checkpoint, or a run folder for its last checkpoint. May be a URI."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Greedy = Annotated[
    bool, typer.Option("--greedy", help="Take the most likely action instead of sampling.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Override a key of the config, such as train.config.lr=0.001. May be repeated.",
    ),
]
Address = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        help="The daemon's address. [default: SEEDSCHED_ADDRESS, or 127.0.0.1:7333]",
    ),
]
RayAddress = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Join this Ray cluster.")]
TokenFile = Annotated[Path | None, typer.Option(help="A file that holds the daemon's token.")]
TlsCa = Annotated[
    Path | None, typer.Option(help="The certificate to trust, if the daemon has a --tls-cert.")
]
Timeout = Annotated[float, typer.Option(help="Seconds to wait for the daemon.")]


def connect(
    address: str | None, token_file: Path | None, tls_ca: Path | None, timeout: float
) -> seedsched.Client:
    """Return a client, once the daemon has answered.

    A daemon that is down is reported in seconds, and a slow call still gets `timeout`.
    """
    with seedsched.Client(
        address, token_file=token_file, tls_ca=tls_ca, timeout=min(timeout, _PROBE_SECONDS)
    ) as probe:
        probe.list_runs()
    return seedsched.Client(address, token_file=token_file, tls_ca=tls_ca, timeout=timeout)


def split_commas(text: str) -> list[str]:
    """Return the items of a comma-separated option."""
    return [item.strip() for item in text.split(",") if item.strip()]


def print_json(data: object) -> None:
    json.dump(data, sys.stdout, allow_nan=False)
    print(flush=True)


def number(value: float | None, form: str = ".3g") -> str:
    """Format a figure, with a dash for an unknown value."""
    if value is None or math.isnan(value):
        return "-"
    return format_number(value, form)


def return_label(label: str, normalized: bool) -> str:
    """Return a label such as "train return", and say so if the return is normalised."""
    return f"normalised {label}" if normalized else label


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Return a table whose cells are plain text, so that brackets are not read as markup."""
    from rich.table import Table
    from rich.text import Text

    result = Table(box=None, pad_edge=False)
    for position, column in enumerate(columns):
        result.add_column(column, justify="left" if position == 0 else "right", overflow="fold")
    for row in rows:
        result.add_row(*(Text(str(cell)) for cell in row))
    return result


def show(*renderables: RenderableType) -> None:
    """Print lines and tables on stdout, without reading any text as markup."""
    from rich.console import Console

    width = None if sys.stdout.isatty() else _PIPED_WIDTH
    console = Console(markup=False, highlight=False, emoji=False, width=width)
    for renderable in renderables:
        console.print(renderable)


def level_table(levels: Iterable[LevelRow], with_scores: bool = True) -> Table:
    columns = ["level", "episodes"]
    if with_scores:
        columns.append("score")
    columns += ["mean return", "probability"]

    rows = []
    for row in levels:
        cells = [row.level, row.episodes]
        if with_scores:
            cells.append(number(row.score if row.scored else None))
        cells += [number(row.mean_return), number(row.probability, ".1%")]
        rows.append(cells)
    return table(columns, rows)


def allow_local_imports() -> None:
    """Let this process and Ray's workers import from the working folder."""
    folder = os.getcwd()
    sys.path.append(folder)
    inherited = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = f"{inherited}{os.pathsep}{folder}" if inherited else folder


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def prepare_checkpoint(path: str) -> None:
    """Refuse a wrong path at once, then import RLlib, which takes seconds."""
    from seedsched.logs import checkpoints
    from seedsched.rllib import local_ray

    if "://" not in path:
        checkpoints.locate(Path(path))
    allow_local_imports()
    import seedsched.rllib.policy  # noqa: F401

    local_ray.quiet_rllib()
