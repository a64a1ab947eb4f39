import datetime
import ipaddress
import json
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import urllib.request

import grpc
import psutil
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from support import NO_WAY_OUT, Served, can_isolate, cli, config, play, refused

import seedsched

TOKEN = "correct-horse-battery"
SERVICE = "seedsched.v1.SchedulerService"


@pytest.fixture(scope="module")
def token_daemon():
    with seedsched.serve(token=TOKEN) as daemon:
        yield daemon


def test_a_daemon_listens_on_loopback_by_default(daemon):
    assert daemon.address.startswith("127.0.0.1:")


def test_the_standard_health_check_is_answered(daemon):
    with grpc.insecure_channel(daemon.address) as channel:
        request = health_pb2.HealthCheckRequest(service=SERVICE)
        answer = health_pb2_grpc.HealthStub(channel).Check(request)
    assert answer.status == answer.SERVING


def test_the_standard_reflection_lists_the_service(daemon):
    with grpc.insecure_channel(daemon.address) as channel:
        assert SERVICE in ProtoReflectionDescriptorDatabase(channel).get_services()


OTHER_USER = """
import os, sys, seedsched
client = seedsched.Client(sys.argv[1], timeout=3)
print(len(client.list_runs()))  # as the owner, which also loads the code
NOBODY = 65534
os.setgid(NOBODY)
os.setuid(NOBODY)
seedsched.Client(sys.argv[1], timeout=3).delete_run("mine")
"""


@pytest.mark.skipif(os.getuid() != 0, reason="only root can become another user")
def test_only_its_owner_gets_in():
    with seedsched.serve() as daemon, seedsched.Client(daemon.address) as client:
        client.open_run("mine", config())
        command = [sys.executable, "-B", "-c", OTHER_USER, daemon.address]
        done = subprocess.run(command, capture_output=True, text=True, close_fds=False)
        assert done.stdout == "1\n"
        assert "AuthenticationError" in done.stderr
        assert "mine" in cli("status", "--address", daemon.address).stdout


def test_a_stranger_is_refused(daemon, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(seedsched.AuthenticationError, match="user who started it"):
        seedsched.Client(daemon.address).list_runs()


def test_a_stranger_is_let_in_on_request(tmp_path, monkeypatch):
    with seedsched.serve(allow_anonymous=True) as anonymous:
        monkeypatch.setenv("HOME", str(tmp_path))
        assert seedsched.Client(anonymous.address).list_runs() == []


# This daemon listens on every address, so the program runs where there is only loopback.
OVERHEARD = """
import contextlib, json, socket, sys, threading, seedsched
daemon = seedsched.serve("0.0.0.0:0", **json.loads(sys.argv[1]))
heard = bytearray()
relay = socket.create_server(("127.0.0.1", 0))

def copy(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            heard.extend(data)
            target.sendall(data)

def accept():
    while True:
        ends = relay.accept()[0], socket.create_connection(("127.0.0.1", port))
        for pair in (ends, ends[::-1]):
            threading.Thread(target=copy, args=pair, daemon=True).start()

port = int(daemon.address.rpartition(":")[2])
threading.Thread(target=accept, daemon=True).start()
seedsched.Client(f"127.0.0.1:{relay.getsockname()[1]}", token=sys.argv[2]).open_run(
    "overheard", {"levels": [{"env_name": "maze", "num_levels": 2}]}
)
print(sys.argv[2].encode() in heard, b"overheard" in heard)
daemon.process.kill()  # it would wait for the relay to hang up
"""
isolated = pytest.mark.skipif(not can_isolate(), reason="needs a network namespace")


def in_isolation(program, *arguments):
    command = [*NO_WAY_OUT, sys.executable, "-c", program, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, close_fds=False, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@isolated
@pytest.mark.parametrize("unencrypted", [False, True])
def test_traffic_beyond_loopback_is_encrypted_unless_that_is_turned_off(unencrypted):
    options = json.dumps({"token": TOKEN, "allow_unencrypted": unencrypted})
    token_overheard, name_overheard = in_isolation(OVERHEARD, options, TOKEN)
    assert token_overheard == name_overheard == str(unencrypted)


ANOTHER_ADDRESS = """
import os, subprocess, sys, seedsched
subprocess.run(["ip", "address", "add", "192.0.2.1/32", "dev", "lo"], check=True)

def attempt(case, daemon, **options):
    try:
        result = len(seedsched.Client(daemon.address, timeout=3, **options).list_runs())
    except seedsched.SeedschedError as error:
        result = type(error).__name__
    print(f"{case}={result}")

token, other_home = sys.argv[1:]
no_token = seedsched.serve("192.0.2.1:0")
with_token = seedsched.serve("192.0.2.1:0", token=token)
no_tls = seedsched.serve("192.0.2.1:0", token=token, allow_unencrypted=True)
attempt("same_home", no_token)
os.environ["HOME"] = other_home
attempt("other_home", no_token)
attempt("right_token", with_token, token=token)
attempt("wrong_token", with_token, token="wrong")
attempt("no_tls", no_tls, token=token)
attempt("no_tls_allowed", no_tls, token=token, allow_unencrypted=True)
"""


@isolated
def test_another_machine_needs_only_the_home_folder_or_the_token(tmp_path):
    assert in_isolation(ANOTHER_ADDRESS, TOKEN, tmp_path) == [
        "same_home=0",
        "other_home=AuthenticationError",
        "right_token=0",
        "wrong_token=AuthenticationError",
        "no_tls=AuthenticationError",
        "no_tls_allowed=0",
    ]


@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0"])
def test_with_no_token_to_encrypt_by_it_asks_what_to_do(address):
    assert "--allow-unencrypted" in refused("serve", "--listen", address, "--allow-anonymous")


def round_of(run):
    return run.round


def test_no_pickle_holds_a_token(token_daemon):
    client = seedsched.Client(token_daemon.address, token=TOKEN)
    run = client.open_run("pickled", config(strategy="uniform"))
    for handle in (client, run, run.worker(0)):
        assert TOKEN.encode() not in pickle.dumps(handle)


def test_a_pickled_run_still_gets_in(token_daemon):
    run = seedsched.Client(token_daemon.address, token=TOKEN).open_run("copied", config())
    run.advance()
    assert pickle.loads(pickle.dumps(run)).round == 1
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(round_of, [run]) == 1


def test_no_run_folder_holds_a_token(token_daemon, tmp_path):
    pytest.importorskip("tensorboardX")
    client = seedsched.Client(token_daemon.address, token=TOKEN)
    run = client.open_run("logged", config(strategy="uniform"))
    settings = {"lr": 0.1, "auth": TOKEN, "argv": [f"--key={TOKEN}"], "hf_token": "unknown"}
    with seedsched.RunLog(tmp_path, run, settings=settings) as log:
        log.advance()
    saved = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    saved.append(pickle.dumps(run))  # the log may have left its settings on the run
    assert not any(secret in blob for blob in saved for secret in (TOKEN.encode(), b'"unknown"'))
    assert b'"lr"' in (tmp_path / "fingerprints.jsonl").read_bytes()


def test_the_token_is_not_in_the_daemons_command_line(token_daemon):
    assert TOKEN not in " ".join(psutil.Process(token_daemon.pid).cmdline())


def test_a_token_is_required_and_never_shown(tmp_path):
    """One test, since the log must also be clean of the tokens of the calls that were refused."""
    token_file = tmp_path / "token"
    token_file.write_text(TOKEN + "\r\n")
    state_dir = tmp_path / "state"
    flags = ["--token-file", token_file, "--state-dir", state_dir, "--verbose"]
    with open(tmp_path / "log", "w") as log, Served(*flags, stderr=log) as daemon:
        for token in (None, TOKEN + "x"):
            stranger = seedsched.Client(daemon.address, token=token)
            with pytest.raises(seedsched.AuthenticationError, match="SEEDSCHED_TOKEN"):
                stranger.list_runs()
            with pytest.raises(seedsched.AuthenticationError, match="SEEDSCHED_TOKEN"):
                stranger.restore_run("job", b"x")  # a streaming call
        client = seedsched.Client(daemon.address, token_file=token_file)
        run = client.open_run("job", config())
        worker = run.worker(0)
        play(run, [worker])
        env = os.environ | {"SEEDSCHED_TOKEN": TOKEN}
        assert "job" in cli("runs", "list", "--address", daemon.address, env=env).stdout
        shown = [pickle.dumps(worker), repr(client).encode(), run.snapshot()]
    shown += [path.read_bytes() for path in [tmp_path / "log", *state_dir.iterdir()]]
    assert not any(TOKEN.encode() in text for text in shown)


def certificate(folder):
    """Write a self-signed certificate for 127.0.0.1 and its key, and return their paths."""
    folder.mkdir()
    key = ec.generate_private_key(ec.SECP256R1())
    now = datetime.datetime.now(datetime.timezone.utc)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, folder.name)])
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    day = datetime.timedelta(1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem = serialization.Encoding.PEM
    (folder / "cert").write_bytes(
        builder.add_extension(loopback, False).sign(key, hashes.SHA256()).public_bytes(pem)
    )
    (folder / "key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return folder / "cert", folder / "key"


@pytest.fixture(scope="module")
def tls_daemon(tmp_path_factory):
    """A daemon that was given a certificate, and the path of that certificate."""
    cert, key = certificate(tmp_path_factory.mktemp("tls") / "ours")
    with Served("--in-memory", "--tls-cert", cert, "--tls-key", key) as daemon:
        yield daemon, cert


def test_a_client_with_the_daemons_certificate_gets_in(tls_daemon):
    daemon, cert = tls_daemon
    assert seedsched.Client(daemon.address, tls_ca=cert).open_run("job", config()).round == 0


def test_a_client_with_another_certificate_does_not_trust_the_daemon(tls_daemon, tmp_path):
    daemon, _ = tls_daemon
    other_cert, _ = certificate(tmp_path / "other")
    with pytest.raises(seedsched.AuthenticationError, match="certificate"):
        seedsched.Client(daemon.address, tls_ca=other_cert).list_runs()


def test_a_client_with_no_certificate_is_told_to_pass_one(tls_daemon):
    daemon, _ = tls_daemon
    with pytest.raises(seedsched.AuthenticationError, match="tls_ca"):
        seedsched.Client(daemon.address, timeout=0.5).list_runs()


def test_a_certificate_with_the_wrong_key_is_refused(tmp_path):
    cert, _ = certificate(tmp_path / "ours")
    _, other_key = certificate(tmp_path / "other")
    assert "PEM" in refused("serve", "--tls-cert", cert, "--tls-key", other_key)


@pytest.fixture(scope="module")
def monitored(tmp_path_factory):
    """A daemon's logged events by name, and its page of metrics, after 3 rounds of 2 episodes."""
    log_path = tmp_path_factory.mktemp("monitored") / "log"
    with (
        open(log_path, "w") as log,
        Served("--in-memory", "--metrics-listen", "127.0.0.1:0", stderr=log) as daemon,
    ):
        run = seedsched.Client(daemon.address).open_run('a "b"', config())
        play(run, [run.worker(0)], rounds=3, each=2)
        entries = [json.loads(line) for line in log_path.read_text().splitlines()]
        events = {entry["event"]: entry for entry in entries}
        url = f"http://{events['metrics_listening']['address']}/metrics"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return events, opener.open(url).read().decode()


def test_logs_are_json(monitored):
    events, _ = monitored
    assert events["run_created"]["run"] == 'a "b"'


def test_metrics_are_served(monitored):
    _, page = monitored
    assert 'seedsched_episodes_total{run="a \\"b\\""} 6.0' in page
    assert 'seedsched_call_seconds_count{method="AdvanceRound",result="ok"} 3.0' in page


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl_plays_a_round_through_reflection_alone(token_daemon, monkeypatch):
    monkeypatch.setenv("SEEDSCHED_TOKEN", TOKEN)

    def call(method, **request):
        command = [
            "grpcurl",
            "-plaintext",
            "-emit-defaults",
            "-expand-headers",
            "-H",
            "authorization: Bearer ${SEEDSCHED_TOKEN}",
            "-d",
            json.dumps({"run": "curl", **request}),
        ]
        return json.loads(
            subprocess.check_output([*command, token_daemon.address, f"{SERVICE}/{method}"])
        )

    call("CreateRun", config_json='{"levels": [{"env_name": "maze", "seeds": [17]}]}')
    call("OpenWorker", lanes=1, session="s")
    drawn = call("AssignLevels", session="s", lanes=[0], first_ordinals=[0], counts=[1])
    outcomes = {
        "tickets": drawn["tickets"],
        "levels": drawn["levels"],
        "returns": [9],
        "lengths": [5],
        "scores": [0.5],
    }
    call("ReportResults", session="s", outcomes=outcomes)
    call("AdvanceRound", request_id="r")
    rows = call("ListLevels")["rows"]
    assert drawn["names"]["games"] == [{"env_name": "maze", "distribution_mode": "hard"}]
    assert (rows["names"]["start_levels"], rows["episodes"]) == ([17], ["1"])
    assert rows["scores"] == [0.5]
