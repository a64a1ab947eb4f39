"""`seedsched doctor` and `seedsched install-procgen`."""

from __future__ import annotations

import os
import platform
import shutil
import sys
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer
from packaging.requirements import Requirement

import seedsched
from seedsched.cli import common
from seedsched.errors import MissingDependencyError, SeedschedError
from seedsched.processes import usable_cores
from seedsched.repro.determinism import processor

_SHOWN = ("numpy", "grpcio", "gymnasium", "ray", "torch", "stable-baselines3", "envpool")
_EXTRAS = {
    "procgen": "Procgen and other environments need",
    "rllib": "`seedsched train` and `evaluate` need",
    "report": "`seedsched report` needs",
}


def doctor(json: common.Json = False) -> None:
    """Print what a bug report needs, and the fix for anything missing. It fetches nothing."""

    found = diagnose()
    if json:
        common.print_json({**found.facts, "problems": found.problems})
        return
    width = max(map(len, found.facts))
    for name, value in found.facts.items():
        print(f"{name.replace('_', ' '):<{width}}  {'none' if value is None else value}")
    print()
    print("\n".join(f"- {problem}" for problem in found.problems) or "Nothing is missing.")


@dataclass
class Diagnosis:
    facts: dict[str, str | int | None] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)  # each with its fix


def diagnose() -> Diagnosis:
    found = Diagnosis()
    found.facts |= {
        "seedsched": f"{seedsched.__version__}, in {Path(seedsched.__file__).parent}",
        "python": f"{platform.python_version()}, {sys.executable}",
        "system": platform.platform(),
        "cpu": processor(),
        "usable_cores": usable_cores() if _version("loky") else None,
    }
    _add_gpu(found)
    found.facts |= {package: _version(package) for package in _SHOWN}
    _add_engine(found)
    # By name: other variables of ours hold tokens.
    settings = ("SEEDSCHED_PROCGEN_DIR", "SEEDSCHED_PROCGEN_FETCH")
    chosen = [f"{name}={os.environ[name]}" for name in settings if name in os.environ]
    found.facts["settings"] = " ".join(chosen) or None
    pip = "pip" if _version("pip") else "uv pip"  # uv's environments have no pip of their own
    for extra, purpose in _EXTRAS.items():
        if unmet := _unmet(extra):
            found.problems.append(
                f"{purpose} {', '.join(unmet)}. "
                f'Run `{pip} install ".[{extra}]"` in a clone of seedsched'
            )
    return found


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _unmet(extra: str) -> list[str]:
    """Return the packages of an extra that are missing, or of a version that it does not allow."""
    unmet = []
    declared = metadata.requires("seedsched") if _version("seedsched") else None
    for needed in map(Requirement, declared or ()):
        if needed.marker is None or not needed.marker.evaluate({"extra": extra}):
            continue
        version = _version(needed.name)
        if version is None:
            unmet.append(f"{needed.name} (not installed)")
        elif not needed.specifier.contains(version, prereleases=True):
            unmet.append(f"{needed.name}{needed.specifier} (found {version})")
    return unmet


def _add_gpu(found: Diagnosis) -> None:
    try:
        import torch
    except (ImportError, OSError) as error:
        found.facts["gpu"] = "unknown without torch"
        if _version("torch"):
            found.problems.append(f"torch cannot be imported: {error}. Install it anew")
        return
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    names = ", ".join(torch.cuda.get_device_name(index) for index in range(count))
    found.facts["gpu"] = f"{names} (CUDA {torch.version.cuda})" if names else None
    if not names and shutil.which("nvidia-smi"):
        found.problems.append(
            "NVIDIA's tools are installed, but torch sees no GPU. If this machine has one, check "
            "CUDA_VISIBLE_DEVICES, and install a build of torch that suits `nvidia-smi`'s driver"
        )


def _add_engine(found: Diagnosis) -> None:
    """Note what `engine: auto` would do, short of fetching."""
    found.facts |= {"engine": None, "library": None}
    try:
        from seedsched.envs.engines import libenv, procgen_files, selection
    except MissingDependencyError:
        return  # the fix comes with the extra's
    try:
        try:
            if files := procgen_files.find():
                found.facts["library"] = str(files.library)
                libenv.open_library(files.library)
                found.facts["engine"] = "procgen"
                return
            procgen_files.check_fetchable()
        except MissingDependencyError as error:
            reason = selection.fallback_reason(error)
            found.facts["engine"] = "envpool"
            found.problems.append(f"Procgen plays on EnvPool, which is slower: {reason}")
            return
    except SeedschedError as error:
        found.problems.append(str(error))
        return
    found.facts["engine"] = "procgen, once its library is fetched"
    found.problems.append(
        "Procgen's library is not here yet. Its first use fetches it into "
        f"{procgen_files.cache_store()}; `seedsched install-procgen` does that now"
    )


def install_procgen(
    wheel: Annotated[
        Path | None,
        typer.Argument(
            metavar="[WHEEL]", help="The official wheel file. [default: from your package index]"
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
    from seedsched.envs.engines import libenv, procgen_files

    if wheel is not None and not wheel.is_file():
        raise seedsched.InvalidArgumentError(
            f"{wheel} is not a file; give the official wheel, or nothing to fetch it"
        )
    named = procgen_files.named_store()
    if in_env and named:
        raise seedsched.InvalidArgumentError(
            f"--in-env and {procgen_files.FOLDER_SETTING} name two places; leave one out"
        )
    if in_env:
        store, found = (
            procgen_files.environment_store(),
            procgen_files.whole_copy(procgen_files.environment_store()),
        )
    elif named:
        store, found = named, procgen_files.in_named_store(named)
    else:
        store, found = procgen_files.cache_store(), procgen_files.find()
    found = procgen_files.verify_or_install(found, store, wheel)
    libenv.open_library(found.library)  # a missing glib should show now
    print(f"Procgen's library is ready: {found.library}")
