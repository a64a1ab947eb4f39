"""A training job's run, and the daemon that a job starts if it was given no address."""

from __future__ import annotations

import atexit
import secrets
import shutil
import tempfile
import threading
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import ray

from seedsched.config import Config
from seedsched.core.limits import MAX_NAME_LENGTH
from seedsched.daemon import access
from seedsched.daemon.client import Client
from seedsched.daemon.launch import Daemon
from seedsched.errors import SeedschedError, SeedschedWarning
from seedsched.rllib.plan import CurriculumOptions

_MAX_RESTARTS_PER_MINUTE = 5


class TuneTrial(NamedTuple):
    name: str
    folder: Path | None  # None if Tune stores it in the cloud


class Job:
    """A job's client and run. If the requested name is taken, the job opens a run of another name.

    Attributes:
        taken_name: The requested name, if another job's run has it. Restoring a checkpoint takes
            that run over. Training without a restore gives the name up.
    """

    def __init__(
        self, curriculum: Config, options: CurriculumOptions, trial_id: str | None
    ) -> None:
        self.daemon: OwnDaemon | None = None
        self.taken_name: str | None = None
        if options.address is not None:
            self.client = Client(
                options.address,
                timeout=options.timeout,
                # Runners on other nodes have neither this process's environment nor its files.
                token=access.find_token(None, options.token_file),
                tls_ca=options.tls_ca,
            )
        else:
            live_nodes = [node for node in ray.nodes() if node["Alive"]]
            host = "127.0.0.1" if len(live_nodes) <= 1 else ray.util.get_node_ip_address()
            self.daemon = OwnDaemon(access.join_address(host, 0))
            self.client = self.daemon.client(options.timeout)
        try:
            if trial_id:
                name = _unique(f"{options.run_name or 'rllib'}-{trial_id}")
            elif options.run_name is None:
                name = _unique("rllib")
            else:
                name = options.run_name
            self.run = self.client.open_run(name, curriculum)
            status = self.run.status(top=0)
            if status.round or status.episodes or status.pending or status.workers:
                self.taken_name = name
                self.run = self.client.open_run(_unique(name), curriculum)
        except BaseException:
            self.close()
            raise

    def restore(self, snapshot: bytes) -> None:
        current_name = self.run.name
        self.run = self.client.restore_run(self.taken_name or current_name, snapshot, replace=True)
        if self.taken_name is not None:
            self.client.delete_run(current_name)
            self.taken_name = None

    def begin_training(self) -> None:
        if self.taken_name is not None:
            taken = self.taken_name
            self.taken_name = None
            warnings.warn(
                f"the daemon's run {taken!r} is another job's, so this job trains the new run "
                f"{self.run.name!r}. To continue {taken!r}, restore its checkpoint first",
                SeedschedWarning,
                stacklevel=2,
            )

    def close(self) -> None:
        self.client.close()
        if self.daemon is not None:
            self.daemon.stop()


def _unique(name: str) -> str:
    suffix = f"-{secrets.token_hex(4)}"
    return name[: MAX_NAME_LENGTH - len(suffix)] + suffix


class OwnDaemon:
    """The daemon that a job starts. After a crash it restarts, with the same state and port."""

    def __init__(self, listen: str) -> None:
        self._folder = tempfile.mkdtemp(prefix="seedsched-job-")
        self._stopping = False
        self._lock = threading.Lock()
        # The runners may not share this home folder, so they get a token that outlasts a restart.
        self._tokens = {"token": access.find_token(), "job_token": secrets.token_urlsafe()}
        try:
            self.current = self._start(listen)
        except BaseException:
            shutil.rmtree(self._folder)
            raise
        self.address = self.current.address
        atexit.register(self.stop)
        threading.Thread(target=self._watch, name="seedsched-daemon-watch", daemon=True).start()

    def client(self, timeout: float) -> Client:
        token = self._tokens["token"] or self._tokens["job_token"]
        client = Client(self.address, timeout=timeout, token=token, tls_ca="")
        client.credentials.unencrypted = False  # whatever the environment says of other daemons
        return client

    def _start(self, listen: str) -> Daemon:
        settings = {"listen": listen, "state_dir": self._folder, **self._tokens}
        # No other job uses this daemon, so a slow strategy needs no time limit.
        daemon = Daemon(settings | {"scratch": True, "strategy_timeout": 1e6})
        atexit.unregister(daemon.stop)  # or `_watch` would restart the daemon as Python exits
        return daemon

    def _watch(self) -> None:
        """Restart the daemon whenever it ends, until `stop()` or too many restarts."""
        restart_times: list[float] = []  # within the last minute
        while len(restart_times) < _MAX_RESTARTS_PER_MINUTE:
            status = self.current.process.wait()
            now = time.monotonic()
            restart_times = [moment for moment in restart_times if moment > now - 60]
            restart_times.append(now)
            with self._lock:
                if self._stopping:
                    return
                try:
                    self.current = self._start(self.address)
                    outcome = "it was started again"
                except SeedschedError as error:
                    outcome = f"it could not start again: {error}"
            if status != 0:  # 0 follows a SIGTERM to the whole job, which needs no warning
                message = f"the job's daemon ended with status {status}, and {outcome}"
                warnings.warn(message, SeedschedWarning, stacklevel=1)

    def stop(self) -> None:
        atexit.unregister(self.stop)
        with self._lock:
            self._stopping = True
            self.current.process.kill()  # its state is thrown away, so it need not drain
            self.current.process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)
