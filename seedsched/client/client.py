"""`Client`: the runs of one daemon."""

from __future__ import annotations

import contextlib
import json
import os
from dataclasses import dataclass

from seedsched.client.connection import Connection
from seedsched.client.remote import RemoteLink, import_run
from seedsched.config.curriculum import Config, ConfigLike
from seedsched.core.limits import check_run_name
from seedsched.errors import RunNotFoundError, StorageError
from seedsched.run import arguments
from seedsched.run.handle import Run
from seedsched.run.rows import RunStatus, run_status
from seedsched.v1 import access, columns
from seedsched.v1 import scheduler_pb2 as pb


@dataclass(frozen=True)
class RunInfo:
    name: str
    round: int
    levels: int
    episodes: int
    strategy: str
    updates: str


class Client:
    """Connects on first use. Calls ride out an outage for `timeout` seconds, then raise.

    `address`, the token and `tls_ca` default to SEEDSCHED_ADDRESS, SEEDSCHED_TOKEN or
    SEEDSCHED_TOKEN_FILE, and SEEDSCHED_TLS_CA. A client, its runs and its workers can be
    pickled and forked; a pickle holds the token only if it was passed as `token`.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        timeout: float = 60.0,
        token: str | None = None,
        token_file: access.PathLike | None = None,
        tls_ca: access.PathLike | None = None,
    ) -> None:
        self.address = address or os.environ.get(access.ADDRESS_VARIABLE) or access.DEFAULT_ADDRESS
        self._connection = Connection(self.address, timeout, token, token_file, tls_ca)

    def __repr__(self) -> str:
        return f"seedsched.Client({self.address!r})"

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def open_run(self, name: str, config: ConfigLike | None = None) -> Run:
        """Create the run, or attach to it if `config` is equal or left out."""
        check_run_name(name)
        if config is not None:
            text = json.dumps(Config.of(config).to_dict(), separators=(",", ":"))
            self._connection.call("CreateRun", pb.CreateRunRequest(run=name, config_json=text))
        return Run(RemoteLink(self._connection, name))

    def restore_run(self, name: str, blob: bytes, *, replace: bool = True) -> Run:
        """Create the run from a snapshot. Replacing a run fences off its older handles."""
        run = import_run(self._connection, check_run_name(name), blob, replace)
        return Run(RemoteLink(self._connection, name, run.epoch))

    def list_runs(self) -> list[RunInfo]:
        runs = self._connection.call("ListRuns", pb.ListRunsRequest()).runs
        return [RunInfo(r.name, r.round, r.levels, r.episodes, r.strategy, r.updates) for r in runs]

    def status(self, name: str, top: int = 10) -> RunStatus:
        """`open_run(name).status()`, without fetching the run's config."""
        top = arguments.whole("top", top, 0, 10_000)
        request = pb.GetRunRequest(run=check_run_name(name), include_status=True, top_levels=top)
        found = self._connection.call("GetRun", request)
        return run_status(
            name, columns.decode_status(found), columns.named_levels(found.status.top_levels)
        )

    def delete_run(self, name: str) -> None:
        request = pb.DeleteRunRequest(run=check_run_name(name))
        with contextlib.suppress(StorageError):  # a run that cannot be served can still be deleted
            request.epoch = self._connection.call("GetRun", pb.GetRunRequest(run=name)).run.epoch
        with contextlib.suppress(RunNotFoundError):  # an earlier try of this call deleted it
            self._connection.call("DeleteRun", request)
