"""A log of what each iteration computed, so that `seedsched diff` can find where two runs part."""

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


def _read(path: Path, most_lines: int | None = None) -> list[dict[str, Any]]:
    """Return the header, then one entry an iteration.

    A last line that a crash cut short is left out.
    """
    try:
        with open(path, "rb") as file:
            lines = itertools.islice(file, most_lines)
            entries = [json.loads(line) for line in lines if line.endswith(b"\n")]
        version = entries[0]["version"]
        if version <= VERSION and all(
            isinstance(e["iteration"], int) and dict(e["fingerprints"]) for e in entries[1:]
        ):
            return entries
    except OSError as error:
        raise InvalidArgumentError(
            f"cannot read {path}: {error.strerror}. Is that a run folder?"
        ) from None
    except (ValueError, LookupError, TypeError) as error:
        raise SnapshotError(f"{path} is damaged: {error!r}") from None
    raise SnapshotError(f"{path} has format version {version}, or is damaged; upgrade seedsched")


def config_in(folder: Path) -> dict[str, Any]:
    """Return what the folder's log says of its run; nothing if it has no log."""
    path = folder / FILE_NAME
    return (_read(path, 1)[0].get("config") if path.exists() else None) or {}


def histories_in(folder: Path) -> dict[int, str]:
    """Return, by iteration, the `history` that was logged with it, or ""."""
    path = folder / FILE_NAME
    entries = _read(path)[1:] if path.exists() else []
    return {entry["iteration"]: entry.get("history", "") for entry in entries}


class FingerprintLog:
    """Logs a hash of what each iteration computed, so that `seedsched diff` can compare two runs.

        log = seedsched.FingerprintLog("runs/first")
        log.log(iteration, actions=actions, weights=model, optimizer=optimizer)

    Logging an iteration that the file already has, as a resumed run does, drops that line and
    all later ones first.

    Args:
        folder: Where `fingerprints.jsonl` goes.
        config: Any JSON that describes the run. `diff` shows where two differ.
        system: The same for versions and hardware. By default, this machine's.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        config: Mapping[str, Any] | None = None,
        *,
        system: Mapping[str, Any] | None = None,
    ) -> None:
        self.path = Path(folder) / FILE_NAME
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._header = {"version": VERSION, "config": config, "system": system or describe_system()}
        self._last: int | None = None

    def rewind(self, iteration: int) -> None:
        """Keep only what was logged up to `iteration`."""
        old = _read(self.path)[1:] if self.path.exists() else []
        entries = [
            access.redacted(self._header),
            *(entry for entry in old if entry["iteration"] <= iteration),
        ]
        files.write_atomically(
            self.path, "".join(json.dumps(e, default=str) + "\n" for e in entries).encode()
        )
        self._last = iteration

    def log(self, iteration: int, **components: Any) -> dict[str, str]:
        """Log arrays, tensors, or objects with `state_dict()`. The generators are added."""
        components.setdefault("generators", generator_state())
        return self.write(
            iteration, {name: fingerprint(value) for name, value in components.items()}
        )

    def write(
        self, iteration: int, fingerprints: dict[str, str], history: str = ""
    ) -> dict[str, str]:
        """Log fingerprints that were already taken. `history` stands for all of them so far."""
        if self._last is None or iteration <= self._last:
            self.rewind(iteration - 1)
        entry = {"iteration": int(iteration), "fingerprints": fingerprints}
        with open(self.path, "a", encoding="utf-8") as file:
            file.write(json.dumps(entry | ({"history": history} if history else {})) + "\n")
        self._last = iteration
        return fingerprints


@dataclass(frozen=True)
class RunComparison:
    compared: int  # iterations that were equal
    iteration: int | None  # the first that is not
    components: list[str]  # those that differ there, causes first; empty if one run lacks it
    only_in: str | None
    config: list[str]
    system: list[str]


def compare(first: Path, second: Path) -> RunComparison:
    logs = [_read(folder if folder.is_file() else folder / FILE_NAME) for folder in (first, second)]
    a, b = ({e["iteration"]: e["fingerprints"] for e in log[1:]} for log in logs)
    one, other = (log[0] for log in logs)
    configs = [upgrade_described_run(header.get("config") or {}) for header in (one, other)]
    config = differences(configs[0], configs[1])
    system = system_differences(one.get("system") or {}, other.get("system") or {})
    shared = sorted(a.keys() & b.keys())
    for count, iteration in enumerate(shared):
        x, y = a[iteration], b[iteration]
        if names := [n for n in dict.fromkeys([*COMPONENTS, *x, *y]) if x.get(n) != y.get(n)]:
            return RunComparison(count, iteration, names, None, config, system)
    extra = min(a.keys() ^ b.keys(), default=None)
    only_in = None if extra is None else str(first if extra in a else second)
    return RunComparison(len(shared), extra, [], only_in, config, system)
