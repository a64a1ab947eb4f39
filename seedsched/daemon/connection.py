"""A gRPC channel and its credentials. It survives forks, pickling and daemon restarts."""

from __future__ import annotations

import os
import secrets
import ssl
import threading
import time
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple, TypeVar

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from seedsched import tokens
from seedsched.daemon import access, codec
from seedsched.errors import (
    AuthenticationError,
    DaemonError,
    DaemonUnavailableError,
    InvalidArgumentError,
    LimitError,
)
from seedsched.processes import defer_interrupts
from seedsched.v1.scheduler_pb2_grpc import SchedulerServiceStub

_TLS_PROBE_SECONDS = 2
# By token, what stands for it in pickles. That means nothing outside this process and its forks.
_handles: dict[str, str] = {}

T = TypeVar("T")

_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),  # a forked child must not share its parent's sockets
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 250),
    ("grpc.keepalive_time_ms", 10_000),  # notices a machine that vanished without closing
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),  # newer versions wait by this one, 60 s by default
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_receive_message_length", -1),
]
_TRANSIENT = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.UNKNOWN,
    grpc.StatusCode.INTERNAL,
}
_NOT_LET_IN = {grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.UNAUTHENTICATED}
_PROBE_SECONDS = 5

_PICKLED = ("address", "timeout", "credentials")
_TLS_FAULTS = (
    "CERTIFICATE_VERIFY_FAILED",
    "certificate signature failure",
    "WRONG_VERSION_NUMBER",
    "Hostname Verification",
)
# Finalising these would close a parent process's calls, or wait for a lock that is never freed.
_abandoned: list[grpc.Channel] = []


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

    def current_token(self) -> str | None:
        return access.find_token(self.token, self._token_file)

    def for_address(self, address: str) -> Access:
        """Return the token and TLS to use.

        They may change when the daemon starts, or starts again.
        """
        token, key = self.current_token(), access.find_owner_key(address)
        local = access.is_this_machine(address)
        if key and key.authority and not local and (self.trusted or self.unencrypted):
            key = None  # those are for another daemon than one that makes its own certificate
        if key and token is None and (self._had_token or not key.was_given_token):
            tokens.remember(key.token)
            if key.authority:
                return Access(key.token, Tls(key.authority.encode(), self_made=True))
            token = key.token
        if self.trusted:
            return Access(token, Tls(self.trusted))
        if not local:
            encrypted = not self.unencrypted
        else:
            encrypted = bool(key.authority) if key else token is not None and _answers_tls(address)
        if not encrypted:
            return Access(token, None)
        if token is None:
            return Access(None, Tls(None))
        from seedsched.daemon import encryption  # a daemon on loopback has no need of it

        return Access(token, Tls(encryption.authority(token), self_made=True))


def _answers_tls(address: str) -> bool:
    """Return whether a daemon on this machine uses TLS, as one does that others can reach."""
    if access.socket_path(address):
        return False
    try:
        return bool(
            ssl.get_server_certificate(access.split_address(address), timeout=_TLS_PROBE_SECONDS)
        )
    except OSError:
        return False


def _for_own_process(credentials: Credentials) -> tuple[Callable[..., object], tuple[type], object]:
    return object.__new__, (Credentials,), vars(credentials)


# What `multiprocessing` sends through its pools and queues is never saved.
ForkingPickler.register(Credentials, _for_own_process)


class Connection:
    def __init__(self, address: str, timeout: float, credentials: Credentials) -> None:
        if not access.socket_path(address := str(address)):
            access.split_address(address)
        if not (isinstance(timeout, int | float) and 0 < timeout <= 1e8):
            raise InvalidArgumentError(
                f"timeout must be a positive number of seconds, got {timeout}"
            )
        self.address, self.timeout, self.credentials = address, timeout, credentials
        self._forget_channel()

    def _forget_channel(self) -> None:
        self._process, self._lock = os.getpid(), threading.Lock()
        self._channel: grpc.Channel | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in _PICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({key: state[key] for key in _PICKLED})
        self._forget_channel()

    def _leave_parent(self) -> None:
        if self._process != os.getpid():
            self._abandon_channel()

    def _abandon_channel(self) -> None:
        _abandoned.extend(filter(None, [self._channel]))
        self._forget_channel()

    def _connect(self) -> tuple[SchedulerServiceStub, Access]:
        self._leave_parent()
        with self._lock:
            if self._channel is None:
                self._open(self.credentials.for_address(self.address))
            return self._stub, self._access

    def _open(self, way_in: Access) -> None:
        if way_in.tls is None:
            self._channel = grpc.insecure_channel(self.address, _OPTIONS)
        else:
            name = [("grpc.ssl_target_name_override", access.TLS_NAME)] * way_in.tls.self_made
            trust = grpc.ssl_channel_credentials(way_in.tls.trusted)
            self._channel = grpc.secure_channel(self.address, trust, [*_OPTIONS, *name])
        self._stub, self._access = SchedulerServiceStub(self._channel), way_in

    def _finds_another_way(self, failed: Access) -> bool:
        """Look the credentials up again, since a new daemon has a new token.

        Return if they changed.
        """
        found = self.credentials.for_address(self.address)
        with self._lock:
            if self._channel is not None and found.tls != self._access.tls:
                self._open(found)  # other threads' calls keep the old channel alive
            self._access = found
        return found != failed

    def close(self) -> None:
        """Release the socket. A later call opens a new one."""
        self._leave_parent()
        with self._lock:
            if self._channel is not None:
                self._channel.close()
                self._channel = None

    def call(self, method: str, request: Any) -> Any:
        return self.retry(lambda stub, **options: getattr(stub, method)(request, **options))

    def answers(self) -> bool:
        """Return whether the daemon is up. This does not wait for one that is down."""
        self._connect()
        try:
            probe = health_pb2_grpc.HealthStub(self._channel)
            probe.Check(health_pb2.HealthCheckRequest(), timeout=_PROBE_SECONDS)
        except grpc.RpcError:
            return False
        return True

    def retry(self, attempt: Callable[..., T]) -> T:
        """Call `attempt(stub, timeout=, metadata=)` until the daemon answers or time is up."""
        deadline, pause = time.monotonic() + self.timeout, 0.01
        while True:
            stub, way_in = self._connect()
            metadata = (("authorization", f"Bearer {way_in.token}"),) if way_in.token else None
            try:
                left = max(deadline - time.monotonic(), 0.1)
                return self._uninterrupted(attempt, stub, timeout=left, metadata=metadata)
            except grpc.RpcError as error:
                if error.code() not in _NOT_LET_IN or not self._finds_another_way(way_in):
                    self._raise_unless_transient(error, way_in)
                if time.monotonic() >= deadline:
                    tls = ". One that uses TLS needs its token, or else tls_ca"
                    raise DaemonUnavailableError(
                        f"the seedsched daemon at {self.address} did not answer for "
                        f"{self.timeout:g} s ({error.details()}). Check that `seedsched serve` "
                        f"runs there{'' if 'refused' in error.details() else tls}"
                    ) from None
            time.sleep(pause)
            pause = min(2 * pause, 0.25)

    def _uninterrupted(self, call: Callable[..., T], *args: object, **options: object) -> T:
        """Make a call that the first Ctrl-C waits for, or gRPC could keep its locks held."""
        with defer_interrupts():
            try:
                return call(*args, **options)
            except KeyboardInterrupt:
                self._abandon_channel()
                raise

    def _raise_unless_transient(self, error: grpc.RpcError, way_in: Access) -> None:
        if known := codec.decode_error(error):
            raise known from None
        details = error.details() or ""
        if any(fault in details for fault in _TLS_FAULTS):
            raise AuthenticationError(
                f"TLS with {self.address} failed: {_tls_problem(way_in, details)} ({details})"
            ) from None
        if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
            raise LimitError(f"the request is past the daemon's limit: {details}") from None
        if error.code() not in _TRANSIENT:
            raise DaemonError(
                f"{self.address} answered {error.code().name}: {details}. Is it a seedsched daemon?"
            ) from None


def _tls_problem(way_in: Access, details: str) -> str:
    if "WRONG_VERSION_NUMBER" in details:
        return (
            "the daemon does not use TLS. If it was started with --allow-unencrypted, set "
            f"{access.UNENCRYPTED_VARIABLE}=1, and give no tls_ca"
        )
    if way_in.tls and way_in.tls.trusted and not way_in.tls.self_made:
        return "its certificate is not for that name, or not signed by tls_ca"
    return (
        f"the token is missing or wrong. Set {access.TOKEN_FILE_VARIABLE} or "
        f"{access.TOKEN_VARIABLE}. If the daemon was given a certificate, pass that as tls_ca"
    )
