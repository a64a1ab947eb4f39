"""Carries a seedsched error across gRPC as a status code plus its class name."""

from __future__ import annotations

import grpc

from seedsched import errors

TRAILER = "seedsched-error"
_CODES: dict[type[errors.SeedschedError], grpc.StatusCode] = {
    errors.InvalidArgumentError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.ConfigError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.SnapshotError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.RunNotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.RunExistsError: grpc.StatusCode.ALREADY_EXISTS,
    errors.FencedError: grpc.StatusCode.ABORTED,
    errors.LimitError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.StorageError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.AuthenticationError: grpc.StatusCode.UNAUTHENTICATED,
    errors.DaemonError: grpc.StatusCode.INTERNAL,
}


def by_name(name: str) -> type[errors.SeedschedError]:
    return next((cls for cls in _CODES if cls.__name__ == name), errors.DaemonError)


def kind_of(error: errors.SeedschedError) -> type[errors.SeedschedError]:
    return next((cls for cls in type(error).__mro__ if cls in _CODES), errors.DaemonError)


def to_status(error: errors.SeedschedError) -> tuple[grpc.StatusCode, str, tuple[tuple[str, str]]]:
    # The message travels in a header, and clients drop calls whose headers pass 8 KB.
    message = str(error).encode(errors="replace")[:2000].decode(errors="ignore")
    kind = kind_of(error)
    return _CODES[kind], message, ((TRAILER, kind.__name__),)


def from_status(error: grpc.RpcError) -> errors.SeedschedError | None:
    """The error that the daemon raised; None if the call failed on the way."""
    for key, value in error.trailing_metadata() or ():
        if key == TRAILER:
            return by_name(str(value))(error.details())
    return None
