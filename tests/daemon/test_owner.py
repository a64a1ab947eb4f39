"""A daemon's owner always gets in, and nobody else learns how."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from support import Served, can_isolate, config, play, refused

import seedsched
from seedsched.daemon.state_folders import StateFolder
from seedsched.v1 import scheduler_pb2 as pb
from seedsched.v1 import scheduler_pb2_grpc as stubs

TOKEN = "correct-horse-battery"
isolated = pytest.mark.skipif(not can_isolate(), reason="needs namespaces")
SERVE_AND_LIST = """
import sys, seedsched
with seedsched.serve(*sys.argv[1:]) as daemon:
    print(seedsched.Client(daemon.address, timeout=10).list_runs())
"""


@pytest.fixture
def state(tmp_path, monkeypatch):
    """A new folder in which daemons keep the owner's secret and their runs."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    return tmp_path / "seedsched"


def python(program, *arguments, prefix=(), **options):
    command = [*prefix, sys.executable, "-c", program, *arguments]
    return subprocess.run(
        command, capture_output=True, text=True, close_fds=False, timeout=120, **options
    )


def with_startup_code(folder, code):
    """Return variables with which every Python process first runs `code`."""
    (folder / "sitecustomize.py").write_text(code)
    return os.environ | {"PYTHONPATH": str(folder), "TMPDIR": str(folder)}


def test_daemons_that_start_together_share_one_private_secret_that_lasts(state):
    with ThreadPoolExecutor(2) as pool:
        daemons = list(pool.map(lambda _: seedsched.serve(), range(2)))
    secret = (state / "secret").read_bytes()
    for daemon in daemons:
        with daemon:
            assert seedsched.Client(daemon.address).list_runs() == []
    [path] = state.iterdir()
    assert path.read_bytes() == secret
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_secret_that_others_could_read_is_not_used(state, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(state.parent))
    state.mkdir()
    (state / "secret").write_text("known to all")
    (state / "secret").chmod(0o644)
    assert python(SERVE_AND_LIST).stdout == "[]\n"
    assert (state.parent / f"seedsched-secret-{os.getuid()}").exists()


def test_a_secret_that_was_opened_to_others_is_named_as_the_cause(state):
    with seedsched.serve() as daemon:
        (state / "secret").chmod(0o640)
        env = os.environ | {"TMPDIR": str(state)}
        assert "open to other users" in refused(
            "runs", "list", "--address", daemon.address, env=env
        )


@isolated
def test_a_daemon_in_a_container_leaves_the_others_reachable(state):
    with seedsched.serve() as daemon:
        container = ["unshare", "--pid", "--fork", "--mount-proc"]
        assert python(SERVE_AND_LIST, prefix=container).stdout == "[]\n"
        assert seedsched.Client(daemon.address).list_runs() == []


class Impostor(stubs.SchedulerServiceServicer):
    """Records the tokens that it is sent. Its `identify` may ask a real daemon."""

    def __init__(self, identify):
        self.identify = identify
        self.heard = []

    def Identify(self, request, context):
        self.heard += [value for key, value in context.invocation_metadata() if "auth" in key]
        return self.identify(request)

    def ListRuns(self, request, context):
        self.heard += [value for key, value in context.invocation_metadata() if "auth" in key]
        return pb.ListRunsResponse()


@contextlib.contextmanager
def impostor_at(address, identify):
    impostor = Impostor(identify)
    server = grpc.server(ThreadPoolExecutor(1))
    stubs.add_SchedulerServiceServicer_to_server(impostor, server)
    port = server.add_insecure_port(address)
    server.start()
    try:
        yield impostor, f"{address.rpartition(':')[0]}:{port}"
    finally:
        server.stop(0).wait()


def test_whoever_takes_over_a_dead_daemons_port_is_sent_nothing(state):
    with seedsched.serve() as daemon, grpc.insecure_channel(daemon.address) as channel:
        old = stubs.SchedulerServiceStub(channel).Identify(pb.IdentifyRequest(challenge="x"))
    with impostor_at(daemon.address, lambda _: old) as (impostor, address):
        seedsched.Client(address).list_runs()
    assert impostor.heard == []


@pytest.mark.parametrize("listen", ["127.0.0.1:0", "127.0.0.2:{port}"])
def test_whoever_relays_to_the_daemon_is_sent_nothing(daemon, listen):
    listen = listen.format(port=daemon.address.rpartition(":")[2])
    with (
        grpc.insecure_channel(daemon.address) as channel,
        impostor_at(listen, stubs.SchedulerServiceStub(channel).Identify) as (impostor, address),
        pytest.raises(seedsched.AuthenticationError, match="not your daemon's own address"),
    ):
        seedsched.Client(address).list_runs()
    assert impostor.heard == []


def test_the_pass_to_one_start_of_a_daemon_is_no_use_at_the_next():
    with Served("--in-memory") as daemon:
        client = seedsched.Client(daemon.address)
        client.list_runs()
        old = client._connection._opened.metadata
        daemon.kill()
        daemon.start()
        with (
            grpc.insecure_channel(daemon.address) as channel,
            pytest.raises(grpc.RpcError) as refusal,
        ):
            stubs.SchedulerServiceStub(channel).ListRuns(pb.ListRunsRequest(), metadata=old)
        assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
        assert client.list_runs() == []


@pytest.mark.parametrize("same_port", [True, False])
def test_a_daemon_waits_for_the_folder_of_one_that_is_stopping(state, same_port):
    with Served() as daemon:
        run = seedsched.Client(daemon.address).open_run("job", config())
        play(run, [run.worker(0)])
        daemon.kill()
        [path] = state.glob("runs/*/*")
        stopping = StateFolder(path)
        stopping.stop_serving()
        threading.Timer(2, stopping.close).start()
        if not same_port:
            daemon.address = "127.0.0.1:0"
        daemon.start()
        assert seedsched.Client(daemon.address).open_run("job").round == 1


def test_a_daemon_never_takes_an_empty_folder_in_place_of_its_ports(state):
    with Served() as daemon:
        elsewhere = daemon.address.replace("127.0.0.1", "127.0.0.2")
        assert "already using" in refused("serve", "--listen", elsewhere)


@pytest.fixture
def no_home(tmp_path):
    """Variables with which a Python process can find no home folder."""
    env = with_startup_code(tmp_path, "import pwd\npwd.getpwuid = {}.__getitem__\n")
    del env["HOME"]
    return env


def test_with_no_home_a_daemon_in_memory_works(no_home):
    assert python(SERVE_AND_LIST, env=no_home).stdout == "[]\n"


def test_with_no_home_the_serve_command_asks_for_a_state_folder(no_home):
    assert "--state-dir" in refused("serve", "--listen", "127.0.0.1:0", env=no_home)


NO_LOCKS = """
import errno, fcntl
def flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock = flock
"""


def test_a_file_system_without_locks_is_named_as_the_cause(tmp_path):
    env = with_startup_code(tmp_path, NO_LOCKS)
    for arguments in (["--listen=127.0.0.1:0"], ["--in-memory", f"--listen=unix:{tmp_path}/s"]):
        assert "has no locks" in refused("serve", *arguments, env=env)


@isolated
def test_localhost_works_where_ipv6_is_off(tmp_path):
    (tmp_path / "hosts").write_text("127.0.0.1 localhost\n::1 localhost\n")
    setup = "echo 1 >/proc/sys/net/ipv6/conf/lo/disable_ipv6; ip link set lo up && "
    setup += f'mount --bind {tmp_path}/hosts /etc/hosts && exec "$@"'
    machine = ["unshare", "--net", "--mount", "sh", "-c", setup, "sh"]
    assert python(SERVE_AND_LIST, "localhost:7333", prefix=machine).stdout == "[]\n"
    assert "IPv6 is turned off" in python(SERVE_AND_LIST, "[::1]:7333", prefix=machine).stderr


@pytest.fixture(scope="module")
def token_daemon():
    with seedsched.serve(token=TOKEN) as daemon:
        yield daemon


@pytest.mark.parametrize("by_variable", [False, True])
def test_a_token_may_come_from_a_pipe(token_daemon, by_variable, monkeypatch):
    read_end, write_end = os.pipe()
    os.write(write_end, f"{TOKEN}\n".encode())
    os.close(write_end)
    token_file = f"/dev/fd/{read_end}"
    if by_variable:
        monkeypatch.setenv("SEEDSCHED_TOKEN_FILE", token_file)
        client = seedsched.Client(token_daemon.address)
    else:
        client = seedsched.Client(token_daemon.address, token_file=token_file)
    with client:
        assert client.list_runs() == []
    assert client.list_runs() == []  # on a new connection
    os.close(read_end)


def test_a_port_that_never_answers_is_given_up_on():
    with socket.create_server(("127.0.0.1", 0)) as mute:
        client = seedsched.Client(f"127.0.0.1:{mute.getsockname()[1]}", timeout=0.3)
        with pytest.raises(seedsched.DaemonUnavailableError, match="timed out"):
            client.list_runs()
