"""Upgrades what earlier releases stored, so that all other code reads today's formats only.

Each reader passes what it has read through its function here. Reading changes no file.
docs/architecture.md lists the formats, and the steps for changing one.
"""

from seedsched.errors import SnapshotError


def refuse_unreleased(what: str, version: int, unreleased: tuple[int, ...]) -> None:
    if version in unreleased:
        raise SnapshotError(f"{what} has format version {version}, which no release wrote")
