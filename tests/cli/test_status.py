"""`seedsched status` on run folders, and the lanes that it finds stuck."""

import json
import os
import shutil
import time

import numpy as np
import pytest
from support import FIXTURES, cartpole, cli, refused

import seedsched


def train(run, advance, rounds, reports):
    """`reports` says whether a lane of a worker ends an episode in a round."""
    workers = [run.worker(number, 8) for number in range(2)]
    for round in range(rounds):
        for worker in workers:
            for lane in range(8):
                if reports(worker.number, lane, round):
                    worker.report(worker.next_level(lane), float(lane), 10)
        advance()


@pytest.mark.parametrize("updates", ["rounds", "live"])
@pytest.mark.parametrize(
    ("hung", "stuck", "words"),
    [
        (
            lambda w, lane, r: (w, lane) == (1, 3) and r >= 5,
            [(), (3,)],
            "1, on lane 3, has been silent for 25",
        ),
        (
            lambda w, lane, r: (w, lane) == (0, 7),
            [(7,), ()],
            "0, on lane 7, has been silent for 30",
        ),
        (lambda w, lane, r: w == 1 and r >= 5, [(), (*range(8),)], "worker 1 has been silent"),
    ],
    ids=["a lane", "from the start", "a worker"],
)
def test_what_has_hung_is_named(backend, updates, hung, stuck, words):
    run = backend.open(cartpole(20, "uniform", updates=updates))
    train(run, run.advance, 30, lambda *place: not hung(*place))
    status = run.status()
    assert [worker.stuck_lanes for worker in status.workers] == stuck
    assert [words in warning for warning in status.warnings] == [True]


@pytest.mark.parametrize("chance", [0.9, 0.3, 0.05])
def test_episodes_that_are_merely_long_are_not(chance):
    run, rng = seedsched.Scheduler(cartpole(20, "uniform")), np.random.default_rng(0)
    warnings = []
    train(
        run,
        lambda: (run.advance(), warnings.extend(run.status().warnings)),
        150,
        lambda *_: rng.random() < chance,
    )
    assert warnings == []


def test_a_running_scripts_folder(tmp_path):
    assert "holds no run folder" in refused("status", tmp_path)
    run = seedsched.Scheduler(cartpole(20, "uniform"))
    log = seedsched.RunLog(tmp_path / "a", run)
    train(run, lambda: log.advance(new_steps=100), 20, lambda w, lane, r: (w, lane) != (1, 3))
    shown = cli("status", tmp_path / "a").stdout
    assert "round 20, 300 episodes, 2,000 steps" in shown
    assert "worker 1, on lane 3, has been silent for 20 rounds" in shown
    [found] = json.loads(cli("status", tmp_path, "--json").stdout)["runs"]
    assert (found["train_return"], found["closed"]) == (run.status().train_return, False)
    assert (found["workers"][1]["stuck_lanes"], len(found["top_levels"])) == ([3], 5)

    os.utime(tmp_path / "a/progress.csv", (0, time.time() - 1000))
    assert "no round has ended for 1,00" in cli("status", tmp_path / "a").stdout
    log.close()
    assert "the run has ended" in cli("status", tmp_path / "a").stdout

    shutil.copytree(FIXTURES / "v1/run", tmp_path / "old")
    _, first, old, *_ = (line.split() for line in cli("status", tmp_path).stdout.splitlines())
    assert (first[1:3], first[-1], old[1:3]) == (["20", "2,000"], "ended", ["2", "256"])
