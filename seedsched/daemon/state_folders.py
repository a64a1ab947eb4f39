"""Which folder a daemon keeps its runs in, and the locks that make it the only one there."""

from __future__ import annotations

import contextlib
import itertools
import socket
from pathlib import Path

import platformdirs

from seedsched import files
from seedsched.daemon import access, monitoring
from seedsched.errors import StorageError

_PORTS = "ports"  # a file with the port that was first asked for, and the one that was last bound
_STOPPING_SECONDS = 120  # for which a daemon waits for the one before it


class InUseError(StorageError):
    """Another daemon serves from the state folder."""


class StateFolder:
    """A folder that this daemon holds until `close`.

    A daemon gives up one of two locks as it begins to stop. So the next daemon can tell whether to
    wait for the folder.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock_both()
        except files.NoLocksError as error:
            raise StorageError(
                f"{error}, so two daemons could damage the runs there. Choose a --state-dir on "
                "a local disk"
            ) from None
        except OSError as error:
            raise StorageError(f"cannot open the state folder {path}: {error.strerror}") from None

    def _lock_both(self) -> None:
        in_use = f"another daemon is already using {self.path}"
        serving = files.try_lock(self.path / "serving.lock")
        if serving is None:
            raise InUseError(f"{in_use}; stop it, or choose another --state-dir")
        writing = files.try_lock(self.path / "lock")
        if writing is None:
            monitoring.event("waiting_for_state_dir", state_dir=str(self.path))
            writing = files.try_lock(self.path / "lock", _STOPPING_SECONDS)
        if writing is None:
            serving.release()
            raise StorageError(f"{in_use}, and has not stopped within {_STOPPING_SECONDS} s")
        self._serving = serving
        self._writing = writing

    def stop_serving(self) -> None:
        self._serving.release()

    def close(self) -> None:
        self._serving.release()
        self._writing.release()


def _port_of(address: str) -> str:
    path = access.socket_path(address)
    return str(path.absolute() if path else access.split_address(address)[1])


def default_folder(listen: str) -> StateFolder:
    """Take the folder of this user's daemon that last listened there, or else a new one.

    Machines that share a home never share a folder, since locks cannot be trusted between them.
    """
    try:
        root = platformdirs.user_state_path("seedsched") / "runs" / socket.gethostname()
        return _folder_for(root, _port_of(listen))
    except (OSError, RuntimeError, StorageError) as error:  # RuntimeError: there is no home
        raise StorageError(
            f"{error}. To keep the runs elsewhere, pass --state-dir; or not at all, --in-memory"
        ) from None


def _folder_for(root: Path, port: str) -> StateFolder:
    for ports in sorted(root.glob(f"*/{_PORTS}"), key=lambda path: -path.stat().st_mtime):
        if port in ports.read_text().splitlines():
            try:
                return StateFolder(ports.parent)
            except InUseError:
                if port != "0":  # which several daemons may ask for
                    raise
    root.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (root / str(number)).mkdir(0o700)
            break
    folder = StateFolder(root / str(number))
    (folder.path / _PORTS).write_text(port)
    return folder


def note_address(folder: Path, address: str) -> None:
    """Record the port, so that a daemon that asked for 0 is found by 0, or by the one it got."""
    asked = (folder / _PORTS).read_text().splitlines()[0]
    files.write_atomically(folder / _PORTS, f"{asked}\n{_port_of(address)}".encode())
