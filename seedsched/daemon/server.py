"""The daemon's process: listens, checks tokens, and drains when told to stop."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import json
import logging
import os
import pickle
import secrets
import shutil
import signal
import socket
import ssl
import sys
from collections.abc import Awaitable, Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from seedsched.core import registry
from seedsched.core.config import Curriculum
from seedsched.core.limits import MAX_MESSAGE_BYTES, MAX_RUNS
from seedsched.daemon import access, codec, database, encryption, monitoring
from seedsched.daemon.database import Database, Writer
from seedsched.daemon.memory import Memory
from seedsched.daemon.monitoring import Metrics
from seedsched.daemon.runs import RunRegistry
from seedsched.daemon.served_run import SharedResources
from seedsched.daemon.service import Endpoint, Service
from seedsched.errors import (
    AuthenticationError,
    ConfigError,
    DaemonError,
    RunExistsError,
    SeedschedError,
    StorageError,
)
from seedsched.files import try_lock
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

_OPEN = ("/grpc.health.", "/grpc.reflection.")  # these tell nothing of any run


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
        """The tokens that let a caller in, if any is needed. TLS is keyed by the first."""
        if self.token:
            return [self.token, self.owner_token]
        private = access.socket_path(self.listen)  # only its owner may open the socket's file
        return [] if self.allow_anonymous or private else [self.owner_token]

    @property
    def makes_certificate(self) -> bool:
        exposed = not access.is_local(self.listen)
        return exposed and not (self.tls_cert or self.tls_key or self.allow_unencrypted)


def run_daemon(settings: Settings, ready: Callable[[str], None]) -> None:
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

    tls = _tls_credentials(settings.tls_cert, settings.tls_key)
    if settings.makes_certificate:
        tls = grpc.ssl_server_credentials([encryption.server_identity(settings.tokens[0])])
    _claim_address(settings.listen, stack)
    writer = None
    if settings.default_state_dir:
        writer = Writer(database.open_default(settings.listen))
    elif settings.state_dir is not None:
        writer = Writer(Database(Path(settings.state_dir).expanduser()))
    if writer is not None:
        stack.callback(writer.close)
    folder = writer.database.path.parent if writer else None
    run_registry = RunRegistry(
        SharedResources(writer, Memory(settings.max_memory), settings.strategy_timeout)
    )
    try:
        await run_registry.recover()
        for name, config in settings.runs.items():
            stored = run_registry.served.get(name)
            if stored is None or stored.loaded:
                await _create(run_registry, name, config, folder)
        await _answer_calls(settings, run_registry, tls, folder, ready, stop, stack)
    finally:
        run_registry.stop_strategies()


async def _create(
    run_registry: RunRegistry, name: str, config: Curriculum, folder: Path | None
) -> None:
    try:
        await run_registry.create(name, config)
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
    key = access.OwnerKey(
        machine=socket.gethostname(),
        host=host,
        pid=os.getpid(),
        token=settings.owner_token,
        authority=authority.decode() or None,
        was_given_token=bool(settings.token),
    )
    try:
        stack.callback(access.publish_owner_key(key, port).unlink, missing_ok=True)
    except StorageError:
        if not settings.token:  # with one, a service needs no folder of its own
            raise


async def _answer_calls(
    settings: Settings,
    run_registry: RunRegistry,
    tls: grpc.ServerCredentials | None,
    folder: Path | None,
    ready: Callable[[str], None],
    stop: asyncio.Event,
    stack: contextlib.ExitStack,
) -> None:
    metrics = Metrics(run_registry)
    if settings.metrics_listen:
        monitoring.event("metrics_listening", address=metrics.listen(settings.metrics_listen))
    checks = [TokenCheck(settings.tokens)] if settings.tokens else None
    server = grpc.aio.server(interceptors=checks, options=_OPTIONS)
    endpoint, probes = Endpoint(Service(run_registry), metrics), health.aio.HealthServicer()
    scheduler_pb2_grpc.add_SchedulerServiceServicer_to_server(endpoint, server)
    health_pb2_grpc.add_HealthServicer_to_server(probes, server)
    await probes.set(_SERVICE, health_pb2.HealthCheckResponse.SERVING)
    reflection.enable_server_reflection(
        [_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    address = _bind(server, settings.listen, tls)
    _let_owner_in(settings, address, stack)
    if folder and settings.default_state_dir:
        database.note_address(folder, address)
    await server.start()
    monitoring.event(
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
    monitoring.event("draining")
    await probes.enter_graceful_shutdown()
    # Clients retry the calls that are cut off, so a strategy that may be hung gets little time.
    await server.stop(_STRATEGY_GRACE_SECONDS if run_registry.any_in_strategy() else _GRACE_SECONDS)
    run_registry.stop_strategies()
    unfinished = {*endpoint.running, *run_registry.loading}
    if unfinished:
        _, unfinished = await asyncio.wait(unfinished, timeout=_GRACE_SECONDS)
    await run_registry.compact()
    monitoring.event("stopped")
    if unfinished:  # Python would wait for their threads. All that was acknowledged is on disk.
        os._exit(0)


def _tls_credentials(
    cert: access.PathLike | None, key: access.PathLike | None
) -> grpc.ServerCredentials | None:
    if cert is None and key is None:
        return None
    if cert is None or key is None:
        raise ConfigError("TLS needs both --tls-cert and --tls-key")
    pair = (access.read_file(key, "TLS key"), access.read_file(cert, "TLS certificate"))
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(
            os.path.expanduser(cert), os.path.expanduser(key), password=""
        )
    except OSError as error:
        raise ConfigError(
            f"{cert} and {key} are not a PEM certificate and its unencrypted key: {error}"
        ) from None
    return grpc.ssl_server_credentials([pair])


def _claim_address(address: str, stack: contextlib.ExitStack) -> None:
    """Raise if the address is taken. A Unix socket stays locked until `stack` closes."""
    path = access.socket_path(address)
    try:
        if path is not None:
            _claim_socket(path, stack)
            return
        host, port = access.split_address(address)
        family, _, _, _, target = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[-1]
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(target)
    except OSError as error:
        raise DaemonError(
            f"cannot listen on {address}: {error.strerror or error}. "
            "Stop what holds it, or choose another with --listen"
        ) from None


def _claim_socket(path: Path, stack: contextlib.ExitStack) -> None:
    # gRPC would take over a live socket without a word.
    lock = try_lock(path.with_name(path.name + ".lock"))
    if lock is None:
        raise OSError("the socket is already in use by another daemon")
    stack.callback(lock.release)
    if path.exists() and not path.is_socket():
        raise OSError("a file of that name exists")
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(str(path)) == 0:
            raise OSError("the socket is already in use by another program")


def _bind(server: grpc.aio.Server, address: str, tls: grpc.ServerCredentials | None) -> str:
    """Return the address that was bound, with the real port in place of 0."""
    try:
        port = server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
    except RuntimeError:
        raise DaemonError(f"cannot listen on {address}; is it already in use?") from None
    if access.socket_path(address):
        return address
    return access.join_address(access.split_address(address)[0], port)


class TokenCheck(grpc.aio.ServerInterceptor):
    def __init__(self, tokens: Iterable[str]) -> None:
        self._expected = [f"Bearer {token}".encode() for token in tokens]
        self._refused = 0

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        given = dict(handler_call_details.invocation_metadata or ()).get("authorization", "")
        if handler_call_details.method.startswith(_OPEN) or any(
            hmac.compare_digest(given.encode(errors="replace"), each) for each in self._expected
        ):
            return await continuation(handler_call_details)
        self._refused += 1
        if self._refused & self._refused - 1 == 0:  # a stranger must not be able to fill the disk
            monitoring.event("token_refused", logging.WARNING, so_far=self._refused)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(requests: Any, context: grpc.aio.ServicerContext) -> None:
    error = AuthenticationError(
        "the daemon needs a token, and this one is missing or wrong. If it was given one, set "
        f"{access.TOKEN_FILE_VARIABLE} or {access.TOKEN_VARIABLE} to that. If not, it lets in only "
        "the user who started it, with the same home folder and neither variable set"
    )
    await context.abort(*codec.encode_error(error))


def _tell_parent(**fields: str) -> None:
    print("\n" + json.dumps({"seedsched": fields}), flush=True)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the parent reads no further


def child_main() -> None:
    # The pipe comes from the parent process, never from a client.
    parent, settings, strategies = pickle.load(sys.stdin.buffer)
    monitoring.configure_logs(as_json=False, level=logging.ERROR)
    try:
        for name, cls in strategies.items():
            registry.add(name, cls)
        run_daemon(Settings(**settings, parent=parent), lambda at: _tell_parent(address=at))
    except SeedschedError as error:
        _tell_parent(error=str(error), kind=codec.wire_class(error).__name__)
        sys.exit(2)
