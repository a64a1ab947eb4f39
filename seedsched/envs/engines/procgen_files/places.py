"""Where the library is on this machine, and where a fetched one is kept."""

from __future__ import annotations

import base64
import csv
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

import platformdirs

from seedsched.envs.engines.procgen_files import wheels
from seedsched.errors import ConfigError, MissingDependencyError

FOLDER_SETTING = "SEEDSCHED_PROCGEN_DIR"
LIBRARY = {"darwin": "libenv.dylib", "win32": "env.dll"}.get(sys.platform, "libenv.so")
_SIZES = "sizes.json"


class Files(NamedTuple):
    library: Path
    assets: Path


def named_store() -> Path | None:
    """The folder that the user's setting names."""
    named = os.environ.get(FOLDER_SETTING)
    if not named:
        return None
    folder = Path(named).expanduser().absolute()
    if os.path.isfile(folder):
        raise ConfigError(f"{FOLDER_SETTING} is {folder}, which is a file; name a folder")
    return folder


def environment_store() -> Path:
    return Path(sys.prefix, "share", "seedsched")


def cache_store() -> Path:
    return platformdirs.user_cache_path("seedsched", appauthor=False)


def copy_in(store: Path) -> Path:
    """The folder of our copy. Machines of several kinds may share one home."""
    return store / f"procgen-{wheels.VERSION}-{wheels.machine()}"


def record_sizes(copy: Path) -> None:
    files = [path for path in copy.rglob("*") if path.is_file()]
    sizes = {path.relative_to(copy).as_posix(): path.stat().st_size for path in files}
    (copy / _SIZES).write_text(json.dumps(sizes))


def whole_copy(store: Path) -> Files | None:
    """Our copy in `store`, unless it has lost files, as clusters' purges of old files cause.

    Procgen would end the process on a missing picture.
    """
    copy = copy_in(store)
    try:
        sizes = json.loads((copy / _SIZES).read_text())
        whole = all(os.path.getsize(f"{copy}/{name}") == size for name, size in sizes.items())
    except (OSError, ValueError, AttributeError):
        return None
    return _in_package(copy) if whole else None


def checksum(files: Files) -> str:
    paths = [*sorted(files.assets.rglob("*.png"), key=Path.as_posix), files.library]
    parts = (hashlib.sha256(path.read_bytes()).digest() for path in paths)
    return hashlib.sha256(b"".join(parts)).hexdigest()


def verified_copy(store: Path) -> Files | None:
    """Our copy in `store`, if every byte is the makers'."""
    found = whole_copy(store)
    return found if found and checksum(found) == wheels.for_this_machine().contents else None


def check_package(files: Files) -> None:
    """Raise if these are the files of an installed package, and not as its installer left them."""
    for package in importlib.metadata.distributions(name="procgen"):
        # `package.files` leaves out those that are missing.
        for name, recorded, _ in csv.reader((package.read_text("RECORD") or "").splitlines()):
            path = Path(str(package.locate_file(name)))
            is_used = path == files.library or path.is_relative_to(files.assets)
            if is_used and recorded and not _has_hash(path, recorded):
                raise MissingDependencyError(
                    f"the installed procgen package is damaged: {path} is missing or changed. Run "
                    f"`pip install --force-reinstall --no-deps procgen=={package.version}`"
                )


def _has_hash(path: Path, recorded: str) -> bool:
    algorithm, _, expected = recorded.partition("=")
    found = hashlib.new(algorithm, path.read_bytes()).digest() if path.is_file() else b""
    return base64.urlsafe_b64encode(found).decode().rstrip("=") == expected


def _in_package(package: Path) -> Files | None:
    """The files of the makers' Python package, out of a wheel or built from source."""
    assets = package / "data" / "assets"
    for folder in ("data/prebuilt", ".build/relwithdebinfo", ".build/debug"):
        if os.path.isfile(package / folder / LIBRARY) and os.path.isdir(assets):
            return Files(package / folder / LIBRARY, assets)
    return None


def _in_library_folder(folder: Path) -> Files | None:
    if os.path.isfile(folder / LIBRARY):
        for assets in (folder / "assets", folder.parent.parent / "data" / "assets"):
            if os.path.isdir(assets):
                return Files(folder / LIBRARY, assets)
    return None


def in_named_store(folder: Path) -> Files | None:
    """Users may name our store, the makers' checkout or package, or the library's own folder."""
    if ours := whole_copy(folder):
        return ours
    found = _in_library_folder(folder) or _in_package(folder) or _in_package(folder / "procgen")
    return found if found and len(list(found.assets.rglob("*.png"))) >= wheels.PICTURES else None


def _installed_package() -> Files | None:
    try:
        spec = importlib.util.find_spec("procgen")
    except (ImportError, ValueError):
        return None
    return _in_package(Path(spec.origin).parent) if spec and spec.origin else None


def find() -> Files | None:
    """The library, if this machine has it. This never fetches."""
    named = named_store()
    if named is None:
        return _installed_package() or whole_copy(environment_store()) or whole_copy(cache_store())
    if found := in_named_store(named):
        return found
    raise ConfigError(
        f"{FOLDER_SETTING} is {named}, which does not hold Procgen's {LIBRARY} with all its "
        "pictures (data/assets). Name the folder of a finished source build, or run "
        "`seedsched install-procgen` to fill this one, or unset it"
    )
