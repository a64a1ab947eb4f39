"""Claims the daemon's address, with a clear error where gRPC would be cryptic or silent."""

from __future__ import annotations

import contextlib
import os
import socket
import ssl
from pathlib import Path

import grpc

from seedsched.errors import ConfigError, DaemonError
from seedsched.storage.locks import try_lock
from seedsched.transport import access


def credentials(
    cert: access.PathLike | None, key: access.PathLike | None
) -> grpc.ServerCredentials | None:
    if cert is None and key is None:
        return None
    if cert is None or key is None:
        raise ConfigError("TLS needs both --tls-cert and --tls-key")
    pair = (access.read_file(key, "TLS key"), access.read_file(cert, "TLS certificate"))
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(
            os.path.expanduser(cert), os.path.expanduser(key), password=""
        )
    except OSError as error:
        raise ConfigError(
            f"{cert} and {key} are not a PEM certificate and its unencrypted key: {error}"
        ) from None
    return grpc.ssl_server_credentials([pair])


def claim(address: str, stack: contextlib.ExitStack) -> None:
    """Raise if the address is taken. A Unix socket stays locked until `stack` closes."""
    path = access.socket_path(address)
    try:
        if path is not None:
            _claim_socket(path, stack)
            return
        host, port = access.split_address(address)
        family, _, _, _, target = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[-1]
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(target)
    except OSError as error:
        raise DaemonError(
            f"cannot listen on {address}: {error.strerror or error}. "
            "Stop what holds it, or choose another with --listen"
        ) from None


def _claim_socket(path: Path, stack: contextlib.ExitStack) -> None:
    # gRPC would take over a live socket without a word.
    lock = try_lock(path.with_name(path.name + ".lock"))
    if lock is None:
        raise OSError("the socket is already in use by another daemon")
    stack.callback(lock.release)
    if path.exists() and not path.is_socket():
        raise OSError("a file of that name exists")
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(str(path)) == 0:
            raise OSError("the socket is already in use by another program")


def bind(server: grpc.aio.Server, address: str, tls: grpc.ServerCredentials | None) -> str:
    """The address that was bound, with the real port in place of 0."""
    try:
        port = server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
    except RuntimeError:
        raise DaemonError(f"cannot listen on {address}; is it already in use?") from None
    if access.socket_path(address):
        return address
    return access.join_address(access.split_address(address)[0], port)
