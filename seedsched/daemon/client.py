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

_LEVELS_PER_PAGE = 1 << 15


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
    set_aside: bool = False  # the run is not served, but can be exported, replaced or deleted


class Client:
    """A connection to a daemon, through which you open its runs. It connects on first use.

        with seedsched.Client("127.0.0.1:7333") as client:
            run = client.open_run("first", "run.yaml")
            worker = run.worker(0, lanes=8)

    A client, its runs and its workers can be pickled and forked. No pickle holds a token.

    Args:
        address: HOST:PORT or unix:PATH. By default SEEDSCHED_ADDRESS, or 127.0.0.1:7333.
        timeout: The seconds for which a call retries during an outage, before it raises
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
            RunExistsError: The run exists with another config. A run that was reconfigured also
                accepts its first config. If an earlier job trained the run, `advance()` raises
                this error later.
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
                workers = frozenset(row.worker for row in link.status(top=0).workers)
                link.earlier_job = EarlierJob(link.epoch, workers)
            else:
                self._own_epochs.add(link.epoch)
        return Run(link)

    def restore_run(self, name: str, blob: bytes, *, replace: bool = False) -> Run:
        """Create the run `name` from `blob`, the bytes that `Run.snapshot()` returned.

        If the run exists, this raises `RunExistsError`. With `replace=True` the run is replaced,
        and its older handles raise `FencedError` from then on.
        """
        run = import_run(self._connection, check_run_name(name), blob, replace)
        link = RemoteLink(self._connection, name, run.epoch)
        link.loaded = True
        return Run(link)

    def list_runs(self) -> list[RunInfo]:
        """List the daemon's runs by name, including the runs that it has set aside."""
        runs = self._connection.call(lambda stub: stub.ListRuns, pb.ListRunsRequest()).runs
        return [
            RunInfo(
                name=run.name,
                round=run.round,
                levels=run.levels,
                episodes=run.episodes,
                strategy=run.strategy,
                updates=run.updates,
                fault=run.fault or None,
                set_aside=run.set_aside,
            )
            for run in runs
        ]

    def status(self, name: str, top: int = 10, *, wait: bool = True) -> RunStatus:
        """Return what `open_run(name).status(top)` would, fetching the config only once.

        With `wait=False`, raise `StorageError` rather than wait for a strategy that may be hung.
        """
        top = arguments.whole("top", top, 0, 10_000)
        check_run_name(name)
        if name in self._watched:
            with contextlib.suppress(FencedError):  # the run was replaced since
                return self._watched[name].status(top, wait)
        link = RemoteLink(self._connection, name)
        self._watched[name] = link
        return link.status(top, wait)

    def delete_run(self, name: str) -> None:
        """Delete a run with all its state. Raises `RunNotFoundError` if there is no such run."""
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
    """Send a snapshot to the daemon. `old_epoch` is the epoch of the handle that loads it."""
    if not isinstance(blob, bytes | bytearray | memoryview):
        raise SnapshotError(f"a snapshot is bytes, response {type(blob).__name__}")
    epoch = _epoch_after(old_epoch, bytes(blob)) if old_epoch else secrets.token_hex(16)

    def pieces() -> Iterator[pb.ImportRunRequest]:
        yield pb.ImportRunRequest(run=name, new_epoch=epoch, replace=replace, epoch=old_epoch)
        for start in range(0, len(blob), codec.CHUNK_BYTES):
            yield pb.ImportRunRequest(data=bytes(blob[start : start + codec.CHUNK_BYTES]))

    return connection.retry(lambda stub, *options: stub.ImportRun(pieces(), *options)).run


def _epoch_after(old_epoch: str, blob: bytes) -> str:
    """Return the epoch that a run gets when a handle of `old_epoch` loads this snapshot.

    All ranks that load one state get the same epoch, so no rank fences off another. The daemon
    treats every load after the first as a retry.
    """
    tree = restore.read(blob)
    del tree["steps"]  # a rank may have saved before the logging rank sent the count of steps
    return fingerprint(old_epoch, tree)


class RemoteLink:
    """The `Link` to a run in a daemon. Pickles store its attributes by name."""

    in_process = False
    loaded = False
    finishes_rounds = False

    def __init__(self, connection: Connection, name: str, epoch: str = "") -> None:
        """Fetch the run's config."""
        self._connection = connection
        self.name = name
        self.epoch = epoch
        self.training = Training(LevelSet([]), link=weakref.ref(self))
        self.reported_lengths = ReportedLengths()
        self.earlier_job: EarlierJob | None = None
        self.steps = StepCount()
        self.steps.start_from(self._fetch_config())

    def __setstate__(self, state: dict[str, object]) -> None:
        # Older pickles have no `steps`.
        vars(self).update({"steps": StepCount()} | state)

    def _fetch_config(self) -> Progress:
        request = pb.GetRunRequest(run=self.name, epoch=self.epoch, include_config=True)
        response = self._connection.call(lambda stub: stub.GetRun, request)
        self.epoch = response.run.epoch
        self.live = response.run.updates == "live"
        # Only the pools are parsed: a worker need not have the run's strategy installed.
        settings = json.loads(response.config_json)
        levels = LevelSet([Pool(**pool) for pool in settings.pop("levels")])
        self.catalog = Catalog.of(settings, levels, json.loads(response.catalog_json))
        self._settings = settings | {"levels": levels.pools}
        self._config: Curriculum | None = None
        self._needs: LearnerNeeds | None = None
        self._update_from(response)
        return _progress_in(response)

    def _refetch_if_reconfigured(self, generation: int) -> None:
        if generation > self.catalog.generation:
            self._fetch_config()

    def reachable(self) -> bool:
        return self._connection.answers()

    def synced(self) -> Catalog:
        self._get_run()
        return self.catalog

    def _get_run(
        self, *, include_status: bool = False, top_levels: int = 0, no_wait: bool = False
    ) -> pb.GetRunResponse:
        request = pb.GetRunRequest(
            run=self.name,
            epoch=self.epoch,
            include_status=include_status,
            top_levels=top_levels,
            no_wait=no_wait,
        )
        response = self._connection.call(lambda stub: stub.GetRun, request)
        self._refetch_if_reconfigured(response.run.generation)
        self._update_from(response)
        return response

    def _update_from(self, response: pb.GetRunResponse) -> None:
        """Keep the environments and the learner's needs, which come with every GetRun response."""
        self.training.ever = self.catalog.ever
        self.training.environments = tuple(response.environments_json)
        if (
            response.HasField("learner_needs")
            and response.run.generation == self.catalog.generation
        ):
            needs = response.learner_needs
            self._needs = LearnerNeeds(
                needs.score or None, needs.replays_only, needs.scores_unfinished
            )

    def config(self) -> Curriculum:
        if self._config is None:
            self._config = Curriculum(**self._settings)
        return self._config

    def learner_needs(self) -> LearnerNeeds:
        while self._needs is None:  # the run was still loading, and this call waits for it
            self._get_run()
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
        response = self._connection.call(lambda stub: stub.AssignLevels, request)
        self._refetch_if_reconfigured(response.generation)
        tickets = codec.array(response.tickets)
        level_ids = codec.array(response.levels)
        replays = codec.array(response.replays, bool)
        return Assigned(response.round, tickets, level_ids, replays, response.reserved)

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
        outcomes = reports.outcomes
        fragments = reports.fragments
        metrics = self.catalog.metrics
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
        response = self._connection.call(lambda stub: stub.AdvanceRound, request)
        self._refetch_if_reconfigured(response.generation)
        return codec.decode_round(response, self.catalog.metrics)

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
        response = self._connection.call(lambda stub: stub.FinishRound, request)
        if not response.HasField("ended"):
            return Missing(list(response.missing_workers), response.unopened_workers)
        self._refetch_if_reconfigured(response.ended.generation)
        return codec.decode_round(response.ended, self.catalog.metrics)

    def steer(self, command: Steer) -> list[str]:
        call = steering_calls.BY_COMMAND[type(command)]
        request = call.encode(command, self.catalog.metrics)
        request.run = self.name
        request.epoch = self.epoch
        request.request_id = secrets.token_hex(16)
        return list(self._connection.call(call.method, request).warnings)

    def progress(self) -> Progress:
        return _progress_in(self._get_run())

    def status(self, top: int, wait: bool = True) -> RunStatus:
        response = self._get_run(include_status=True, top_levels=top, no_wait=not wait)
        return codec.decode_status(response.status, self.catalog)

    def level_rows(self, retired: bool) -> Iterator[np.ndarray]:
        request = pb.ListLevelsRequest(
            run=self.name, epoch=self.epoch, page_size=_LEVELS_PER_PAGE, include_retired=retired
        )
        while True:
            page = self._connection.call(lambda stub: stub.ListLevels, request)
            self._refetch_if_reconfigured(page.generation)
            yield codec.decode_rows(page.rows)
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def probabilities(self) -> np.ndarray:
        request = pb.ListProbabilitiesRequest(run=self.name, epoch=self.epoch)
        pages = []
        while True:
            page = self._connection.call(lambda stub: stub.ListProbabilities, request)
            self._refetch_if_reconfigured(page.generation)
            pages.append(np.frombuffer(page.probabilities, "<f8"))
            if not page.more:
                return np.concatenate(pages)
            request.start += len(pages[-1])

    def snapshot(self) -> bytes:
        request = pb.ExportRunRequest(run=self.name, epoch=self.epoch)
        return self._connection.retry(
            lambda stub, *options: b"".join(
                piece.data for piece in stub.ExportRun(request, *options)
            )
        )

    def restore(self, blob: bytes) -> None:
        run = import_run(self._connection, self.name, blob, replace=True, old_epoch=self.epoch)
        if run.round != snapshot.outline(blob)["round"]:
            # Another handle has already loaded this snapshot, and has trained on from there.
            check_epoch(self.name, run.epoch, self.epoch)
        self.epoch = run.epoch
        self.loaded = True
        self.steps.start_from(self._fetch_config())


def _progress_in(response: pb.GetRunResponse) -> Progress:
    return Progress(
        response.run.round,
        response.env_steps,
        tuple(response.histories),
        response.workers,
        response.lanes,
    )
