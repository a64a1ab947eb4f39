"""Who gets into a daemon: those with its token, and its owner. It also holds the daemon's TLS."""

from __future__ import annotations

import hmac
import logging
import os
import ssl
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from seedsched.daemon import access, codec, encryption, monitoring, owner
from seedsched.daemon.settings import DaemonSettings
from seedsched.errors import AuthenticationError, ConfigError, StorageError
from seedsched.v1 import scheduler_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["SchedulerService"].full_name
_OPEN = ("/grpc.health.", "/grpc.reflection.", f"/{SERVICE}/Identify")  # these tell of no run


class Door(grpc.aio.ServerInterceptor):
    def __init__(self, settings: DaemonSettings) -> None:
        self._has_token = bool(settings.token)
        self._accepted = [token for token in (settings.token, settings.job_token) if token]
        self._secret = _owners_secret(settings)
        self._identity = ""
        self._refused, self._next_logged = 0, 1
        self.tls = _tls_credentials(settings.tls_cert, settings.tls_key)
        if settings.makes_certificate:
            token = settings.token or settings.job_token
            keys = {access.TLS_NAME: token, access.OWNERS_TLS_NAME: self._secret}
            pairs = [encryption.server_identity(key, name) for name, key in keys.items() if key]
            self.tls = grpc.ssl_server_credentials(pairs)

    def open_at(self, address: str) -> None:
        """Let the owner in, now that the port is known."""
        if self._secret:
            self._identity = owner.new_identity(address)
            self._accepted.append(owner.owners_pass(self._secret, self._identity))

    def identify(self, challenge: str) -> pb.IdentifyResponse:
        if not self._secret:
            return pb.IdentifyResponse()
        proof = owner.proof(self._secret, self._identity, challenge)
        return pb.IdentifyResponse(identity=self._identity, proof=proof, has_token=self._has_token)

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        given = dict(handler_call_details.invocation_metadata or ()).get("authorization", "")
        if handler_call_details.method.startswith(_OPEN) or any(
            hmac.compare_digest(given.encode(errors="replace"), f"Bearer {each}".encode())
            for each in self._accepted
        ):
            return await continuation(handler_call_details)
        self._refused += 1
        if self._refused == self._next_logged:  # a stranger must not be able to fill the disk
            self._next_logged *= 2
            monitoring.event("token_refused", logging.WARNING, so_far=self._refused)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(requests: Any, context: grpc.aio.ServicerContext) -> None:
    error = AuthenticationError(
        "the daemon needs a token, and this one is missing or wrong. If it was given one, set "
        f"{access.TOKEN_FILE_VARIABLE} or {access.TOKEN_VARIABLE} to that. If not, it lets in only "
        "the user who started it, with the same home folder and neither variable set"
    )
    await context.abort(*codec.encode_error(error))


def _owners_secret(settings: DaemonSettings) -> str | None:
    if settings.lets_anyone_in or access.socket_path(settings.listen):
        return None
    try:
        return owner.own_secret()
    except StorageError:
        if settings.token or settings.job_token:  # then a daemon needs no folder of its own
            return None
        raise


def _tls_credentials(
    cert: access.PathLike | None, key: access.PathLike | None
) -> grpc.ServerCredentials | None:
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
