import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import alive, config, play, result_of, wait_until

import seedsched
from seedsched.daemon.codec import CHUNK_BYTES

# Each child plays its own lane through a copy of the parent's worker.
CHILDREN = """
import multiprocessing, sys, seedsched, support

def lane_loop(worker, lane):
    for _ in range(5):
        assignment = worker.next_level(lane)
        worker.report(assignment, **support.result_of(assignment))

if __name__ == "__main__":
    run = seedsched.Client(sys.argv[1]).open_run(sys.argv[2], support.config())
    worker = run.worker(0, 3)
    lane_loop(worker, 0)
    context = multiprocessing.get_context(sys.argv[2])
    children = [context.Process(target=lane_loop, args=(worker, lane)) for lane in (1, 2)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    run.advance()
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_survives_fork_and_spawn(client, tmp_path, method):
    (tmp_path / "job.py").write_text(CHILDREN)
    subprocess.run(
        [sys.executable, tmp_path / "job.py", client.address, method], check=True, timeout=120
    )
    reference = seedsched.Scheduler(config())
    play(reference, [reference.worker(0, 3)], each=5)
    assert client.open_run(method).snapshot() == reference.snapshot()


def test_clients_and_runs_can_be_pickled(client):
    run = client.open_run("pickled", config())
    pickle.loads(pickle.dumps(run)).advance()
    assert pickle.loads(pickle.dumps(client)).open_run("pickled").round == 1


def test_copies_of_a_worker_on_one_lane_are_noticed(client):
    run = client.open_run("copies", config())
    worker = run.worker(0)
    first = pickle.loads(pickle.dumps(worker))
    second = pickle.loads(pickle.dumps(worker))
    assignments = first.next_level(), second.next_level()
    # The lengths differ, so the second report cannot be a retry of the first.
    first.report(assignments[0], 1.0, length=0, score=0.5)
    second.report(assignments[1], 1.0, length=1, score=0.5)
    with pytest.warns(seedsched.SeedschedWarning, match="own lanes"):
        run.advance()


@pytest.mark.parametrize("updates", ["rounds", "live"])
def test_copies_of_a_worker_that_take_turns_lose_nothing(client, updates):
    run = client.open_run(f"turns {updates}", config(updates=updates))
    pickled = pickle.dumps(run.worker(0))
    for _ in range(3):
        copy = pickle.loads(pickled)
        copy.report(copy.next_level(), 1.0, 5, 0.5)
    assert len(run.advance(episodes=True).episodes) == 3


def test_an_in_process_worker_cannot_leave_its_process():
    with pytest.raises(seedsched.InvalidArgumentError, match=r"serve\(\)"):
        multiprocessing.reduction.ForkingPickler.dumps(seedsched.Scheduler(config()).worker(0))


def test_a_restore_fences_off_older_handles(client):
    run = client.open_run("restored", config())
    worker = run.worker(0)
    blob = run.snapshot()
    assignment = worker.next_level()
    run.advance()

    fresh = client.restore_run("restored", blob, replace=True)

    for call in (
        lambda: run.load_state_dict({"kind": "run", "version": 1, "snapshot": blob}),
        run.advance,
        run.levels,
        worker.next_level,
        lambda: worker.report(assignment, 1.0, 1),
    ):
        with pytest.raises(seedsched.FencedError, match="was restored"):
            call()
    fresh.worker(0).report(assignment, **result_of(assignment))  # the ticket stays valid
    assert len(fresh.advance(episodes=True).episodes) == 1


def test_a_failed_restore_changes_nothing(client):
    run = client.open_run("kept", config())
    with pytest.raises(seedsched.SnapshotError):
        client.restore_run("kept", run.snapshot()[:-5], replace=True)
    with pytest.raises(seedsched.RunExistsError, match="replace=True"):
        client.restore_run("kept", run.snapshot())
    assert run.advance().round == 1


def test_a_run_can_be_opened_again_with_its_config_or_with_none(client):
    client.open_run("named", config())
    assert client.open_run("named").config == client.open_run("named", config()).config


def test_opening_with_another_config_shows_the_difference(client):
    client.open_run("named", config())
    with pytest.raises(seedsched.RunExistsError, match=r"strategy.temperature: 0.5 -> 0.3"):
        client.open_run("named", config(strategy={"name": "plr", "temperature": 0.3}))


def test_a_misspelt_name_gets_a_suggestion(client):
    client.open_run("named", config())
    with pytest.raises(seedsched.RunNotFoundError, match="did you mean 'named'"):
        client.open_run("namd")


def test_a_stalled_worker_blocks_nobody(client):
    run = client.open_run("stalled", config())
    stalled = run.worker(1)
    with stalled.rollout(), ThreadPoolExecutor(1) as pool:
        stalled.next_level()
        assert len(pool.submit(play, run, [run.worker(0)], rounds=3).result(60)) == 6


def test_a_large_run_travels_in_pieces(client):
    run = client.open_run(
        "large", {"levels": [{"env_name": "maze", "seeds": range(0, 1_500_000, 3)}]}
    )
    play(run, [run.worker(0, 64)])
    blob = run.snapshot()
    assert len(blob) > CHUNK_BYTES
    assert client.restore_run("large", blob, replace=True).snapshot() == blob
    client.delete_run("large")


def test_a_long_list_of_levels_travels_in_pages(client):
    assert len(client.open_run("paged", config(40_000)).levels()) == 40_000


def test_the_daemon_dies_with_its_parent():
    script = "import seedsched, time; print(seedsched.serve().pid, flush=True); time.sleep(99)"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        daemon = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    wait_until(lambda: not alive(daemon))


def test_the_client_and_the_daemon_load_no_training_library():
    script = (
        "import sys, seedsched, seedsched.daemon.server, seedsched.cli.main\n"
        "for name in ('Client', 'Config', 'Scheduler', 'serve', 'RolloutScorer'):\n"
        "    getattr(seedsched, name)\n"
        "print({'ray', 'torch', 'procgen', 'gym', 'gymnasium'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
