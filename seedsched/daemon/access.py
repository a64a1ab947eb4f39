"""Addresses and tokens, as the daemon and its clients both understand them."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
from collections.abc import Mapping
from pathlib import Path

from pydantic import JsonValue

from seedsched import tokens
from seedsched.errors import ConfigError

DEFAULT_ADDRESS = "127.0.0.1:7333"
ADDRESS_VARIABLE = "SEEDSCHED_ADDRESS"
TOKEN_VARIABLE = "SEEDSCHED_TOKEN"
TOKEN_FILE_VARIABLE = "SEEDSCHED_TOKEN_FILE"
TLS_CA_VARIABLE = "SEEDSCHED_TLS_CA"
UNENCRYPTED_VARIABLE = "SEEDSCHED_ALLOW_UNENCRYPTED"
# The names in the certificates that a daemon makes for itself.
TLS_NAME = "seedsched"  # in the certificate made from a token
OWNERS_TLS_NAME = "seedsched-owner"  # in the certificate made from the owner's secret

PathLike = str | os.PathLike[str]
_pipe_contents: dict[tuple[int, int], bytes] = {}  # by device and inode


def socket_path(address: str) -> Path | None:
    """Return the path of a `unix:PATH` address; None for any other address."""
    if not address.startswith("unix:"):
        return None
    return Path(address.removeprefix("unix:").removeprefix("//"))


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    is_port = port.isascii() and port.isdecimal() and int(port) < 65536
    if not host or "/" in host or not is_port:
        raise ConfigError(f"the address {address!r} should be HOST:PORT or unix:PATH")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def resolve(host: str) -> list[ipaddress.IPv4Address | ipaddress.IPv6Address]:
    """Return the host's IP addresses, IPv4 first; none if its name is not known."""
    with contextlib.suppress(ValueError):
        return [ipaddress.ip_address(host)]
    try:
        ips = [ipaddress.ip_address(sockaddr[0]) for *_, sockaddr in socket.getaddrinfo(host, None)]
    except (OSError, UnicodeError):
        return []
    return sorted(dict.fromkeys(ips), key=lambda ip: ip.version)


def reachable_target(address: str, timeout: float) -> str:
    """Return the first of the host's IP addresses that takes a connection, with the port."""
    host, port = split_address(address)
    problems = []
    for ip in resolve(host):
        try:
            with socket.create_connection((str(ip), port), timeout) as connection:
                return join_address(connection.getpeername()[0], port)
        except OSError as error:
            problems.append(error)
    if problems:
        raise problems[0]
    raise OSError(f"the host {host!r} is not known")


def is_local(address: str) -> bool:
    """Return whether only this machine can reach a daemon that listens on the address."""
    if socket_path(address):
        return True
    host, _ = split_address(address)
    ips = resolve(host)
    if not ips:
        raise ConfigError(f"cannot resolve the host of {address!r}")
    return all(ip.is_loopback for ip in ips)


def is_this_machine(address: str) -> bool:
    """Return whether a call to the address stays on this machine."""
    if socket_path(address):
        return True
    host, _ = split_address(address)
    ips = resolve(host)
    return bool(ips) and all(ip.is_loopback or ip.is_unspecified for ip in ips)


def read_file(path: PathLike, description: str) -> bytes:
    """Return a file's bytes. A pipe can be read only once, so its bytes are remembered."""
    try:
        file = Path(os.path.expanduser(path))
        if not file.is_fifo():
            return file.read_bytes()
        stat = file.stat()
        pipe = (stat.st_dev, stat.st_ino)
        if pipe not in _pipe_contents:
            _pipe_contents[pipe] = file.read_bytes()
        return _pipe_contents[pipe]
    except OSError as error:
        raise ConfigError(f"cannot read the {description} {path}: {error.strerror}") from None


def find_token(token: str | None = None, token_file: PathLike | None = None) -> str | None:
    """Return `token`, or else read `token_file`. With neither, use the environment's variables."""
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
    """Return `tokens.redacted(data)`, with the token of the environment's variables hidden too."""
    with contextlib.suppress(ConfigError):
        find_token()  # has `tokens` remember it
    return tokens.redacted(data)


def redacted_settings(settings: Mapping[str, object]) -> dict[str, JsonValue]:
    """Return a script's settings as JSON values, with no credential."""
    hidden = tokens.without_credentials(redacted(dict(settings)))
    assert isinstance(hidden, dict)
    return hidden
