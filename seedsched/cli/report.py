from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from seedsched.cli import common


def report(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Run folders, or folders of them.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The HTML file.")] = Path(
        "report.html"
    ),
) -> None:
    """Write one HTML file that shows and compares runs, and works offline."""
    from seedsched.experiments.report import write_report

    common.allow_local_imports()
    write_report(folders, output)
    print(f"Wrote {output}")
