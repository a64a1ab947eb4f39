import contextlib
import resource
import shutil
import signal
import sqlite3
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ROOT, Served, config, play, refused, result_of

import seedsched
from seedsched.core import registry
from seedsched.daemon.served_run import JOURNAL_BYTES
from seedsched.v1 import scheduler_pb2 as pb

UNLIMITED = resource.RLIM_INFINITY
MIN_BYTES_PER_REPORT = 33  # in the journal


def test_kills_under_load_lose_nothing_and_double_nothing():
    done = subprocess.run(
        [sys.executable, ROOT / "scripts/soak.py", "--kills", "4"], capture_output=True, text=True
    )
    assert done.stdout.endswith(": equal\n"), done.stdout + done.stderr


def test_a_restart_in_the_middle_of_a_rollout_goes_unnoticed(tmp_path):
    reference = seedsched.Scheduler(config())
    expected = play(reference, [reference.worker(0)], each=30)
    with Served("--state-dir", tmp_path) as daemon, ThreadPoolExecutor(1) as pool:
        run = seedsched.Client(daemon.address).open_run("job", config())
        worker = run.worker(0)
        played = []
        with worker.rollout():
            for step in range(30):
                if step == 10:
                    daemon.kill()
                    pool.submit(daemon.start)
                played.append(worker.next_level())
                worker.report(played[-1], **result_of(played[-1]))
        run.advance()
        assert played == expected
        assert run.snapshot() == reference.snapshot()


def test_retried_calls_take_effect_once_even_across_a_restart(tmp_path):
    with Served("--state-dir", tmp_path) as daemon:
        client = seedsched.Client(daemon.address)
        run = client.open_run("job", config())
        call = client._connection.call
        old = pb.OpenWorkerRequest(run="job", lanes=1, session="old")
        new = pb.OpenWorkerRequest(run="job", lanes=1, session="new")
        advance = pb.AdvanceRoundRequest(run="job", request_id="once")
        call(lambda stub: stub.OpenWorker, old)
        call(lambda stub: stub.OpenWorker, new)
        call(lambda stub: stub.AdvanceRound, advance)
        for stop in (signal.SIGKILL, signal.SIGTERM):
            daemon.process.send_signal(stop)
            daemon.process.wait()
            daemon.start()
            assert call(lambda stub: stub.AdvanceRound, advance).round == run.round == 1
            with pytest.raises(seedsched.FencedError):
                call(lambda stub: stub.OpenWorker, old)
            assert call(lambda stub: stub.OpenWorker, new).round == 1


def test_an_outage_blocks_then_raises_and_keeps_the_reports(tmp_path):
    with Served("--state-dir", tmp_path) as daemon:
        run = seedsched.Client(daemon.address, timeout=1).open_run("job", config())
        worker = run.worker(0)
        assignment = worker.next_level()
        daemon.kill()
        with pytest.raises(seedsched.DaemonUnavailableError, match=daemon.address):
            worker.report(assignment, **result_of(assignment))
        daemon.start()
        worker.flush()
        assert run.status().pending == 1


@pytest.fixture(scope="module")
def folder_in_use(tmp_path_factory):
    """The state folder of a daemon that is still running, and was started with no umask."""
    folder = tmp_path_factory.mktemp("in_use") / "state"
    with Served("--state-dir", folder, umask=0) as daemon:
        run = seedsched.Client(daemon.address).open_run("job", config())
        play(run, [run.worker(0)])
        yield folder


def test_a_daemons_files_are_private(folder_in_use):
    paths = [folder_in_use, *folder_in_use.iterdir()]
    assert len(paths) == 5  # the folder, the database, its write-ahead log and two locks
    assert not any(path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO) for path in paths)


def test_sigterm_stops_the_daemon_cleanly(tmp_path):
    with Served("--state-dir", tmp_path) as daemon:
        run = seedsched.Client(daemon.address).open_run("job", config())
        play(run, [run.worker(0)])
        before = run.snapshot()
        daemon.process.terminate()
        assert daemon.process.wait() == 0
        daemon.start()
        assert run.snapshot() == before


def test_the_journal_is_bounded(tmp_path):
    lanes = 1000
    rounds = 40
    episodes_per_lane = 2
    with Served("--state-dir", tmp_path) as daemon:
        run = seedsched.Client(daemon.address).open_run("job", config())
        play(
            run,
            [run.worker(0, lanes)],
            rounds=rounds,
            each=episodes_per_lane,
            result=lambda _: {"episode_return": 0.0, "length": 1, "score": 0.5},
        )
    with contextlib.closing(sqlite3.connect(tmp_path / "seedsched.db")) as database:
        [(size,)] = database.execute("SELECT total(length(payload)) FROM journal")
        assert database.execute("PRAGMA journal_mode").fetchone() == ("wal",)
    size_if_never_compacted = lanes * rounds * episodes_per_lane * MIN_BYTES_PER_REPORT
    assert 0 < size < JOURNAL_BYTES < size_if_never_compacted


def test_a_full_disk_is_a_clear_error_and_loses_nothing(tmp_path):
    with Served("--state-dir", tmp_path) as daemon:
        run = seedsched.Client(daemon.address).open_run("job", config(1, "uniform"))
        worker = run.worker(0)
        reported = 0
        # Past this limit, writes fail as they do on a full disk.
        resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (200_000, UNLIMITED))
        with pytest.raises(seedsched.StorageError, match="free space"):
            while reported < 1000:
                reported += 1
                worker.report(worker.next_level(), 1.0, 1)
        assert run.status().pending == reported - 1
        resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (UNLIMITED, UNLIMITED))
        worker.flush()
        daemon.kill()
        daemon.start()
        assert len(run.advance(episodes=True).episodes) == reported


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    """A state folder that a daemon has left, with one round of the run "job"."""
    folder = tmp_path_factory.mktemp("state")
    with seedsched.serve(state_dir=folder) as daemon:
        run = seedsched.Client(daemon.address).open_run("job", config())
        play(run, [run.worker(0)])
    return folder


def sql(statement):
    def change(path):
        with contextlib.closing(sqlite3.connect(path)) as database, database:
            database.execute(statement)

    return change


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "damaged"),
        (sql("UPDATE snapshots SET data = substr(data, 1, 200)"), "damaged"),
        (sql("INSERT INTO journal VALUES ('job', 0, 'advance', x'00', 1)"), "damaged"),
        (sql("PRAGMA user_version = 99"), "newer seedsched"),
    ],
    ids=["emptied", "cut", "snapshot", "journal", "newer"],
)
def test_a_damaged_or_newer_database_is_refused_and_left_alone(state, tmp_path, spoil, message):
    database = shutil.copytree(state, tmp_path / "state") / "seedsched.db"
    spoil(database)
    before = database.read_bytes()
    assert message in refused("serve", "--listen", "127.0.0.1:0", "--state-dir", database.parent)
    assert database.read_bytes() == before


def test_a_second_daemon_cannot_take_the_folder_or_socket(tmp_path):
    socket = f"unix:{tmp_path}/s"
    folder = tmp_path / "state"
    with Served("--state-dir", folder, listen=socket):
        message = refused("serve", "--listen", "127.0.0.1:0", "--state-dir", folder)
        assert "another daemon" in message
        assert "already in use" in refused("serve", "--listen", socket)
        assert seedsched.Client(socket).list_runs() == []


def test_a_second_daemon_cannot_take_the_port(daemon):
    assert "already in use" in refused("serve", "--listen", daemon.address)


def test_a_run_whose_strategy_is_gone_does_not_stop_the_others(state, tmp_path):
    @seedsched.register_strategy("temporary")
    class Temporary(seedsched.Strategy):
        def weights(self):
            return [1] * self.context.size

    folder = shutil.copytree(state, tmp_path / "state")
    with seedsched.serve(state_dir=folder) as daemon:
        seedsched.Client(daemon.address).open_run("own", config(strategy="temporary"))
    del registry._registered["temporary"]
    with Served("--state-dir", folder) as daemon, seedsched.Client(daemon.address) as client:
        assert client.open_run("job").round == 1
        with pytest.raises(seedsched.StorageError, match="unknown strategy 'temporary'"):
            client.open_run("own", config())
        client.delete_run("own")
        assert client.open_run("own", config()).round == 0


def test_a_frozen_daemon_is_noticed_before_grpcs_own_minute():
    with Served("--in-memory") as daemon, seedsched.Client(daemon.address, timeout=1) as client:
        run = client.open_run("job", config())
        daemon.process.send_signal(signal.SIGSTOP)
        call = ThreadPoolExecutor().submit(run.advance)
        assert isinstance(call.exception(timeout=55), seedsched.DaemonUnavailableError)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_the_budget_holds_across_a_restart_with_episodes_in_flight(tmp_path, stop):
    with Served("--state-dir", tmp_path) as daemon:
        run = seedsched.Client(daemon.address).open_run("job", config(4, "uniform"))
        worker = run.worker(0)
        with worker.rollout():
            worker.next_level()
            daemon.process.send_signal(stop)
            daemon.process.wait()
            daemon.start()
            other_pools = [{"env_name": "maze", "num_levels": 4}]
            with pytest.raises(seedsched.ConfigError, match="over the budget of 4"):
                seedsched.Client(daemon.address).open_run("job").reconfigure(
                    {"levels": other_pools}
                )


@pytest.mark.parametrize(("flags", "kept"), [([], ["job"]), (["--in-memory"], [])])
def test_serve_keeps_its_runs_unless_it_is_told_not_to(flags, kept, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with Served(*flags) as daemon:
        client = seedsched.Client(daemon.address)
        client.open_run("job", config())
        with Served() as neighbour:
            assert seedsched.Client(neighbour.address).list_runs() == []
        daemon.kill()
        daemon.start()
        assert [run.name for run in client.list_runs()] == kept


def test_state_needs_no_shared_memory_so_a_network_folder_can_hold_it(folder_in_use):
    assert (folder_in_use / "seedsched.db-wal").exists()
    assert not (folder_in_use / "seedsched.db-shm").exists()
