"""Which folder a daemon keeps its runs in, and the locks that keep other daemons out of it."""

from __future__ import annotations

import socket
from pathlib import Path

import platformdirs

from seedsched import files
from seedsched.daemon import access, monitoring
from seedsched.errors import StorageError

_PORTS_FILE = (
    "ports"  # two lines: the port that was first asked for, and the port that was last bound
)
_STOPPING_SECONDS = 120  # how long a daemon waits for the folder's previous daemon to stop


class InUseError(StorageError):
    """Another daemon serves from the state folder."""


class StateFolder:
    """A folder that this daemon holds until `close`.

    There are two locks. The daemon releases the serving lock as it begins to stop, and the writing
    lock once it has stopped. So the next daemon can tell whether to wait for the folder.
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
    """Return the address's port, or the absolute path of its Unix socket."""
    path = access.socket_path(address)
    if path:
        return str(path.absolute())
    _, port = access.split_address(address)
    return str(port)


def default_folder(listen: str) -> StateFolder:
    """Lock the folder of this user's daemon that last listened on the port, or else a new folder.

    Machines that share a home never share a folder, since locks cannot be trusted between them.
    """
    try:
        root = platformdirs.user_state_path("seedsched") / "runs" / socket.gethostname()
        return _folder_for(root, _port_of(listen))
    except (OSError, RuntimeError, StorageError) as error:  # RuntimeError: there is no home
        raise StorageError(
            f"{error}. To keep the runs elsewhere, pass --state-dir. To store nothing, pass "
            "--in-memory"
        ) from None


def _folder_for(root: Path, port: str) -> StateFolder:
    newest_first = sorted(root.glob(f"*/{_PORTS_FILE}"), key=lambda path: -path.stat().st_mtime)
    for ports_file in newest_first:
        if port in ports_file.read_text().splitlines():
            try:
                return StateFolder(ports_file.parent)
            except InUseError:
                if port != "0":  # several daemons may ask for port 0
                    raise
    folder = StateFolder(_make_numbered_folder(root))
    (folder.path / _PORTS_FILE).write_text(port)
    return folder


def _make_numbered_folder(root: Path) -> Path:
    """Create the first of the folders 1, 2, 3 and so on that does not exist yet."""
    root.mkdir(parents=True, exist_ok=True)
    number = 1
    while True:
        path = root / str(number)
        try:
            path.mkdir(mode=0o700)
            return path
        except FileExistsError:
            number += 1


def note_address(folder: Path, address: str) -> None:
    """Record the bound port. If a daemon asked for port 0, either port then finds its folder."""
    asked = (folder / _PORTS_FILE).read_text().splitlines()[0]
    files.write_atomically(folder / _PORTS_FILE, f"{asked}\n{_port_of(address)}".encode())
