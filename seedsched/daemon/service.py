"""The gRPC methods."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import io
import json
import logging
import time
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import grpc

from seedsched.core import limits
from seedsched.core.barrier import Arrival, Missing
from seedsched.core.commands import (
    Begin,
    OpenWorker,
    Reconfigure,
    Report,
    Steps,
    command_to_end,
)
from seedsched.core.config import Curriculum
from seedsched.core.limits import MAX_SNAPSHOT_BYTES
from seedsched.core.reports import Reports
from seedsched.core.run_host import RunHost, Session
from seedsched.core.run_state import Advanced, Assigned
from seedsched.daemon import codec, monitoring
from seedsched.daemon import steering_calls as calls
from seedsched.daemon.monitoring import Metrics
from seedsched.daemon.runs import RunRegistry
from seedsched.daemon.served_run import ServedRun
from seedsched.errors import (
    DaemonError,
    InvalidArgumentError,
    LimitError,
    SeedschedError,
    StorageError,
)
from seedsched.v1 import scheduler_pb2 as pb
from seedsched.v1.scheduler_pb2_grpc import SchedulerServiceServicer

_DEFAULT_LEVELS_PER_PAGE = 1000
_MAX_LEVELS_PER_PAGE = 1 << 16
_MAX_PROBABILITIES_PER_PAGE = 1 << 23
_MAX_TOP_LEVELS = 10_000
_MAX_WAIT_SECONDS = 10  # how long one FinishRound call waits for the other workers
_MAX_FAULT_LENGTH = 2000
_MAX_LOGGED_ERROR_LENGTH = 500

Request = TypeVar("Request")
Response = TypeVar("Response")
Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"


def _fault(run: ServedRun) -> str:
    """Return the most serious thing that is wrong with the run; an empty string if nothing is."""
    if run.set_aside:
        return run.set_aside
    busy = run.busy  # read once, since it changes with time
    if busy:
        return busy
    if not run.loaded:
        return "its strategy is still loading"
    return run.strategy_failure or ""


def _encode_summary(run: ServedRun) -> pb.Run:
    summary = run.summary
    return pb.Run(
        name=run.name,
        epoch=summary.epoch,
        round=summary.round,
        levels=summary.levels,
        episodes=summary.episodes,
        strategy=summary.strategy,
        updates=summary.updates,
        fault=_fault(run)[:_MAX_FAULT_LENGTH],
        set_aside=bool(run.set_aside),
        generation=summary.generation,
    )


def _check_short(value: str, name: str) -> str:
    if len(value) > limits.MAX_NAME_LENGTH:
        raise InvalidArgumentError(f"{name} is longer than {limits.MAX_NAME_LENGTH} characters")
    return value


def _unary(
    handler: Callable[[Service, Request], Awaitable[Response]],
) -> Callable[[Service, Request, Context], Awaitable[Response]]:
    """Turn a function from a request to a response into a gRPC method."""

    async def method(service: Service, request: Request, context: Context) -> Response:
        return await service.answer(handler.__name__, handler(service, request), context)

    return method


class Service(SchedulerServiceServicer):
    """The methods of `SchedulerService`, which scheduler.proto documents.

    Args:
        run_registry: The daemon's runs.
        metrics: Records the time and the result of each call.
        identify: Answers a client's challenge (see `owner`).

    Attributes:
        running: The calls that are not yet answered.
    """

    def __init__(
        self,
        run_registry: RunRegistry,
        metrics: Metrics,
        identify: Callable[[str], pb.IdentifyResponse],
    ) -> None:
        self._run_registry = run_registry
        self._prometheus = metrics
        self._identify = identify
        self.running: set[asyncio.Task[object]] = set()

    async def answer(self, method: str, work: Awaitable[Response], context: Context) -> Response:
        """Return the result of `work`, or abort the call with its error."""
        # gRPC cancels a handler when its caller dies. The work is shielded from that, or a change
        # could be on disk but not in memory, or the reverse.
        task = asyncio.create_task(self._run_and_record(method, work))
        self.running.add(task)
        task.add_done_callback(self.running.discard)
        answer = await asyncio.shield(task)
        if isinstance(answer, SeedschedError):
            await context.abort(*codec.encode_error(answer))
        return answer

    async def _run_and_record(
        self, method: str, work: Awaitable[Response]
    ) -> Response | SeedschedError:
        """Return the response or the error of `work`. Log an error, and time the call."""
        started = time.perf_counter()
        answer: Response | SeedschedError
        try:
            answer = await work
        except SeedschedError as error:
            level = logging.ERROR if isinstance(error, StorageError) else logging.INFO
            monitoring.event(
                "call_refused", level, method=method, error=str(error)[:_MAX_LOGGED_ERROR_LENGTH]
            )
            answer = error.with_traceback(None)
        except MemoryError:
            monitoring.event("out_of_memory", logging.ERROR, method=method)
            answer = LimitError("the daemon has too little memory for this request")
        except Exception as error:
            monitoring.event(
                "call_failed", logging.ERROR, method=method, traceback=traceback.format_exc()
            )
            answer = DaemonError(f"{method} failed in the daemon: {type(error).__name__}: {error}")
        result = type(answer).__name__ if isinstance(answer, SeedschedError) else "ok"
        self._prometheus.observe(method, result, time.perf_counter() - started)
        return answer

    @_unary
    async def Identify(self, request: pb.IdentifyRequest) -> pb.IdentifyResponse:
        return self._identify(_check_short(request.challenge, "challenge"))

    @_unary
    async def CreateRun(self, request: pb.CreateRunRequest) -> pb.CreateRunResponse:
        config = await asyncio.to_thread(
            lambda: Curriculum(**codec.decode_config(request.config_json))
        )
        run = await self._run_registry.create(request.run, config)
        return pb.CreateRunResponse(run=_encode_summary(run))

    @_unary
    async def GetRun(self, request: pb.GetRunRequest) -> pb.GetRunResponse:
        run = self._run_registry.find(request.run, request.epoch)
        # A run that is set aside gives its config too: a client needs that to open and export it.
        can_give_config = request.include_config and run.config_and_history is not None
        needs_lock = request.include_status or not (run.loaded or can_give_config)
        if not needs_lock:
            return await self._describe(run, request)
        async with self._run_registry.hold(
            request.run, request.epoch, wait=not request.no_wait
        ) as run:
            response = await self._describe(run, request)
            if request.include_status:
                top = min(request.top_levels, _MAX_TOP_LEVELS)
                status = await run.read(lambda host: run.status(host, top), size=top)
                response.status.CopyFrom(status)
            return response

    async def _describe(self, run: ServedRun, request: pb.GetRunRequest) -> pb.GetRunResponse:
        response = pb.GetRunResponse(
            run=_encode_summary(run),
            environments_json=run.summary.environments,
            env_steps=run.summary.steps,
            histories=run.summary.histories,
            workers=run.summary.workers,
            lanes=run.summary.lanes,
        )
        if run.summary.learner_needs is not None:
            response.learner_needs.CopyFrom(pb.LearnerNeeds(**run.summary.learner_needs._asdict()))
        if request.include_config:
            config_and_history = run.config_and_history
            assert config_and_history is not None

            def add_config() -> None:
                config, history = config_and_history()
                response.config_json = json.dumps(config)
                response.catalog_json = json.dumps(history)

            await asyncio.to_thread(add_config)
        return response

    @_unary
    async def ListRuns(self, request: pb.ListRunsRequest) -> pb.ListRunsResponse:
        return pb.ListRunsResponse(
            runs=[_encode_summary(run) for _, run in sorted(self._run_registry.served.items())]
        )

    @_unary
    async def DeleteRun(self, request: pb.DeleteRunRequest) -> pb.DeleteRunResponse:
        await self._run_registry.delete(request.run, request.epoch)
        return pb.DeleteRunResponse()

    @_unary
    async def OpenWorker(self, request: pb.OpenWorkerRequest) -> pb.OpenWorkerResponse:
        if not request.session:
            raise InvalidArgumentError("session is empty; pass a random string")
        session = Session(request.worker, request.lanes, _check_short(request.session, "session"))
        async with self._run_registry.hold(request.run, request.epoch) as run:
            [(round, ordinals)] = await run.change([OpenWorker(session)])
            run.activity.heard(session.worker)
        monitoring.event(
            "worker_opened", run=request.run, worker=session.worker, lanes=session.lanes
        )
        return pb.OpenWorkerResponse(round=round, next_ordinals=ordinals)

    @_unary
    async def AssignLevels(self, request: pb.AssignLevelsRequest) -> pb.AssignLevelsResponse:
        longest = max(len(request.lanes), len(request.first_ordinals), len(request.counts))
        if longest > limits.MAX_DRAWS_PER_CALL:
            raise LimitError(f"one call may ask for at most {limits.MAX_DRAWS_PER_CALL:,} levels")
        lanes = codec.array(request.lanes)
        first_ordinals = codec.array(request.first_ordinals)
        counts = codec.array(request.counts)

        def assign(host: RunHost) -> tuple[Assigned, Begin | None]:
            session = host.check_session(request.worker, request.session)
            assigned = host.assign(session, request.round, lanes, first_ordinals, counts)
            return assigned, Begin.of_draws(host, session.worker, assigned, request.ahead)

        async with self._run_registry.hold(request.run, request.epoch) as run:
            assigned, begin = await run.read(assign, size=int(counts.sum()))
            if begin is not None:
                await run.change([begin])
            run.activity.heard(request.worker)
        return pb.AssignLevelsResponse(
            round=assigned.round,
            tickets=assigned.tickets.tolist(),
            levels=assigned.levels.tolist(),
            replays=assigned.replays.tolist(),
            names=None if request.omit_names else run.namer(assigned.levels, assigned.tickets),
            generation=run.summary.generation,
            reserved=begin is not None and len(begin.reserved) > 0,
        )

    @_unary
    async def ReportResults(self, request: pb.ReportResultsRequest) -> pb.ReportResultsResponse:
        metrics = self._metric_names(request.run) if request.outcomes.metrics else ()
        reports = Reports(
            codec.decode_outcomes(request.outcomes, metrics),
            codec.decode_fragments(request.fragments),
        )
        report = Report(reports, request.epoch, request.worker, request.session)
        begin = None
        if request.begun_levels or request.idle_lanes:
            idle = codec.array(request.idle_lanes if request.session else ())
            begin = Begin(request.worker, codec.array(request.begun_levels), idle_lanes=idle)
        round, warnings = await self._run_registry.report(request.run, report, begin)
        return pb.ReportResultsResponse(round=round, warnings=warnings)

    def _metric_names(self, name: str) -> Sequence[str]:
        return self._run_registry.find(name).summary.metrics

    @_unary
    async def AdvanceRound(self, request: pb.AdvanceRoundRequest) -> pb.AdvanceRoundResponse:
        request_id = _check_short(request.request_id, "request_id")
        round = request.round if request.HasField("round") else None
        total = request.env_steps if request.HasField("env_steps") else None
        if total is not None and total > limits.MAX_RUN_STEPS:
            raise LimitError(f"env_steps may be at most {limits.MAX_RUN_STEPS:,}")
        steps = Steps(total, request.counted_lanes)
        async with self._run_registry.hold(request.run, request.epoch) as run:
            command = await run.read(lambda host: command_to_end(host, round, steps, request_id))
            if command is None:
                ended = await run.read(lambda host: host.ended(request.round))
            else:
                ended = await run.end_round(command)
        return run.encode_round(ended, request.include_episodes)

    @_unary
    async def FinishRound(self, request: pb.FinishRoundRequest) -> pb.FinishRoundResponse:
        max_new_steps = limits.MAX_RUN_STEPS // limits.MAX_WORKERS
        if request.new_steps > max_new_steps:
            raise LimitError(f"new_steps is past the limit of {max_new_steps:,}")
        answer, run, round_ended = await self._arrive(request)
        if isinstance(answer, Missing) and request.wait_seconds > 0:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(
                    round_ended.wait(), min(request.wait_seconds, _MAX_WAIT_SECONDS)
                )
            answer, run, _ = await self._arrive(request)
        if isinstance(answer, Missing):
            return pb.FinishRoundResponse(
                missing_workers=answer.opened, unopened_workers=answer.unopened
            )
        return pb.FinishRoundResponse(ended=run.encode_round(answer, request.include_episodes))

    async def _arrive(
        self, request: pb.FinishRoundRequest
    ) -> tuple[Advanced | Missing, ServedRun, asyncio.Event]:
        """Return the barrier's answer, the run, and the event that is set when the round ends."""
        arrival = Arrival(
            request.worker,
            request.session,
            request.round,
            request.workers,
            request.new_steps if request.HasField("new_steps") else None,
            request.found_trained,
        )
        async with self._run_registry.hold(request.run, request.epoch) as run:
            answer = await run.arrive(arrival)
            return answer, run, run.round_ended

    @_unary
    async def PinLevels(self, request: pb.PinLevelsRequest) -> pb.PinLevelsResponse:
        return pb.PinLevelsResponse(warnings=await self._steer(calls.PIN, request))

    @_unary
    async def SetWeights(self, request: pb.SetWeightsRequest) -> pb.SetWeightsResponse:
        return pb.SetWeightsResponse(warnings=await self._steer(calls.SET_WEIGHTS, request))

    @_unary
    async def ReconfigureRun(self, request: pb.ReconfigureRunRequest) -> pb.ReconfigureRunResponse:
        return pb.ReconfigureRunResponse(warnings=await self._steer(calls.RECONFIGURE, request))

    @_unary
    async def ReportProbes(self, request: pb.ReportProbesRequest) -> pb.ReportProbesResponse:
        return pb.ReportProbesResponse(warnings=await self._steer(calls.PROBE, request))

    @_unary
    async def DescribeEnvironment(
        self, request: pb.DescribeEnvironmentRequest
    ) -> pb.DescribeEnvironmentResponse:
        warnings = await self._steer(calls.DESCRIBE_ENVIRONMENT, request)
        return pb.DescribeEnvironmentResponse(warnings=warnings)

    async def _steer(
        self,
        call: calls.SteeringCall[calls.Command, calls.Request, calls.Response],
        request: calls.Request,
    ) -> list[str]:
        metrics = self._metric_names(request.run)
        if call.command is Reconfigure:  # a config may take seconds to parse
            command = await asyncio.to_thread(call.decode, request, metrics)
        else:
            command = call.decode(request, metrics)
        command = dataclasses.replace(
            command, request_id=_check_short(request.request_id, "request_id")
        )
        async with self._run_registry.hold(request.run, request.epoch) as run:
            if isinstance(command, Reconfigure):
                warnings = await run.reconfigure(command)
            else:
                [warnings] = await run.change([command])
        level = logging.INFO if isinstance(command, Reconfigure) else logging.DEBUG
        monitoring.event("run_steered", level, run=request.run, change=command.kind)
        return warnings

    @_unary
    async def ListLevels(self, request: pb.ListLevelsRequest) -> pb.ListLevelsResponse:
        page_token = request.page_token or "0"  # the position of the page's first row
        if not (page_token.isascii() and page_token.isdecimal() and len(page_token) < 10):
            raise InvalidArgumentError("page_token must be empty, or the last next_page_token")
        start = int(page_token)
        size = min(request.page_size or _DEFAULT_LEVELS_PER_PAGE, _MAX_LEVELS_PER_PAGE)

        def page(host: RunHost) -> pb.ListLevelsResponse:
            rows, total = host.state.listing(start, size, request.include_retired)
            return pb.ListLevelsResponse(
                rows=codec.encode_rows(rows, run.namer),
                next_page_token=str(start + size) if start + size < total else "",
                generation=host.state.catalog.generation,
            )

        async with self._run_registry.hold(request.run, request.epoch) as run:
            return await run.read(page)

    @_unary
    async def ListProbabilities(
        self, request: pb.ListProbabilitiesRequest
    ) -> pb.ListProbabilitiesResponse:
        def page(host: RunHost) -> pb.ListProbabilitiesResponse:
            rest = host.state.probabilities()[request.start :]
            return pb.ListProbabilitiesResponse(
                probabilities=rest[:_MAX_PROBABILITIES_PER_PAGE].astype("<f8").tobytes(),
                more=len(rest) > _MAX_PROBABILITIES_PER_PAGE,
                generation=host.state.catalog.generation,
            )

        async with self._run_registry.hold(request.run, request.epoch) as run:
            return await run.read(page)

    async def ExportRun(
        self, request: pb.ExportRunRequest, context: Context
    ) -> AsyncIterator[pb.ExportRunResponse]:
        work = self._run_registry.export(request.run, request.epoch)
        blob = await self.answer("ExportRun", work, context)
        for start in range(0, len(blob), codec.CHUNK_BYTES):
            yield pb.ExportRunResponse(data=blob[start : start + codec.CHUNK_BYTES])

    async def ImportRun(
        self, request_iterator: AsyncIterator[pb.ImportRunRequest], context: Context
    ) -> pb.ImportRunResponse:
        first_piece = None  # the only piece that names the run
        blob = io.BytesIO()  # its getvalue() makes no copy
        async for piece in request_iterator:
            if first_piece is None:
                first_piece = piece
            if blob.tell() + len(piece.data) > MAX_SNAPSHOT_BYTES:
                error = LimitError(f"a snapshot may have at most {MAX_SNAPSHOT_BYTES:,} bytes")
                await context.abort(*codec.encode_error(error))
            blob.write(piece.data)
        work = self._import(first_piece or pb.ImportRunRequest(), blob.getvalue())
        return await self.answer("ImportRun", work, context)

    async def _import(self, first_piece: pb.ImportRunRequest, blob: bytes) -> pb.ImportRunResponse:
        run = await self._run_registry.restore(
            first_piece.run,
            blob,
            epoch=_check_short(first_piece.new_epoch, "new_epoch"),
            replace=first_piece.replace,
            old_epoch=first_piece.epoch,
        )
        return pb.ImportRunResponse(run=_encode_summary(run))
