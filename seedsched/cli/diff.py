from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from seedsched.cli import common

Folder = Annotated[Path, typer.Argument(help="A run folder.")]


def diff(first: Folder, second: Folder, json: common.Json = False) -> None:
    """Find where two runs part. Exits 0 if they are equal, 1 if not."""
    from seedsched.repro.fingerprints import compare

    found = compare(first, second)
    if json:
        common.print_json(dataclasses.asdict(found) | {"equal": found.iteration is None})
    else:
        if found.iteration is None:
            print(f"The runs are equal over {found.compared} iterations.")
        elif found.only_in and not found.compared:
            print("The runs have no iteration in common.")
        elif found.only_in:
            print(
                f"The runs are equal over {found.compared} iterations, "
                f"but only {found.only_in} has iteration {found.iteration}."
            )
        else:
            cause, *effects = found.components
            also = f" (also: {', '.join(effects)})" if effects else ""
            print(f"The runs first differ at iteration {found.iteration}, in {cause}{also}.")
        for title, changes in (("config", found.config), ("versions and hardware", found.system)):
            if changes:
                print(f"Differences in {title}:", *changes, sep="\n  ")
    raise typer.Exit(0 if found.iteration is None else 1)
