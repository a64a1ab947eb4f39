"""`Client`: the runs of one daemon."""

from __future__ import annotations

import contextlib
import json
import os
from dataclasses import dataclass

from seedsched.client.connection import Connection
from seedsched.client.credentials import Credentials
from seedsched.client.remote import RemoteLink, import_run
from seedsched.config.curriculum import Config, ConfigLike
from seedsched.core.limits import check_run_name
from seedsched.errors import RunNotFoundError, StorageError
from seedsched.run import arguments
from seedsched.run.handle import Run
from seedsched.run.rows import Naming, RunStatus, run_status
from seedsched.transport import access, columns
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
    def _credentials(self) -> Credentials:
        return self._connection.credentials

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
                that it began with still fits.
            RunNotFoundError: There is no such run, and no config was given.
            LimitError: The daemon has no room for the run.
        """
        check_run_name(name)
        if config is not None:
            text = json.dumps(Config.of(config).to_dict(), separators=(",", ":"))
            self._connection.call("CreateRun", pb.CreateRunRequest(run=name, config_json=text))
        run = Run(RemoteLink(self._connection, name))
        run._link.training.opened_with(config)
        if config is not None and run.round:
            run._found_trained = run._link.epoch
        return run

    def restore_run(self, name: str, blob: bytes, *, replace: bool = False) -> Run:
        """Create the run `name` from `blob`, the bytes that `Run.snapshot()` returned.

        If it exists, this raises `RunExistsError`. With `replace=True` it is replaced, and its
        older handles raise `FencedError` from then on.
        """
        run = import_run(self._connection, check_run_name(name), blob, replace)
        return Run(RemoteLink(self._connection, name, run.epoch))

    def list_runs(self) -> list[RunInfo]:
        """List the daemon's runs by name, those that it has set aside included."""
        runs = self._connection.call("ListRuns", pb.ListRunsRequest()).runs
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
        """Return what `open_run(name).status(top)` would, without fetching the run's config.

        With `wait=False`, raise `StorageError` rather than wait for a strategy that may be hung.
        """
        top = arguments.whole("top", top, 0, 10_000)
        request = pb.GetRunRequest(
            run=check_run_name(name), include_status=True, top_levels=top, no_wait=not wait
        )
        found = self._connection.call("GetRun", request)
        levels = columns.named_levels(found.status)
        metrics = columns.metric_names(found.status.top_levels)
        return run_status(name, columns.decode_status(found), Naming(levels, metrics))

    def delete_run(self, name: str) -> None:
        """Delete a run with all its state. Raises `RunNotFoundError` if there is none."""
        request = pb.DeleteRunRequest(run=check_run_name(name))
        with contextlib.suppress(StorageError):  # a run that cannot be served can still be deleted
            request.epoch = self._connection.call(
                "GetRun", pb.GetRunRequest(run=name, no_wait=True)
            ).run.epoch
        with contextlib.suppress(RunNotFoundError):  # an earlier try of this call deleted it
            self._connection.call("DeleteRun", request)
