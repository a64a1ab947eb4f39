from __future__ import annotations

from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

import seedsched


def init(
    file: Annotated[Path, typer.Argument(help="The config to write.")] = Path("run.yaml"),
) -> None:
    """Write a commented config, and its JSON Schema for editors."""
    from seedsched.config.schema import FILE_NAME, schema_text

    template = resources.files("seedsched.config").joinpath("template.yaml").read_text("utf-8")
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        with open(file, "x", encoding="utf-8") as new:
            new.write(template)
    except FileExistsError:
        raise seedsched.RunExistsError(f"{file} already exists; give another name") from None
    file.with_name(FILE_NAME).write_text(schema_text(), encoding="utf-8")
    print(f"Wrote {file} and {FILE_NAME}. Next: seedsched train {file} --out runs/first")
