"""`seedsched status` on run folders, and the lanes that it finds stuck."""

import json
import os
import shutil
import time

import numpy as np
import pytest
from support import FIXTURES, cartpole, cli, refused

import seedsched

LANES = 8


def train(run, advance, rounds, reports):
    """`reports(worker number, lane, round)` says whether the lane ends an episode in that round."""
    workers = [run.worker(worker_number, LANES) for worker_number in range(2)]
    for round in range(rounds):
        for worker in workers:
            for lane in range(LANES):
                if reports(worker.number, lane, round):
                    worker.report(worker.next_level(lane), float(lane), 10)
        advance()


@pytest.mark.parametrize("updates", ["rounds", "live"])
@pytest.mark.parametrize(
    ("hung", "stuck", "words"),
    [
        (
            lambda worker, lane, round: (worker, lane) == (1, 3) and round >= 5,
            [(), (3,)],
            "1, on lane 3, has been silent for 25",
        ),
        (
            lambda worker, lane, round: (worker, lane) == (0, 7),
            [(7,), ()],
            "0, on lane 7, has been silent for 30",
        ),
        (
            lambda worker, lane, round: worker == 1 and round >= 5,
            [(), tuple(range(LANES))],
            "worker 1 has been silent",
        ),
    ],
    ids=["a lane", "from the start", "a worker"],
)
def test_what_has_hung_is_named(backend, updates, hung, stuck, words):
    run = backend.open(cartpole(20, "uniform", updates=updates))
    train(run, run.advance, 30, lambda worker, lane, round: not hung(worker, lane, round))
    status = run.status()
    assert [worker.stuck_lanes for worker in status.workers] == stuck
    [warning] = status.warnings
    assert words in warning


@pytest.mark.parametrize("chance", [0.9, 0.3, 0.05])
def test_episodes_that_are_merely_long_get_no_warning(chance):
    run = seedsched.Scheduler(cartpole(20, "uniform"))
    rng = np.random.default_rng(0)

    def advance():
        run.advance()
        assert not run.status().warnings

    train(run, advance, 150, lambda *_: rng.random() < chance)


def test_a_folder_with_no_run_is_refused(tmp_path):
    assert "holds no run folder" in refused("status", tmp_path)


@pytest.fixture
def script(tmp_path):
    """The run and open log of a script that has logged 20 rounds in `a`, with one lane stuck."""
    run = seedsched.Scheduler(cartpole(20, "uniform"))
    with seedsched.RunLog(tmp_path / "a", run) as log:
        train(
            run,
            lambda: log.advance(new_steps=100),
            20,
            lambda worker, lane, round: (worker, lane) != (1, 3),
        )
        yield run, log


def test_a_running_scripts_folder_shows_its_stuck_lane(script, tmp_path):
    shown = cli("status", tmp_path / "a").stdout
    assert "round 20, 300 episodes, 2,000 steps" in shown
    assert "worker 1, on lane 3, has been silent for 20 rounds" in shown


def test_a_running_scripts_folder_as_json(script, tmp_path):
    run, _ = script
    [status] = json.loads(cli("status", tmp_path, "--json").stdout)["runs"]
    assert status["train_return"] == run.status().train_return
    assert status["closed"] is False
    assert status["workers"][1]["stuck_lanes"] == [3]
    assert len(status["top_levels"]) == 5


def test_a_script_whose_rounds_have_stopped_gets_a_warning(script, tmp_path):
    os.utime(tmp_path / "a/progress.csv", (0, time.time() - 1000))
    assert "no round has ended for 1,00" in cli("status", tmp_path / "a").stdout


def test_a_closed_log_shows_that_the_run_has_ended(script, tmp_path):
    _, log = script
    log.close()
    os.utime(tmp_path / "a/progress.csv", (0, time.time() - 1000))
    assert "the run has ended" in cli("status", tmp_path / "a").stdout


def test_a_folder_of_runs_gets_a_line_for_each(script, tmp_path):
    _, log = script
    log.close()
    shutil.copytree(FIXTURES / "v1/run", tmp_path / "old")
    _, new, old, *_ = (line.split() for line in cli("status", tmp_path).stdout.splitlines())
    assert new[1:3] == ["20", "2,000"]  # round and steps
    assert new[-1] == "ended"
    assert old[1:3] == ["2", "256"]
