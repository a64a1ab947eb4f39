"""What a daemon is started with."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from seedsched.core.config import Curriculum
from seedsched.daemon import access


@dataclass(frozen=True)
class DaemonSettings:
    """The fields without a comment are described in `seedsched.serve`."""

    listen: str = access.DEFAULT_ADDRESS
    state_dir: access.PathLike | None = None
    default_state_dir: bool = False  # use a folder in the user's home in place of `state_dir`
    token: str | None = field(default=None, repr=False)
    job_token: str | None = field(default=None, repr=False)  # for an RLlib job's own env runners
    allow_anonymous: bool = False
    allow_unencrypted: bool = False
    tls_cert: access.PathLike | None = None
    tls_key: access.PathLike | None = None
    metrics_listen: str | None = None  # HOST:PORT for Prometheus
    runs: Mapping[str, Curriculum] = field(default_factory=dict)  # created at the start, by name
    max_memory: int | None = None  # bytes
    strategy_timeout: float = 30.0
    parent: int | None = None  # a process id; the daemon stops when that process has died
    scratch: bool = False  # delete `state_dir` when the parent has died

    @property
    def lets_anyone_in(self) -> bool:
        """Whether calls are answered without authentication."""
        if self.token:
            return False
        # Only its owner may open the file of a Unix socket.
        is_unix_socket = access.socket_path(self.listen) is not None
        return self.allow_anonymous or is_unix_socket

    @property
    def makes_certificate(self) -> bool:
        """Whether the daemon needs TLS, and was given no certificate."""
        if access.is_local(self.listen):
            return False
        return not (self.tls_cert or self.tls_key or self.allow_unencrypted)
