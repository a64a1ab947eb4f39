"""A training job's run, and the daemon that it starts if it was given none."""

from __future__ import annotations

import secrets
import warnings

import ray

from seedsched.client.client import Client
from seedsched.config import Config
from seedsched.core.limits import MAX_NAME_LENGTH
from seedsched.errors import SeedschedWarning
from seedsched.rllib.integration.own_daemon import OwnDaemon
from seedsched.rllib.integration.plan import Options
from seedsched.transport import access


class Job:
    """A job trains a run of its own, even if the name that it was given is taken.

    Attributes:
        taken_name: That name, until a checkpoint is restored: then its run is the job's after all.
    """

    def __init__(self, curriculum: Config, options: Options, trial_id: str | None) -> None:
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
