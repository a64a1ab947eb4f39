"""`seedsched train` as a cluster treats it: stopped, requeued, limited, copied and starved."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import ROOT, SEEDSCHED, alive, cli, wait_until, write_yaml

ITERATIONS = 40
STOPPED_BY_SIGTERM = 128 + signal.SIGTERM  # the exit status


@pytest.fixture
def file(tmp_path):
    config = {
        "num_env_runners": 0,
        "train_batch_size_per_learner": 128,
        "num_epochs": 1,
        "model_config": {"fcnet_hiddens": [8]},
    }
    return write_yaml(
        tmp_path / "run.yaml",
        curriculum={"levels": [{"env_name": "CartPole-v1", "num_levels": 8}]},
        train={"iterations": ITERATIONS, "checkpoint_every": 10_000, "config": config},
    )


@contextlib.contextmanager
def training(command, out, **options):
    """A job that has logged one more iteration in `out`. Its processes end with the block."""

    def logged():
        progress = out / "progress.csv"
        return progress.read_text().count("\n") if progress.exists() else 1

    before = logged()
    with subprocess.Popen(list(map(str, command)), start_new_session=True, **options) as job:
        try:
            wait_until(lambda: job.poll() is not None or logged() > before, 300)
            job.family = psutil.Process(job.pid).children(recursive=True)
            yield job
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


@pytest.mark.slow
def test_the_slurm_sample_outlives_a_time_limit_and_preemption(file, tmp_path):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text('#!/bin/sh\necho "$@" >> requeued\n')
    scontrol.chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    slurm = {"PATH": path, "SLURM_JOB_NAME": "study", "SLURM_JOB_ID": "41"}
    options = {"cwd": tmp_path, "env": os.environ | slurm}
    settings = [file, "--set", "train.config.num_env_runners=1"]
    script = [ROOT / "examples/slurm.sh", *settings]
    out = tmp_path / "runs/study"

    with training(script, out, **options) as job:
        job.send_signal(signal.SIGUSR1)
        assert job.wait(60) == STOPPED_BY_SIGTERM
    with training(script, out, **options) as job:
        for process in [psutil.Process(job.pid), *job.family]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
        assert job.wait(60) == STOPPED_BY_SIGTERM
        wait_until(lambda: not any(map(alive, job.family)))
    assert len(os.listdir(out / "checkpoints")) == 2
    subprocess.run(script, check=True, **options)

    assert (tmp_path / "requeued").read_text() == "requeue 41\n"
    cli("train", *settings, "--out", tmp_path / "unbroken")
    assert f"equal over {ITERATIONS}" in cli("diff", out, tmp_path / "unbroken").stdout


@pytest.mark.slow
def test_a_resumed_copy_leaves_the_live_original_alone(file, client, tmp_path):
    train = ["train", file, "--address", client.address, "--out"]
    endless = ["--iterations", 10**6, "--set", "checkpoint_minutes=0.02"]
    original, copy = tmp_path / "original", tmp_path / "copy"
    with training([*SEEDSCHED, *train, original, *endless], original) as job:
        wait_until(lambda: list(original.glob("checkpoints/checkpoint_*")))  # saved by the clock
        job.send_signal(signal.SIGSTOP)
        shutil.copytree(original, copy)
        last = int(max(copy.glob("checkpoints/checkpoint_*")).name.removeprefix("checkpoint_"))
        cli(*train, copy, "--resume", "--iterations", last + 2)
        job.send_signal(signal.SIGCONT)

        names = [json.loads((out / "run.json").read_text())["run_name"] for out in (original, copy)]
        assert client.open_run(names[1]).round == last + 2
        wait_until(lambda: job.poll() is not None or client.open_run(names[0]).round > last + 9)
        assert job.poll() is None


@pytest.mark.skipif(
    not shutil.which("unshare") or subprocess.call(["unshare", "--mount", "true"]),
    reason="needs the right to make a mount namespace",
)
@pytest.mark.slow
def test_a_full_disk_gets_one_message(file, tmp_path):
    (tmp_path / "disk").mkdir()
    small = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=40k none disk && exec "$@"']
    done = subprocess.run(
        [*small, "-", *SEEDSCHED, "train", file, "--out", "disk/run"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 2, done.stderr
    assert "Traceback" not in done.stderr
    assert done.stderr.count("No space left") == 1


def usable_cores(prefix=(), **variables):
    script = "from seedsched.processes import usable_cores; print(usable_cores())"
    command = [*prefix, sys.executable, "-c", script]
    return int(subprocess.check_output(command, env=os.environ | variables))


def test_slurms_count_limits_the_usable_cores():
    assert usable_cores(SLURM_CPUS_PER_TASK="1") == 1


def test_the_cpu_affinity_limits_the_usable_cores():
    on_one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    assert usable_cores(on_one_core, SLURM_CPUS_PER_TASK="8") == 1
