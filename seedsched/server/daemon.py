"""Starts the daemon, and drains it when told to stop."""

from __future__ import annotations

import asyncio
import contextlib
import os
import secrets
import shutil
import signal
import socket
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from seedsched.core.curriculum import Curriculum
from seedsched.core.limits import MAX_MESSAGE_BYTES, MAX_RUNS
from seedsched.errors import ConfigError, RunExistsError, StorageError
from seedsched.server import default_state, listener, logs
from seedsched.server.auth import TokenCheck
from seedsched.server.endpoint import Endpoint
from seedsched.server.memory import Memory
from seedsched.server.metrics import Metrics
from seedsched.server.roster import Roster
from seedsched.server.served import Facilities
from seedsched.server.service import Service
from seedsched.storage.database import Database
from seedsched.storage.writer import Writer
from seedsched.transport import access, encryption, owner_keys
from seedsched.v1 import scheduler_pb2, scheduler_pb2_grpc

_SERVICE = scheduler_pb2.DESCRIPTOR.services_by_name["SchedulerService"].full_name
_GRACE_SECONDS = 10
_STRATEGY_GRACE_SECONDS = 2
_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second daemon would share the port in silence
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
    ("grpc.keepalive_time_ms", 60_000),
]


@dataclass(frozen=True)
class Settings:
    listen: str = access.DEFAULT_ADDRESS
    state_dir: access.PathLike | None = None
    default_state_dir: bool = False  # in place of `state_dir`
    token: str | None = field(default=None, repr=False)
    owner_token: str = field(default_factory=secrets.token_urlsafe, repr=False)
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
    def tokens(self) -> list[str]:
        """Those that let a caller in; none if every caller is let in. TLS is keyed by the first."""
        if self.token:
            return [self.token, self.owner_token]
        private = access.socket_path(self.listen)  # only its owner may open the socket's file
        return [] if self.allow_anonymous or private else [self.owner_token]

    @property
    def makes_certificate(self) -> bool:
        exposed = not access.is_local(self.listen)
        return exposed and not (self.tls_cert or self.tls_key or self.allow_unencrypted)


def run(settings: Settings, ready: Callable[[str], None]) -> None:
    """Serve until SIGTERM or SIGINT. `ready` gets the address once calls are answered."""
    if settings.makes_certificate and not settings.tokens:
        raise ConfigError(
            f"{settings.listen} can be reached from other machines, and with --allow-anonymous "
            "there is no token to encrypt its traffic by. Pass --tls-cert and --tls-key, or else "
            "--allow-unencrypted"
        )
    if not 0 < settings.strategy_timeout <= 1e6:
        raise ConfigError(
            f"the strategy timeout is in seconds above 0, got {settings.strategy_timeout}"
        )
    os.umask(0o077)
    with contextlib.ExitStack() as stack:
        asyncio.run(_serve(settings, ready, stack))
    if settings.scratch and settings.state_dir and settings.parent != os.getppid():
        shutil.rmtree(settings.state_dir, ignore_errors=True)


async def _serve(
    settings: Settings, ready: Callable[[str], None], stack: contextlib.ExitStack
) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    # Threads start on demand. A run holds one at a time, so none has to wait for another's.
    loop.set_default_executor(ThreadPoolExecutor(MAX_RUNS + 32, "seedsched-run"))
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)

    tls = listener.credentials(settings.tls_cert, settings.tls_key)
    if settings.makes_certificate:
        tls = grpc.ssl_server_credentials([encryption.server_identity(settings.tokens[0])])
    listener.claim(settings.listen, stack)
    writer = None
    if settings.default_state_dir:
        writer = Writer(default_state.open_for(settings.listen))
    elif settings.state_dir is not None:
        writer = Writer(Database(Path(settings.state_dir).expanduser()))
    if writer is not None:
        stack.callback(writer.close)
    folder = writer.database.path.parent if writer else None
    roster = Roster(Facilities(writer, Memory(settings.max_memory), settings.strategy_timeout))
    try:
        await roster.recover()
        for name, config in settings.runs.items():
            stored = roster.served.get(name)
            if stored is None or stored.loaded:
                await _create(roster, name, config, folder)
        await _answer_calls(settings, roster, tls, folder, ready, stop, stack)
    finally:
        roster.stop_strategies()


async def _create(roster: Roster, name: str, config: Curriculum, folder: Path | None) -> None:
    try:
        await roster.create(name, config)
    except RunExistsError as error:
        raise RunExistsError(
            f"{error}. The daemon keeps that run in {folder}. --run gives the new one another "
            "name, and `seedsched runs delete` removes the old one"
        ) from None


def _let_owner_in(settings: Settings, address: str, stack: contextlib.ExitStack) -> None:
    if not settings.tokens or access.socket_path(address):
        return
    host, port = access.split_address(address)
    authority = encryption.authority(settings.tokens[0]) if settings.makes_certificate else b""
    key = owner_keys.OwnerKey(
        machine=socket.gethostname(),
        host=host,
        pid=os.getpid(),
        token=settings.owner_token,
        authority=authority.decode() or None,
        was_given_token=bool(settings.token),
    )
    try:
        stack.callback(owner_keys.publish(key, port).unlink, missing_ok=True)
    except StorageError:
        if not settings.token:  # with one, a service needs no folder of its own
            raise


async def _answer_calls(
    settings: Settings,
    roster: Roster,
    tls: grpc.ServerCredentials | None,
    folder: Path | None,
    ready: Callable[[str], None],
    stop: asyncio.Event,
    stack: contextlib.ExitStack,
) -> None:
    metrics = Metrics(roster)
    if settings.metrics_listen:
        logs.event("metrics_listening", address=metrics.listen(settings.metrics_listen))
    checks = [TokenCheck(settings.tokens)] if settings.tokens else None
    server = grpc.aio.server(interceptors=checks, options=_OPTIONS)
    endpoint, probes = Endpoint(Service(roster), metrics), health.aio.HealthServicer()
    scheduler_pb2_grpc.add_SchedulerServiceServicer_to_server(endpoint, server)
    health_pb2_grpc.add_HealthServicer_to_server(probes, server)
    await probes.set(_SERVICE, health_pb2.HealthCheckResponse.SERVING)
    reflection.enable_server_reflection(
        [_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    address = listener.bind(server, settings.listen, tls)
    _let_owner_in(settings, address, stack)
    if folder and settings.default_state_dir:
        default_state.note_address(folder, address)
    await server.start()
    logs.event(
        "listening",
        address=address,
        durable=bool(folder),
        state_dir=folder and str(folder),
        tls=bool(tls),
        auth=bool(checks),
    )
    ready(address)

    while not stop.is_set() and settings.parent in (None, os.getppid()):
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(stop.wait(), 0.25 if settings.parent else None)
    logs.event("draining")
    await probes.enter_graceful_shutdown()
    # Clients retry the calls that are cut off, so a strategy that may be hung gets little time.
    await server.stop(_STRATEGY_GRACE_SECONDS if roster.any_in_strategy() else _GRACE_SECONDS)
    roster.stop_strategies()
    unfinished = {*endpoint.running, *roster.loading}
    if unfinished:
        _, unfinished = await asyncio.wait(unfinished, timeout=_GRACE_SECONDS)
    await roster.compact()
    logs.event("stopped")
    if unfinished:  # Python would wait for their threads. All that was acknowledged is on disk.
        os._exit(0)
