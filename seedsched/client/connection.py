"""A gRPC channel that survives forks, pickling and daemon restarts."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from seedsched import interrupts
from seedsched.client.credentials import Access, Credentials
from seedsched.errors import (
    AuthenticationError,
    DaemonError,
    DaemonUnavailableError,
    InvalidArgumentError,
    LimitError,
)
from seedsched.transport import access, failures
from seedsched.v1.scheduler_pb2_grpc import SchedulerServiceStub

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
_TLS_FAULTS = (
    "CERTIFICATE_VERIFY_FAILED",
    "certificate signature failure",
    "WRONG_VERSION_NUMBER",
    "Hostname Verification",
)
# Finalising these would close a parent process's calls, or wait for a lock that is never freed.
_abandoned: list[grpc.Channel] = []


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
        return {key: getattr(self, key) for key in ("address", "timeout", "credentials")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.address, self.timeout = state["address"], state["timeout"]
        if "credentials" in state:
            self.credentials = state["credentials"]
        else:  # a pickle of an earlier release
            self.credentials = Credentials(state["_token"], state["_token_file"])
            self.credentials._trusted = state["_roots"]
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
        """A daemon that has started since the channel was opened has a new token."""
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
        """Whether the daemon is up. This does not wait for one that is down."""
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
        """Ctrl-C inside gRPC can leave its locks held, so the first waits for the answer."""
        with interrupts.deferred():
            try:
                return call(*args, **options)
            except KeyboardInterrupt:
                self._abandon_channel()
                raise

    def _raise_unless_transient(self, error: grpc.RpcError, way_in: Access) -> None:
        if known := failures.from_status(error):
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
