import datetime
import ipaddress
import json
import os
import pickle
import shutil
import subprocess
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
from support import Served, cli, config, play, refused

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


@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0"])
def test_listening_beyond_loopback_needs_a_token(address):
    assert "--allow-anonymous" in refused("serve", "--listen", address)
    with pytest.raises(seedsched.ConfigError, match="needs a token"):
        seedsched.serve(address)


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
    with Served("--tls-cert", cert, "--tls-key", key) as daemon:
        assert seedsched.Client(daemon.address, tls_ca=cert).open_run("job", config()).round == 0
        with pytest.raises(seedsched.AuthenticationError, match="certificate"):
            seedsched.Client(daemon.address, tls_ca=other).list_runs()
        with pytest.raises(seedsched.DaemonUnavailableError, match="TLS"):
            seedsched.Client(daemon.address, timeout=0.5).list_runs()
    assert "PEM" in refused("serve", "--tls-cert", other, "--tls-key", key)


def test_logs_are_json_and_metrics_are_served(tmp_path):
    with (
        open(tmp_path / "log", "w") as log,
        Served("--metrics-listen", "127.0.0.1:0", stderr=log) as daemon,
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
def test_grpcurl_plays_a_round_through_reflection_alone(daemon):
    def call(method, **request):
        command = [
            "grpcurl",
            "-plaintext",
            "-emit-defaults",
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
    assert rows["scores"] == [0.4 * 0.5]  # the default strategy smooths, from zero
