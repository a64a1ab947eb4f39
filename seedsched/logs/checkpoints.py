"""The part of a checkpoint that needs no Ray: its manifest, and whether it fits a resume."""

from __future__ import annotations

import hashlib
import json
import re
import warnings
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

_ANEW = "or start a new run, which `seedsched train --from` can begin with these weights"


def _checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def write_manifest(checkpoint: Path, facts: dict[str, Any]) -> None:
    paths = sorted(path for path in checkpoint.rglob("*") if path.is_file())
    files = {path.relative_to(checkpoint).as_posix(): _checksum(path) for path in paths}
    manifest = {"version": VERSION, **facts, "files": files}
    (checkpoint / MANIFEST).write_text(json.dumps(manifest, indent=1))


def read_manifest(checkpoint: Path) -> dict[str, Any]:
    """Return the manifest, once every file that it lists has been found whole."""
    if not (checkpoint / FOLDER).is_dir():
        raise SnapshotError(
            f"{checkpoint} holds no curriculum: it is not a whole checkpoint of an algorithm "
            "that was built with with_curriculum(). Load one of curriculum_callback() with RLlib's "
            "Algorithm.from_checkpoint()"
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
            "of its folder to go on from the one before"
        ) from None
    return upgrade_manifest(manifest)


def in_folder(folder: Path) -> dict[int, Path]:
    """Return the finished checkpoints of a run folder or a Tune trial, oldest first."""
    paths = [*folder.glob("checkpoint_*"), *folder.glob("checkpoints/checkpoint_*")]
    numbered = (path for path in paths if re.fullmatch(r"checkpoint_\d+", path.name))
    return dict(sorted((int(path.name.partition("_")[2]), path) for path in numbered))


def locate(path: Path) -> Path:
    """Return `path` if it is a checkpoint, else the last checkpoint inside it."""
    if not path.is_dir():
        raise InvalidArgumentError(f"{path} is not a folder; give a run folder or a checkpoint")
    if (path / FOLDER).is_dir() or (path / "class_and_ctor_args.pkl").exists():
        return path
    if found := in_folder(path):
        return found[max(found)]
    if (path / LOOSE_SNAPSHOT).exists():
        raise InvalidArgumentError(
            f"{path} is the log of a script of your own, so it holds no policy. In that script, "
            "call seedsched.evaluate(policy, config=run.config)"
        )
    raise InvalidArgumentError(f"{path} holds no checkpoint; give a run folder or a checkpoint")


def snapshot_in(path: Path) -> Path:
    """Return the file with a run's latest state, given a snapshot, checkpoint or run folder."""
    files = (path, path / LOOSE_SNAPSHOT, path / TRIAL_LOG / LOOSE_SNAPSHOT)
    return next(filter(Path.is_file, files), None) or locate(path) / SNAPSHOT


def check_curriculum(saved: dict[str, Any], current: dict[str, Any], origin: str = "") -> None:
    """Raise if the curriculum has changed. `origin` is that of the saved run's catalog."""
    if not (changes := mismatches(saved, current, origin)):
        return
    of_levels = differences(saved["levels"], current["levels"], "levels")
    if of_levels and of_levels[0] in changes:  # a reconfigured run's levels may differ
        raise SnapshotError(
            f"the level set changed since the checkpoint ({'; '.join(of_levels)}), so its "
            f"priorities and budget no longer hold. Restore the levels, {_ANEW}"
        )
    raise SnapshotError(
        f"the curriculum changed since the checkpoint ({'; '.join(changes)}). "
        f"Restore those settings, {_ANEW}"
    )


def refuse_or_warn(reasons: list[str], choice: Inexact | None, *, refuse_by_default: bool) -> None:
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
    if changes := system_differences(saved, current):
        warnings.warn(
            "versions or hardware differ from the checkpoint's, so the results may not be equal "
            f"bit for bit: {'; '.join(changes)}",
            SeedschedWarning,
            stacklevel=2,
        )
