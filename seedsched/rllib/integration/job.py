"""A training job's run, and the daemon that it starts if it was given none."""

from __future__ import annotations

import secrets

import ray

from seedsched.client.client import Client
from seedsched.config import Config
from seedsched.rllib.integration.own_daemon import OwnDaemon
from seedsched.rllib.integration.plan import Options
from seedsched.transport import access


class Job:
    def __init__(self, curriculum: Config, options: Options, trial_id: str | None) -> None:
        self.daemon: OwnDaemon | None = None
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
            token = access.find_token() if alone else secrets.token_urlsafe(32)
            host = "127.0.0.1" if alone else ray.util.get_node_ip_address()
            self.daemon = OwnDaemon(access.join_address(host, 0), token)
            self.client = Client(
                self.daemon.address, timeout=options.timeout, token=token, tls_ca=""
            )
        name = options.run_name
        if name is None or trial_id is not None:
            name = (
                "-".join(filter(None, [name or "rllib", trial_id]))[:100]
                + "-"
                + secrets.token_hex(4)
            )
        try:
            self.run = self.client.open_run(name, curriculum)
        except BaseException:
            self.close()
            raise

    def restore(self, snapshot: bytes) -> None:
        self.run = self.client.restore_run(self.run.name, snapshot)

    def close(self) -> None:
        self.client.close()
        if self.daemon is not None:
            self.daemon.stop()
