"""The gRPC methods. Each returns its response or raises a seedsched error."""

from __future__ import annotations

import asyncio
import json
import logging

import numpy as np

from seedsched.core import limits
from seedsched.core.curriculum import Curriculum
from seedsched.core.host import Session
from seedsched.core.model import keywords
from seedsched.core.reports import Reports
from seedsched.errors import ConfigError, InvalidArgumentError, LimitError
from seedsched.server import logs
from seedsched.server.runs import Runs
from seedsched.server.served import Served
from seedsched.storage.journal import Entry
from seedsched.v1 import columns
from seedsched.v1 import scheduler_pb2 as pb

_MAX_PAGE = 1 << 16
_MAX_TOP = 10_000


def _summary(run: Served) -> pb.Run:
    state = run.host.state
    return pb.Run(
        name=run.host.name,
        epoch=run.host.epoch,
        round=state.round,
        levels=len(state.levels),
        episodes=state.episodes,
        strategy=state.config.strategy.name,
        updates=state.config.updates,
    )


def _short(value: str, name: str) -> str:
    if len(value) > limits.MAX_NAME_LENGTH:
        raise InvalidArgumentError(f"{name} is longer than {limits.MAX_NAME_LENGTH} characters")
    return value


def _parse_config(text: str) -> Curriculum:
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"config_json is not valid JSON: {error}") from None
    return Curriculum(**keywords(data, "config_json"))


class Service:
    def __init__(self, runs: Runs) -> None:
        self._runs = runs

    async def CreateRun(self, request: pb.CreateRunRequest) -> pb.CreateRunResponse:
        config = await asyncio.to_thread(_parse_config, request.config_json)
        return pb.CreateRunResponse(run=_summary(await self._runs.create(request.run, config)))

    async def GetRun(self, request: pb.GetRunRequest) -> pb.GetRunResponse:
        async with self._runs.hold(request.run, request.epoch) as run:
            response = pb.GetRunResponse(run=_summary(run))
            if request.include_config:
                config = run.host.state.config
                response.config_json = await run.compute(lambda: json.dumps(config.to_dict()))
            if request.include_status:
                status = await run.compute(
                    lambda: run.host.status(min(request.top_levels, _MAX_TOP))
                )
                response.status.CopyFrom(
                    columns.encode_status(run.activity.annotate(status), run.namer)
                )
            return response

    async def ListRuns(self, request: pb.ListRunsRequest) -> pb.ListRunsResponse:
        return pb.ListRunsResponse(
            runs=[_summary(run) for _, run in sorted(self._runs.served.items())]
        )

    async def DeleteRun(self, request: pb.DeleteRunRequest) -> pb.DeleteRunResponse:
        await self._runs.delete(request.run, request.epoch)
        return pb.DeleteRunResponse()

    async def OpenWorker(self, request: pb.OpenWorkerRequest) -> pb.OpenWorkerResponse:
        if not request.session:
            raise InvalidArgumentError("session is empty; pass a random string")
        session = Session(request.worker, request.lanes, _short(request.session, "session"))
        async with self._runs.hold(request.run, request.epoch) as run:
            run.host.check_open(session)
            [(round, ordinals)] = await run.change([Entry.open_worker(session)])
            run.activity.heard(session.worker)
        logs.event("worker_opened", run=request.run, worker=session.worker, lanes=session.lanes)
        return pb.OpenWorkerResponse(round=round, next_ordinals=ordinals)

    async def AssignLevels(self, request: pb.AssignLevelsRequest) -> pb.AssignLevelsResponse:
        asked = (request.lanes, request.first_ordinals, request.counts)
        if max(map(len, asked)) > limits.MAX_DRAWS_PER_CALL:
            raise LimitError(f"one call may ask for at most {limits.MAX_DRAWS_PER_CALL:,} levels")
        lanes, firsts, counts = map(columns.array, asked)
        async with self._runs.hold(request.run, request.epoch) as run:
            session = run.host.check_session(request.worker, request.session)
            run.activity.heard(session.worker)
            got = await run.compute(
                lambda: run.host.assign(session, request.round, lanes, firsts, counts),
                int(counts.sum()),
            )
        return pb.AssignLevelsResponse(
            round=got.round,
            tickets=got.tickets.tolist(),
            levels=got.levels.tolist(),
            replays=got.replays.tolist(),
            names=run.namer(got.levels),
        )

    async def ReportResults(self, request: pb.ReportResultsRequest) -> pb.ReportResultsResponse:
        reports = Reports(
            columns.decode_outcomes(request.outcomes), columns.decode_fragments(request.fragments)
        )
        round, warnings = await self._runs.report(
            request.run, request.epoch, request.worker, request.session, reports
        )
        return pb.ReportResultsResponse(round=round, warnings=warnings)

    async def AdvanceRound(self, request: pb.AdvanceRoundRequest) -> pb.AdvanceRoundResponse:
        request_id = _short(request.request_id, "request_id")
        async with self._runs.hold(request.run, request.epoch) as run:
            result = run.host.answered(request_id)
            if result is None:
                [result] = await run.change([Entry.advance(request_id)])
                run.activity.advanced()
                run.log_warnings(result.warnings)
                logs.event("round_advanced", logging.DEBUG, run=request.run, round=result.round)
        episodes = columns.encode_outcomes(result.outcomes) if request.include_episodes else None
        return pb.AdvanceRoundResponse(
            round=result.round, warnings=result.warnings, episodes=episodes
        )

    async def ListLevels(self, request: pb.ListLevelsRequest) -> pb.ListLevelsResponse:
        token = request.page_token or "0"
        if not (token.isascii() and token.isdecimal() and len(token) < 10):
            raise InvalidArgumentError("page_token is not one that ListLevels returned")
        async with self._runs.hold(request.run, request.epoch) as run:
            state = run.host.state
            end = min(int(token) + min(request.page_size or 1000, _MAX_PAGE), len(state.levels))
            rows = await run.compute(
                lambda: columns.encode_rows(state.level_rows(np.arange(int(token), end)), run.namer)
            )
        return pb.ListLevelsResponse(
            rows=rows, next_page_token=str(end) if end < len(state.levels) else ""
        )

    async def ExportRun(self, request: pb.ExportRunRequest) -> bytes:
        async with self._runs.hold(request.run, request.epoch) as run:
            return await run.compute(run.host.state.snapshot)

    async def ImportRun(self, request: tuple[pb.ImportRunRequest, bytes]) -> pb.ImportRunResponse:
        head, blob = request
        run = await self._runs.restore(
            head.run, blob, _short(head.new_epoch, "new_epoch"), head.replace, head.epoch
        )
        return pb.ImportRunResponse(run=_summary(run))
