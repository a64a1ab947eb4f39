"""The gRPC methods. Each returns its response or raises a seedsched error."""

from __future__ import annotations

import asyncio
import json
import logging

import numpy as np

from seedsched.core import limits
from seedsched.core.commands import Advance, OpenWorker, Report
from seedsched.core.curriculum import Curriculum
from seedsched.core.host import Host, Session
from seedsched.core.model import keywords
from seedsched.core.reports import Reports
from seedsched.core.state import Assigned
from seedsched.errors import ConfigError, InvalidArgumentError, LimitError
from seedsched.server import logs
from seedsched.server.roster import Roster
from seedsched.server.served import Served
from seedsched.transport import columns
from seedsched.v1 import scheduler_pb2 as pb

_MAX_PAGE = 1 << 16
_MAX_TOP = 10_000
_MAX_CONFIG_PARTS = 200_000  # lists and mappings; 64 stages of 1,024 pools have far fewer


def _summary(run: Served) -> pb.Run:
    glance = run.glance
    loading = None if run.loaded else "its strategy is still loading"
    return pb.Run(
        name=run.name,
        epoch=glance.epoch,
        round=glance.round,
        levels=glance.levels,
        episodes=glance.episodes,
        strategy=glance.strategy,
        updates=glance.updates,
        fault=(run.set_aside or run.busy or loading or run.strategy_failure or "")[:2000],
        set_aside=bool(run.set_aside),
    )


def _short(value: str, name: str) -> str:
    if len(value) > limits.MAX_NAME_LENGTH:
        raise InvalidArgumentError(f"{name} is longer than {limits.MAX_NAME_LENGTH} characters")
    return value


def _parse_config(text: str) -> Curriculum:
    # Parsing holds up every run, and takes thirty times the memory of text like "[{},{},...".
    if text.count("[") + text.count("{") > _MAX_CONFIG_PARTS:
        raise LimitError(
            f"config_json is past the limit of {_MAX_CONFIG_PARTS:,} JSON lists and mappings"
        )
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"config_json is not valid JSON: {error}") from None
    return Curriculum(**keywords(data, "config_json"))


class Service:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster

    async def CreateRun(self, request: pb.CreateRunRequest) -> pb.CreateRunResponse:
        config = await asyncio.to_thread(_parse_config, request.config_json)
        return pb.CreateRunResponse(run=_summary(await self._roster.create(request.run, config)))

    async def GetRun(self, request: pb.GetRunRequest) -> pb.GetRunResponse:
        run = self._roster.find(request.run, request.epoch)
        # A run that is set aside gives its config too: a client needs that to open and export it.
        known = run.config or run.stored_config if request.include_config else None
        if not request.include_status and (known or (run.loaded and not run.set_aside)):
            return await self._describe(run, request)
        async with self._roster.hold(request.run, request.epoch, wait=not request.no_wait) as run:
            response = await self._describe(run, request)
            if request.include_status:
                status = await run.read(lambda host: host.status(min(request.top_levels, _MAX_TOP)))
                if run.strategy_failure:
                    status.warnings.insert(0, run.strategy_failure)
                response.status.CopyFrom(
                    columns.encode_status(run.activity.annotate(status), run.namer)
                )
            return response

    async def _describe(self, run: Served, request: pb.GetRunRequest) -> pb.GetRunResponse:
        response = pb.GetRunResponse(run=_summary(run))
        if request.include_config:
            stored, config = run.stored_config, run.config
            response.config_json = await asyncio.to_thread(
                lambda: json.dumps(config.to_dict() if config else stored)
            )
        return response

    async def ListRuns(self, request: pb.ListRunsRequest) -> pb.ListRunsResponse:
        return pb.ListRunsResponse(
            runs=[_summary(run) for _, run in sorted(self._roster.served.items())]
        )

    async def DeleteRun(self, request: pb.DeleteRunRequest) -> pb.DeleteRunResponse:
        await self._roster.delete(request.run, request.epoch)
        return pb.DeleteRunResponse()

    async def OpenWorker(self, request: pb.OpenWorkerRequest) -> pb.OpenWorkerResponse:
        if not request.session:
            raise InvalidArgumentError("session is empty; pass a random string")
        session = Session(request.worker, request.lanes, _short(request.session, "session"))
        async with self._roster.hold(request.run, request.epoch) as run:
            [(round, ordinals)] = await run.change([OpenWorker(session)])
            run.activity.heard(session.worker)
        logs.event("worker_opened", run=request.run, worker=session.worker, lanes=session.lanes)
        return pb.OpenWorkerResponse(round=round, next_ordinals=ordinals)

    async def AssignLevels(self, request: pb.AssignLevelsRequest) -> pb.AssignLevelsResponse:
        asked = (request.lanes, request.first_ordinals, request.counts)
        if max(map(len, asked)) > limits.MAX_DRAWS_PER_CALL:
            raise LimitError(f"one call may ask for at most {limits.MAX_DRAWS_PER_CALL:,} levels")
        lanes, firsts, counts = map(columns.array, asked)

        def assign(host: Host) -> Assigned:
            session = host.check_session(request.worker, request.session)
            return host.assign(session, request.round, lanes, firsts, counts)

        async with self._roster.hold(request.run, request.epoch) as run:
            got = await run.read(assign, int(counts.sum()))
            run.activity.heard(request.worker)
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
        round, warnings = await self._roster.report(
            request.run, Report(reports, request.epoch, request.worker, request.session)
        )
        return pb.ReportResultsResponse(round=round, warnings=warnings)

    async def AdvanceRound(self, request: pb.AdvanceRoundRequest) -> pb.AdvanceRoundResponse:
        request_id = _short(request.request_id, "request_id")
        async with self._roster.hold(request.run, request.epoch) as run:
            result = None
            if request.HasField("round"):
                result = await run.read(lambda host: host.already_ended(request.round))
            if result is None:
                [result] = await run.change([Advance(request_id)])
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
        async with self._roster.hold(request.run, request.epoch) as run:
            total = run.glance.levels
            end = min(int(token) + min(request.page_size or 1000, _MAX_PAGE), total)
            page = np.arange(int(token), end)
            rows = await run.read(
                lambda host: columns.encode_rows(host.state.level_rows(page), run.namer)
            )
        return pb.ListLevelsResponse(rows=rows, next_page_token=str(end) if end < total else "")

    async def ExportRun(self, request: pb.ExportRunRequest) -> bytes:
        return await self._roster.export(request.run, request.epoch)

    async def ImportRun(self, request: tuple[pb.ImportRunRequest, bytes]) -> pb.ImportRunResponse:
        head, blob = request
        run = await self._roster.restore(
            head.run, blob, _short(head.new_epoch, "new_epoch"), head.replace, head.epoch
        )
        return pb.ImportRunResponse(run=_summary(run))
