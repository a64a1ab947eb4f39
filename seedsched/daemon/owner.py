"""The secret by which a user's daemons and clients know each other. It is never sent.

A client sends a random challenge. The daemon answers with its identity, and a proof that it has
the secret. Only then does the client send a pass, which is good for that identity alone. Each start
of a daemon has a new identity, so whoever takes over a dead daemon's port learns nothing of use.
"""

from __future__ import annotations

import contextlib
import hmac
import os
import secrets
import socket
import stat
import tempfile
from pathlib import Path

import platformdirs

from seedsched import files, tokens
from seedsched.daemon import access
from seedsched.errors import AuthenticationError, StorageError

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def _paths() -> list[Path]:
    """Return the secret's possible paths. The last is for a user with no writable home folder."""
    paths = [Path(tempfile.gettempdir(), f"seedsched-secret-{os.getuid()}")]
    with contextlib.suppress(RuntimeError):  # there is no home folder
        paths.insert(0, platformdirs.user_state_path("seedsched") / "secret")
    return paths


def _read(path: Path) -> str:
    with open(path, encoding="ascii", errors="replace") as file:
        status = os.fstat(file.fileno())
        is_open_to_others = status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
        if status.st_uid != os.getuid() or is_open_to_others:
            raise PermissionError(
                0, "it is open to other users, so delete it, and restart your daemons"
            )
        secret = file.read().strip()
    if not secret:
        raise OSError(0, "it is empty, so delete it, and restart your daemons")
    tokens.remember(secret)
    return secret


def stored_secrets() -> list[str]:
    """Return this user's secrets: one, unless a daemon once could not use the home folder."""
    usable = []
    problems = []
    for path in filter(os.path.exists, _paths()):
        try:
            usable.append(_read(path))
        except OSError as error:
            problems.append(f"{path} ({error.strerror})")
    if problems and not usable:
        raise AuthenticationError(f"cannot use your secret in {problems[0]}")
    return usable


def own_secret() -> str:
    """Return this user's secret. Create it if this is the user's first daemon."""
    problems = []
    for path in _paths():
        try:
            if not path.exists():
                _create(path)
            return _read(path)
        except OSError as error:
            problems.append(f"{path} ({error.strerror})")
    raise StorageError(
        f"cannot keep your secret in {' or '.join(problems)}. Set XDG_STATE_HOME to a folder of "
        "your own, or give the daemon and its clients a token"
    )


def _create(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        print(secrets.token_hex(32), file=draft, flush=True)
        files.sync(Path(draft.name))
        # A link never replaces a file, so daemons that start together get the same secret.
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)


def _machine() -> str:
    """Return a name that this machine shares with its containers."""
    return _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else socket.gethostname()


def new_identity(address: str) -> str:
    """Return a name for this start of a daemon: a random part, the machine and the address."""
    return f"{secrets.token_hex(16)} {_machine()} {address}"


def is_at(identity: str, target: str) -> bool:
    """Return whether the daemon itself listens at this IP address and port.

    If not, whoever holds that port is relaying the calls, and could keep the pass.
    """
    _, machine, address = identity.split(" ", 2)
    host, port = access.split_address(address)
    target_host, target_port = access.split_address(target)
    if port != target_port:
        return False
    if access.is_this_machine(target) and machine != _machine():  # as through an SSH tunnel
        return False
    return any(ip.is_unspecified or str(ip) == target_host for ip in access.resolve(host))


def proof(secret: str, identity: str, challenge: str) -> str:
    """Return the daemon's answer to a client's challenge."""
    return _signed(secret, f"proof\n{identity}\n{challenge}")


def owners_pass(secret: str, identity: str) -> str:
    """Return what the owner's clients present to this start of a daemon, in place of a token."""
    return _signed(secret, f"pass\n{identity}")


def _signed(secret: str, text: str) -> str:
    return hmac.new(secret.encode(), text.encode(), "sha256").hexdigest()
