"""The daemon's side of authentication and TLS. It admits callers with its token, and its owner."""

from __future__ import annotations

import hmac
import logging
import os
import ssl
from collections.abc import Awaitable, Callable
from typing import TypeVar

import grpc

from seedsched.daemon import access, codec, encryption, monitoring, owner
from seedsched.daemon.settings import DaemonSettings
from seedsched.errors import AuthenticationError, ConfigError, StorageError
from seedsched.v1 import scheduler_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["SchedulerService"].full_name
# Anyone may call these methods, since they reveal nothing about a run.
_PUBLIC_METHODS = ("/grpc.health.", "/grpc.reflection.", f"/{SERVICE}/Identify")

Request = TypeVar("Request")
Response = TypeVar("Response")


class Authenticator(grpc.aio.ServerInterceptor):
    """Refuses every call that presents neither a token of the daemon nor the owner's pass.

    Attributes:
        tls: The daemon's certificates and keys; None if it does not use TLS.
    """

    def __init__(self, settings: DaemonSettings) -> None:
        self._has_token = bool(settings.token)
        self._accepted = [token for token in (settings.token, settings.job_token) if token]
        self._secret = _owners_secret(settings)
        self._identity = ""
        self._refusals = 0
        self._next_refusal_to_log = 1
        self.tls = _tls_credentials(settings.tls_cert, settings.tls_key)
        if settings.makes_certificate:
            self.tls = _derived_tls_credentials(settings.token or settings.job_token, self._secret)

    def admit_owner(self, address: str) -> None:
        """Start to accept the owner's pass, which depends on the address that was bound."""
        if self._secret:
            self._identity = owner.new_identity(address)
            self._accepted.append(owner.owners_pass(self._secret, self._identity))

    def identify(self, challenge: str) -> pb.IdentifyResponse:
        """Prove to a client that this daemon has the owner's secret, if it has."""
        if not self._secret:
            return pb.IdentifyResponse()
        proof = owner.proof(self._secret, self._identity, challenge)
        return pb.IdentifyResponse(identity=self._identity, proof=proof, has_token=self._has_token)

    async def intercept_service(
        self,
        continuation: Callable[
            [grpc.HandlerCallDetails], Awaitable[grpc.RpcMethodHandler[Request, Response] | None]
        ],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> grpc.RpcMethodHandler[Request, Response] | None:
        if self._admits(handler_call_details):
            return await continuation(handler_call_details)
        self._refusals += 1
        # Only refusals 1, 2, 4, 8 and so on are logged, so that a stranger cannot fill the disk.
        if self._refusals == self._next_refusal_to_log:
            self._next_refusal_to_log *= 2
            monitoring.event("token_refused", logging.WARNING, so_far=self._refusals)
        return grpc.stream_stream_rpc_method_handler(_refuse)

    def _admits(self, call: grpc.HandlerCallDetails) -> bool:
        if call.method.startswith(_PUBLIC_METHODS):
            return True
        header = dict(call.invocation_metadata or ()).get("authorization", "")
        assert isinstance(header, str)  # gRPC gives bytes only for keys that end in "-bin"
        presented = header.encode(errors="replace")
        return any(
            hmac.compare_digest(presented, f"Bearer {token}".encode()) for token in self._accepted
        )


async def _refuse(requests: object, context: grpc.aio.ServicerContext) -> None:
    error = AuthenticationError(
        "the daemon needs a token, and this client's token is missing or wrong. If the daemon was "
        f"given a token, set {access.TOKEN_FILE_VARIABLE} or {access.TOKEN_VARIABLE} to that "
        "token. Otherwise the daemon lets in only the user who started it, with the same home "
        "folder and neither variable set"
    )
    await context.abort(*codec.encode_error(error))


def _owners_secret(settings: DaemonSettings) -> str | None:
    """Return the secret by which the daemon knows its owner; None if it can do without."""
    if settings.lets_anyone_in or access.socket_path(settings.listen):
        return None
    try:
        return owner.own_secret()
    except StorageError:
        if settings.token or settings.job_token:  # clients can still get in with the token
            return None
        raise


def _derived_tls_credentials(token: str | None, secret: str | None) -> grpc.ServerCredentials:
    """Make one certificate from the token, and one from the owner's secret."""
    pairs = []
    if token:
        pairs.append(encryption.server_identity(token, access.TLS_NAME))
    if secret:
        pairs.append(encryption.server_identity(secret, access.OWNERS_TLS_NAME))
    return grpc.ssl_server_credentials(pairs)


def _tls_credentials(
    cert: access.PathLike | None, key: access.PathLike | None
) -> grpc.ServerCredentials | None:
    """Load the certificate and key that the user gave, if any."""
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
