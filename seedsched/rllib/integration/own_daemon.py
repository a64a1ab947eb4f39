"""The daemon that a job starts when it is given none. If it dies, it is started again."""

from __future__ import annotations

import atexit
import secrets
import shutil
import tempfile
import threading
import time
import warnings

from seedsched.client.client import Client
from seedsched.client.process import Daemon
from seedsched.errors import SeedschedError, SeedschedWarning
from seedsched.transport import access

_MOST_STARTS_A_MINUTE = 5


class OwnDaemon:
    """It keeps its state on disk and its port, so its clients only see a short outage."""

    def __init__(self, listen: str) -> None:
        self._folder = tempfile.mkdtemp(prefix="seedsched-job-")
        self._stopping, self._lock = False, threading.Lock()
        # Its runners may have no way to learn a new token, so each start has the same.
        self._tokens = {"token": access.find_token(), "owner_token": secrets.token_urlsafe()}
        try:
            self.current = self._start(listen)
        except BaseException:
            shutil.rmtree(self._folder)
            raise
        self.address = self.current.address
        atexit.register(self.stop)
        threading.Thread(target=self._watch, name="seedsched-daemon-watch", daemon=True).start()

    def client(self, timeout: float) -> Client:
        token = self._tokens["token"] or self._tokens["owner_token"]
        client = Client(self.address, timeout=timeout, token=token, tls_ca="")
        client._credentials.unencrypted = False  # whatever the environment says of other daemons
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
