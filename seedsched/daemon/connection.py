"""A gRPC channel to a daemon. It survives forks, pickling and the daemon's restarts."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from seedsched.daemon import access, codec
from seedsched.daemon.credentials import Credentials, Route
from seedsched.errors import (
    DaemonError,
    DaemonUnavailableError,
    InvalidArgumentError,
    LimitError,
    SeedschedError,
)
from seedsched.processes import defer_interrupts
from seedsched.v1.scheduler_pb2_grpc import SchedulerServiceStub

T = TypeVar("T")
Request = TypeVar("Request")
Metadata = tuple[tuple[str, str], ...]

_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),  # a forked child must not share its parent's sockets
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 250),
    ("grpc.keepalive_time_ms", 10_000),  # notices a machine that vanished without closing
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),  # newer gRPC uses this timeout, 60 s by default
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
# After these codes the daemon may have restarted, and would then want another owner's pass.
_RECONNECT_AFTER = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.UNAUTHENTICATED)
_PROBE_SECONDS = 5
_MAX_TIMEOUT_SECONDS = 1e8
_MIN_ATTEMPT_SECONDS = 0.1
_FIRST_PAUSE_SECONDS = 0.01
_MAX_PAUSE_SECONDS = 0.25

_PICKLED = ("address", "timeout", "credentials")
# These channels are kept from the garbage collector. Finalising one would close a parent process's
# calls, or wait for a lock that is never freed.
_abandoned: list[grpc.Channel] = []


class _OpenChannel(NamedTuple):
    """An open channel, and the metadata that authenticates its calls."""

    channel: grpc.Channel
    stub: SchedulerServiceStub
    metadata: Metadata


def _open_channel(route: Route) -> grpc.Channel:
    if route.tls is None:
        return grpc.insecure_channel(route.target, _OPTIONS)
    options = [*_OPTIONS, ("grpc.ssl_target_name_override", route.tls.name)]
    return grpc.secure_channel(
        route.target, grpc.ssl_channel_credentials(route.tls.trusted), options
    )


class Connection:
    """Opens its channel at the first call, and retries calls for `timeout` seconds."""

    def __init__(self, address: str, timeout: float, credentials: Credentials) -> None:
        address = str(address)
        if not access.socket_path(address):
            access.split_address(address)  # raises if the address is malformed
        if not (isinstance(timeout, int | float) and 0 < timeout <= _MAX_TIMEOUT_SECONDS):
            raise InvalidArgumentError(
                f"timeout must be a positive number of seconds, got {timeout}"
            )
        self.address = address
        self.timeout = timeout
        self.credentials = credentials
        self._reset()

    def _reset(self) -> None:
        """Start with no channel, and with a lock that no thread holds."""
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._opened: _OpenChannel | None = None

    def __getstate__(self) -> dict[str, object]:
        return {key: getattr(self, key) for key in _PICKLED}

    def __setstate__(self, state: dict[str, object]) -> None:
        for key in _PICKLED:
            setattr(self, key, state[key])
        self._reset()

    def _abandon_channel_if_forked(self) -> None:
        if self._pid != os.getpid():
            self._abandon_channel()

    def _abandon_channel(self) -> None:
        if self._opened is not None:
            _abandoned.append(self._opened.channel)
        self._reset()

    def _connect(self, seconds: float) -> _OpenChannel:
        self._abandon_channel_if_forked()
        with self._lock:
            if self._opened is None:
                seconds = min(seconds, _PROBE_SECONDS)
                route = self.credentials.route(self.address, seconds)
                channel = _open_channel(route)
                stub = SchedulerServiceStub(channel)
                bearer = self.credentials.bearer(
                    route, lambda request: stub.Identify(request, seconds)
                )
                metadata = (("authorization", f"Bearer {bearer}"),) if bearer else ()
                self._opened = _OpenChannel(channel, stub, metadata)
            return self._opened

    def _disconnect(self, failed: _OpenChannel | None) -> None:
        """Have the next call connect anew. Other threads' calls keep the old channel alive."""
        with self._lock:
            if self._opened is failed:
                self._opened = None

    def close(self) -> None:
        """Release the socket. A later call connects again."""
        self._abandon_channel_if_forked()
        with self._lock:
            if self._opened is not None:
                self._opened.channel.close()
                self._opened = None

    def answers(self) -> bool:
        """Return whether the daemon is up, without retrying."""
        try:
            probe = health_pb2_grpc.HealthStub(self._connect(_PROBE_SECONDS).channel)
            probe.Check(health_pb2.HealthCheckRequest(), timeout=_PROBE_SECONDS)
        except (grpc.RpcError, OSError, SeedschedError):
            return False
        return True

    def call(
        self,
        method: Callable[[SchedulerServiceStub], grpc.UnaryUnaryMultiCallable[Request, T]],
        request: Request,
    ) -> T:
        """Send a request, with retries. `method` picks the gRPC method from the stub."""
        return self.retry(lambda stub, seconds, metadata: method(stub)(request, seconds, metadata))

    def retry(self, attempt: Callable[[SchedulerServiceStub, float, Metadata], T]) -> T:
        """Call `attempt(stub, seconds, metadata)` until the daemon answers or the time is up."""
        deadline = time.monotonic() + self.timeout
        pause = _FIRST_PAUSE_SECONDS
        refused_metadata: Metadata | None = None
        while True:
            opened = None
            seconds = max(deadline - time.monotonic(), _MIN_ATTEMPT_SECONDS)
            try:
                with defer_interrupts():  # a Ctrl-C inside gRPC could leave its locks held
                    try:
                        opened = self._connect(seconds)
                        return attempt(opened.stub, seconds, opened.metadata)
                    except KeyboardInterrupt:
                        self._abandon_channel()
                        raise
            except OSError as error:
                problem = error.strerror or str(error)
            except grpc.RpcError as error:
                problem = error.details() or ""
                if error.code() in _RECONNECT_AFTER:
                    self._disconnect(opened)
                # A refusal is final only once a new connection has presented the same token.
                is_refusal = error.code() == grpc.StatusCode.UNAUTHENTICATED
                if is_refusal and opened and opened.metadata != refused_metadata:
                    refused_metadata = opened.metadata
                    continue
                self._raise_unless_transient(error)
            if time.monotonic() >= deadline:
                raise DaemonUnavailableError(
                    f"the seedsched daemon at {self.address} did not answer for "
                    f"{self.timeout:g} s ({problem}). Check that `seedsched serve` runs there"
                )
            time.sleep(pause)
            pause = min(2 * pause, _MAX_PAUSE_SECONDS)

    def _raise_unless_transient(self, error: grpc.RpcError) -> None:
        daemon_error = codec.decode_error(error)
        if daemon_error is not None:
            raise daemon_error from None
        if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
            raise LimitError(f"the request is past the daemon's limit: {error.details()}") from None
        if error.code() not in _TRANSIENT:
            raise DaemonError(
                f"{self.address} answered {error.code().name}: {error.details()}. Is it a "
                "seedsched daemon of this release?"
            ) from None
