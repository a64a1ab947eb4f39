"""`Client`, and the backend through which its runs and workers call the daemon."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import secrets
import weakref
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from seedsched.config.config import Config, ConfigLike
from seedsched.config.training import Training
from seedsched.core import snapshot
from seedsched.core.barrier import Arrival, Missing
from seedsched.core.commands import Steer, Steps
from seedsched.core.config import Curriculum
from seedsched.core.hashing import fingerprint
from seedsched.core.level_ids import Catalog
from seedsched.core.levels import LevelSet, Pool
from seedsched.core.limits import check_run_name
from seedsched.core.registry import LearnerNeeds
from seedsched.core.reports import Reports
from seedsched.core.run_host import Session, check_epoch
from seedsched.core.run_state import Advanced, Assigned, Progress
from seedsched.daemon import access, codec, steering_calls
from seedsched.daemon.connection import Connection
from seedsched.daemon.credentials import Credentials
from seedsched.errors import FencedError, RunNotFoundError, SnapshotError, StorageError
from seedsched.run import arguments, restore
from seedsched.run.link import WAIT_SECONDS, EarlierJob, ReportedLengths, StepCount
from seedsched.run.rows import RunStatus
from seedsched.run.run import Run
from seedsched.v1 import scheduler_pb2 as pb


@dataclass(frozen=True)
class RunInfo:
    """A run, as `Client.list_runs()` lists it."""

    name: str
    round: int
    levels: int
    episodes: int
    strategy: str
    updates: str
    fault: str | None = None  # what is wrong with the run, if anything
    set_aside: bool = False  # it is not served, but can be exported, replaced or deleted


class Client:
    """A connection to a daemon, through which you open its runs. It connects on first use.

        with seedsched.Client("127.0.0.1:7333") as client:
            run = client.open_run("first", "run.yaml")
            worker = run.worker(0, lanes=8)

    A client, its runs and its workers can be pickled and forked. No pickle holds a token.

    Args:
        address: HOST:PORT or unix:PATH. By default SEEDSCHED_ADDRESS, or 127.0.0.1:7333.
        timeout: The seconds for which a call retries during an outage. It then raises
            `DaemonUnavailableError`.
        token: The token that the daemon was given, if any. By default SEEDSCHED_TOKEN.
        token_file: A file that holds the token. By default SEEDSCHED_TOKEN_FILE.
        tls_ca: The certificate that the daemon was given, if any. By default SEEDSCHED_TLS_CA.
        allow_unencrypted: Call another machine without TLS. SEEDSCHED_ALLOW_UNENCRYPTED=1 does too.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        timeout: float = 60.0,
        token: str | None = None,
        token_file: access.PathLike | None = None,
        tls_ca: access.PathLike | None = None,
        allow_unencrypted: bool = False,
    ) -> None:
        self.address = address or os.environ.get(access.ADDRESS_VARIABLE) or access.DEFAULT_ADDRESS
        credentials = Credentials(token, token_file, tls_ca, allow_unencrypted)
        self._connection = Connection(self.address, timeout, credentials)

    @property
    def credentials(self) -> Credentials:
        """The token and the certificate that this client uses."""
        return self._connection.credentials

    @functools.cached_property
    def _own_epochs(self) -> set[str]:
        """The epochs of the runs that this client opened before their first round had ended."""
        return set()

    @functools.cached_property
    def _watched(self) -> dict[str, RemoteLink]:
        """The runs that `status` was asked about, so that their configs are fetched once."""
        return {}

    def __repr__(self) -> str:
        return f"seedsched.Client({self.address!r})"

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the socket. The runs stay on the daemon, and a later call connects again."""
        self._connection.close()

    def open_run(self, name: str, config: ConfigLike | None = None) -> Run:
        """Create the run `name`, or attach to it if it exists.

        Args:
            name: 1 to 128 printable characters.
            config: A `Config`, a mapping of its keys, or the path of a YAML file. Leave it out
                to attach to a run that must already exist.

        Raises:
            RunExistsError: The run exists with another config. If it was reconfigured, the config
                that it began with still fits. `advance()` raises it if an earlier job trained it.
            RunNotFoundError: There is no such run, and no config was given.
            LimitError: The daemon has no room for the run.
        """
        check_run_name(name)
        if config is not None:
            text = json.dumps(Config.of(config).to_dict(), separators=(",", ":"))
            self._connection.call(
                lambda stub: stub.CreateRun, pb.CreateRunRequest(run=name, config_json=text)
            )
        link = RemoteLink(self._connection, name)
        if config is not None and link.epoch not in self._own_epochs:
            if link.progress().round:
                workers = frozenset(each.worker for each in link.status(0).workers)
                link.earlier_job = EarlierJob(link.epoch, workers)
            else:
                self._own_epochs.add(link.epoch)
        return Run(link)

    def restore_run(self, name: str, blob: bytes, *, replace: bool = False) -> Run:
        """Create the run `name` from `blob`, the bytes that `Run.snapshot()` returned.

        If it exists, this raises `RunExistsError`. With `replace=True` it is replaced, and its
        older handles raise `FencedError` from then on.
        """
        run = import_run(self._connection, check_run_name(name), blob, replace)
        link = RemoteLink(self._connection, name, run.epoch)
        link.loaded = True
        return Run(link)

    def list_runs(self) -> list[RunInfo]:
        """List the daemon's runs by name, those that it has set aside included."""
        runs = self._connection.call(lambda stub: stub.ListRuns, pb.ListRunsRequest()).runs
        return [
            RunInfo(
                r.name,
                r.round,
                r.levels,
                r.episodes,
                r.strategy,
                r.updates,
                r.fault or None,
                r.set_aside,
            )
            for r in runs
        ]

    def status(self, name: str, top: int = 10, *, wait: bool = True) -> RunStatus:
        """Return what `open_run(name).status(top)` would, fetching the config only once.

        With `wait=False`, raise `StorageError` rather than wait for a strategy that may be hung.
        """
        top = arguments.whole("top", top, 0, 10_000)
        if check_run_name(name) in self._watched:
            with contextlib.suppress(FencedError):  # the run was replaced since
                return self._watched[name].status(top, wait)
        link = self._watched[name] = RemoteLink(self._connection, name)
        return link.status(top, wait)

    def delete_run(self, name: str) -> None:
        """Delete a run with all its state. Raises `RunNotFoundError` if there is none."""
        request = pb.DeleteRunRequest(run=check_run_name(name))
        with contextlib.suppress(StorageError):  # a run that cannot be served can still be deleted
            request.epoch = self._connection.call(
                lambda stub: stub.GetRun, pb.GetRunRequest(run=name, no_wait=True)
            ).run.epoch
        with contextlib.suppress(RunNotFoundError):  # an earlier try of this call deleted it
            self._connection.call(lambda stub: stub.DeleteRun, request)


def import_run(
    connection: Connection, name: str, blob: bytes, replace: bool, old_epoch: str = ""
) -> pb.Run:
    if not isinstance(blob, bytes | bytearray | memoryview):
        raise SnapshotError(f"a snapshot is bytes, got {type(blob).__name__}")
    epoch = _epoch_after(old_epoch, bytes(blob)) if old_epoch else secrets.token_hex(16)

    def pieces() -> Iterator[pb.ImportRunRequest]:
        yield pb.ImportRunRequest(run=name, new_epoch=epoch, replace=replace, epoch=old_epoch)
        for start in range(0, len(blob), codec.CHUNK_BYTES):
            yield pb.ImportRunRequest(data=bytes(blob[start : start + codec.CHUNK_BYTES]))

    return connection.retry(lambda stub, *options: stub.ImportRun(pieces(), *options)).run


def _epoch_after(old_epoch: str, blob: bytes) -> str:
    """Return the same epoch to all ranks that load one state, so that none fences off another.

    The daemon takes all but the first for retries.
    """
    tree = restore.read(blob)
    del tree["steps"]  # a rank may have saved before the one with the log gave them
    return fingerprint(old_epoch, tree)


class RemoteLink:
    in_process = False
    loaded = False
    finishes_rounds = False

    def __init__(self, connection: Connection, name: str, epoch: str = "") -> None:
        """Fetch the run's config."""
        self._connection = connection
        self.name, self.epoch = name, epoch
        self.training = Training(LevelSet([]), link=weakref.ref(self))
        self.reported_lengths = ReportedLengths()
        self.earlier_job: EarlierJob | None = None
        self.steps = StepCount()
        self.steps.start_from(self._fetch_config())

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"steps": StepCount()} | state)

    def _fetch_config(self) -> Progress:
        request = pb.GetRunRequest(run=self.name, epoch=self.epoch, include_config=True)
        found = self._connection.call(lambda stub: stub.GetRun, request)
        self.epoch, self.live = found.run.epoch, found.run.updates == "live"
        # Only the pools are parsed: a worker need not have the run's strategy installed.
        settings = json.loads(found.config_json)
        levels = LevelSet([Pool(**pool) for pool in settings.pop("levels")])
        self.catalog = Catalog.of(settings, levels, json.loads(found.catalog_json))
        self._settings = settings | {"levels": levels.pools}
        self._config: Curriculum | None = None
        self._needs: LearnerNeeds | None = None
        self._note(found)
        return _progress_in(found)

    def _follow(self, generation: int) -> None:
        if generation > self.catalog.generation:
            self._fetch_config()

    def reachable(self) -> bool:
        return self._connection.answers()

    def synced(self) -> Catalog:
        self._get()
        return self.catalog

    def _get(self, **parts: Any) -> pb.GetRunResponse:
        request = pb.GetRunRequest(run=self.name, epoch=self.epoch, **parts)
        found = self._connection.call(lambda stub: stub.GetRun, request)
        self._follow(found.run.generation)
        self._note(found)
        return found

    def _note(self, found: pb.GetRunResponse) -> None:
        """Keep what every answer of GetRun tells."""
        self.training.ever = self.catalog.ever
        self.training.environments = tuple(found.environments_json)
        if found.HasField("learner_needs") and found.run.generation == self.catalog.generation:
            needs = found.learner_needs
            self._needs = LearnerNeeds(
                needs.score or None, needs.replays_only, needs.scores_unfinished
            )

    def config(self) -> Curriculum:
        if self._config is None:
            self._config = Curriculum(**self._settings)
        return self._config

    def learner_needs(self) -> LearnerNeeds:
        while self._needs is None:  # the run was still loading, and this call waits for it
            self._get()
        return self._needs

    def revision(self, epoch: str, session: Session) -> None:
        return None

    def open_worker(self, session: Session) -> tuple[int, list[int]]:
        request = pb.OpenWorkerRequest(
            run=self.name,
            epoch=self.epoch,
            worker=session.worker,
            lanes=session.lanes,
            session=session.session_id,
        )
        response = self._connection.call(lambda stub: stub.OpenWorker, request)
        return response.round, list(response.next_ordinals)

    def assign(
        self,
        epoch: str,
        session: Session,
        round: int,
        lanes: np.ndarray,
        firsts: np.ndarray,
        counts: np.ndarray,
        ahead: bool,
    ) -> Assigned:
        request = pb.AssignLevelsRequest(
            run=self.name,
            epoch=epoch,
            worker=session.worker,
            session=session.session_id,
            round=round,
            lanes=lanes.tolist(),
            first_ordinals=firsts.tolist(),
            counts=counts.tolist(),
            ahead=ahead,
            omit_names=True,
        )
        got = self._connection.call(lambda stub: stub.AssignLevels, request)
        self._follow(got.generation)
        tickets, levels = codec.array(got.tickets), codec.array(got.levels)
        return Assigned(got.round, tickets, levels, codec.array(got.replays, bool), got.reserved)

    def begin(self, epoch: str, levels: Iterable[int], unsent: set[int]) -> None:
        unsent.update(levels)

    def report(
        self,
        epoch: str,
        session: Session | None,
        reports: Reports,
        started: Collection[int] = (),
        idle_lanes: Collection[int] = (),
    ) -> tuple[int, list[str]]:
        outcomes, fragments, metrics = reports.outcomes, reports.fragments, self.catalog.metrics
        request = pb.ReportResultsRequest(
            run=self.name,
            epoch=epoch,
            worker=session.worker if session else 0,
            session=session.session_id if session else "",
            outcomes=codec.encode_outcomes(outcomes, metrics) if len(outcomes) else None,
            fragments=codec.encode_fragments(fragments) if len(fragments) else None,
            begun_levels=started,
            idle_lanes=idle_lanes,
        )
        response = self._connection.call(lambda stub: stub.ReportResults, request)
        return response.round, list(response.warnings)

    def advance(self, episodes: bool, round: int | None, steps: Steps) -> Advanced:
        request = pb.AdvanceRoundRequest(
            run=self.name,
            epoch=self.epoch,
            request_id=secrets.token_hex(16),
            round=round,
            include_episodes=episodes,
            env_steps=steps.total,
            counted_lanes=steps.lanes,
        )
        got = self._connection.call(lambda stub: stub.AdvanceRound, request)
        self._follow(got.generation)
        return codec.decode_round(got, self.catalog.metrics)

    def finish_round(self, epoch: str, arrival: Arrival, episodes: bool) -> Advanced | Missing:
        request = pb.FinishRoundRequest(
            run=self.name,
            epoch=epoch,
            worker=arrival.worker,
            session=arrival.session_id,
            round=arrival.round,
            workers=arrival.workers,
            wait_seconds=min(WAIT_SECONDS, self._connection.timeout / 4),
            include_episodes=episodes,
            new_steps=arrival.new_steps,
            found_trained=arrival.found_trained,
        )
        got = self._connection.call(lambda stub: stub.FinishRound, request)
        if not got.HasField("ended"):
            return Missing(list(got.missing_workers), got.unopened_workers)
        self._follow(got.ended.generation)
        return codec.decode_round(got.ended, self.catalog.metrics)

    def steer(self, command: Steer) -> list[str]:
        call = steering_calls.BY_COMMAND[type(command)]
        request = call.encode(command, self.catalog.metrics)
        request.run, request.epoch = self.name, self.epoch
        request.request_id = secrets.token_hex(16)
        return list(self._connection.call(call.method, request).warnings)

    def progress(self) -> Progress:
        return _progress_in(self._get())

    def status(self, top: int, wait: bool = True) -> RunStatus:
        found = self._get(include_status=True, top_levels=top, no_wait=not wait)
        return codec.decode_status(found.status, self.catalog)

    def level_rows(self, retired: bool) -> Iterator[np.ndarray]:
        request = pb.ListLevelsRequest(
            run=self.name, epoch=self.epoch, page_size=1 << 15, include_retired=retired
        )
        while True:
            page = self._connection.call(lambda stub: stub.ListLevels, request)
            self._follow(page.generation)
            yield codec.decode_rows(page.rows)
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def probabilities(self) -> np.ndarray:
        request, pages = pb.ListProbabilitiesRequest(run=self.name, epoch=self.epoch), []
        while True:
            page = self._connection.call(lambda stub: stub.ListProbabilities, request)
            self._follow(page.generation)
            pages.append(np.frombuffer(page.probabilities, "<f8"))
            if not page.more:
                return np.concatenate(pages)
            request.start += len(pages[-1])

    def snapshot(self) -> bytes:
        request = pb.ExportRunRequest(run=self.name, epoch=self.epoch)
        return self._connection.retry(
            lambda stub, *options: b"".join(p.data for p in stub.ExportRun(request, *options))
        )

    def restore(self, blob: bytes) -> None:
        run = import_run(self._connection, self.name, blob, True, self.epoch)
        if run.round != snapshot.outline(blob)["round"]:  # another handle loaded it, and went on
            check_epoch(self.name, run.epoch, self.epoch)
        self.epoch, self.loaded = run.epoch, True
        self.steps.start_from(self._fetch_config())


def _progress_in(got: pb.GetRunResponse) -> Progress:
    return Progress(got.run.round, got.env_steps, tuple(got.histories), got.workers, got.lanes)
