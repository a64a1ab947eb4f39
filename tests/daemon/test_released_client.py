"""The client of the first release, taken from git, against this daemon."""

import os
import subprocess
import sys

import pytest
from support import ROOT, config

import seedsched

PROGRAM = """
import sys, seedsched
assert not hasattr(seedsched.Run, "pin")
client = seedsched.Client(sys.argv[1])
for command in sys.stdin:
    try:
        if command == "open\\n":
            run = client.open_run("old client")
            worker = run.worker(0, 4)
        with worker.rollout():
            drawn = [worker.next_level(lane) for lane in range(4) for _ in range(4)]
            for assignment in drawn:
                worker.report(assignment, assignment.level.start_level, 5)
        run.advance(episodes=True), run.status(), run.levels(), run.config
        print(sorted({assignment.level.start_level for assignment in drawn}), flush=True)
    except seedsched.SeedschedError as error:
        print(type(error).__name__, flush=True)
"""


@pytest.fixture
def daemon(monkeypatch):
    monkeypatch.setenv("SEEDSCHED_TOKEN", "one that an old client can be told")
    with seedsched.serve() as running:
        yield running


@pytest.fixture
def old_client(daemon, tmp_path):
    archive = subprocess.run(
        ["git", "archive", "20a4c54", "seedsched"], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        pytest.skip("needs the git history")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=tmp_path, check=True)
    with subprocess.Popen(
        [sys.executable, "-c", PROGRAM, daemon.address],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": ""},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def ask(command):
            print(command, file=process.stdin, flush=True)
            return process.stdout.readline().strip()

        yield ask


def test_it_plays_the_right_levels_of_a_run_that_is_steered(daemon, old_client):
    client = seedsched.Client(daemon.address)

    def seeds(*listed):
        return {"levels": [{"env_name": "coinrun", "distribution_mode": "easy", "seeds": listed}]}

    pool = config(4).levels[0].model_copy(update={"columns": {"prior": [1, 2, 3, 4]}})
    run = client.open_run("old client", {"levels": [pool], "strategy": "uniform", "budget": 5})
    assert old_client("open") == "[0, 1, 2, 3]"
    run.pin(0, [2])
    assert old_client("play") == "[2]"
    run.pin(0, None)
    run.reconfigure(seeds(3, 1))
    assert old_client("play") == "[1, 3]"
    run.reconfigure(seeds(9, 3))
    assert old_client("play") == "FencedError"  # it cannot know the new level
    assert old_client("open") == "[3, 9]"
    assert all(row.mean_return == row.level.start_level for row in run.levels(retired=True))
    client.delete_run("old client")
