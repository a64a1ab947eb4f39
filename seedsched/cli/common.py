"""Options and output that several commands share."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import seedsched
from seedsched.core.phrases import format_number

if TYPE_CHECKING:
    from rich.table import Table

    from seedsched.run.rows import LevelRow

ConfigPath = Annotated[Path, typer.Argument(metavar="FILE", help="A YAML config.")]
Checkpoint = Annotated[
    str, typer.Argument(metavar="PATH", help="A run folder or a checkpoint, or the URI of one.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Greedy = Annotated[bool, typer.Option("--greedy", help="Take the likeliest action, not a sample.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Override a key, such as train.config.lr=0.001."
    ),
]
Address = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT", help="The daemon. [default: SEEDSCHED_ADDRESS, or 127.0.0.1:7333]"
    ),
]
RayAddress = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Join this Ray cluster.")]
TokenFile = Annotated[Path | None, typer.Option(help="A file that holds the daemon's token.")]
TlsCa = Annotated[Path | None, typer.Option(help="The certificate that the daemon was given.")]
Timeout = Annotated[float, typer.Option(help="Seconds to wait for the daemon.")]


def connect(
    address: str | None, token_file: Path | None, tls_ca: Path | None, timeout: float
) -> seedsched.Client:
    """Return a client, once the daemon has answered.

    A daemon that is down is reported in seconds, and a slow call still gets `timeout`.
    """
    with seedsched.Client(
        address, token_file=token_file, tls_ca=tls_ca, timeout=min(timeout, 3)
    ) as probe:
        probe.list_runs()
    return seedsched.Client(address, token_file=token_file, tls_ca=tls_ca, timeout=timeout)


def listed(text: str) -> list[str]:
    """Return the items of an option that has commas between them."""
    return [item.strip() for item in text.split(",") if item.strip()]


def print_json(data: Any) -> None:
    json.dump(data, sys.stdout, allow_nan=False)
    print(flush=True)


def number(value: float | None, form: str = ".3g") -> str:
    return "-" if value is None or value != value else format_number(value, form)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Return a table whose cells are plain text, so that brackets are not read as markup."""
    from rich.table import Table
    from rich.text import Text

    result = Table(box=None, pad_edge=False)
    for place, column in enumerate(columns):
        result.add_column(column, justify="right" if place else "left", overflow="fold")
    for row in rows:
        result.add_row(*(Text(str(cell)) for cell in row))
    return result


def show(*renderables: Any) -> None:
    from rich.console import Console

    console = Console(
        markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 200
    )
    for renderable in renderables:
        console.print(renderable)


def level_table(rows: Iterable[LevelRow], scores: bool = True) -> Table:
    return table(
        ["level", "episodes", *["score"] * scores, "mean return", "probability"],
        (
            (
                row.level,
                row.episodes,
                *[number(row.score if row.scored else None)] * scores,
                number(row.mean_return),
                number(row.probability, ".1%"),
            )
            for row in rows
        ),
    )


def allow_local_imports() -> None:
    """Let this process and Ray's workers import from the working folder."""
    sys.path.append(os.getcwd())
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [os.environ.get("PYTHONPATH"), os.getcwd()])
    )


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
