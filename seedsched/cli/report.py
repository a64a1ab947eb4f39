from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer


def report(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Run folders, or folders of them.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The HTML file.")] = Path(
        "report.html"
    ),
) -> None:
    """Write one HTML file that shows and compares runs, and works offline."""
    from seedsched.report import write_report

    sys.path.append("")  # for a `make_env` in the working folder
    write_report(folders, output)
    print(f"Wrote {output}")
