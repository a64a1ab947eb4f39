"""What a daemon is started with."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from seedsched.core.config import Curriculum
from seedsched.daemon import access


@dataclass(frozen=True)
class DaemonSettings:
    listen: str = access.DEFAULT_ADDRESS
    state_dir: access.PathLike | None = None
    default_state_dir: bool = False  # in place of `state_dir`
    token: str | None = field(default=None, repr=False)
    job_token: str | None = field(default=None, repr=False)  # for a job's own runners
    allow_anonymous: bool = False
    allow_unencrypted: bool = False
    tls_cert: access.PathLike | None = None
    tls_key: access.PathLike | None = None
    metrics_listen: str | None = None
    runs: Mapping[str, Curriculum] = field(default_factory=dict)
    max_memory: int | None = None  # bytes
    strategy_timeout: float = 30.0
    parent: int | None = None  # stop when this process is no longer the parent
    scratch: bool = False  # and then delete `state_dir`

    @property
    def lets_anyone_in(self) -> bool:
        private = access.socket_path(self.listen)  # only its owner may open the socket's file
        return not self.token and bool(self.allow_anonymous or private)

    @property
    def makes_certificate(self) -> bool:
        exposed = not access.is_local(self.listen)
        return exposed and not (self.tls_cert or self.tls_key or self.allow_unencrypted)
