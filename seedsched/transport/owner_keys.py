"""The private file through which a daemon lets its owner in, as Jupyter's servers do.

Each start has a new token. So whoever takes over the port of a dead daemon learns nothing of use.
"""

from __future__ import annotations

import contextlib
import os
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

import platformdirs
import pydantic

from seedsched.core.digest import fingerprint
from seedsched.errors import StorageError
from seedsched.transport import access


class OwnerKey(pydantic.BaseModel):
    machine: str
    host: str  # that it listens on
    pid: int
    token: str = pydantic.Field(repr=False)
    authority: str | None  # the certificate to trust, if the daemon made its own
    was_given_token: bool  # then only a pickle of a client that had that token uses this one


def _folders() -> list[Path]:
    """The second is for machines whose home folders are read-only, as some compute nodes' are."""
    return [
        platformdirs.user_state_path("seedsched") / "daemons",
        Path(tempfile.gettempdir(), f"seedsched-daemons-{os.getuid()}"),
    ]


def _is_private(folder: Path) -> bool:
    found = folder.lstat()
    return found.st_uid == os.getuid() and not found.st_mode & 0o077


def _stored(port: int | str) -> Iterator[tuple[Path, OwnerKey]]:
    for folder in _folders():
        for path in folder.glob(f"{port}-*.json") if os.access(folder, os.R_OK) else ():
            with contextlib.suppress(OSError, ValueError):  # its daemon has just stopped
                if _is_private(folder):
                    yield path, OwnerKey.model_validate_json(path.read_bytes())


def _remove_those_of_dead_daemons() -> None:
    for path, key in _stored("*"):
        try:
            if key.machine == socket.gethostname():
                os.kill(key.pid, 0)
        except OSError:
            with contextlib.suppress(OSError):
                path.unlink()


def publish(key: OwnerKey, port: int) -> Path:
    """Write the file, which the daemon removes as it stops."""
    _remove_those_of_dead_daemons()
    problems = []
    for folder in _folders():
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if not _is_private(folder):
                raise PermissionError(0, "it is open to other users")
            with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as draft:
                draft.write(key.model_dump_json())
            name = f"{port}-{fingerprint(key.machine, key.host)}.json"
            return Path(draft.name).replace(folder / name)
        except OSError as error:
            problems.append(f"{folder} ({error.strerror})")
    raise StorageError(
        f"cannot keep the daemon's token in {' or '.join(problems)}. Set XDG_STATE_HOME to a "
        "folder of your own, or give the daemon and its clients a token"
    )


def find(address: str) -> OwnerKey | None:
    """The key of this user's daemon at `address`: on this machine, or one that shares its home."""
    if access.socket_path(address):
        return None
    host, port = access.split_address(address)
    keys = [key for _, key in _stored(port)]
    if access.is_this_machine(address):
        keys = [key for key in keys if key.machine == socket.gethostname()]
    else:  # a wrong guess is harmless, since the certificate is checked before the token is sent
        keys = [key for key in keys if key.authority]
    if len(keys) > 1:
        keys.sort(key=lambda key: (key.host != host, not _is_at(key.machine, host)))
    return keys[0] if keys else None


def _is_at(machine: str, host: str) -> bool:
    return machine == host or bool(access.resolve(machine) & access.resolve(host))
