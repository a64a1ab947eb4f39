"""Upgrades what earlier releases stored, so that all other code reads today's formats only.

The reader of each format passes what it has read through a function here. Reading changes no file.
docs/architecture.md lists the formats, and the steps for changing a format.
"""

from seedsched.errors import SnapshotError


def refuse_unreleased(what: str, version: int, unreleased: tuple[int, ...]) -> None:
    if version in unreleased:
        raise SnapshotError(f"{what} has format version {version}, which no release wrote")
