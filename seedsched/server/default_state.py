"""Where `seedsched serve` keeps its runs if it is not told: a folder for each daemon of a user.

Machines that share a home never share a folder, since locks cannot be trusted between them.
"""

from __future__ import annotations

import contextlib
import itertools
import socket
from pathlib import Path

import platformdirs

from seedsched.errors import StorageError
from seedsched.storage import atomic
from seedsched.storage.database import Database, InUseError
from seedsched.transport import access

_PORTS = "ports"  # a file with the port that was first asked for, and the one that was last bound


def _port_of(address: str) -> str:
    path = access.socket_path(address)
    return str(path.absolute() if path else access.split_address(address)[1])


def open_for(listen: str) -> Database:
    """The runs of the daemon that last listened there, or else a new folder."""
    root = platformdirs.user_state_path("seedsched") / "runs" / socket.gethostname()
    port = _port_of(listen)
    try:
        for ports in sorted(root.glob(f"*/{_PORTS}"), key=lambda path: -path.stat().st_mtime):
            if port in ports.read_text().splitlines():
                with contextlib.suppress(InUseError):  # several daemons may ask for port 0
                    return Database(ports.parent)
        folder = _new_folder(root)
        database = Database(folder)
        (folder / _PORTS).write_text(port)
    except (OSError, StorageError) as error:
        raise StorageError(
            f"{error}. To keep the runs elsewhere, pass --state-dir; or not at all, --in-memory"
        ) from None
    return database


def _new_folder(root: Path) -> Path:
    root.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (root / str(number)).mkdir()
            break
    return root / str(number)


def note_address(folder: Path, address: str) -> None:
    """A daemon that asked for port 0 is found again by 0, or by the port that it got."""
    asked = (folder / _PORTS).read_text().splitlines()[0]
    atomic.write_bytes(folder / _PORTS, f"{asked}\n{_port_of(address)}".encode())
