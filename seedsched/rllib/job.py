"""A training job's run, and the daemon that it starts if it was given none."""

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

_MOST_STARTS_A_MINUTE = 5


class TuneTrial(NamedTuple):
    name: str
    folder: Path | None  # None if Tune stores it in the cloud


class Job:
    """A job trains a run of its own, even if the name that it was given is taken.

    Attributes:
        taken_name: That name, until a checkpoint is restored: then its run is the job's after all.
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
            alone = sum(node["Alive"] for node in ray.nodes()) <= 1
            host = "127.0.0.1" if alone else ray.util.get_node_ip_address()
            self.daemon = OwnDaemon(access.join_address(host, 0))
            self.client = self.daemon.client(options.timeout)
        try:
            name = options.run_name
            if name is None or trial_id is not None:
                name = _unique("-".join(filter(None, [name or "rllib", trial_id])))
            self.run = self.client.open_run(name, curriculum)
            status = self.run.status(top=0)
            if status.round or status.episodes or status.pending or status.workers:
                self.taken_name, self.run = name, self.client.open_run(_unique(name), curriculum)
        except BaseException:
            self.close()
            raise

    def restore(self, snapshot: bytes) -> None:
        before = self.run.name
        self.run = self.client.restore_run(self.taken_name or before, snapshot, replace=True)
        if self.taken_name is not None:
            self.client.delete_run(before)
            self.taken_name = None

    def begin_training(self) -> None:
        if self.taken_name is not None:
            taken, self.taken_name = self.taken_name, None
            warnings.warn(
                f"the daemon's run {taken!r} is another job's, so this one trains the new run "
                f"{self.run.name!r}. To continue that one, restore its checkpoint first",
                SeedschedWarning,
                stacklevel=2,
            )

    def close(self) -> None:
        self.client.close()
        if self.daemon is not None:
            self.daemon.stop()


def _unique(name: str) -> str:
    return f"{name[: MAX_NAME_LENGTH - 9]}-{secrets.token_hex(4)}"


class OwnDaemon:
    """The daemon that a job starts. If it dies, it starts again with its state and its port."""

    def __init__(self, listen: str) -> None:
        self._folder = tempfile.mkdtemp(prefix="seedsched-job-")
        self._stopping, self._lock = False, threading.Lock()
        # Its runners may not share this home folder, so they get a token that outlasts a restart.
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
        # A slow strategy holds up no other job here.
        daemon = Daemon(settings | {"scratch": True, "strategy_timeout": 1e6})
        atexit.unregister(daemon.stop)  # or the watch would start it again as Python exits
        return daemon

    def _watch(self) -> None:
        starts: list[float] = []
        while len(starts) < _MOST_STARTS_A_MINUTE:
            status = self.current.process.wait()
            starts = [*(at for at in starts if at > time.monotonic() - 60), time.monotonic()]
            with self._lock:
                if self._stopping:
                    return
                try:
                    self.current, outcome = self._start(self.address), "it was started again"
                except SeedschedError as error:
                    outcome = f"it could not start again: {error}"
            if status:  # 0 follows a SIGTERM to the whole job, which is no news
                message = f"the job's daemon ended with status {status}, and {outcome}"
                warnings.warn(message, SeedschedWarning, stacklevel=1)

    def stop(self) -> None:
        atexit.unregister(self.stop)
        with self._lock:
            self._stopping = True
            self.current.process.kill()  # its state is thrown away, so it need not drain
            self.current.process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)
