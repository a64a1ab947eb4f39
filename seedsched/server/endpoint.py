"""Puts `Service` on gRPC: streaming, error codes, timing, and calls that run to their end."""

from __future__ import annotations

import asyncio
import logging
import time
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeAlias

import grpc

from seedsched.core.limits import MAX_SNAPSHOT_BYTES
from seedsched.errors import DaemonError, LimitError, SeedschedError, StorageError
from seedsched.server import logs
from seedsched.server.metrics import Metrics
from seedsched.server.service import Service
from seedsched.transport import columns, failures
from seedsched.v1 import scheduler_pb2 as pb

Context: TypeAlias = grpc.aio.ServicerContext


class Endpoint:
    def __init__(self, service: Service, metrics: Metrics) -> None:
        self._service, self._metrics = service, metrics
        self.running: set[asyncio.Task[Any]] = set()

    def __getattr__(self, method: str) -> Callable[[Any, Context], Awaitable[Any]]:
        """The unary methods all take the same path."""

        async def handle(request: Any, context: Context) -> Any:
            return await self._call(method, request, context)

        return handle

    async def ExportRun(
        self, request: pb.ExportRunRequest, context: Context
    ) -> AsyncIterator[pb.ExportRunResponse]:
        blob = await self._call("ExportRun", request, context)
        for start in range(0, len(blob), columns.CHUNK_BYTES):
            yield pb.ExportRunResponse(data=blob[start : start + columns.CHUNK_BYTES])

    async def ImportRun(self, pieces: AsyncIterator[pb.ImportRunRequest], context: Context) -> Any:
        head, blob = None, bytearray()
        async for piece in pieces:
            head = piece if head is None else head
            if len(blob) + len(piece.data) > MAX_SNAPSHOT_BYTES:
                error = LimitError(f"a snapshot may have at most {MAX_SNAPSHOT_BYTES:,} bytes")
                await context.abort(*failures.to_status(error))
            blob += piece.data
        return await self._call("ImportRun", (head or pb.ImportRunRequest(), blob), context)

    async def _call(self, method: str, request: Any, context: Context) -> Any:
        # gRPC cancels a handler when its caller dies, which must not split a commit from its apply.
        task = asyncio.create_task(self._answer(method, request))
        self.running.add(task)
        task.add_done_callback(self.running.discard)
        answer = await asyncio.shield(task)
        if isinstance(answer, SeedschedError):
            await context.abort(*failures.to_status(answer))
        return answer

    async def _answer(self, method: str, request: Any) -> Any:
        started = time.perf_counter()
        try:
            answer = await getattr(self._service, method)(request)
        except SeedschedError as error:
            level = logging.ERROR if isinstance(error, StorageError) else logging.INFO
            logs.event("call_refused", level, method=method, error=str(error)[:500])
            answer = error.with_traceback(None)
        except MemoryError:
            logs.event("out_of_memory", logging.ERROR, method=method)
            answer = LimitError("the daemon has too little memory for this request")
        except Exception as error:
            logs.event(
                "call_failed", logging.ERROR, method=method, traceback=traceback.format_exc()
            )
            answer = DaemonError(f"{method} failed in the daemon: {type(error).__name__}: {error}")
        result = type(answer).__name__ if isinstance(answer, SeedschedError) else "ok"
        self._metrics.observe(method, result, time.perf_counter() - started)
        return answer
