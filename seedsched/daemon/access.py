"""Addresses and tokens, as the daemon and its clients both understand them."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import platformdirs
import pydantic
from pydantic import JsonValue

from seedsched import tokens
from seedsched.core.hashing import fingerprint
from seedsched.errors import ConfigError, StorageError

DEFAULT_ADDRESS = "127.0.0.1:7333"
ADDRESS_VARIABLE = "SEEDSCHED_ADDRESS"
TOKEN_VARIABLE = "SEEDSCHED_TOKEN"
TOKEN_FILE_VARIABLE = "SEEDSCHED_TOKEN_FILE"
TLS_CA_VARIABLE = "SEEDSCHED_TLS_CA"
UNENCRYPTED_VARIABLE = "SEEDSCHED_ALLOW_UNENCRYPTED"
TLS_NAME = "seedsched"  # in the certificates that daemons make, whatever their address

PathLike = str | os.PathLike[str]


def socket_path(address: str) -> Path | None:
    if not address.startswith("unix:"):
        return None
    return Path(address.removeprefix("unix:").removeprefix("//"))


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isascii() and port.isdecimal() and int(port) < 65536) or "/" in host:
        raise ConfigError(f"the address {address!r} should be HOST:PORT or unix:PATH")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def resolve(host: str) -> set[ipaddress.IPv4Address | ipaddress.IPv6Address]:
    """Return the host's IP addresses; none if its name is not known."""
    with contextlib.suppress(ValueError):
        return {ipaddress.ip_address(host)}
    try:
        return {ipaddress.ip_address(entry[4][0]) for entry in socket.getaddrinfo(host, None)}
    except (OSError, UnicodeError):
        return set()


def is_local(address: str) -> bool:
    """Return whether only this machine can reach a daemon that listens on the address."""
    if socket_path(address):
        return True
    if not (found := resolve(split_address(address)[0])):
        raise ConfigError(f"cannot resolve the host of {address!r}")
    return all(each.is_loopback for each in found)


def is_this_machine(address: str) -> bool:
    """Return whether a call to the address stays on this machine."""
    if socket_path(address):
        return True
    found = resolve(split_address(address)[0])
    return bool(found) and all(each.is_loopback or each.is_unspecified for each in found)


def read_file(path: PathLike, what: str) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read the {what} {path}: {error.strerror}") from None


def find_token(token: str | None = None, token_file: PathLike | None = None) -> str | None:
    """Return the token given, or the one in the file, or the one that the environment names."""
    if token is None and token_file is None:
        token = os.environ.get(TOKEN_VARIABLE) or None
        token_file = os.environ.get(TOKEN_FILE_VARIABLE) or None
    if token is None and token_file is not None:
        token = read_file(token_file, "token file").decode("utf-8-sig", errors="replace")
    if token is None:
        return None
    token = token.strip()
    if not (0 < len(token) <= 1024 and token.isascii() and token.isprintable()):
        raise ConfigError("a token must be one line of 1 to 1,024 printable ASCII characters")
    tokens.remember(token)
    return token


def redacted(data: object) -> JsonValue:
    """Do as `tokens.redacted`, and hide the token that the environment names too."""
    with contextlib.suppress(ConfigError):
        find_token()
    return tokens.redacted(data)


def redacted_settings(settings: Mapping[str, object]) -> dict[str, JsonValue]:
    """Return a script's settings as JSON values, with no credential."""
    hidden = tokens.without_credentials(redacted(dict(settings)))
    assert isinstance(hidden, dict)
    return hidden


class OwnerKey(pydantic.BaseModel):
    """The private file through which a daemon lets its owner in, as Jupyter's servers do.

    Each start has a new token, so whoever takes over a dead daemon's port learns nothing of use.
    """

    machine: str
    host: str  # that it listens on
    pid: int
    token: str = pydantic.Field(repr=False)
    authority: str | None  # the certificate to trust, if the daemon made its own
    was_given_token: bool  # then only a pickle of a client that had that token uses this one


def _key_folders() -> list[Path]:
    """Return where keys go. The second folder is for machines whose homes are read-only."""
    return [
        platformdirs.user_state_path("seedsched") / "daemons",
        Path(tempfile.gettempdir(), f"seedsched-daemons-{os.getuid()}"),
    ]


def _is_private(folder: Path) -> bool:
    found = folder.lstat()
    return found.st_uid == os.getuid() and not found.st_mode & 0o077


def _stored_keys(port: int | str) -> Iterator[tuple[Path, OwnerKey]]:
    for folder in _key_folders():
        for path in folder.glob(f"{port}-*.json") if os.access(folder, os.R_OK) else ():
            with contextlib.suppress(OSError, ValueError):  # its daemon has just stopped
                if _is_private(folder):
                    yield path, OwnerKey.model_validate_json(path.read_bytes())


def _remove_stale_keys() -> None:
    for path, key in _stored_keys("*"):
        try:
            if key.machine == socket.gethostname():
                os.kill(key.pid, 0)
        except OSError:
            with contextlib.suppress(OSError):
                path.unlink()


def publish_owner_key(key: OwnerKey, port: int) -> Path:
    """Write the file, which the daemon removes as it stops."""
    _remove_stale_keys()
    problems = []
    for folder in _key_folders():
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


def find_owner_key(address: str) -> OwnerKey | None:
    """Return the key of this user's daemon: on this machine, or one that shares its home."""
    if socket_path(address):
        return None
    host, port = split_address(address)
    keys = [key for _, key in _stored_keys(port)]
    if is_this_machine(address):
        keys = [key for key in keys if key.machine == socket.gethostname()]
    else:  # a wrong guess is harmless, since the certificate is checked before the token is sent
        keys = [key for key in keys if key.authority]
    if len(keys) > 1:
        keys.sort(key=lambda key: (key.host != host, not _is_at(key.machine, host)))
    return keys[0] if keys else None


def _is_at(machine: str, host: str) -> bool:
    return machine == host or bool(resolve(machine) & resolve(host))
