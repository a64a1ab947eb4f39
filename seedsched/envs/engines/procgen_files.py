"""Finds, fetches and stores the official Procgen library and its image assets.

The official wheels are tagged for Python 3.10 at most, but the library inside works with any
Python. A store is a folder in which seedsched keeps its own copy of these files.
"""

from __future__ import annotations

import base64
import contextlib
import csv
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple

import platformdirs
import pydantic

from seedsched import files
from seedsched.errors import ConfigError, MissingDependencyError, missing_extra

VERSION = "0.10.7"
PYTHON = "3.10"  # the last version that the wheels are tagged for
PICTURES = 1288  # the PNG files in data/assets

FOLDER_SETTING = "SEEDSCHED_PROCGEN_DIR"
LIBRARY = {"darwin": "libenv.dylib", "win32": "env.dll"}.get(sys.platform, "libenv.so")
_SIZES = "sizes.json"

FETCH_SETTING = "SEEDSCHED_PROCGEN_FETCH"
_DRAFT_PREFIX = ".procgen-draft-"

_REQUIREMENT = f"procgen=={VERSION}"
_THE_WHEEL_ALONE = ("--no-deps", "--only-binary=:all:", f"--python-version={PYTHON}")
# uv's variables, each with pip's of the same meaning.
_UV_TO_PIP = {
    "UV_INDEX_URL": "PIP_INDEX_URL",
    "UV_DEFAULT_INDEX": "PIP_INDEX_URL",
    "UV_EXTRA_INDEX_URL": "PIP_EXTRA_INDEX_URL",
    "UV_INDEX": "PIP_EXTRA_INDEX_URL",
    "UV_FIND_LINKS": "PIP_FIND_LINKS",
}


class Wheel(NamedTuple):
    platform_tag: str
    sha256: str
    contents: str  # the `checksum` of its library and pictures

    @property
    def download_command(self) -> str:
        """The command that gets this wheel on any machine, whatever its platform and Python."""
        last_tag = self.platform_tag.split(".")[-1]
        return (
            f"pip download --no-deps --only-binary=:all: --python-version {PYTHON} "
            f"--platform {last_tag} procgen=={VERSION}"
        )


_WHEELS = {
    "linux-x86_64": Wheel(
        "manylinux_2_17_x86_64.manylinux2014_x86_64",
        "4b594d14e42f0f2166e59a9e294477b906eb99c90c3343b570b7124cbc865f53",
        "7ac440911e29d39f0a5d3d2607d149e11226cfac5b0b193ba1518980db3f132d",
    ),
    "darwin-x86_64": Wheel(
        "macosx_10_9_x86_64",
        "277c0e781dc80ec568f0da428185d0b767ff1b6610304af85c7b7522d0ecfec6",
        "6fe5b1adbad86dc49311010a7f8a9bde7744f1639c9c2a3791cfb5c4b6e27cf6",
    ),
    "win32-amd64": Wheel(
        "win_amd64",
        "a102baeb3d4dfffd2909787ef601a75f5f3988cd0f4402143684af88927d044a",
        "c3b43cd111373e778f70a00c116f5ebe43145208ee685dd1d67b5941128564d7",
    ),
}


def machine() -> str:
    return f"{sys.platform}-{platform.machine().lower()}"


def has_wheel() -> bool:
    """Return whether Procgen has an official wheel for this machine."""
    return machine() in _WHEELS


def wheel_for_this_machine() -> Wheel:
    if not has_wheel():
        raise MissingDependencyError(
            f"Procgen has no official wheel for {machine()}. Use EnvPool's port, which needs "
            'Python 3.11 or later: run `pip install ".[procgen]"` there, in a clone of seedsched. '
            "Or build Procgen from source, and set SEEDSCHED_PROCGEN_DIR to its folder"
        )
    return _WHEELS[machine()]


def wrong_checksum(source: str, fix: str) -> MissingDependencyError:
    wheel = wheel_for_this_machine()
    return MissingDependencyError(
        f"{source} has the wrong checksum, so nothing was installed: it is damaged, incomplete, or "
        f"not Procgen {VERSION} for {machine()}, whose SHA-256 is {wheel.sha256}. {fix}"
    )


class Files(NamedTuple):
    library: Path
    assets: Path


def named_store() -> Path | None:
    """Return the folder that SEEDSCHED_PROCGEN_DIR names, if the variable is set."""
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
    try:
        return platformdirs.user_cache_path("seedsched", appauthor=False)
    except RuntimeError:
        raise ConfigError(
            f"there is no home folder to keep Procgen in. Set HOME, or {FOLDER_SETTING}"
        ) from None


def copy_in(store: Path) -> Path:
    """Return the folder of our copy. Machines of several kinds may share one home."""
    return store / f"procgen-{VERSION}-{machine()}"


def record_sizes(copy: Path) -> None:
    paths = [path for path in copy.rglob("*") if path.is_file()]
    sizes = {path.relative_to(copy).as_posix(): path.stat().st_size for path in paths}
    (copy / _SIZES).write_text(json.dumps(sizes))


def whole_copy(store: Path) -> Files | None:
    """Return our copy in `store`, unless a file is missing or has the wrong size.

    Clusters often purge old files, and Procgen would end the process on a missing picture.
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
    """Return our copy in `store`, if every byte equals the official wheel's."""
    copy = whole_copy(store)
    if copy is None or checksum(copy) != wheel_for_this_machine().contents:
        return None
    return copy


def check_package(files: Files) -> None:
    """Raise if the files belong to an installed package, and have changed since its install."""
    for package in importlib.metadata.distributions(name="procgen"):
        record = package.read_text("RECORD") or ""  # `package.files` leaves out missing files
        for name, recorded, _ in csv.reader(record.splitlines()):
            path = Path(str(package.locate_file(name)))
            is_used = path == files.library or path.is_relative_to(files.assets)
            if is_used and recorded and not _has_hash(path, recorded):
                raise MissingDependencyError(
                    f"the installed procgen package is damaged: {path} is missing or changed. Run "
                    f"`pip install --force-reinstall --no-deps procgen=={package.version}`"
                )


def _has_hash(path: Path, recorded: str) -> bool:
    algorithm, _, expected = recorded.partition("=")
    digest = hashlib.new(algorithm, path.read_bytes()).digest() if path.is_file() else b""
    return base64.urlsafe_b64encode(digest).decode().rstrip("=") == expected


def _in_package(package: Path) -> Files | None:
    """Return the files of the official Python package, out of a wheel or built from source."""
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
    """Search the folder that the user has named.

    It may be a store, Procgen's checkout, Procgen's package, or the folder of the library itself.
    """
    copy = whole_copy(folder)
    if copy is not None:
        return copy
    build = _in_library_folder(folder) or _in_package(folder) or _in_package(folder / "procgen")
    if build is None:
        return None
    pictures = list(build.assets.rglob("*.png"))
    return build if len(pictures) >= PICTURES else None


def _installed_package() -> Files | None:
    try:
        spec = importlib.util.find_spec("procgen")
    except (ImportError, ValueError):
        return None
    return _in_package(Path(spec.origin).parent) if spec and spec.origin else None


def find() -> Files | None:
    """Return the library, if this machine has it. This never fetches."""
    named = named_store()
    if named is None:
        return _installed_package() or whole_copy(environment_store()) or whole_copy(cache_store())
    procgen = in_named_store(named)
    if procgen is not None:
        return procgen
    raise ConfigError(
        f"{FOLDER_SETTING} is {named}, which does not hold Procgen's {LIBRARY} with all its "
        "pictures (data/assets). Name the folder of a finished source build, or run "
        "`seedsched install-procgen` to fill this folder, or unset the variable"
    )


def fetching_allowed() -> bool:
    value = os.environ.get(FETCH_SETTING) or "1"
    try:
        return pydantic.TypeAdapter(bool).validate_python(value)
    except pydantic.ValidationError:
        raise ConfigError(f"{FETCH_SETTING} should be 0 or 1, got {value!r}") from None


def check_fetchable() -> None:
    """Raise, with the fix, if a first use would not try to fetch the library."""
    wheel_for_this_machine()  # raises if there is no wheel
    if not fetching_allowed():
        raise MissingDependencyError(
            f"Procgen's library is not on this machine, and {FETCH_SETTING} turns fetching off. "
            "Run `seedsched install-procgen`, which can also take a wheel file, or set "
            f"{FOLDER_SETTING} to a folder that holds the library"
        )


def find_or_fetch() -> Files:
    procgen = find()
    if procgen is not None:
        return procgen
    check_fetchable()
    return install(cache_store())


def verify_or_install(found: Files | None, store: Path, wheel: Path | None) -> Files:
    """Check the library that was `found`, or else install the library into `store`.

    A damaged copy of ours is replaced in the store that holds it.
    """
    if found is not None and wheel is None:
        stores = (store, environment_store())
        holder = next((folder for folder in stores if whole_copy(folder) == found), None)
        if holder is None:  # an installed package, or the user's own build
            check_package(found)
            return found
        if verified_copy(holder):
            return found
        print(f"The copy in {holder} is damaged, and will be replaced", file=sys.stderr)
        store = holder
    return install(store, wheel)


def install(store: Path, wheel: Path | None = None) -> Files:
    """Unpack `wheel` into `store`, or else a fetched wheel, unless an intact copy is there."""
    wheel_for_this_machine()  # raises if there is no wheel
    try:
        store.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            files.hold_if_possible(store / ".procgen.lock", stack, wait=True)
            # Another process may have installed a copy while this process waited for the lock.
            if wheel is not None or not verified_copy(store):
                _add_copy(store, wheel)
    except OSError as error:
        raise MissingDependencyError(
            f"cannot store Procgen's library in {store}: {error.strerror}. Set "
            f"{FOLDER_SETTING} to a folder that you can write to, and run "
            "`seedsched install-procgen`"
        ) from None
    copy = whole_copy(store)
    assert copy is not None
    return copy


def _add_copy(store: Path, wheel: Path | None) -> None:
    for abandoned in store.glob(f"{_DRAFT_PREFIX}*"):  # by a process that was killed
        shutil.rmtree(abandoned, ignore_errors=True)
    copy = copy_in(store)
    with tempfile.TemporaryDirectory(
        prefix=_DRAFT_PREFIX, dir=store, ignore_cleanup_errors=True
    ) as name:
        scratch = Path(name)
        unpacked = scratch / "unpacked"
        draft = scratch / "draft"
        if wheel is None:
            print(
                f"Fetching Procgen {VERSION} from your package index, once, into {store}",
                file=sys.stderr,
            )
            download(unpacked, scratch)
        elif not unpack(wheel, unpacked):
            command = wheel_for_this_machine().download_command
            raise wrong_checksum(str(wheel), f"Get it with `{command}`")
        draft.mkdir()
        (unpacked / "procgen" / "data").rename(draft / "data")
        (unpacked / f"procgen-{VERSION}.dist-info" / "LICENSE").rename(draft / "LICENSE")
        if verified_copy(store):
            return  # keep the intact copy, which running jobs may be reading
        record_sizes(draft)
        if copy.exists():
            copy.rename(scratch / "damaged")
        files.publish(draft, copy)


def unpack(wheel: Path, target: Path) -> bool:
    """Unpack the official wheel. For any other file, unpack nothing and return False."""
    if hashlib.sha256(wheel.read_bytes()).hexdigest() != wheel_for_this_machine().sha256:
        return False
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(target)
    return True


def download(target: Path, scratch: Path) -> None:
    """Fetch the wheel, check it, and unpack it. All else that is written goes in `scratch`."""
    if not _made_by_uv():
        _with_pip({}, target, scratch)
        return
    uv_variables = [name for name in _UV_TO_PIP if os.environ.get(name)]
    uv = shutil.which(os.environ.get("UV") or "uv")
    # Clusters often name their mirror in pip's settings alone, which uv does not read.
    if uv and (uv_variables or not _pip_has_own_index()):
        _with_uv(uv, target, scratch)
    else:
        pip_variables = {_UV_TO_PIP[name]: _for_pip(name) for name in uv_variables}
        _with_pip(pip_variables, target, scratch)


def _made_by_uv() -> bool:
    settings = Path(sys.prefix, "pyvenv.cfg")
    return settings.is_file() and b"\nuv = " in settings.read_bytes()


def _pip_has_own_index() -> bool:
    pip_config = _run([sys.executable, "-m", "pip", "config", "list"], {}).stdout
    return re.search(r"\.(index-url|no-index)=", pip_config) is not None


def _for_pip(uv_variable: str) -> str:
    """Return the value of a uv variable for pip, which takes no index names and no commas."""
    entries = os.environ[uv_variable].replace(",", " ").split()
    return " ".join(re.sub(r"^[\w.-]+=", "", entry) for entry in entries)


def _with_uv(uv: str, target: Path, scratch: Path) -> None:
    """Fetch with uv. uv has no download command, so uv also checks and unpacks the wheel."""
    requirements = scratch / "requirements.txt"
    requirements.write_text(f"{_REQUIREMENT} --hash=sha256:{wheel_for_this_machine().sha256}\n")
    command = [uv, "pip", "install", "--quiet", "--no-cache", "--color=never", *_THE_WHEEL_ALONE]
    command += ["--python", sys.executable, "--target", str(target)]
    command += ["--require-hashes", "--requirements", str(requirements)]
    _check("uv", _run(command, {"TMPDIR": str(scratch)}))


def _with_pip(variables: dict[str, str], target: Path, scratch: Path) -> None:
    if importlib.util.find_spec("pip") is None:
        raise missing_extra("pip, which fetches Procgen's library,", "procgen")
    command = [sys.executable, "-m", "pip", "download", "--quiet", *_THE_WHEEL_ALONE]
    command += ["--no-cache-dir", "--no-input", "--disable-pip-version-check"]
    command += ["--dest", str(scratch), _REQUIREMENT]
    variables = variables | {
        "TMPDIR": str(scratch),
        "PIP_RETRIES": os.environ.get("PIP_RETRIES", "2"),  # a node with no network fails sooner
        # Nothing is installed, and the checksum is checked below.
        "PIP_REQUIRE_VIRTUALENV": "0",
        "PIP_REQUIRE_HASHES": "0",
    }
    _check("pip", _run(command, variables))
    [wheel] = scratch.glob("*.whl")
    if not unpack(wheel, target):
        raise _wrong_download("pip")


def _run(command: list[str], variables: dict[str, str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command,
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        close_fds=False,  # or an open gRPC channel can abort the child (grpc/grpc#43055)
    )


def _check(installer: str, done: subprocess.CompletedProcess[str]) -> None:
    if done.returncode == 0:
        return
    if re.search("Hash mismatch|DO NOT MATCH THE HASHES", done.stderr):
        raise _wrong_download(installer)
    raise MissingDependencyError(
        f"cannot fetch Procgen's library: {installer} could not get {_REQUIREMENT} from your "
        f"package index ({_reason(done.stderr)}). Check the network and {installer}'s index "
        "settings. For a machine with no network, run `seedsched install-procgen` on one that "
        "shares its home folder; or get the wheel anywhere with "
        f"`{wheel_for_this_machine().download_command}`, and run "
        "`seedsched install-procgen WHEEL` here"
    )


def _reason(output: str) -> str:
    """Return the last network error in an installer's output, or else its last line.

    pip only warns of a network error, and does not repeat the error in its last line.
    """
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    causes = re.findall(r"\[Errno -?\d+\] [\w ]+|\w+ timed out", output)
    if not causes:
        causes = [line for line in lines if not line.lower().startswith("hint")]
    if not causes:
        return ""
    return re.sub(r"^(error|cause|caused by): ", "", causes[-1], flags=re.IGNORECASE)[:300]


def _wrong_download(installer: str) -> MissingDependencyError:
    return wrong_checksum(
        f"the wheel that {installer} got from your package index",
        "Try again; if that fails too, use another index, or give the official wheel to "
        "`seedsched install-procgen WHEEL`",
    )
