"""A client's token and certificate, and how the client finds out which of them a daemon needs."""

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

# By token, the random string that pickles hold in its place. Only this process and its forks can
# turn that string back into the token.
_placeholders: dict[str, str] = {}


class Tls(NamedTuple):
    """How a client checks a daemon's certificate."""

    trusted: bytes | None  # the authority's PEM certificate; None for the system's authorities
    name: str  # the name that the daemon's certificate must have


class Route(NamedTuple):
    """Where a daemon answers, and whether it uses TLS."""

    target: str  # an IP address and port, or a Unix socket
    tls: Tls | None


class Credentials:
    """The token and the certificate of a client. Pickles store the attributes by name.

    Attributes:
        token: The token, if it cannot be read again from a file or a variable.
        trusted: The contents of `tls_ca`, if that was given.
        unencrypted: Whether another machine may be called without TLS.
    """

    def __init__(
        self,
        token: str | None = None,
        token_file: access.PathLike | None = None,
        tls_ca: access.PathLike | None = None,
        allow_unencrypted: bool = False,
    ) -> None:
        current_token = access.find_token(token, token_file)
        self._had_token = current_token is not None
        # A file or a variable is read again for each connection. A pipe cannot be read again.
        self._token_file: str | None = None
        is_pipe = False
        if token_file:
            path = os.path.abspath(os.path.expanduser(token_file))
            is_pipe = not os.path.isfile(path)
            self._token_file = None if is_pipe else path
        self.token = current_token if token is not None or is_pipe else None
        if tls_ca is None:
            tls_ca = os.environ.get(access.TLS_CA_VARIABLE)
        self.trusted = access.read_file(tls_ca, "TLS certificate") if tls_ca else None
        self.unencrypted = allow_unencrypted or os.environ.get(access.UNENCRYPTED_VARIABLE) == "1"

    def __getstate__(self) -> dict[str, object]:
        if get_spawning_popen() is not None:  # this pickle only goes down a pipe to a new child
            return vars(self)
        placeholder = None
        if self.token:
            placeholder = _placeholders.setdefault(self.token, secrets.token_hex(8))
        return vars(self) | {"token": None, "handle": placeholder}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        placeholder = vars(self).pop("handle", None)
        if placeholder:
            token_by_placeholder = {text: token for token, text in _placeholders.copy().items()}
            self.token = token_by_placeholder.get(placeholder)

    def _current_token(self) -> str | None:
        return access.find_token(self.token, self._token_file)

    def route(self, address: str, timeout: float) -> Route:
        """Find the daemon, and whether it uses TLS.

        This makes its own TLS handshakes, because gRPC would not say why a handshake failed.

        Raises:
            OSError: Nothing answers at the address now.
            AuthenticationError: The server at the address cannot be trusted.
        """
        if access.socket_path(address):
            return Route(address, Tls(self.trusted, "localhost") if self.trusted else None)
        target = access.reachable_target(address, timeout)
        needs_tls = self.trusted or not (self.unencrypted or access.is_this_machine(target))
        if not _speaks_tls(target, timeout):
            if not needs_tls:
                return Route(target, None)
            raise AuthenticationError(
                f"the daemon at {address} does not use TLS. If it was started with "
                f"--allow-unencrypted, set {access.UNENCRYPTED_VARIABLE}=1, and give no tls_ca"
            )
        host, _ = access.split_address(address)
        for tls in self._authorities(host):
            with contextlib.suppress(ssl.SSLCertVerificationError):
                _shake_hands(target, tls, timeout)
                return Route(target, tls)
        if self.trusted:
            raise AuthenticationError(
                f"the certificate of {address} is for another host name, or not signed by tls_ca"
            )
        raise AuthenticationError(
            f"TLS with {address} failed: the token is missing or wrong. Set "
            f"{access.TOKEN_FILE_VARIABLE} or {access.TOKEN_VARIABLE}. If the daemon was given a "
            "certificate, pass that certificate as tls_ca"
        )

    def _authorities(self, host: str) -> Iterator[Tls]:
        """Yield each authority that may have signed the daemon's certificate."""
        if self.trusted:
            yield Tls(self.trusted, host)
            return
        # Imported late, because the client of a daemon on loopback never needs it.
        from seedsched.daemon import encryption

        token = self._current_token()
        if token:
            yield Tls(encryption.authority(token), access.TLS_NAME)
            return
        for secret in owner.stored_secrets():
            yield Tls(encryption.authority(secret), access.OWNERS_TLS_NAME)
        yield Tls(None, host)

    def bearer(
        self, route: Route, identify: Callable[[pb.IdentifyRequest], pb.IdentifyResponse]
    ) -> str | None:
        """Return what each call presents: the token, or else the owner's pass (see `owner`)."""
        token = self._current_token()
        if token:
            return token
        challenge = secrets.token_hex(16)
        daemon = identify(pb.IdentifyRequest(challenge=challenge))
        if not daemon.identity:
            return None
        # A daemon with a token gets the pass only from a client that had a token, and lost that
        # token by being pickled.
        if daemon.has_token and not self._had_token:
            return None
        for secret in owner.stored_secrets():
            expected = owner.proof(secret, daemon.identity, challenge)
            if not hmac.compare_digest(daemon.proof.encode(), expected.encode()):
                continue
            if not route.tls and not owner.is_at(daemon.identity, route.target):
                raise AuthenticationError(
                    f"{route.target} is not your daemon's own address, but forwards calls to the "
                    "daemon. Connect directly. To use a tunnel, give both sides a token"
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


def _reduce_with_token(
    credentials: Credentials,
) -> tuple[Callable[..., object], tuple[type], object]:
    return object.__new__, (Credentials,), vars(credentials)


# What `multiprocessing` sends through its pools and queues is never saved, so it keeps the token.
ForkingPickler.register(Credentials, _reduce_with_token)
