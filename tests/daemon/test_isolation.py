"""One run cannot hurt another: not by its strategy, nor by its size, nor across a restart."""

import hashlib
import json
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from faulty import Switch
from support import alive, cli, config, play, wait_until

import seedsched

MOST_LEVELS = 1 << 24
MIB = 1 << 20


@pytest.fixture
def switch(tmp_path):
    return Switch(tmp_path)


def open_good_and_bad(client, switch):
    """Two runs, each with one round played and two reports waiting."""
    runs = client.open_run("good", config()), client.open_run("bad", switch.config())
    for run in runs:
        worker = run.worker(0)
        play(run, [worker])
        for _ in range(2):
            worker.report(worker.next_level(), 1.0, 3, score=0.5)
    return runs


def check_set_aside(daemon, switch, expected, reason, tmp_path):
    """The bad run is listed with its reason, exported and deleted, while the good one works."""
    client = seedsched.Client(daemon.address)
    address = ("--address", daemon.address)
    good = client.open_run("good")
    assert len(good.advance(episodes=True).episodes) == 2
    bad, listed_good = client.list_runs()
    assert bad.set_aside
    assert reason in bad.fault
    assert listed_good.fault is None
    with pytest.raises(seedsched.StorageError, match="set aside"):
        client.open_run("bad").worker(1)
    shown = cli("status", *address).stdout
    assert "good: round 2" in shown
    assert reason in " ".join(shown.split())
    assert reason in cli("runs", "list", *address).stdout

    cli("runs", "export", "bad", tmp_path / "bad.snapshot", *address)
    switch.set("")
    exported = (tmp_path / "bad.snapshot").read_bytes()
    assert seedsched.Scheduler.restore(exported).snapshot() == expected
    cli("runs", "delete", "bad", *address)
    assert [run.name for run in client.list_runs()] == ["good"]


@pytest.mark.parametrize(("fault", "reason"), [("hang", "hung"), ("crash", "status 7")])
def test_a_strategy_that_hangs_or_crashes_is_set_aside(switch, tmp_path, fault, reason):
    with seedsched.serve(strategy_timeout=8) as daemon, ThreadPoolExecutor(1) as pool:
        good, bad = open_good_and_bad(seedsched.Client(daemon.address), switch)
        expected = bad.snapshot()
        switch.set(fault)
        advancing = pool.submit(bad.advance)
        assert good.status().pending == 2
        with pytest.raises(seedsched.StorageError, match=reason):
            advancing.result()
        check_set_aside(daemon, switch, expected, reason, tmp_path)


@pytest.mark.parametrize(
    ("fault", "reason", "killed"),
    [
        ("weights raise", "a bug in weights", True),
        ("nan", "gave nan", False),
        ("hang", "hung", True),
    ],
)
def test_a_run_that_cannot_be_loaded_does_not_stop_a_start(switch, tmp_path, fault, reason, killed):
    with seedsched.serve(state_dir=tmp_path / "state") as daemon:
        _, bad = open_good_and_bad(seedsched.Client(daemon.address), switch)
        expected = bad.snapshot()
        if killed:
            daemon.process.kill()
    switch.set(fault)
    with seedsched.serve(state_dir=tmp_path / "state", strategy_timeout=8) as daemon:
        wait_until(lambda: seedsched.Client(daemon.address).list_runs()[0].set_aside)
        check_set_aside(daemon, switch, expected, reason, tmp_path)


def test_during_a_hang_others_are_served_and_sigterm_is_obeyed(switch, tmp_path):
    settings = {"state_dir": tmp_path / "state", "strategy_timeout": 500}
    with seedsched.serve(**settings) as daemon, ThreadPoolExecutor(1) as pool:
        client = seedsched.Client(daemon.address, timeout=10)
        good, bad = open_good_and_bad(client, switch)
        expected = bad.snapshot()
        children = psutil.Process(daemon.pid).children()
        switch.set("hang")
        pool.submit(bad.advance)
        wait_until(lambda: client.list_runs()[0].fault)
        play(good, [good.worker(0)], 3)
        shown = json.loads(cli("status", "--json", "--address", daemon.address).stdout)
        assert [run["round"] for run in shown["runs"]] == [4]
        assert "has not answered" in shown["faulty"][0]["fault"]
        daemon.process.terminate()
        assert daemon.process.wait(60) == 0
        assert children and not any(map(alive, children))
    switch.set("")
    with seedsched.serve(**settings) as daemon:
        assert seedsched.Client(daemon.address).open_run("bad").snapshot() == expected


def test_a_run_can_be_deleted_while_it_hangs(switch):
    with seedsched.serve(strategy_timeout=500) as daemon, ThreadPoolExecutor(1) as pool:
        client = seedsched.Client(daemon.address)
        _, bad = open_good_and_bad(client, switch)
        switch.set("hang")
        advancing = pool.submit(bad.advance)
        wait_until(lambda: client.list_runs()[0].fault)
        client.delete_run("bad")
        assert isinstance(advancing.exception(), seedsched.StorageError)
        assert client.open_run("bad", config()).round == 0


def test_the_run_that_keeps_growing_is_the_one_that_stops(switch, tmp_path):
    (tmp_path / "other").mkdir()
    healthy = Switch(tmp_path / "other").config()
    with seedsched.serve(max_memory=768 * MIB) as daemon:
        client = seedsched.Client(daemon.address)
        good = client.open_run("healthy", healthy)
        _, bad = open_good_and_bad(client, switch)
        switch.set("leak")
        with pytest.raises(seedsched.LimitError, match="'bad' was set aside"):
            for _ in range(100):
                bad.advance()
        play(good, [good.worker(0)], rounds=3)
        assert client.open_run("new", healthy).round == 0
        assert [run.name for run in client.list_runs() if run.set_aside] == ["bad"]
        with pytest.raises(seedsched.StorageError, match="set aside"):
            bad.advance()


def test_only_runs_that_fit_are_accepted_and_they_all_load_again(tmp_path):
    settings = {"state_dir": tmp_path, "max_memory": 700 * MIB}
    with seedsched.serve(**settings) as daemon:
        client = seedsched.Client(daemon.address)
        with pytest.raises(seedsched.LimitError, match="too little memory"):
            client.open_run("huge", config(MOST_LEVELS))
        assert psutil.Process(daemon.pid).memory_info().rss < 200 * MIB
        with pytest.raises(seedsched.LimitError, match="too little memory"):
            for number in range(20):
                client.open_run(f"{number}", config(600_000))
        client.delete_run("0")
        client.open_run("in its place", config(600_000))
        accepted = client.list_runs()
    with seedsched.serve(**settings) as daemon:
        assert seedsched.Client(daemon.address).list_runs() == accepted


def test_a_run_that_could_not_be_saved_is_refused_before_it_starts():
    with pytest.raises(seedsched.ConfigError, match=r"could not be saved.* Use at most"):
        config(MOST_LEVELS, "teacher_student")


@pytest.mark.parametrize("unit", [b"{},", b"[],", b"0,", b" "])
def test_a_small_snapshot_that_expands_to_huge_json_is_refused_unparsed(unit):
    text = b'{"config":[' + unit * (100 * MIB // len(unit)) + b"0]}"
    payload = struct.pack("<Q", len(text)) + text
    body = struct.pack("<Q", len(payload)) + zlib.compress(payload)
    blob = b"seedsched\n" + struct.pack("<I", 1) + hashlib.sha256(body).digest() + body
    with pytest.raises(seedsched.SnapshotError, match="expands"):
        seedsched.Scheduler.restore(blob)
    with seedsched.serve() as daemon:
        with pytest.raises(seedsched.SnapshotError, match="expands"):
            seedsched.Client(daemon.address).restore_run("bomb", blob)
        with open(f"/proc/{daemon.pid}/status") as status:
            [peak_kib] = (int(line.split()[1]) for line in status if line.startswith("VmHWM"))
        assert peak_kib * 1024 < 250 * MIB
