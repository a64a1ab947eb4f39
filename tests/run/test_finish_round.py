"""Workers that end their rounds together, with no barrier of their own."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import Served, config, play, result_of, wait_until

import seedsched
from seedsched.run import link


@pytest.fixture(autouse=True)
def short_calls(monkeypatch):
    monkeypatch.setattr("seedsched.run.scheduler.WAIT_SECONDS", 0.05)
    monkeypatch.setattr("seedsched.daemon.client.WAIT_SECONDS", 0.05)


def roll_out(*workers):
    """Play two episodes on each lane of each worker."""
    for worker in workers:
        with worker.rollout():
            for lane in [*range(worker.lanes)] * 2:
                assignment = worker.next_level(lane)
                worker.report(assignment, **result_of(assignment))


def arrive(worker, workers, **options):
    """Finish the round, but do not stay for the others. Returns who is missing."""
    with pytest.raises(seedsched.WorkersMissingError) as waiting:
        worker.finish_round(workers, timeout=0, **options)
    return str(waiting.value).partition(" for ")[2]


def test_workers_at_their_own_pace_play_the_run_of_a_single_loop(backend):
    def work(number):
        worker = run.worker(number, 2)
        summaries = []
        for round in range(6):
            time.sleep(0.03 * ((number + round) % 3))
            roll_out(worker)
            summaries.append(worker.finish_round(workers=3, episodes=True))
        return summaries

    run, alone = backend.open(config()), seedsched.Scheduler(config())
    with ThreadPoolExecutor(3) as pool:
        first, second, third = pool.map(work, [0, 1, 5])
    play(alone, [alone.worker(number, 2) for number in (0, 1, 5)], rounds=6)
    assert first == second == third
    assert [summary.round for summary in first] == [1, 2, 3, 4, 5, 6]
    assert {len(summary.episodes) for summary in first} == {3 * 2 * 2}  # workers, lanes, episodes
    assert run.snapshot() == alone.snapshot()


def test_a_wait_names_who_is_missing_and_can_be_taken_up_again(backend):
    run = backend.open(config())
    first, second = run.worker(0), run.worker(4)
    assert arrive(first, 3).startswith("worker 4 and 1 worker(s) that nobody has opened")
    third = run.worker(2)
    assert arrive(second, 3) == "worker 2"
    assert [worker.finish_round(3).round for worker in (third, first, second)] == [1, 1, 1]


def test_a_long_wait_is_a_warning(backend, monkeypatch):
    monkeypatch.setattr(link, "LONG_WAIT", 0.01)
    run = backend.open(config())
    first = run.worker(0)
    run.worker(1)
    with (
        pytest.warns(seedsched.SeedschedWarning, match="finish_round.workers=2. for worker 1"),
        pytest.raises(seedsched.WorkersMissingError),
    ):
        first.finish_round(2, timeout=0.2)


def test_a_worker_that_is_opened_again_must_finish_again(backend):
    run = backend.open(config())
    first, second = run.worker(0), run.worker(1)
    arrive(first, 2)
    again = run.worker(0)
    assert arrive(second, 2) == "worker 0"
    with pytest.raises(seedsched.FencedError):
        first.finish_round(2)
    assert again.finish_round(2).round == 1


@pytest.mark.parametrize("dies", ["in its rollout", "waiting", "after the round"])
def test_a_worker_that_restarts_from_its_own_state_leaves_the_run_exact(backend, dies):
    run, alone = backend.open(config()), seedsched.Scheduler(config())
    steady, frail = run.worker(0), run.worker(1)
    roll_out(steady, frail)
    saved = frail.state_dict()
    arrive(frail, 2)
    if dies != "waiting":
        steady.finish_round(2)
    if dies == "in its rollout":
        frail.finish_round(2)
        roll_out(frail)

    frail = run.worker(1)
    frail.load_state_dict(saved)
    if dies == "waiting":
        arrive(steady, 2)
    frail.finish_round(2, round=0)
    steady.finish_round(2, round=0)
    roll_out(steady, frail)
    arrive(steady, 2)
    frail.finish_round(2)
    play(alone, [alone.worker(0), alone.worker(1)], rounds=2)
    assert run.snapshot() == alone.snapshot()


def test_a_worker_that_resumes_a_round_behind_is_refused(backend):
    run = backend.open(config())
    worker = run.worker(0)
    saved = worker.state_dict()
    worker.finish_round(1)
    worker = run.worker(0)
    worker.load_state_dict(saved)
    worker.next_level()
    with pytest.raises(seedsched.InvalidArgumentError, match="before finish_round"):
        worker.finish_round(1, round=0)


def test_a_round_that_was_given_up_is_not_finished_later(backend):
    run = backend.open(config())
    worker = run.worker(0)
    arrive(worker, 2)
    run.advance()
    run.advance()
    roll_out(worker)
    assert worker.finish_round(1).round == 3


def test_a_wait_outlasts_a_killed_daemon(tmp_path):
    with Served("--state-dir", tmp_path) as daemon, ThreadPoolExecutor(1) as pool:
        run = seedsched.Client(daemon.address).open_run("job", config())
        first, second = run.worker(0), run.worker(1)
        roll_out(first)
        waiting = pool.submit(first.finish_round, 2, episodes=True)
        wait_until(lambda: run.status().pending == 2)
        daemon.kill()
        daemon.start()
        roll_out(second)
        assert second.finish_round(2).round == waiting.result().round == run.round == 1
        assert len(waiting.result().episodes) == 4


def test_workers_that_disagree_on_their_number_are_refused(backend):
    run = backend.open(config())
    arrive(run.worker(0), 3)
    with pytest.raises(seedsched.InvalidArgumentError, match="worker 0 passed 3"):
        run.worker(1).finish_round(2)


def test_one_worker_too_many_is_refused(backend):
    run = backend.open(config())
    workers = [run.worker(number) for number in range(3)]
    arrive(workers[0], 2)
    workers[1].finish_round(2)
    with pytest.raises(seedsched.InvalidArgumentError, match="ended without worker 2"):
        workers[2].finish_round(2)


@pytest.mark.parametrize(("round", "cause"), [(0, "already in round 2"), (3, "only in round 2")])
def test_a_worker_that_is_out_of_step_is_refused(backend, round, cause):
    worker = backend.open(config()).worker(0)
    worker.finish_round(1)
    worker.finish_round(1)
    with pytest.raises(seedsched.InvalidArgumentError, match=cause):
        worker.finish_round(1, round=round)
    assert worker.finish_round(1).round == 3


def test_a_round_is_not_ended_twice_by_advance(backend):
    run = backend.open(config())
    run.worker(0).finish_round(1)
    with pytest.raises(seedsched.InvalidArgumentError, match=r"advance\(round=iteration\)"):
        run.advance()
    assert run.advance(round=0).round == 1


def test_a_live_run_has_no_round_to_finish(backend):
    with pytest.raises(seedsched.InvalidArgumentError, match="updates: rounds"):
        backend.open(config(updates="live")).worker(0).finish_round(1)


@pytest.fixture
def open_worker(daemon, client):
    """Opens a worker as a new process would: with a client of its own, and the run's config."""
    yield (
        lambda number: (
            seedsched.Client(daemon.address).open_run("used twice", config()).worker(number)
        )
    )
    client.delete_run("used twice")


def finish_together(first, second):
    arrive(first, 2)
    second.finish_round(2)
    first.finish_round(2)


def test_a_restarted_worker_joins_its_job(open_worker):
    first, second = open_worker(0), open_worker(1)
    finish_together(first, second)
    arrive(open_worker(0), 2)
    assert second.finish_round(2).round == 2


def test_the_workers_of_a_new_job_are_refused_a_trained_run(open_worker):
    finish_together(open_worker(0), open_worker(1))
    first, second = open_worker(0), open_worker(1)
    arrive(first, 2)
    with pytest.raises(seedsched.RunExistsError, match="choose another name"):
        second.finish_round(2)


DRAW = """
import seedsched
levels = {"levels": [{"env_name": "Mine-v0", "num_levels": 10**4}], "strategy": "uniform"}
run, seeded = seedsched.Scheduler(levels), seedsched.Scheduler(levels | {"seed": 0})
run.load_state_dict(seeded.state_dict())
print(run.config.seed, run.worker(0).next_level().level == seeded.worker(0).next_level().level)
"""


@pytest.mark.parametrize(
    ("variables", "printed"),
    [
        ({"RANK": "0", "SLURM_PROCID": "1"}, "0 True"),
        ({"RANK": "3"}, "3 False"),
        ({"OMPI_COMM_WORLD_RANK": "2"}, "2 False"),
    ],
)
def test_a_rank_with_no_seed_draws_its_own_levels(variables, printed):
    command = [sys.executable, "-c", DRAW]
    output = subprocess.check_output(command, env=os.environ | variables, text=True)
    assert output.strip() == printed
