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


def test_health_and_reflection_are_standard(daemon):
    assert daemon.address.startswith("127.0.0.1:")
    with grpc.insecure_channel(daemon.address) as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service=SERVICE)
        )
        assert answer.status == answer.SERVING
        assert SERVICE in ProtoReflectionDescriptorDatabase(channel).get_services()


OTHER_USER = """
import os, sys, seedsched
client = seedsched.Client(sys.argv[1], timeout=3)
print(len(client.list_runs()))  # as the owner, which also loads the code
os.setgid(65534), os.setuid(65534)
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


def test_a_stranger_is_let_in_only_on_request(daemon, tmp_path, monkeypatch):
    with seedsched.serve(allow_anonymous=True) as anonymous:
        monkeypatch.setenv("HOME", str(tmp_path))
        assert seedsched.Client(anonymous.address).list_runs() == []
        with pytest.raises(seedsched.AuthenticationError, match="user who started it"):
            seedsched.Client(daemon.address).list_runs()


# It listens on every address, so it runs where there is only loopback.
OVERHEARD = """
import contextlib, json, socket, sys, threading, seedsched
daemon, heard = seedsched.serve("0.0.0.0:0", **json.loads(sys.argv[1])), bytearray()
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
@pytest.mark.parametrize("clear", [False, True])
def test_traffic_beyond_loopback_is_encrypted_unless_that_is_turned_off(clear):
    options = json.dumps({"token": TOKEN, "allow_unencrypted": clear})
    assert in_isolation(OVERHEARD, options, TOKEN) == [str(clear)] * 2


ANOTHER_ADDRESS = """
import os, subprocess, sys, seedsched
subprocess.run(["ip", "address", "add", "192.0.2.1/32", "dev", "lo"], check=True)

def tried(daemon, **options):
    try:
        return len(seedsched.Client(daemon.address, timeout=3, **options).list_runs())
    except seedsched.SeedschedError as error:
        return type(error).__name__

own, shared = seedsched.serve("192.0.2.1:0"), seedsched.serve("192.0.2.1:0", token=sys.argv[1])
clear = seedsched.serve("192.0.2.1:0", token=sys.argv[1], allow_unencrypted=True)
print(tried(own))
os.environ["HOME"] = sys.argv[2]
print(tried(own), tried(shared, token=sys.argv[1]), tried(shared, token="wrong"))
print(tried(clear, token=sys.argv[1]), tried(clear, token=sys.argv[1], allow_unencrypted=True))
"""


@isolated
def test_another_machine_needs_the_home_folder_or_the_token_and_nothing_else(tmp_path):
    no = "AuthenticationError"
    assert in_isolation(ANOTHER_ADDRESS, TOKEN, tmp_path) == ["0", no, "0", no, no, "0"]


@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0"])
def test_with_no_token_to_encrypt_by_it_asks_what_to_do(address):
    assert "--allow-unencrypted" in refused("serve", "--listen", address, "--allow-anonymous")


def round_of(run):
    return run.round


def test_no_pickle_or_run_folder_holds_a_token(tmp_path):
    pytest.importorskip("tensorboardX")
    with seedsched.serve(token=TOKEN) as daemon:
        client = seedsched.Client(daemon.address, token=TOKEN)
        run = client.open_run("job", config(strategy="uniform"))
        settings = {"lr": 0.1, "auth": TOKEN, "argv": [f"--key={TOKEN}"], "hf_token": "unknown"}
        with seedsched.RunLog(tmp_path, run, settings=settings) as log:
            log.advance()
        saved = [pickle.dumps(each) for each in (client, run, run.worker(0))]
        assert pickle.loads(saved[1]).round == 1
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            assert pool.apply(round_of, [run]) == 1
    saved += [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(secret in blob for blob in saved for secret in (TOKEN.encode(), b'"unknown"'))
    assert b'"lr"' in (tmp_path / "fingerprints.jsonl").read_bytes()


def test_a_token_is_required_and_never_shown(tmp_path, monkeypatch):
    (tmp_path / "token").write_text(TOKEN + "\r\n")
    with (
        open(tmp_path / "log", "w") as log,
        Served(
            "--token-file",
            tmp_path / "token",
            "--state-dir",
            tmp_path / "state",
            "--verbose",
            stderr=log,
        ) as daemon,
    ):
        for token in (None, TOKEN + "x"):
            stranger = seedsched.Client(daemon.address, token=token)
            for call in (stranger.list_runs, lambda c=stranger: c.restore_run("job", b"x")):
                with pytest.raises(seedsched.AuthenticationError, match="SEEDSCHED_TOKEN"):
                    call()
        client = seedsched.Client(daemon.address, token_file=tmp_path / "token")
        run = client.open_run("job", config())
        worker = run.worker(0)
        play(run, [worker])
        assert (
            "job"
            in cli(
                "runs",
                "list",
                "--address",
                daemon.address,
                env=os.environ | {"SEEDSCHED_TOKEN": TOKEN},
            ).stdout
        )
        shown = [pickle.dumps(worker), repr(client).encode(), run.snapshot()]
    shown += [path.read_bytes() for path in [tmp_path / "log", *(tmp_path / "state").iterdir()]]
    with seedsched.serve(token=TOKEN) as child:
        shown.append(" ".join(psutil.Process(child.pid).cmdline()).encode())
        assert seedsched.Client(child.address, token=TOKEN).list_runs() == []
    assert not any(TOKEN.encode() in text for text in shown)


def certificate(folder):
    folder.mkdir()
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.timezone.utc)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, folder.name)])
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    day = datetime.timedelta(1)
    signed = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem = serialization.Encoding.PEM
    (folder / "cert").write_bytes(
        signed.add_extension(loopback, False).sign(key, hashes.SHA256()).public_bytes(pem)
    )
    (folder / "key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return folder / "cert", folder / "key"


def test_tls(tmp_path):
    (cert, key), (other, _) = certificate(tmp_path / "ours"), certificate(tmp_path / "other")
    with Served("--in-memory", "--tls-cert", cert, "--tls-key", key) as daemon:
        assert seedsched.Client(daemon.address, tls_ca=cert).open_run("job", config()).round == 0
        with pytest.raises(seedsched.AuthenticationError, match="certificate"):
            seedsched.Client(daemon.address, tls_ca=other).list_runs()
        with pytest.raises(seedsched.AuthenticationError, match="tls_ca"):
            seedsched.Client(daemon.address, timeout=0.5).list_runs()
    assert "PEM" in refused("serve", "--tls-cert", other, "--tls-key", key)


def test_logs_are_json_and_metrics_are_served(tmp_path):
    with (
        open(tmp_path / "log", "w") as log,
        Served("--in-memory", "--metrics-listen", "127.0.0.1:0", stderr=log) as daemon,
    ):
        run = seedsched.Client(daemon.address).open_run('a "b"', config())
        play(run, [run.worker(0)], rounds=3)
        events = {
            e["event"]: e for e in map(json.loads, (tmp_path / "log").read_text().splitlines())
        }
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        page = (
            opener.open(f"http://{events['metrics_listening']['address']}/metrics").read().decode()
        )
    assert events["run_created"]["run"] == 'a "b"'
    assert 'seedsched_episodes_total{run="a \\"b\\""} 6.0' in page
    assert 'seedsched_call_seconds_count{method="AdvanceRound",result="ok"} 3.0' in page


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl_plays_a_round_through_reflection_alone(request, monkeypatch):
    monkeypatch.setenv("SEEDSCHED_TOKEN", TOKEN)
    daemon = seedsched.serve()
    request.addfinalizer(daemon.stop)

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
            subprocess.check_output([*command, daemon.address, f"{SERVICE}/{method}"])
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
