"""Two Ray nodes, each in network and process namespaces of its own, joined by one link."""

import contextlib
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from support import SEEDSCHED, cli, wait_until, write_yaml

UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
RAY = [Path(sys.executable).with_name("ray"), "start", "--object-store-memory=200000000"]
HEAD, OTHER = "10.9.0.1", "10.9.0.2"
# Left unset, the head alone would pick up a token that an earlier test's Ray saved.
RAY_AUTH = ["RAY_AUTH_MODE=token", f"RAY_AUTH_TOKEN={secrets.token_hex(32)}"]

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ("unshare", "nsenter", "ip", "ss", "pgrep")))
    or subprocess.call([*UNSHARE, "true"], stderr=subprocess.DEVNULL),
    reason="needs iproute2, and the right to make namespaces",
)


@contextlib.contextmanager
def machine():
    """A command prefix that runs on the machine. Ending its first process ends all the others."""
    with subprocess.Popen([*UNSHARE, "sleep", "infinity"]) as holder:
        try:
            wait_until(psutil.Process(holder.pid).children)
            [first] = psutil.Process(holder.pid).children()
            wait_until(lambda: first.name() == "sleep")
            yield ["nsenter", "--target", str(first.pid), "--net", "--pid", "--mount"]
        finally:
            holder.kill()


def run(prefix, *command):
    with tempfile.TemporaryFile("w+") as log:  # Ray's daemons would hold a pipe open
        status = subprocess.call([*prefix, *command], stdout=log, stderr=log, timeout=120)
        log.seek(0)
        assert status == 0, log.read()


def daemon_addresses(node):
    [pid] = subprocess.check_output(
        [*node, "pgrep", "-f", "seedsched.daemon.server"], text=True
    ).split()
    sockets = subprocess.check_output([*node, "ss", "-Hltnp"], text=True).splitlines()
    return [line.split()[3] for line in sockets if f"pid={pid}," in line]


@pytest.mark.slow
def test_two_nodes_with_a_cut_link_train_the_same_weights_as_one(tmp_path):
    file = write_yaml(
        tmp_path / "run.yaml",
        curriculum={"levels": [{"env_name": "CartPole-v1", "num_levels": 20}]},
        train={
            "iterations": 12,
            "config": {"num_env_runners": 1, "train_batch_size_per_learner": 600, "num_epochs": 2},
        },
    )
    progress = tmp_path / "two/progress.csv"
    # `ray start` notes its address in its folder, and any later ray.init() would try to join it.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        machine() as head,
        machine() as other,
    ):
        in_head_network = head[:4]  # without its process namespace, so the other's pid is visible
        other_pid = other[2]
        veth_pair = ["wire", "type", "veth", "peer", "name", "wire", "netns", other_pid]
        run(in_head_network, "ip", "link", "add", *veth_pair)
        for node, address in ((head, HEAD), (other, OTHER)):
            run(node, "ip", "address", "add", f"{address}/24", "dev", "wire")
            run(node, "sh", "-c", "ip link set lo up && ip link set wire up")
            node += ["env", "-u", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", *RAY_AUTH]
            # With no home in common, the runner can get the daemon's token only through Ray.
            node += [f"RAY_TMPDIR={folder}", f"XDG_STATE_HOME={tmp_path / address}"]
        # The head has no CPU to offer, so the env runner must go to the other node.
        run(
            head,
            *RAY,
            "--head",
            f"--node-ip-address={HEAD}",
            "--num-cpus=0",
            "--include-dashboard=false",
        )
        run(other, *RAY, f"--address={HEAD}:6379", f"--node-ip-address={OTHER}", "--num-cpus=1")

        train = [
            *SEEDSCHED,
            "train",
            file,
            "--out",
            progress.parent,
            "--ray-address",
            f"{HEAD}:6379",
        ]
        with (
            open(tmp_path / "log", "w") as log,
            subprocess.Popen([*head, *train], stdout=log, stderr=log) as job,
        ):

            def iterations():
                assert job.poll() is None, (tmp_path / "log").read_text()
                return progress.read_text().count("\n") - 1 if progress.exists() else 0

            wait_until(lambda: iterations() >= 2, 300)
            run(other, "ip", "link", "set", "wire", "down")
            time.sleep(2)
            stalled = iterations()
            # The job's daemon listens for the other node, and lets in only its owner.
            [address] = daemon_addresses(head)
            list_runs = [*SEEDSCHED, "runs", "list", "--address", address]
            assert "two-" in subprocess.check_output([*head, *list_runs], text=True)
            stranger = subprocess.run(
                [*head, f"XDG_STATE_HOME={tmp_path / 'stranger'}", *list_runs],
                capture_output=True,
                text=True,
            )
            assert "the token is missing or wrong" in stranger.stderr
            assert iterations() == stalled
            run(other, "ip", "link", "set", "wire", "up")
            assert job.wait(300) == 0, (tmp_path / "log").read_text()

    cli("train", file, "--out", tmp_path / "one")
    assert "equal over 12 iterations" in cli("diff", tmp_path / "one", tmp_path / "two").stdout
