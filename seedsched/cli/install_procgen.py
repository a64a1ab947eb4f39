from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

import seedsched


def install_procgen(
    wheel: Annotated[
        Path | None,
        typer.Argument(
            metavar="[WHEEL]", help="The makers' wheel file. [default: from your package index]"
        ),
    ] = None,
    in_env: Annotated[
        bool,
        typer.Option(
            "--in-env", help="Keep it inside this Python environment, for all of its users."
        ),
    ] = False,
) -> None:
    """Get Procgen's library now, for an image or for machines with no network.

    A copy that is already there is verified, and repaired. A new one goes in SEEDSCHED_PROCGEN_DIR
    if that is set, and otherwise in your cache folder.
    """
    from seedsched.envs.engines import procgen_library
    from seedsched.envs.engines.procgen_files import install, places

    if wheel is not None and not wheel.is_file():
        raise seedsched.InvalidArgumentError(
            f"{wheel} is not a file; give the makers' wheel, or nothing to fetch it"
        )
    named = places.named_store()
    if in_env and named:
        raise seedsched.InvalidArgumentError(
            f"--in-env and {places.FOLDER_SETTING} name two places; leave one out"
        )
    if in_env:
        store, found = places.environment_store(), places.whole_copy(places.environment_store())
    elif named:
        store, found = named, places.in_named_store(named)
    else:
        store, found = places.cache_store(), places.find()
    found = install.verify_or_install(found, store, wheel)
    procgen_library.open_library(found.library)  # a missing glib should show now
    print(f"Procgen's library is ready: {found.library}")
