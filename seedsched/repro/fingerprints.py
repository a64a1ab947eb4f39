"""A log of what each iteration computed, in which `seedsched diff` finds where runs diverge."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seedsched import files
from seedsched.core.hashing import fingerprint
from seedsched.core.validation import differences
from seedsched.daemon import access
from seedsched.errors import InvalidArgumentError, SnapshotError
from seedsched.migrations.snapshots import upgrade_described_run
from seedsched.repro.determinism import describe_system, system_differences
from seedsched.repro.generators import generator_state

__all__ = ["FingerprintLog", "compare", "fingerprint"]

FILE_NAME = "fingerprints.jsonl"
VERSION = 1
# Causes before effects, within an iteration.
COMPONENTS = (
    "levels",
    "observations",
    "actions",
    "weights",
    "optimizer",
    "normalizer",
    "generators",
)


def _read(path: Path, max_lines: int | None = None) -> list[dict[str, Any]]:
    """Return the header, then one entry for each iteration.

    A last line that a crash cut short is left out.
    """
    try:
        with open(path, "rb") as file:
            lines = itertools.islice(file, max_lines)
            entries = [json.loads(line) for line in lines if line.endswith(b"\n")]
        version = entries[0]["version"]
        if version <= VERSION and all(_is_valid_entry(entry) for entry in entries[1:]):
            return entries
    except OSError as error:
        raise InvalidArgumentError(
            f"cannot read {path}: {error.strerror}. Is {path.parent} a run folder?"
        ) from None
    except (ValueError, LookupError, TypeError) as error:
        raise SnapshotError(f"{path} is damaged: {error!r}") from None
    raise SnapshotError(f"{path} has format version {version}, or is damaged; upgrade seedsched")


def _is_valid_entry(entry: dict[str, Any]) -> bool:
    """Return whether an entry has an iteration and fingerprints. A malformed entry may raise."""
    return isinstance(entry["iteration"], int) and len(dict(entry["fingerprints"])) > 0


def config_in(folder: Path) -> dict[str, Any]:
    """Return the config in the header of the folder's log, or {} if there is none."""
    path = folder / FILE_NAME
    if not path.exists():
        return {}
    [header] = _read(path, max_lines=1)
    return header.get("config") or {}


def histories_in(folder: Path) -> dict[int, str]:
    """Return the `history` of each logged iteration, or "" where none was logged."""
    entries = _iteration_entries(folder / FILE_NAME)
    return {entry["iteration"]: entry.get("history", "") for entry in entries}


def _iteration_entries(path: Path) -> list[dict[str, Any]]:
    return _read(path)[1:] if path.exists() else []


class FingerprintLog:
    """Logs a hash of what each iteration computed, so that `seedsched diff` can compare two runs.

        log = seedsched.FingerprintLog("runs/first")
        log.log(iteration, actions=actions, weights=model, optimizer=optimizer)

    Logging an iteration that the file already has, as a resumed run does, drops that line and
    all later lines first.

    Args:
        folder: Where `fingerprints.jsonl` goes.
        config: Any JSON that describes the run. `diff` shows where two runs' configs differ.
        system: The same for versions and hardware. By default, this machine's.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        config: Mapping[str, object] | None = None,
        *,
        system: Mapping[str, object] | None = None,
    ) -> None:
        self.path = Path(folder) / FILE_NAME
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._header = {"version": VERSION, "config": config, "system": system or describe_system()}
        self._last: int | None = None

    def rewind(self, iteration: int) -> None:
        """Keep only what was logged up to `iteration`."""
        kept = [entry for entry in _iteration_entries(self.path) if entry["iteration"] <= iteration]
        entries = [access.redacted(self._header), *kept]
        text = "".join(json.dumps(entry, default=str) + "\n" for entry in entries)
        files.write_atomically(self.path, text.encode())
        self._last = iteration

    def log(self, iteration: int, **components: object) -> dict[str, str]:
        """Log arrays, tensors, or objects with `state_dict()`. The random generators are added."""
        components.setdefault("generators", generator_state())
        fingerprints = {name: fingerprint(value) for name, value in components.items()}
        return self.write(iteration, fingerprints)

    def write(
        self, iteration: int, fingerprints: dict[str, str], history: str = ""
    ) -> dict[str, str]:
        """Log fingerprints that were already taken. `history` is a hash of the run so far."""
        if self._last is None or iteration <= self._last:
            self.rewind(iteration - 1)
        entry = {"iteration": int(iteration), "fingerprints": fingerprints}
        if history:
            entry["history"] = history
        with open(self.path, "a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")
        self._last = iteration
        return fingerprints


@dataclass(frozen=True)
class RunComparison:
    compared: int  # how many iterations were equal
    iteration: int | None  # the first iteration that differs, or that only one run has
    components: list[str]  # what differs in that iteration, causes first
    only_in: str | None  # the run that has that iteration, if the other run lacks it
    config: list[str]  # the differences between the configs
    system: list[str]  # the differences in versions and hardware


def compare(first: Path, second: Path) -> RunComparison:
    """Find the first iteration at which two runs differ. Each path is a run folder or its log."""
    first_header, first_log = _read_run(first)
    second_header, second_log = _read_run(second)
    config = differences(
        upgrade_described_run(first_header.get("config") or {}),
        upgrade_described_run(second_header.get("config") or {}),
    )
    system = system_differences(first_header.get("system") or {}, second_header.get("system") or {})

    shared = sorted(first_log.keys() & second_log.keys())
    for equal_count, iteration in enumerate(shared):
        components = _differing_components(first_log[iteration], second_log[iteration])
        if components:
            return RunComparison(equal_count, iteration, components, None, config, system)

    unshared = first_log.keys() ^ second_log.keys()
    if not unshared:
        return RunComparison(len(shared), None, [], None, config, system)
    iteration = min(unshared)
    only_in = first if iteration in first_log else second
    return RunComparison(len(shared), iteration, [], str(only_in), config, system)


def _read_run(path: Path) -> tuple[dict[str, Any], dict[int, dict[str, str]]]:
    """Return a log's header, and the fingerprints of each iteration."""
    header, *entries = _read(path if path.is_file() else path / FILE_NAME)
    return header, {entry["iteration"]: entry["fingerprints"] for entry in entries}


def _differing_components(first: dict[str, str], second: dict[str, str]) -> list[str]:
    names = dict.fromkeys([*COMPONENTS, *first, *second])
    return [name for name in names if first.get(name) != second.get(name)]
