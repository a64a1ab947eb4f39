"""The part of a checkpoint that needs no Ray: its manifest, and whether it fits a resume."""

from __future__ import annotations

import hashlib
import json
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from seedsched.config.config import Inexact
from seedsched.core.config import mismatches
from seedsched.core.validation import differences
from seedsched.errors import InexactError, InvalidArgumentError, SeedschedWarning, SnapshotError
from seedsched.migrations.checkpoints import upgrade_manifest
from seedsched.repro.determinism import system_differences

VERSION = 4
FOLDER = "curriculum"
MANIFEST = f"{FOLDER}/manifest.json"
SNAPSHOT = f"{FOLDER}/scheduler.snapshot"
LOOSE_SNAPSHOT = "scheduler.snapshot"  # in the folder of a script, which has no checkpoints
TRIAL_LOG = "seedsched"  # the run folder inside a Tune trial, which has a progress.csv of its own
TRAINER = f"{FOLDER}/trainer.pkl"
POLICY = f"{FOLDER}/policy.pkl"

_BLOCK_BYTES = 1 << 20
_OR_START_ANEW = "or start a new run, which `seedsched train --from` can begin with these weights"


def _checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


def write_manifest(checkpoint: Path, facts: Mapping[str, object]) -> None:
    paths = sorted(path for path in checkpoint.rglob("*") if path.is_file())
    files = {path.relative_to(checkpoint).as_posix(): _checksum(path) for path in paths}
    manifest = {"version": VERSION, **facts, "files": files}
    (checkpoint / MANIFEST).write_text(json.dumps(manifest, indent=1))


def read_manifest(checkpoint: Path) -> dict[str, Any]:
    """Return the manifest, after checking every file that it lists against its checksum."""
    if not (checkpoint / FOLDER).is_dir():
        raise SnapshotError(
            f"{checkpoint} holds no curriculum: it is not a whole checkpoint of an algorithm "
            "that was built with with_curriculum(). If the algorithm used curriculum_callback(), "
            "load it with RLlib's Algorithm.from_checkpoint()"
        )
    try:
        manifest = json.loads((checkpoint / MANIFEST).read_text())
        if manifest["version"] > VERSION:
            raise SnapshotError(
                f"{checkpoint} has format version {manifest['version']}, and this seedsched reads "
                f"up to {VERSION}; upgrade seedsched"
            )
        for name, checksum in manifest["files"].items():
            if _checksum(checkpoint / name) != checksum:
                raise ValueError(f"{name} does not match its checksum")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise SnapshotError(
            f"the checkpoint {checkpoint} is damaged ({error}). Use another copy, or move it out "
            "of its folder to go on from the checkpoint before"
        ) from None
    return upgrade_manifest(manifest)


def in_folder(folder: Path) -> dict[int, Path]:
    """Return the finished checkpoints of a run folder or a Tune trial, oldest first."""
    paths = [*folder.glob("checkpoint_*"), *folder.glob("checkpoints/checkpoint_*")]
    numbered = []
    for path in paths:
        match = re.fullmatch(r"checkpoint_(\d+)", path.name)
        if match:
            numbered.append((int(match[1]), path))
    return dict(sorted(numbered))


def locate(path: Path) -> Path:
    """Return `path` if it is a checkpoint, else the last checkpoint inside it."""
    if not path.is_dir():
        raise InvalidArgumentError(f"{path} is not a folder; give a run folder or a checkpoint")
    if (path / FOLDER).is_dir() or (path / "class_and_ctor_args.pkl").exists():
        return path
    checkpoints = in_folder(path)
    if checkpoints:
        return checkpoints[max(checkpoints)]
    if (path / LOOSE_SNAPSHOT).exists():
        raise InvalidArgumentError(
            f"{path} is the log of a script of your own, so it holds no policy. In that script, "
            "call seedsched.evaluate(policy, config=run.config)"
        )
    raise InvalidArgumentError(f"{path} holds no checkpoint; give a run folder or a checkpoint")


def snapshot_in(path: Path) -> Path:
    """Return the file with a run's latest state, given a snapshot, checkpoint or run folder."""
    for candidate in (path, path / LOOSE_SNAPSHOT, path / TRIAL_LOG / LOOSE_SNAPSHOT):
        if candidate.is_file():
            return candidate
    return locate(path) / SNAPSHOT


def check_curriculum(saved: dict[str, Any], current: dict[str, Any], origin: str = "") -> None:
    """Raise if the curriculum has changed. `origin` is the saved run's `Catalog.origin`."""
    changes = mismatches(saved, current, origin)
    if not changes:
        return
    level_changes = differences(saved["levels"], current["levels"], "levels")
    if level_changes and level_changes[0] in changes:  # a reconfigured run's levels may differ
        raise SnapshotError(
            f"the level set changed since the checkpoint ({'; '.join(level_changes)}), so its "
            f"priorities and budget no longer hold. Restore the levels, {_OR_START_ANEW}"
        )
    raise SnapshotError(
        f"the curriculum changed since the checkpoint ({'; '.join(changes)}). "
        f"Restore those settings, {_OR_START_ANEW}"
    )


def refuse_or_warn(reasons: list[str], choice: Inexact | None, *, refuse_by_default: bool) -> None:
    """Refuse or warn, as the user chose, if there are reasons why a resume cannot be exact."""
    if not reasons:
        return
    text = f"the run cannot equal the unbroken one: {'; '.join(reasons)}"
    if choice == "refuse" or (choice is None and refuse_by_default):
        raise InexactError(
            f"{text}. To carry on all the same, pass --inexact allow, "
            'or with_curriculum(..., inexact="allow")'
        )
    warnings.warn(f"{text}. Carrying on", SeedschedWarning, stacklevel=2)


def warn_of_system(saved: Mapping[str, object], current: Mapping[str, object]) -> None:
    changes = system_differences(saved, current)
    if changes:
        warnings.warn(
            "versions or hardware differ from the checkpoint's, so the results may not be equal "
            f"bit for bit: {'; '.join(changes)}",
            SeedschedWarning,
            stacklevel=2,
        )
