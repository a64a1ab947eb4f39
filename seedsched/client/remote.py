"""The link from a `Run` or `Worker` to a daemon."""

from __future__ import annotations

import json
import secrets
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from seedsched.client.connection import Connection
from seedsched.core import snapshot
from seedsched.core.catalog import Catalog
from seedsched.core.curriculum import Curriculum
from seedsched.core.digest import fingerprint
from seedsched.core.host import Session, check_epoch
from seedsched.core.levels import LevelSet, Pool
from seedsched.core.log_position import LogPosition
from seedsched.core.reports import Reports
from seedsched.core.state import Advanced, Assigned
from seedsched.core.status import Status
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
from seedsched.errors import SnapshotError
from seedsched.run.training import Training
from seedsched.transport import columns
from seedsched.v1 import scheduler_pb2 as pb


def import_run(
    connection: Connection, name: str, blob: bytes, replace: bool, old_epoch: str = ""
) -> pb.Run:
    if not isinstance(blob, bytes | bytearray | memoryview):
        raise SnapshotError(f"a snapshot is bytes, got {type(blob).__name__}")
    epoch = _epoch_after(old_epoch, bytes(blob)) if old_epoch else secrets.token_hex(16)

    def pieces() -> Iterator[pb.ImportRunRequest]:
        yield pb.ImportRunRequest(run=name, new_epoch=epoch, replace=replace, epoch=old_epoch)
        for start in range(0, len(blob), columns.CHUNK_BYTES):
            yield pb.ImportRunRequest(data=bytes(blob[start : start + columns.CHUNK_BYTES]))

    return connection.retry(lambda stub, **options: stub.ImportRun(pieces(), **options)).run


def _epoch_after(old_epoch: str, blob: bytes) -> str:
    """Return the same epoch to all ranks that load one state, so that none fences off another.

    The daemon takes all but the first for retries.
    """
    tree = snapshot.decode(blob)
    tree.pop("logged", None)  # a rank may have saved while another was still writing the log
    return fingerprint(old_epoch, tree)


class RemoteLink:
    in_process = False

    def __init__(self, connection: Connection, name: str, epoch: str = "") -> None:
        self._connection = connection
        self.name, self.epoch = name, epoch
        self.training = Training(LevelSet([]))
        self._fetch_config()

    def _fetch_config(self) -> None:
        found = self._get(include_config=True, tracks_levels=True)
        self.epoch, self.live = found.run.epoch, found.run.updates == "live"
        # Only the pools are parsed: a worker need not have the run's strategy installed.
        settings = json.loads(found.config_json)
        levels = LevelSet([Pool(**pool) for pool in settings.pop("levels")])
        self.catalog = Catalog.of(settings, levels, json.loads(found.catalog_json or "{}"))
        self.training.ever = self.catalog.ever
        self._settings = settings | {"levels": levels.pools}

    def _follow(self, generation: int) -> None:
        if generation > self.catalog.generation:
            self._fetch_config()

    def reachable(self) -> bool:
        return self._connection.answers()

    def synced(self) -> Catalog:
        self._follow(self._get().run.generation)
        return self.catalog

    def _get(self, **parts: Any) -> pb.GetRunResponse:
        request = pb.GetRunRequest(run=self.name, epoch=self.epoch, **parts)
        found = self._connection.call("GetRun", request)
        self.training.environments = tuple(found.environments_json)
        position = found.log_position_json
        self.logged = LogPosition.from_json(position) if position else None
        return found

    def config(self) -> Curriculum:
        return Curriculum(**self._settings)

    def revision(self, epoch: str, session: Session) -> None:
        return None

    def open_worker(self, session: Session) -> tuple[int, list[int]]:
        request = pb.OpenWorkerRequest(
            run=self.name,
            epoch=self.epoch,
            worker=session.worker,
            lanes=session.lanes,
            session=session.token,
        )
        response = self._connection.call("OpenWorker", request)
        return response.round, list(response.next_ordinals)

    def assign(
        self,
        epoch: str,
        session: Session,
        round: int,
        lanes: list[int],
        firsts: list[int],
        counts: list[int],
    ) -> Assigned:
        request = pb.AssignLevelsRequest(
            run=self.name,
            epoch=epoch,
            worker=session.worker,
            session=session.token,
            round=round,
            lanes=lanes,
            first_ordinals=firsts,
            counts=counts,
            tracks_levels=True,
        )
        got = self._connection.call("AssignLevels", request)
        self._follow(got.generation)
        tickets, levels = columns.array(got.tickets), columns.array(got.levels)
        return Assigned(got.round, tickets, levels, columns.array(got.replays, bool), got.reserved)

    def begin(self, epoch: str, level: int, unsent: set[int]) -> None:
        unsent.add(level)

    def report(
        self,
        epoch: str,
        session: Session | None,
        reports: Reports,
        begun: Collection[int] = (),
        idle_lanes: Collection[int] = (),
    ) -> tuple[int, list[str]]:
        outcomes, fragments, metrics = reports.outcomes, reports.fragments, self.catalog.metrics
        request = pb.ReportResultsRequest(
            run=self.name,
            epoch=epoch,
            worker=session.worker if session else 0,
            session=session.token if session else "",
            outcomes=columns.encode_outcomes(outcomes, metrics) if len(outcomes) else None,
            fragments=columns.encode_fragments(fragments) if len(fragments) else None,
            begun_levels=begun,
            idle_lanes=idle_lanes,
        )
        response = self._connection.call("ReportResults", request)
        return response.round, list(response.warnings)

    def advance(self, episodes: bool, round: int | None = None) -> Advanced:
        request = pb.AdvanceRoundRequest(
            run=self.name,
            epoch=self.epoch,
            # A daemon too old to know `round` still ends it once, because it knows the id.
            request_id=secrets.token_hex(16) if round is None else f"round {round}",
            round=round,
            include_episodes=episodes,
        )
        return self._advanced(self._connection.call("AdvanceRound", request))

    def unlogged(self) -> list[Advanced]:
        request = pb.ListUnloggedRoundsRequest(run=self.name, epoch=self.epoch)
        rounds = self._connection.call("ListUnloggedRounds", request).rounds
        return list(map(self._advanced, rounds))

    def _advanced(self, got: pb.AdvanceRoundResponse) -> Advanced:
        self._follow(got.generation)
        outcomes = columns.decode_outcomes(got.episodes, self.catalog.metrics)
        return Advanced(got.round, outcomes, list(got.warnings))

    def steer(self, command: Steer) -> list[str]:
        method, request = self._request_for(command)
        request.run, request.epoch = self.name, self.epoch
        request.request_id = secrets.token_hex(16)
        return list(self._connection.call(method, request).warnings)

    def _request_for(self, command: Steer) -> tuple[str, Any]:
        if isinstance(command, Pin):
            lane, levels = None if command.lane == ALL_LANES else command.lane, command.levels
            return "PinLevels", pb.PinLevelsRequest(
                worker=command.worker, lane=lane, levels=levels.tolist()
            )
        if isinstance(command, SetWeights):
            return "SetWeights", pb.SetWeightsRequest(
                levels=command.levels.tolist(), weights=command.weights.tolist()
            )
        if isinstance(command, Probe):
            outcomes = columns.encode_outcomes(command.outcomes, self.catalog.metrics)
            return "ReportProbes", pb.ReportProbesRequest(outcomes=outcomes)
        if isinstance(command, DescribeEnvironment):
            request = pb.DescribeEnvironmentRequest(environment_json=command.description)
            return "DescribeEnvironment", request
        if isinstance(command, MoveLog):
            return "MoveLog", pb.MoveLogRequest(position_json=command.position)
        assert isinstance(command, Reconfigure)
        return "ReconfigureRun", pb.ReconfigureRunRequest(config_json=json.dumps(command.changes))

    def round(self) -> int:
        return self._get().run.round

    def status(self, top: int) -> Status:
        found = self._get(include_status=True, top_levels=top)
        self._follow(found.run.generation)
        return columns.decode_status(found)

    def level_rows(self, retired: bool) -> Iterator[np.ndarray]:
        request = pb.ListLevelsRequest(
            run=self.name, epoch=self.epoch, page_size=1 << 15, include_retired=retired
        )
        while True:
            page = self._connection.call("ListLevels", request)
            self._follow(page.generation)
            yield columns.decode_rows(page.rows)
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def snapshot(self) -> bytes:
        request = pb.ExportRunRequest(run=self.name, epoch=self.epoch)
        return self._connection.retry(
            lambda stub, **options: b"".join(p.data for p in stub.ExportRun(request, **options))
        )

    def restore(self, blob: bytes) -> None:
        run = import_run(self._connection, self.name, blob, True, self.epoch)
        if run.round != snapshot.outline(blob)[0]["round"]:  # another handle loaded it, and went on
            check_epoch(self.name, run.epoch, self.epoch)
        self.epoch = run.epoch
        self._fetch_config()
