"""The gRPC methods. Each returns its response or raises a seedsched error."""

from __future__ import annotations

import asyncio
import dataclasses
import json
import logging
from collections.abc import Sequence
from typing import Any, TypeAlias

from seedsched.core import limits
from seedsched.core.commands import Advance, Begin, OpenWorker, Report
from seedsched.core.curriculum import Curriculum, without_columns
from seedsched.core.host import Host, Session
from seedsched.core.levels import LevelSet, Pool
from seedsched.core.log_position import LogPosition
from seedsched.core.model import keywords
from seedsched.core.reports import Reports
from seedsched.core.state import Assigned
from seedsched.core.steering import ALL_LANES
from seedsched.core.steering_commands import (
    DescribeEnvironment,
    MoveLog,
    Pin,
    Probe,
    Reconfigure,
    SetWeights,
    Steer,
)
from seedsched.errors import ConfigError, InvalidArgumentError, LimitError
from seedsched.server import logs
from seedsched.server.roster import Roster
from seedsched.server.served import Served
from seedsched.transport import columns
from seedsched.v1 import scheduler_pb2 as pb

_MAX_PAGE = 1 << 16
_MAX_TOP = 10_000
_MAX_CONFIG_PARTS = 200_000  # lists and mappings; 64 stages of 1,024 pools have far fewer
SteeringRequest: TypeAlias = (
    "pb.PinLevelsRequest | pb.SetWeightsRequest | pb.ReconfigureRunRequest | pb.ReportProbesRequest"
    " | pb.DescribeEnvironmentRequest | pb.MoveLogRequest"
)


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
        generation=glance.generation,
    )


def _short(value: str, name: str) -> str:
    if len(value) > limits.MAX_NAME_LENGTH:
        raise InvalidArgumentError(f"{name} is longer than {limits.MAX_NAME_LENGTH} characters")
    return value


def _parse_keys(text: str) -> dict[str, Any]:
    # Parsing holds up every run, and takes thirty times the memory of text like "[{},{},...".
    if text.count("[") + text.count("{") > _MAX_CONFIG_PARTS:
        raise LimitError(
            f"config_json is past the limit of {_MAX_CONFIG_PARTS:,} JSON lists and mappings"
        )
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"config_json is not valid JSON: {error}") from None
    return keywords(data, "config_json")


def _by_number(config: dict[str, Any], history: dict[str, Any]) -> dict[str, Any]:
    """The config for a client of an earlier release, which takes a number for an index in it."""
    if not history.get("pools"):
        return without_columns(config)
    total = len(LevelSet([Pool(**pool) for pool in history["pools"]]))
    return config | {"levels": history["pools"], "budget": max(total, config["budget"])}


class Service:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster

    async def CreateRun(self, request: pb.CreateRunRequest) -> pb.CreateRunResponse:
        config = await asyncio.to_thread(lambda: Curriculum(**_parse_keys(request.config_json)))
        return pb.CreateRunResponse(run=_summary(await self._roster.create(request.run, config)))

    async def GetRun(self, request: pb.GetRunRequest) -> pb.GetRunResponse:
        run = self._roster.find(request.run, request.epoch)
        # A run that is set aside gives its config too: a client needs that to open and export it.
        known = run.described if request.include_config else None
        if not request.include_status and (known or run.loaded):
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
        response = pb.GetRunResponse(run=_summary(run), environments_json=run.glance.environments)
        if run.glance.logged is not None:
            response.log_position_json = run.glance.logged.to_json()
        if request.include_config:
            described = run.described
            assert described is not None

            def spell_out() -> None:
                config, history = described()
                shown = config if request.tracks_levels else _by_number(config, history)
                response.config_json = json.dumps(shown)
                response.catalog_json = json.dumps(history) if history else ""

            await asyncio.to_thread(spell_out)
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

        def assign(host: Host) -> tuple[Assigned, Begin | None]:
            session = host.check_session(request.worker, request.session)
            got = host.assign(session, request.round, lanes, firsts, counts, request.tracks_levels)
            at_once = 1 if request.tracks_levels else len(got.levels)
            return got, Begin.of_draws(host, session.worker, got, at_once)

        async with self._roster.hold(request.run, request.epoch) as run:
            got, begin = await run.read(assign, int(counts.sum()))
            if begin is not None:
                await run.change([begin])
            run.activity.heard(request.worker)
        return pb.AssignLevelsResponse(
            round=got.round,
            tickets=got.tickets.tolist(),
            levels=got.levels.tolist(),
            replays=got.replays.tolist(),
            names=run.namer(got.levels, got.tickets),
            generation=run.glance.generation,
            reserved=begin is not None and len(begin.reserved) > 0,
        )

    async def ReportResults(self, request: pb.ReportResultsRequest) -> pb.ReportResultsResponse:
        metrics = self._metrics(request.run) if request.outcomes.metrics else ()
        reports = Reports(
            columns.decode_outcomes(request.outcomes, metrics),
            columns.decode_fragments(request.fragments),
        )
        report, begin = Report(reports, request.epoch, request.worker, request.session), None
        if request.begun_levels or request.idle_lanes:
            idle = columns.array(request.idle_lanes if request.session else ())
            begin = Begin(request.worker, columns.array(request.begun_levels), idle_lanes=idle)
        round, warnings = await self._roster.report(request.run, report, begin)
        return pb.ReportResultsResponse(round=round, warnings=warnings)

    def _metrics(self, name: str) -> Sequence[str]:
        return self._roster.find(name).glance.metrics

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
        response = pb.AdvanceRoundResponse(
            round=result.round, warnings=result.warnings, generation=run.glance.generation
        )
        if request.include_episodes:
            response.episodes.CopyFrom(columns.encode_outcomes(result.outcomes, run.glance.metrics))
        return response

    async def PinLevels(self, request: pb.PinLevelsRequest) -> pb.PinLevelsResponse:
        lane = request.lane if request.HasField("lane") else ALL_LANES
        command = Pin(request.worker, lane, columns.array(request.levels))
        return pb.PinLevelsResponse(warnings=await self._steer(request, command))

    async def SetWeights(self, request: pb.SetWeightsRequest) -> pb.SetWeightsResponse:
        command = SetWeights(columns.array(request.levels), columns.array(request.weights, float))
        return pb.SetWeightsResponse(warnings=await self._steer(request, command))

    async def ReconfigureRun(self, request: pb.ReconfigureRunRequest) -> pb.ReconfigureRunResponse:
        command = Reconfigure(await asyncio.to_thread(_parse_keys, request.config_json))
        return pb.ReconfigureRunResponse(warnings=await self._steer(request, command))

    async def ReportProbes(self, request: pb.ReportProbesRequest) -> pb.ReportProbesResponse:
        request.outcomes.tickets[:] = [0] * len(request.outcomes.levels)
        command = Probe(columns.decode_outcomes(request.outcomes, self._metrics(request.run)))
        return pb.ReportProbesResponse(warnings=await self._steer(request, command))

    async def DescribeEnvironment(
        self, request: pb.DescribeEnvironmentRequest
    ) -> pb.DescribeEnvironmentResponse:
        command = DescribeEnvironment(request.environment_json)
        return pb.DescribeEnvironmentResponse(warnings=await self._steer(request, command))

    async def MoveLog(self, request: pb.MoveLogRequest) -> pb.MoveLogResponse:
        command = MoveLog(LogPosition.from_json(request.position_json).to_json())
        return pb.MoveLogResponse(warnings=await self._steer(request, command))

    async def ListUnloggedRounds(
        self, request: pb.ListUnloggedRoundsRequest
    ) -> pb.ListUnloggedRoundsResponse:
        def encode(host: Host) -> list[pb.AdvanceRoundResponse]:
            return [
                pb.AdvanceRoundResponse(
                    round=each.round,
                    episodes=columns.encode_outcomes(each.outcomes, host.state.config.metrics),
                    generation=host.state.catalog.generation,
                )
                for each in host.unlogged
            ]

        async with self._roster.hold(request.run, request.epoch) as run:
            return pb.ListUnloggedRoundsResponse(rounds=await run.read(encode))

    async def _steer(self, request: SteeringRequest, command: Steer) -> list[str]:
        command = dataclasses.replace(command, request_id=_short(request.request_id, "request_id"))
        async with self._roster.hold(request.run, request.epoch) as run:
            if isinstance(command, Reconfigure):
                warnings = await run.reconfigure(command)
            else:
                [warnings] = await run.change([command])
        level = logging.INFO if isinstance(command, Reconfigure) else logging.DEBUG
        logs.event("run_steered", level, run=request.run, change=command.kind)
        return warnings

    async def ListLevels(self, request: pb.ListLevelsRequest) -> pb.ListLevelsResponse:
        token = request.page_token or "0"
        if not (token.isascii() and token.isdecimal() and len(token) < 10):
            raise InvalidArgumentError("page_token is not one that ListLevels returned")
        start, size = int(token), min(request.page_size or 1000, _MAX_PAGE)

        def page(host: Host) -> pb.ListLevelsResponse:
            rows, total = host.state.listing(start, size, request.include_retired)
            return pb.ListLevelsResponse(
                rows=columns.encode_rows(rows, run.namer),
                next_page_token=str(start + size) if start + size < total else "",
                generation=host.state.catalog.generation,
            )

        async with self._roster.hold(request.run, request.epoch) as run:
            return await run.read(page)

    async def ExportRun(self, request: pb.ExportRunRequest) -> bytes:
        return await self._roster.export(request.run, request.epoch)

    async def ImportRun(self, request: tuple[pb.ImportRunRequest, bytes]) -> pb.ImportRunResponse:
        head, blob = request
        run = await self._roster.restore(
            head.run, blob, _short(head.new_epoch, "new_epoch"), head.replace, head.epoch
        )
        return pb.ImportRunResponse(run=_summary(run))
