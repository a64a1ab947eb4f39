from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

import typer

from seedsched.cli import common


def report(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Run folders, or folders of them.")
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The HTML file. [default: report.html]")
    ] = None,
    json: Annotated[
        bool,
        typer.Option("--json", help="Print the comparison's figures. Writes HTML only with -o."),
    ] = False,
) -> None:
    """Write one HTML file that shows and compares runs, and works offline."""
    from seedsched.experiments.report import compare_folders, write_report

    for part in ("AUDIO", "VIDEO"):  # or pygame, which draws CartPole, complains of each device
        os.environ.setdefault(f"SDL_{part}DRIVER", "dummy")
    if json:
        common.print_json(compare_folders(folders))
        if output is not None:
            write_report(folders, output)
    else:
        output = output or Path("report.html")
        write_report(folders, output)
        print(f"Wrote {output}")
