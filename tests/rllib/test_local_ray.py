"""Starting a local Ray from a process that has already done other things."""

import os
import subprocess
import sys

import pytest
from support import NO_WAY_OUT, ROOT, can_isolate, newcomer

TWICE = """
from seedsched.rllib.local_ray import ray_session

for number in (1, 2):
    with ray_session(num_cpus=1):
        import ray

        print(ray.get(ray.remote(lambda x: -x).remote(-number)))
"""

BESIDE_A_CLIENT = """
import os
import seedsched
from seedsched.rllib.local_ray import ray_session

with seedsched.serve() as daemon, seedsched.Client(daemon.address) as client:
    client.list_runs()
    with ray_session(num_cpus=1):
        from ray._private.services import start_ray_process

        # On one core, gRPC's new threads first run during the child's long search of PATH,
        # which comes after its descriptors are closed.
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        slow = {"PATH": "/none:" * 10_000 + os.environ["PATH"]}
        codes = set()
        for _ in range(60):
            client.list_runs()
            codes.add(start_ray_process(["true"], "gcs_server", False, slow).process.wait())
        print(*codes)
"""


UNDER_TMPDIR = """
from seedsched.rllib.local_ray import ray_session

with ray_session(num_cpus=1):
    import ray

    print(ray.get(ray.remote(lambda x: -x).remote(-1)))
"""


def output_of(script, prefix=(), env=None):
    command = [*prefix, sys.executable, "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.slow
def test_ray_starts_twice_in_one_process_and_leaves_the_home_folder_alone(tmp_path):
    if not can_isolate():
        pytest.skip("needs the right to make a network namespace")
    assert output_of(TWICE, NO_WAY_OUT, newcomer(tmp_path)) == ["1", "2"]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.ray
def test_rays_processes_start_while_a_client_is_connected():
    assert output_of(BESIDE_A_CLIENT) == ["0"]


@pytest.mark.ray
def test_ray_starts_under_a_long_tmpdir_and_keeps_its_files_there(tmp_path):
    scratch = tmp_path / "firstname.lastname/job_12345678"
    scratch.mkdir(parents=True)
    variables = {name: value for name, value in os.environ.items() if name != "RAY_TMPDIR"}
    assert output_of(UNDER_TMPDIR, env=variables | {"TMPDIR": str(scratch)}) == ["1"]
    assert list(scratch.glob("ray/session_*"))


@pytest.mark.skipif(not (ROOT / ".tools/uv/bin/uv").exists(), reason="needs `make setup`")
def test_under_uv_run_the_working_folder_is_not_copied(tmp_path, monkeypatch):
    script = UNDER_TMPDIR.replace("lambda x: -x", "lambda x: __import__('os').getcwd()")
    uv_run = [ROOT / ".tools/uv/bin/uv", "run", "--no-project", "--python", sys.executable]
    monkeypatch.delenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV", raising=False)
    monkeypatch.chdir(tmp_path)
    assert output_of(script, uv_run) == [str(tmp_path)]
