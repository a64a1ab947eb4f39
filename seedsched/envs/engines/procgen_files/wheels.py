"""The makers' wheels that seedsched accepts: one for each kind of machine."""

from __future__ import annotations

import platform
import sys
from typing import NamedTuple

from seedsched.errors import MissingDependencyError

VERSION = "0.10.7"
PYTHON = "3.10"  # the last one that the wheels are tagged for
PICTURES = 1288  # the PNG files in data/assets


class Wheel(NamedTuple):
    platform_tag: str
    sha256: str
    contents: str  # the `places.checksum` of its library and pictures

    @property
    def download_command(self) -> str:
        """Gets this wheel on any machine, whatever its own platform and Python."""
        return (
            f"pip download --no-deps --only-binary=:all: --python-version {PYTHON} "
            f"--platform {self.platform_tag.split('.')[-1]} procgen=={VERSION}"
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


def exists() -> bool:
    """Whether the makers have a wheel for this machine."""
    return machine() in _WHEELS


def for_this_machine() -> Wheel:
    if not exists():
        raise MissingDependencyError(
            f"Procgen's makers have no wheel for {machine()}. Use EnvPool's port, which needs "
            'Python 3.11 or later: run `pip install ".[procgen]"` there, in a clone of seedsched. '
            "Or build Procgen from source, and set SEEDSCHED_PROCGEN_DIR to its folder"
        )
    return _WHEELS[machine()]


def wrong_checksum(source: str, cure: str) -> MissingDependencyError:
    wheel = for_this_machine()
    return MissingDependencyError(
        f"{source} has the wrong checksum, so nothing was installed: it is damaged, incomplete, or "
        f"not Procgen {VERSION} for {machine()}, whose SHA-256 is {wheel.sha256}. {cure}"
    )
