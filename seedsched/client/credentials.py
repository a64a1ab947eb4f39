"""What a client proves itself with, and how it knows its daemon. A pickle holds no token."""

from __future__ import annotations

import os
import secrets
import ssl
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import NamedTuple

from seedsched import tokens
from seedsched.transport import access, owner_keys

_PROBE_SECONDS = 2
# By token, what stands for it in pickles. That means nothing outside this process and its forks.
_handles: dict[str, str] = {}


class Tls(NamedTuple):
    trusted: bytes | None  # None for the system's authorities
    self_made: bool = False  # by the daemon, from its token


class Access(NamedTuple):
    token: str | None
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
        self.token = None if token is None else found
        self._had_token = found is not None
        self._token_file = token_file and os.path.abspath(os.path.expanduser(token_file))
        tls_ca = os.environ.get(access.TLS_CA_VARIABLE) if tls_ca is None else tls_ca
        self._trusted = access.read_file(tls_ca, "TLS certificate") if tls_ca else None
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

    def current_token(self) -> str | None:
        return access.find_token(self.token, self._token_file)

    def for_address(self, address: str) -> Access:
        """This may change when the daemon starts, or starts again."""
        token, key = self.current_token(), owner_keys.find(address)
        local = access.is_this_machine(address)
        if key and key.authority and not local and (self._trusted or self.unencrypted):
            key = None  # those are for another daemon than one that makes its own certificate
        if key and token is None and (self._had_token or not key.was_given_token):
            tokens.remember(key.token)
            if key.authority:
                return Access(key.token, Tls(key.authority.encode(), self_made=True))
            token = key.token
        if self._trusted:
            return Access(token, Tls(self._trusted))
        if not local:
            encrypted = not self.unencrypted
        else:
            encrypted = bool(key.authority) if key else token is not None and _answers_tls(address)
        if not encrypted:
            return Access(token, None)
        if token is None:
            return Access(None, Tls(None))
        from seedsched.transport import encryption  # a daemon on loopback has no need of it

        return Access(token, Tls(encryption.authority(token), self_made=True))


def _answers_tls(address: str) -> bool:
    """A daemon on this machine uses TLS if it listens to other machines too."""
    if access.socket_path(address):
        return False
    try:
        return bool(
            ssl.get_server_certificate(access.split_address(address), timeout=_PROBE_SECONDS)
        )
    except OSError:
        return False


def _for_own_process(credentials: Credentials) -> tuple[Callable[..., object], tuple[type], object]:
    return object.__new__, (Credentials,), vars(credentials)


# What `multiprocessing` sends through its pools and queues is never saved.
ForkingPickler.register(Credentials, _for_own_process)
