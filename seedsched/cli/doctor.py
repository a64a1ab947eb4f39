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

import seedsched
from seedsched.cli import common
from seedsched.errors import MissingDependencyError, SeedschedError
from seedsched.processes import usable_cores

_REPORTED_PACKAGES = (
    "numpy",
    "grpcio",
    "gymnasium",
    "ray",
    "torch",
    "stable-baselines3",
    "envpool",
)
# Each extra, and how to begin the sentence that lists its missing packages.
_EXTRAS = {
    "procgen": "Procgen and other environments need",
    "rllib": "`seedsched train` and `evaluate` need",
    "report": "`seedsched report` needs",
}


def doctor(json: common.Json = False) -> None:
    """Find what is missing here, and say how to fix it.

    The output has what a bug report needs. Nothing is downloaded.
    """
    diagnosis = diagnose()
    if json:
        common.print_json({**diagnosis.facts, "problems": diagnosis.problems})
        return
    width = max(map(len, diagnosis.facts))
    for name, value in diagnosis.facts.items():
        label = name.replace("_", " ")
        print(f"{label:<{width}}  {'none' if value is None else value}")
    print()
    for problem in diagnosis.problems:
        print(f"- {problem}")
    if not diagnosis.problems:
        print("Nothing is missing.")


@dataclass
class Diagnosis:
    facts: dict[str, str | int | None] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)  # each with its fix


def diagnose() -> Diagnosis:
    from seedsched.repro.determinism import processor

    diagnosis = Diagnosis()
    diagnosis.facts |= {
        "seedsched": f"{seedsched.__version__}, in {Path(seedsched.__file__).parent}",
        "python": f"{platform.python_version()}, {sys.executable}",
        "system": platform.platform(),
        "cpu": processor(),
        "usable_cores": usable_cores() if _version("loky") else None,
    }
    _add_gpu(diagnosis)
    diagnosis.facts |= {package: _version(package) for package in _REPORTED_PACKAGES}
    _add_engine(diagnosis)
    # Only these two variables are shown, because other SEEDSCHED_ variables hold tokens.
    variables = ("SEEDSCHED_PROCGEN_DIR", "SEEDSCHED_PROCGEN_FETCH")
    settings = [f"{name}={os.environ[name]}" for name in variables if name in os.environ]
    diagnosis.facts["settings"] = " ".join(settings) if settings else None
    pip = "pip" if _version("pip") else "uv pip"  # uv's environments have no pip of their own
    for extra, purpose in _EXTRAS.items():
        unmet = _unmet_requirements(extra)
        if unmet:
            diagnosis.problems.append(
                f"{purpose} {', '.join(unmet)}. "
                f'Run `{pip} install ".[{extra}]"` in a clone of seedsched'
            )
    return diagnosis


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _unmet_requirements(extra: str) -> list[str]:
    """Return the packages of an extra that are missing, or installed in a wrong version."""
    from packaging.requirements import Requirement

    unmet = []
    declared = metadata.requires("seedsched") if _version("seedsched") else None
    for requirement in map(Requirement, declared or ()):
        if requirement.marker is None or not requirement.marker.evaluate({"extra": extra}):
            continue
        version = _version(requirement.name)
        if version is None:
            unmet.append(f"{requirement.name} (not installed)")
        elif not requirement.specifier.contains(version, prereleases=True):
            unmet.append(f"{requirement.name}{requirement.specifier} (found {version})")
    return unmet


def _add_gpu(diagnosis: Diagnosis) -> None:
    try:
        import torch
    except (ImportError, OSError) as error:
        diagnosis.facts["gpu"] = "unknown without torch"
        if _version("torch"):
            diagnosis.problems.append(f"torch cannot be imported: {error}. Reinstall torch")
        return
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = ", ".join(torch.cuda.get_device_name(index) for index in range(count))
    diagnosis.facts["gpu"] = f"{gpus} (CUDA {torch.version.cuda})" if gpus else None
    if not gpus and shutil.which("nvidia-smi"):
        diagnosis.problems.append(
            "NVIDIA's tools are installed, but torch sees no GPU. If this machine has a GPU, check "
            "CUDA_VISIBLE_DEVICES, and install a build of torch that suits `nvidia-smi`'s driver"
        )


def _add_engine(diagnosis: Diagnosis) -> None:
    """Note which engine `engine: auto` would choose, without downloading anything."""
    diagnosis.facts |= {"engine": None, "library": None}
    try:
        from seedsched.envs.engines import libenv, procgen_files, selection
    except MissingDependencyError:
        return  # `diagnose` reports the missing extra, with its fix
    try:
        try:
            files = procgen_files.find()
            if files:
                diagnosis.facts["library"] = str(files.library)
                libenv.open_library(files.library)
                diagnosis.facts["engine"] = "procgen"
                return
            procgen_files.check_fetchable()
        except MissingDependencyError as error:
            reason = selection.fallback_reason(error)
            diagnosis.facts["engine"] = "envpool"
            diagnosis.problems.append(f"Procgen plays on EnvPool, which is slower: {reason}")
            return
    except SeedschedError as error:
        diagnosis.problems.append(str(error))
        return
    diagnosis.facts["engine"] = "procgen, once its library is fetched"
    diagnosis.problems.append(
        "Procgen's library is not installed yet. The first Procgen environment downloads it into "
        f"{procgen_files.cache_store()}. To download it now, run `seedsched install-procgen`"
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
            "--in-env", help="Install into this Python environment, for everyone who uses it."
        ),
    ] = False,
) -> None:
    """Install Procgen's library ahead of time.

    Use this for a container image, or for machines with no network. An existing copy is verified,
    and repaired if it is damaged. A new copy goes in SEEDSCHED_PROCGEN_DIR if that variable is set,
    and otherwise in your cache folder.
    """
    from seedsched.envs.engines import libenv, procgen_files

    if wheel is not None and not wheel.is_file():
        raise seedsched.InvalidArgumentError(
            f"{wheel} is not a file; give the official wheel, or leave it out to download it"
        )
    named_store = procgen_files.named_store()
    if in_env and named_store:
        raise seedsched.InvalidArgumentError(
            f"--in-env and {procgen_files.FOLDER_SETTING} name two places; leave one out"
        )
    if in_env:
        store = procgen_files.environment_store()
        existing = procgen_files.whole_copy(store)
    elif named_store:
        store = named_store
        existing = procgen_files.in_named_store(store)
    else:
        store = procgen_files.cache_store()
        existing = procgen_files.find()
    installed = procgen_files.verify_or_install(existing, store, wheel)
    libenv.open_library(installed.library)  # so that a missing glib shows now, not in training
    print(f"Procgen's library is ready: {installed.library}")
