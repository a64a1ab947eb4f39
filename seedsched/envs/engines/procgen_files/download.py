"""Gets the makers' wheel with the user's own installer, so that its index settings apply."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from seedsched.envs.engines.procgen_files import wheels
from seedsched.errors import MissingDependencyError, missing_extra

_REQUIREMENT = f"procgen=={wheels.VERSION}"
_THE_WHEEL_ALONE = ("--no-deps", "--only-binary=:all:", f"--python-version={wheels.PYTHON}")
# uv's variables, each with pip's of the same meaning.
_UV_TO_PIP = {
    "UV_INDEX_URL": "PIP_INDEX_URL",
    "UV_DEFAULT_INDEX": "PIP_INDEX_URL",
    "UV_EXTRA_INDEX_URL": "PIP_EXTRA_INDEX_URL",
    "UV_INDEX": "PIP_EXTRA_INDEX_URL",
    "UV_FIND_LINKS": "PIP_FIND_LINKS",
}


def unpack(wheel: Path, target: Path) -> bool:
    """Unpack a wheel file. False, with nothing unpacked, if it is not the makers'."""
    if hashlib.sha256(wheel.read_bytes()).hexdigest() != wheels.for_this_machine().sha256:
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
        _with_pip({_UV_TO_PIP[name]: _for_pip(name) for name in uv_variables}, target, scratch)


def _made_by_uv() -> bool:
    settings = Path(sys.prefix, "pyvenv.cfg")
    return settings.is_file() and b"\nuv = " in settings.read_bytes()


def _pip_has_own_index() -> bool:
    listed = _run([sys.executable, "-m", "pip", "config", "list"], {}).stdout
    return re.search(r"\.(index-url|no-index)=", listed) is not None


def _for_pip(uv_variable: str) -> str:
    """uv may put a name before each index, and separates folders of wheels by commas."""
    entries = os.environ[uv_variable].replace(",", " ").split()
    return " ".join(re.sub(r"^[\w.-]+=", "", entry) for entry in entries)


def _with_uv(uv: str, target: Path, scratch: Path) -> None:
    """uv has no command that only downloads, so it checks and unpacks the wheel itself."""
    requirements = scratch / "requirements.txt"
    requirements.write_text(f"{_REQUIREMENT} --hash=sha256:{wheels.for_this_machine().sha256}\n")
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
        f"`{wheels.for_this_machine().download_command}`, and run "
        "`seedsched install-procgen WHEEL` here"
    )


def _reason(output: str) -> str:
    """The installer's last word, and the network's error if pip only warned of it."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    causes = [line for line in lines if not line.lower().startswith("hint")][-1:]
    causes = re.findall(r"\[Errno -?\d+\] [\w ]+|\w+ timed out", output)[-1:] or causes
    return re.sub(r"^(error|cause|caused by): ", "", "".join(causes), flags=re.IGNORECASE)[:300]


def _wrong_download(installer: str) -> MissingDependencyError:
    return wheels.wrong_checksum(
        f"the wheel that {installer} got from your package index",
        "Try again; if it stays so, use another index, or give a true copy to "
        "`seedsched install-procgen WHEEL`",
    )
