"""A gRPC channel that survives forks, pickling and daemon restarts."""

from __future__ import annotations

import copy
import os
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import grpc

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
_TLS_FAULTS = ("CERTIFICATE_VERIFY_FAILED", "WRONG_VERSION_NUMBER", "Hostname Verification")
_inherited: list[grpc.Channel] = []  # a child that finalised these would close its parent's calls


class Connection:
    def __init__(
        self,
        address: str,
        timeout: float,
        token: str | None,
        token_file: access.PathLike | None,
        tls_ca: access.PathLike | None,
    ) -> None:
        if not access.socket_path(address := str(address)):
            access.split_address(address)
        if not (isinstance(timeout, int | float) and 0 < timeout <= 1e8):
            raise InvalidArgumentError(
                f"timeout must be a positive number of seconds, got {timeout}"
            )
        self.address, self.timeout = address, timeout
        # A token from a file or the environment is read again by each process, never pickled.
        self._token = token
        self._token_file = token_file and os.path.abspath(os.path.expanduser(token_file))
        tls_ca = os.environ.get(access.TLS_CA_VARIABLE) if tls_ca is None else tls_ca
        self._roots = access.read_file(tls_ca, "TLS certificate") if tls_ca else None
        access.find_token(token, token_file)
        self._forget_channel()

    def _forget_channel(self) -> None:
        self._process, self._lock = os.getpid(), threading.Lock()
        self._channel: grpc.Channel | None = None

    def __getstate__(self) -> dict[str, Any]:
        kept = ("address", "timeout", "_token", "_token_file", "_roots")
        return {key: getattr(self, key) for key in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget_channel()

    def without_token(self) -> Connection:
        """A copy that looks for its token in the token file or the environment."""
        twin = copy.copy(self)
        twin._token = None
        return twin

    def _leave_parent(self) -> None:
        if self._process != os.getpid():
            _inherited.extend(filter(None, [self._channel]))
            self._forget_channel()

    def _connect(self) -> SchedulerServiceStub:
        self._leave_parent()
        with self._lock:
            if self._channel is None:
                token = access.find_token(self._token, self._token_file)
                self._metadata = (("authorization", f"Bearer {token}"),) if token else None
                if self._roots is None:
                    self._channel = grpc.insecure_channel(self.address, _OPTIONS)
                else:
                    credentials = grpc.ssl_channel_credentials(self._roots)
                    self._channel = grpc.secure_channel(self.address, credentials, _OPTIONS)
                self._stub = SchedulerServiceStub(self._channel)
            return self._stub

    def close(self) -> None:
        """Release the socket. A later call opens a new one."""
        self._leave_parent()
        with self._lock:
            if self._channel is not None:
                self._channel.close()
                self._channel = None

    def call(self, method: str, request: Any) -> Any:
        return self.retry(lambda stub, **options: getattr(stub, method)(request, **options))

    def retry(self, attempt: Callable[..., T]) -> T:
        """Call `attempt(stub, timeout=, metadata=)` until the daemon answers or time is up."""
        deadline, pause = time.monotonic() + self.timeout, 0.01
        while True:
            stub = self._connect()
            try:
                left = max(deadline - time.monotonic(), 0.1)
                return attempt(stub, timeout=left, metadata=self._metadata)
            except grpc.RpcError as error:
                self._raise_unless_transient(error)
                if time.monotonic() >= deadline:
                    raise DaemonUnavailableError(
                        f"the seedsched daemon at {self.address} did not answer for "
                        f"{self.timeout:g} s ({error.details()}). Check that `seedsched serve` "
                        "runs there, and that both sides use TLS or neither does"
                    ) from None
            time.sleep(pause)
            pause = min(2 * pause, 0.25)

    def _raise_unless_transient(self, error: grpc.RpcError) -> None:
        if known := failures.from_status(error):
            raise known from None
        details = error.details() or ""
        if any(fault in details for fault in _TLS_FAULTS):
            raise AuthenticationError(
                f"TLS with {self.address} failed: the daemon does not use TLS, or its certificate "
                f"is not for that name or not signed by tls_ca ({details})"
            ) from None
        if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
            raise LimitError(f"the request is past the daemon's limit: {details}") from None
        if error.code() not in _TRANSIENT:
            raise DaemonError(
                f"{self.address} answered {error.code().name}: {details}. Is it a seedsched daemon?"
            ) from None
