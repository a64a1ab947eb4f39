"""What a client has to get into a daemon, and how it finds the way that this daemon wants."""

from __future__ import annotations

import contextlib
import hmac
import os
import secrets
import socket
import ssl
from collections.abc import Callable, Iterator
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import NamedTuple

from seedsched.daemon import access, owner
from seedsched.errors import AuthenticationError
from seedsched.v1 import scheduler_pb2 as pb

# By token, what stands for it in pickles. That means nothing outside this process and its forks.
_handles: dict[str, str] = {}


class Tls(NamedTuple):
    trusted: bytes | None  # None for the system's authorities
    name: str  # that the daemon's certificate must have


class Route(NamedTuple):
    target: str  # an IP address and port, or a Unix socket
    tls: Tls | None


class Credentials:
    def __init__(
        self,
        token: str | None = None,
        token_file: access.PathLike | None = None,
        tls_ca: access.PathLike | None = None,
        allow_unencrypted: bool = False,
    ) -> None:
        found = access.find_token(token, token_file)
        self._had_token = found is not None
        # A file or a variable is read again for each connection. A pipe cannot be.
        path = token_file and os.path.abspath(os.path.expanduser(token_file))
        self._token_file = path if path and os.path.isfile(path) else None
        is_read_once = token is not None or (path and not self._token_file)
        self.token = found if is_read_once else None
        tls_ca = os.environ.get(access.TLS_CA_VARIABLE) if tls_ca is None else tls_ca
        self.trusted = access.read_file(tls_ca, "TLS certificate") if tls_ca else None
        self.unencrypted = allow_unencrypted or os.environ.get(access.UNENCRYPTED_VARIABLE) == "1"

    def __getstate__(self) -> dict[str, object]:
        if get_spawning_popen() is not None:  # it goes down a pipe, to a child that is starting
            return vars(self)
        handle = self.token and _handles.setdefault(self.token, secrets.token_hex(8))
        return vars(self) | {"token": None, "handle": handle}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if handle := vars(self).pop("handle", None):
            self.token = {its: token for token, its in _handles.copy().items()}.get(handle)

    def _current_token(self) -> str | None:
        return access.find_token(self.token, self._token_file)

    def route(self, address: str, timeout: float) -> Route:
        """Find the daemon, and whether it speaks TLS. gRPC would not say why a handshake failed.

        Raises:
            OSError: Nothing answers there now.
            AuthenticationError: What answers cannot be trusted.
        """
        if access.socket_path(address):
            return Route(address, Tls(self.trusted, "localhost") if self.trusted else None)
        target = access.reachable_target(address, timeout)
        may_be_clear = not self.trusted and (self.unencrypted or access.is_this_machine(target))
        if not _speaks_tls(target, timeout):
            if may_be_clear:
                return Route(target, None)
            raise AuthenticationError(
                f"the daemon at {address} does not use TLS. If it was started with "
                f"--allow-unencrypted, set {access.UNENCRYPTED_VARIABLE}=1, and give no tls_ca"
            )
        for tls in self._authorities(access.split_address(address)[0]):
            with contextlib.suppress(ssl.SSLCertVerificationError):
                _shake_hands(target, tls, timeout)
                return Route(target, tls)
        if self.trusted:
            raise AuthenticationError(
                f"the certificate of {address} is not for that name, or not signed by tls_ca"
            )
        raise AuthenticationError(
            f"TLS with {address} failed: the token is missing or wrong. Set "
            f"{access.TOKEN_FILE_VARIABLE} or {access.TOKEN_VARIABLE}. If the daemon was given a "
            "certificate, pass that as tls_ca"
        )

    def _authorities(self, host: str) -> Iterator[Tls]:
        if self.trusted:
            yield Tls(self.trusted, host)
            return
        from seedsched.daemon import encryption  # a daemon on loopback has no need of it

        if token := self._current_token():
            yield Tls(encryption.authority(token), access.TLS_NAME)
            return
        for secret in owner.stored_secrets():
            yield Tls(encryption.authority(secret), access.OWNERS_TLS_NAME)
        yield Tls(None, host)

    def bearer(
        self, route: Route, identify: Callable[[pb.IdentifyRequest], pb.IdentifyResponse]
    ) -> str | None:
        """Return what each call presents: the token, or else the owner's pass to this daemon."""
        if token := self._current_token():
            return token
        challenge = secrets.token_hex(16)
        daemon = identify(pb.IdentifyRequest(challenge=challenge))
        # A pickle holds no token, so the pass stands in for one that this client was given.
        if not daemon.identity or (daemon.has_token and not self._had_token):
            return None
        for secret in owner.stored_secrets():
            expected = owner.proof(secret, daemon.identity, challenge)
            if hmac.compare_digest(daemon.proof.encode(), expected.encode()):
                if not route.tls and not owner.is_at(daemon.identity, route.target):
                    raise AuthenticationError(
                        f"{route.target} is not your daemon's own address, but leads to it. "
                        "Connect directly; or, through a tunnel, give both sides a token"
                    )
                return owner.owners_pass(secret, daemon.identity)
        return None


def _speaks_tls(target: str, timeout: float) -> bool:
    try:
        _shake_hands(target, None, timeout)
    except ssl.SSLError as error:
        if error.reason != "WRONG_VERSION_NUMBER":  # OpenSSL's code for an answer that is not TLS
            raise
        return False
    return True


def _shake_hands(target: str, tls: Tls | None, timeout: float) -> None:
    """Make a TLS connection, and close it. With no `tls`, any certificate will do."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    if tls is None:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    elif tls.trusted:
        context.load_verify_locations(cadata=tls.trusted.decode("ascii", errors="ignore"))
    else:
        context.load_default_certs()
    with socket.create_connection(access.split_address(target), timeout) as plain:
        context.wrap_socket(plain, server_hostname=tls.name if tls else None).close()


def _for_own_process(credentials: Credentials) -> tuple[Callable[..., object], tuple[type], object]:
    return object.__new__, (Credentials,), vars(credentials)


# What `multiprocessing` sends through its pools and queues is never saved.
ForkingPickler.register(Credentials, _for_own_process)
