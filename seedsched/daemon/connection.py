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
_PROBE_SECONDS = 5

_PICKLED = ("address", "timeout", "credentials")
# Finalising these would close a parent process's calls, or wait for a lock that is never freed.
_abandoned: list[grpc.Channel] = []


class _Line(NamedTuple):
    """An open channel, and what lets its calls into the daemon that answered on it."""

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
    def __init__(self, address: str, timeout: float, credentials: Credentials) -> None:
        address = str(address)
        if not access.socket_path(address):
            access.split_address(address)
        if not (isinstance(timeout, int | float) and 0 < timeout <= 1e8):
            raise InvalidArgumentError(
                f"timeout must be a positive number of seconds, got {timeout}"
            )
        self.address, self.timeout, self.credentials = address, timeout, credentials
        self._start_process()

    def _start_process(self) -> None:
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._line: _Line | None = None

    def __getstate__(self) -> dict[str, object]:
        return {key: getattr(self, key) for key in _PICKLED}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({key: state[key] for key in _PICKLED})
        self._start_process()

    def _leave_parent(self) -> None:
        if self._process != os.getpid():
            self._abandon_line()

    def _abandon_line(self) -> None:
        if self._line is not None:
            _abandoned.append(self._line.channel)
        self._start_process()

    def _connect(self, seconds: float) -> _Line:
        self._leave_parent()
        with self._lock:
            if self._line is None:
                seconds = min(seconds, _PROBE_SECONDS)
                route = self.credentials.route(self.address, seconds)
                channel = _open_channel(route)
                stub = SchedulerServiceStub(channel)
                bearer = self.credentials.bearer(route, lambda x: stub.Identify(x, seconds))
                metadata = (("authorization", f"Bearer {bearer}"),) if bearer else ()
                self._line = _Line(channel, stub, metadata)
            return self._line

    def _hang_up(self, line: _Line | None) -> None:
        """Have the next call connect anew. Other threads' calls keep the old channel alive."""
        with self._lock:
            if self._line is line:
                self._line = None

    def close(self) -> None:
        """Release the socket. A later call opens a new one."""
        self._leave_parent()
        with self._lock:
            if self._line is not None:
                self._line.channel.close()
                self._line = None

    def answers(self) -> bool:
        """Return whether the daemon is up. This does not wait for one that is down."""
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
        return self.retry(lambda stub, seconds, metadata: method(stub)(request, seconds, metadata))

    def retry(self, attempt: Callable[[SchedulerServiceStub, float, Metadata], T]) -> T:
        """Call `attempt(stub, seconds, metadata)` until the daemon answers or the time is up."""
        deadline, pause = time.monotonic() + self.timeout, 0.01
        refused: Metadata | None = None
        while True:
            line, seconds = None, max(deadline - time.monotonic(), 0.1)
            try:
                with defer_interrupts():  # the first Ctrl-C waits, or gRPC could keep its locks
                    try:
                        line = self._connect(seconds)
                        return attempt(line.stub, seconds, line.metadata)
                    except KeyboardInterrupt:
                        self._abandon_line()
                        raise
            except OSError as error:
                problem = error.strerror or str(error)
            except grpc.RpcError as error:
                problem = error.details() or ""
                if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.UNAUTHENTICATED):
                    self._hang_up(line)  # a daemon that has started again wants another pass
                is_refusal = error.code() == grpc.StatusCode.UNAUTHENTICATED
                if is_refusal and line and line.metadata != refused:
                    refused = line.metadata
                    continue
                self._raise_unless_transient(error)
            if time.monotonic() >= deadline:
                raise DaemonUnavailableError(
                    f"the seedsched daemon at {self.address} did not answer for "
                    f"{self.timeout:g} s ({problem}). Check that `seedsched serve` runs there"
                )
            time.sleep(pause)
            pause = min(2 * pause, 0.25)

    def _raise_unless_transient(self, error: grpc.RpcError) -> None:
        if known := codec.decode_error(error):
            raise known from None
        if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
            raise LimitError(f"the request is past the daemon's limit: {error.details()}") from None
        if error.code() not in _TRANSIENT:
            raise DaemonError(
                f"{self.address} answered {error.code().name}: {error.details()}. Is it a "
                "seedsched daemon of this release?"
            ) from None
