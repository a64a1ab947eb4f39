"""Refuses calls without the token, before their requests are read."""

from __future__ import annotations

import hmac
import logging
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import grpc

from seedsched.errors import AuthenticationError
from seedsched.server import logs
from seedsched.transport import access, failures

_OPEN = ("/grpc.health.", "/grpc.reflection.")  # these tell nothing of any run


class TokenCheck(grpc.aio.ServerInterceptor):
    def __init__(self, tokens: Iterable[str]) -> None:
        self._expected = [f"Bearer {token}".encode() for token in tokens]
        self._refused = 0

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        given = dict(handler_call_details.invocation_metadata or ()).get("authorization", "")
        if handler_call_details.method.startswith(_OPEN) or any(
            hmac.compare_digest(given.encode(errors="replace"), each) for each in self._expected
        ):
            return await continuation(handler_call_details)
        self._refused += 1
        if self._refused & self._refused - 1 == 0:  # a stranger must not be able to fill the disk
            logs.event("token_refused", logging.WARNING, so_far=self._refused)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(requests: Any, context: grpc.aio.ServicerContext) -> None:
    error = AuthenticationError(
        "the daemon needs a token, and this one is missing or wrong. If it was given one, set "
        f"{access.TOKEN_FILE_VARIABLE} or {access.TOKEN_VARIABLE} to that. If not, it lets in only "
        "the user who started it, with the same home folder and neither variable set"
    )
    await context.abort(*failures.to_status(error))
