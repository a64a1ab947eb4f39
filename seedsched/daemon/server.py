"""The daemon's process: it listens, and drains when told to stop."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import json
import logging
import os
import pickle
import shutil
import signal
import socket
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from seedsched.core import registry
from seedsched.core.config import Curriculum
from seedsched.core.limits import MAX_MESSAGE_BYTES, MAX_RUNS
from seedsched.daemon import access, codec, monitoring, state_folders
from seedsched.daemon.database import Database, Writer
from seedsched.daemon.door import SERVICE, Authenticator
from seedsched.daemon.memory import Memory
from seedsched.daemon.monitoring import Metrics
from seedsched.daemon.runs import RunRegistry
from seedsched.daemon.served_run import SharedResources
from seedsched.daemon.service import Service
from seedsched.daemon.settings import DaemonSettings
from seedsched.daemon.state_folders import StateFolder
from seedsched.errors import (
    ConfigError,
    DaemonError,
    RunExistsError,
    SeedschedError,
)
from seedsched.files import NoLocksError, try_lock
from seedsched.v1 import scheduler_pb2_grpc

_GRACE_SECONDS = 10
_STRATEGY_GRACE_SECONDS = 2
_PARENT_POLL_SECONDS = 0.25
_MAX_STRATEGY_TIMEOUT = 1e6
_SPARE_THREADS = 32  # beyond one thread for each run
_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second daemon would share the port in silence
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
    ("grpc.keepalive_time_ms", 60_000),
]


def run_daemon(settings: DaemonSettings, ready: Callable[[str], None]) -> None:
    """Serve until SIGTERM or SIGINT. `ready` gets the address once calls are answered."""
    if settings.makes_certificate and settings.lets_anyone_in:
        raise ConfigError(
            f"{settings.listen} can be reached from other machines, and with --allow-anonymous "
            "there is no token to encrypt its traffic by. Pass --tls-cert and --tls-key, or else "
            "--allow-unencrypted"
        )
    if not 0 < settings.strategy_timeout <= _MAX_STRATEGY_TIMEOUT:
        raise ConfigError(
            f"the strategy timeout must be above 0 and at most {_MAX_STRATEGY_TIMEOUT:,.0f} "
            f"seconds, got {settings.strategy_timeout}"
        )
    os.umask(0o077)  # the daemon's files and sockets are for its owner alone
    with contextlib.ExitStack() as stack:
        asyncio.run(_serve(settings, ready, stack))
    parent_has_died = settings.parent != os.getppid()
    if settings.scratch and settings.state_dir and parent_has_died:
        shutil.rmtree(settings.state_dir, ignore_errors=True)


async def _serve(
    settings: DaemonSettings, ready: Callable[[str], None], stack: contextlib.ExitStack
) -> None:
    loop = asyncio.get_running_loop()
    stop = asyncio.Event()
    # Threads start on demand. A run uses one thread at a time, so no run has to wait for a thread.
    loop.set_default_executor(ThreadPoolExecutor(MAX_RUNS + _SPARE_THREADS, "seedsched-run"))
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(signal_number, stop.set)

    authenticator = Authenticator(settings)
    _claim_address(settings.listen, stack)
    folder = _state_folder(settings)
    writer = None
    if folder is not None:
        stack.callback(folder.close)
        writer = Writer(Database(folder.path))
        stack.callback(writer.close)
    run_registry = RunRegistry(
        SharedResources(writer, Memory(settings.max_memory), settings.strategy_timeout)
    )
    try:
        await run_registry.recover()
        for name, config in settings.runs.items():
            stored = run_registry.served.get(name)
            if stored is None or stored.loaded:
                await _create_configured_run(
                    run_registry, name, config, folder.path if folder else None
                )
        await _answer_calls(settings, run_registry, authenticator, folder, ready, stop)
    finally:
        run_registry.stop_strategies()


def _state_folder(settings: DaemonSettings) -> StateFolder | None:
    if settings.default_state_dir:
        return state_folders.default_folder(settings.listen)
    if settings.state_dir is not None:
        return StateFolder(Path(os.path.expanduser(settings.state_dir)))
    return None


async def _create_configured_run(
    run_registry: RunRegistry, name: str, config: Curriculum, folder: Path | None
) -> None:
    try:
        await run_registry.create(name, config)
    except RunExistsError as error:
        raise RunExistsError(
            f"{error}. The daemon keeps that run in {folder}. Give the new run another name with "
            "--run. Or start with no --config, and remove the old run with `seedsched runs delete`"
        ) from None


async def _answer_calls(
    settings: DaemonSettings,
    run_registry: RunRegistry,
    authenticator: Authenticator,
    folder: StateFolder | None,
    ready: Callable[[str], None],
    stop: asyncio.Event,
) -> None:
    """Listen until the daemon is told to stop, and then drain."""
    metrics = Metrics(run_registry)
    if settings.metrics_listen:
        metrics_address = metrics.listen(settings.metrics_listen)
        monitoring.event("metrics_listening", address=metrics_address)
    interceptors = [] if settings.lets_anyone_in else [authenticator]
    server = grpc.aio.server(interceptors=interceptors, options=_OPTIONS)
    service = Service(run_registry, metrics, authenticator.identify)
    health_service = health.aio.HealthServicer()
    scheduler_pb2_grpc.add_SchedulerServiceServicer_to_server(service, server)
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    await health_service.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
    reflection.enable_server_reflection(
        [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    address = _bind(server, settings.listen, authenticator.tls)
    authenticator.admit_owner(address)
    if folder and settings.default_state_dir:
        state_folders.note_address(folder.path, address)
    await server.start()
    monitoring.event(
        "listening",
        address=address,
        durable=bool(folder),
        state_dir=str(folder.path) if folder else None,
        tls=bool(authenticator.tls),
        auth=bool(interceptors),
    )
    ready(address)

    await _wait_for_stop(stop, settings.parent)
    if folder:
        folder.stop_serving()
    monitoring.event("draining")
    await health_service.enter_graceful_shutdown()
    await _drain(server, service, run_registry)


async def _wait_for_stop(stop: asyncio.Event, parent: int | None) -> None:
    """Return once `stop` is set, or the process `parent` has died."""
    if parent is None:
        await stop.wait()
        return
    while not stop.is_set() and os.getppid() == parent:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(stop.wait(), _PARENT_POLL_SECONDS)


async def _drain(server: grpc.aio.Server, service: Service, run_registry: RunRegistry) -> None:
    """Give the calls in progress time to finish, and compact the runs' journals."""
    # Clients retry the calls that are cut off, so a strategy that may be hung gets little time.
    await server.stop(_STRATEGY_GRACE_SECONDS if run_registry.any_in_strategy() else _GRACE_SECONDS)
    run_registry.stop_strategies()
    unfinished = {*service.running, *run_registry.loading}
    if unfinished:
        _, unfinished = await asyncio.wait(unfinished, timeout=_GRACE_SECONDS)
    await run_registry.compact()
    monitoring.event("stopped")
    if unfinished:  # Python would wait for their threads. All that was acknowledged is on disk.
        os._exit(0)


def _claim_address(address: str, stack: contextlib.ExitStack) -> None:
    """Raise if the address is taken. A Unix socket stays locked until `stack` closes."""
    path = access.socket_path(address)
    try:
        if path is not None:
            _claim_socket(path, stack)
        else:
            _check_port(*access.split_address(address))
    except NoLocksError as error:
        raise DaemonError(
            f"cannot listen on {address}: {error}. Put the socket on a local disk"
        ) from None
    except OSError as error:
        raise DaemonError(
            f"cannot listen on {address}: {error.strerror or error}. "
            "Stop the program that uses this address, or choose another with --listen"
        ) from None


def _check_port(host: str, port: int) -> None:
    """Raise if the port is taken at any of the host's addresses, or the host is another machine."""
    usable = False
    for ip in access.resolve(host):
        try:
            with socket.socket(socket.AF_INET6 if ip.version == 6 else socket.AF_INET) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind((str(ip), port))
            usable = True
        except OSError as error:
            if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                raise
    if not usable:
        raise DaemonError(
            f"cannot listen on {host}: it is not an address of this machine, or "
            "IPv6 is turned off. Choose another address with --listen"
        )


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
    host, _ = access.split_address(address)
    return access.join_address(host, port)


def _tell_parent(**fields: str) -> None:
    """Send the one answer that `launch.Daemon` waits for: an address, or an error."""
    print("\n" + json.dumps({"seedsched": fields}), flush=True)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the parent reads no further


def child_main() -> None:
    """Run the daemon that `seedsched.serve()` starts."""
    # The pickle comes from the parent process, never from a client.
    parent, settings, strategies = pickle.load(sys.stdin.buffer)
    monitoring.configure_logs(as_json=False, level=logging.ERROR)
    try:
        for name, cls in strategies.items():
            registry.add(name, cls)
        run_daemon(
            DaemonSettings(**settings, parent=parent),
            ready=lambda address: _tell_parent(address=address),
        )
    except SeedschedError as error:
        _tell_parent(error=str(error), kind=codec.wire_class(error).__name__)
        sys.exit(2)
