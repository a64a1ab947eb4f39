"""Decides whether a saved state can be resumed here, and what would differ."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from seedsched.config.train import Inexact
from seedsched.core.curriculum import mismatches
from seedsched.core.model import differences
from seedsched.envs.engines import registry
from seedsched.errors import InexactError, SeedschedWarning, SnapshotError

_ANEW = "or start a new run, which `seedsched train --from` can begin with these weights"


def check_curriculum(saved: dict[str, Any], current: dict[str, Any], origin: str = "") -> None:
    """`origin` is that of the saved run's catalog, if the run was reconfigured."""
    if not (changes := mismatches(saved, current, origin)):
        return
    if of_levels := [change for change in changes if change.startswith("levels")]:
        raise SnapshotError(
            f"the level set changed since the checkpoint ({'; '.join(of_levels)}), so its "
            f"priorities and budget no longer hold. Restore the levels, {_ANEW}"
        )
    raise SnapshotError(
        f"the curriculum changed since the checkpoint ({'; '.join(changes)}). "
        f"Restore those settings, {_ANEW}"
    )


def engine_of(checkpoint: Mapping[str, Any]) -> str | None:
    """The Procgen engine that a checkpoint was made on, from its manifest or its state."""
    if named := registry.family(checkpoint["layout"]["engine"]):
        return named
    # The layout does not show what a user's own environment was built around, but `auto` takes
    # EnvPool only where the makers' library is missing.
    system = checkpoint["system"]
    return "envpool" if "envpool" in system and "procgen" not in system else None


def inexact(reasons: list[str], choice: Inexact | None, *, refuse_by_default: bool) -> None:
    """Refuse or warn, as the user chose."""
    if not reasons:
        return
    text = f"the run cannot equal the unbroken one: {'; '.join(reasons)}"
    if choice == "refuse" or (choice is None and refuse_by_default):
        raise InexactError(
            f"{text}. To carry on all the same, pass --inexact allow, "
            'or with_curriculum(..., inexact="allow")'
        )
    warnings.warn(f"{text}. Carrying on", SeedschedWarning, stacklevel=2)


def warn_of_system(saved: dict[str, Any], current: dict[str, Any]) -> None:
    if changes := differences(saved, current):
        warnings.warn(
            "versions or hardware differ from the checkpoint's, so the results may not be equal "
            f"bit for bit: {'; '.join(changes)}",
            SeedschedWarning,
            stacklevel=2,
        )
