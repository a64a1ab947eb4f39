"""One suite over the in-process run and the remote one."""

import math
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import config, play, result_of

import seedsched
from seedsched.core import tickets
from seedsched.core.ledger import Ledger
from seedsched.core.reports import OUTCOME, Reports


def ticket_of_round(round):
    return tickets.pack(round, 0, 0, 0)


def total_episodes(run):
    return sum(row.episodes for row in run.levels())


def test_a_daemon_and_a_scheduler_give_the_same_run(client):
    local, remote = seedsched.Scheduler(config()), client.open_run("same", config())
    played_locally = play(local, [local.worker(0, 3), local.worker(5, 3)], rounds=5)
    played_remotely = play(remote, [remote.worker(0, 3), remote.worker(5, 3)], rounds=5)
    assert played_locally == played_remotely
    assert local.levels() == remote.levels()
    assert local.snapshot() == remote.snapshot()
    assert local.config == remote.config == config()


def test_statistics_describe_what_was_reported(backend):
    run = backend.open(config(1, {"name": "plr", "smoothing": 1}))
    worker = run.worker(0)
    worker.report(worker.next_level(), episode_return=10, length=30, score=0.5, success=True)
    worker.report(worker.next_level(), episode_return=0, length=10, score=0.25, success=False)
    assert run.levels()[0].episodes == 0
    assert not run.levels()[0].scored

    summary = run.advance(episodes=True)

    [row] = run.levels()
    assert row.level == seedsched.Level("coinrun", "easy", 0)
    assert (row.episodes, row.score, row.probability) == (2, 0.375, 1.0)
    assert (row.mean_return, row.mean_length, row.success_rate) == (5, 20, 0.5)
    assert summary.round == run.round == 1
    assert [(e.round, e.length, e.success) for e in summary.episodes] == [
        (0, 30, True),
        (0, 10, False),
    ]


@given(seed=st.integers(0, 1000))
def test_order_and_batching_change_nothing(backend, seed):
    orderly, shuffled = backend.open(config()), backend.open(config())
    expected = play(orderly, [orderly.worker(number, 2) for number in range(3)], rounds=2)

    rng = random.Random(seed)
    played = []
    workers = {number: shuffled.worker(number, 2) for number in rng.sample(range(3), 3)}
    for _ in range(2):
        turns = [(number, lane) for number in range(3) for lane in range(2)] * 2
        drawn = [
            (number, workers[number].next_level(lane))
            for number, lane in rng.sample(turns, len(turns))
        ]
        with workers[rng.randrange(3)].rollout():
            for number, assignment in rng.sample(drawn * 2, 2 * len(drawn)):
                workers[number].report(assignment, **result_of(assignment))
        played += [assignment for _, assignment in drawn]
        shuffled.advance()

    assert set(played) == set(expected)
    assert shuffled.snapshot() == orderly.snapshot()


def test_a_worker_learns_each_round_without_a_rollout(backend):
    batched, plain = backend.open(config()), backend.open(config())
    expected = play(batched, [batched.worker(0)], rounds=6, each=3)
    worker = plain.worker(0)
    played = []
    for _ in range(6):
        for _ in range(3):
            played.append(worker.next_level())
            worker.report(played[-1], **result_of(played[-1]))
        plain.advance()
    assert played == expected


@pytest.mark.parametrize("rounds_later", [0, 1, 15, 16, 17])
def test_a_repeated_report_counts_once(backend, rounds_later):
    run = backend.open(config(strategy="uniform"))
    worker = run.worker(0)
    assignment = worker.next_level()
    worker.report(assignment, 1.0, 5)
    for _ in range(rounds_later):
        run.advance()
    worker.report(assignment, 1.0, 5)
    run.advance()
    assert total_episodes(run) == 1


def test_an_episode_may_span_many_rounds(backend):
    run = backend.open(config(strategy="uniform"))
    worker = run.worker(0)
    assignment = worker.next_level()
    for _ in range(40):
        run.advance()
    worker.report(assignment, 1.0, 5)
    assert [e.round for e in run.advance(episodes=True).episodes] == [40]


def test_a_ticket_that_its_lane_has_long_left_is_dropped_with_a_warning(backend):
    run = backend.open(config(strategy="uniform", ticket_rounds=2))
    worker = run.worker(0)
    assignment = worker.next_level()
    play(run, [worker], rounds=3, each=1)
    worker.report(assignment, 1.0, 5)
    with pytest.warns(seedsched.SeedschedWarning, match="too late"):
        run.advance()
    assert total_episodes(run) == 3


@pytest.mark.parametrize("updates", ["rounds", "live"])
def test_a_running_episode_never_expires_and_keeps_its_score(backend, updates):
    run = backend.open(config(1, {"name": "plr", "smoothing": 1}, ticket_rounds=2, updates=updates))
    worker = run.worker(0)
    assignment = worker.next_level()
    for step in range(40):
        run.report_score(assignment, float(step), 1, step)
        run.advance()
    worker.report(assignment, 1.0, 40)
    run.advance()
    assert (run.levels()[0].episodes, run.levels()[0].score) == (1, np.mean(range(40)))


def test_a_running_episode_outlasts_the_rounds_that_a_ticket_can_count():
    first_round = 7
    rounds = 100_000  # more than the 16 bits of a ticket's round can count
    ledger = Ledger(ticket_rounds=1000)
    outcome = np.zeros(1, OUTCOME)
    outcome["ticket"] = ticket_of_round(first_round)
    outcome["length"] = rounds
    last_round = first_round + rounds
    counted = [len(ledger.settle(Reports(outcome), last_round).outcomes) for _ in range(2)]
    assert counted == [1, 0]


def test_fragments_wait_until_they_cover_the_episode(backend):
    run = backend.open(config(1, {"name": "plr", "smoothing": 1}))
    worker = run.worker(0)
    assignment = worker.next_level()
    run.report_score(assignment.ticket, 4.0, 4, 0)
    run.advance()
    worker.report(assignment, 1.0, 10)
    run.report_score(assignment.ticket, 9.0, 3, 7)
    run.report_score(assignment.ticket, 400.0, 4, 0)  # counts once
    run.advance()
    assert not run.levels()[0].scored

    run = backend.restore(run.snapshot())
    run.report_score(assignment.ticket, 6.0, 3, 4)
    run.advance()
    assert (run.levels()[0].episodes, run.levels()[0].score) == (1, (4 + 6 + 9) / 10)


def test_an_abandoned_ticket_has_no_outcome_and_no_score(backend):
    run = backend.open(config(1))
    worker = run.worker(0)
    assignment = worker.next_level()
    run.report_score(assignment, 4.0, 4)
    worker.abandon(assignment)
    run.advance()
    worker.report(assignment, 1.0, 4)
    run.advance()
    assert (run.levels()[0].episodes, run.levels()[0].scored) == (0, False)


def test_unreported_assignments_and_fragments_do_not_accumulate(backend):
    run = backend.open(config(ticket_rounds=5))
    worker = run.worker(0, 8)
    sizes = []
    for _ in range(60):
        run.report_scores((worker.next_level(lane), 1.0, 4, 0) for lane in range(8))
        run.advance()
        sizes.append(len(run.snapshot()))
    assert sizes[-1] < 1.1 * sizes[10]


def test_plr_without_scores_says_so(backend):
    run = backend.open(config())
    worker = run.worker(0)
    worker.report(worker.next_level(), 1.0, 5)
    with pytest.warns(seedsched.SeedschedWarning, match="plr has got no scores"):
        run.advance()
    assert any("no scores" in warning for warning in run.status().warnings)


def test_reports_that_pile_up_get_a_warning_that_names_advance(backend):
    run = backend.open(config())
    worker = run.worker(0)
    with pytest.warns(seedsched.SeedschedWarning, match=r"run\.advance\(\)"), worker.rollout():
        for _ in range(10_000):
            worker.report(worker.next_level(), 1.0, 5, 0.5)


def test_advancing_inside_a_rollout_is_noticed(backend):
    run = backend.open(config())
    worker = run.worker(0)
    with pytest.warns(seedsched.SeedschedWarning, match="rollout was open"), worker.rollout():
        worker.report(worker.next_level(), 1.0, 5, 0.5)
        run.advance()


@pytest.mark.parametrize(
    "bad",
    [
        {"score": math.nan},
        {"score": math.inf},
        {"score": "high"},
        {"episode_return": math.nan},
        {"length": -1},
        {"length": 2.5},
        {"success": "yes"},
    ],
    ids=str,
)
def test_a_bad_report_is_refused_and_changes_nothing(backend, bad):
    run = backend.open(config())
    worker = run.worker(0)
    assignment = worker.next_level()
    before = run.snapshot()
    [argument] = bad
    with pytest.raises(seedsched.InvalidArgumentError, match=argument), worker.rollout():
        worker.report(assignment, **({"episode_return": 1.0, "length": 5} | bad))
    assert run.snapshot() == before


def test_other_bad_arguments_are_refused(backend):
    run = backend.open(config())
    worker = run.worker(0, 2)
    foreign = backend.open(config(game="maze")).worker(0).next_level()
    for call in (
        lambda: worker.next_level(2),
        lambda: worker.next_level(-1),
        lambda: worker.report(foreign, 1.0, 5),
        lambda: run.worker(-1),
        lambda: run.worker(1, lanes=0),
        lambda: run.report_score(0, math.nan, 4),
        lambda: run.report_score(0, 1.0, 0),
        lambda: run.report_score(ticket_of_round(5), 1.0, 1),
    ):
        with pytest.raises(seedsched.InvalidArgumentError):
            call()


def test_too_many_lanes_are_refused(backend):
    run = backend.open(config())
    with pytest.raises(seedsched.LimitError, match="65536 lanes"):
        run.worker(1, lanes=10**6)


def test_a_snapshot_taken_mid_round_continues_the_same(backend):
    run = backend.open(config())
    worker = run.worker(0, 3)
    play(run, [worker], rounds=2)
    finished, running = worker.next_level(0), worker.next_level(1)
    worker.report(finished, **result_of(finished))
    worker_state = worker.state_dict()
    copy = backend.restore(run.snapshot())
    twin = copy.worker(0, 3)
    twin.load_state_dict(worker_state)

    worker.report(running, **result_of(running))
    twin.report(running, **result_of(running))
    assert play(copy, [twin], rounds=3) == play(run, [worker], rounds=3)
    assert copy.snapshot() == run.snapshot()


def test_a_reopened_worker_continues_after_the_last_reported_draw(backend):
    run = backend.open(config())
    old = run.worker(0)
    first, second = old.next_level(), old.next_level()
    old.report(first, **result_of(first))
    assert run.worker(0).next_level() == second


def test_a_reopened_worker_fences_off_the_old_handle(backend):
    run = backend.open(config())
    old = run.worker(0)
    running = old.next_level()

    run.worker(0)

    with pytest.raises(seedsched.FencedError, match="opened again"):
        old.next_level()
    with pytest.raises(seedsched.FencedError):
        old.report(running, 1.0, 5)


def test_loading_a_state_rolls_back_and_fences_until_workers_load_theirs(backend):
    run = backend.open(config())
    worker = run.worker(0, 2)
    play(run, [worker], rounds=2)
    worker_state, run_state = worker.state_dict(), run.state_dict()
    expected = play(run, [worker], rounds=2)

    run.load_state_dict(run_state)

    with pytest.raises(seedsched.FencedError, match="restored"):
        worker.next_level()
    worker.load_state_dict(worker_state)
    assert play(run, [worker], rounds=2) == expected


def test_a_state_of_other_levels_is_refused(backend):
    state = backend.open(config(20)).state_dict()
    with pytest.raises(seedsched.SnapshotError, match=r"num_levels: 20 -> 21"):
        backend.open(config(21)).load_state_dict(state)


def test_a_damaged_snapshot_is_refused(backend):
    blob = backend.open(config()).snapshot()
    for damaged in (b"", blob[:-1], blob[:60] + b"?" + blob[61:], "text"):
        with pytest.raises(seedsched.SnapshotError):
            backend.restore(damaged)


def test_threads_may_share_a_worker(backend):
    def lane_loop(worker, lane):
        with worker.rollout():
            for _ in range(20):
                assignment = worker.next_level(lane)
                worker.report(assignment, **result_of(assignment))

    threaded, serial = backend.open(config()), backend.open(config())
    worker = threaded.worker(0, 8)
    for _ in range(3):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lane_loop, [worker] * 8, range(8)))
        threaded.advance()
    play(serial, [serial.worker(0, 8)], rounds=3, each=20)
    assert threaded.snapshot() == serial.snapshot()


def test_live_reports_apply_on_arrival_and_count_once(backend):
    run = backend.open(config(5, updates="live"))
    worker = run.worker(0)
    played = []
    for _ in range(60):
        assignment = worker.next_level()
        played.append(assignment.level.start_level)
        worker.report(assignment, 0.0, 4)
        worker.report(assignment, 0.0, 4)
        total = 4.0 if assignment.level.start_level == 3 else 0.0
        run.report_score(assignment, total, 4)
    assert sorted(played[:5]) == [0, 1, 2, 3, 4]
    assert played.count(3) > 40
    assert total_episodes(run) == 60
    assert {e.score for e in run.advance(episodes=True).episodes} == {0.0, 1.0}


def test_a_live_run_that_nobody_advances_stays_small(backend):
    run = backend.open(config(5, updates="live"))
    worker = run.worker(0)
    assignment = worker.next_level()
    with worker.rollout():
        for ordinal in range(5000):
            worker.report(assignment._replace(ticket=ordinal), 0.0, 4, 0.5)
    assert run.round == 1
    assert total_episodes(run) == 5000


def test_a_ticket_reported_after_a_restore_is_not_handed_out_again(backend):
    run = backend.open(config())
    worker = run.worker(0)
    running, following = worker.next_level(), worker.next_level()
    reopened = backend.restore(run.snapshot()).worker(0)
    reopened.report(running, **result_of(running))
    assert reopened.next_level() == following


def test_one_refused_report_does_not_take_its_rollout_with_it(backend):
    run = backend.open(config())
    worker = run.worker(0)
    with pytest.raises(seedsched.InvalidArgumentError, match="later round"), worker.rollout():
        for episode in range(9):
            assignment = worker.next_level()
            if episode == 4:
                assignment = assignment._replace(ticket=ticket_of_round(7))
            worker.report(assignment, 1, 1, 1)
    assert run.status().pending == 8


def test_fragments_that_never_cover_their_episodes_are_noticed(backend):
    run = backend.open(config())
    worker = run.worker(0)
    with pytest.warns(seedsched.SeedschedWarning, match="for 2 round.*every step"):
        for _ in range(2):
            assignment = worker.next_level()
            worker.report(assignment, 1.0, 10)
            run.report_score(assignment, 1.0, 9)
            run.advance()


class Second(seedsched.Strategy):
    class Options(seedsched.StrategyOptions):
        level: int = 1

    def weights(self):
        return np.arange(self.context.size) == self.options.level


@pytest.mark.parametrize(
    ("strategy", "level"),
    [
        (Second, 1),
        ({"name": Second, "level": 2}, 2),
        ({"name": "stages", "stages": [{"pools": [0], "strategy": Second}]}, 1),
    ],
)
def test_a_class_may_stand_for_a_strategys_name(strategy, level):
    run = seedsched.Scheduler(config(3, strategy))
    assert seedsched.Scheduler.restore(run.snapshot()).worker(0).next_level().level_index == level
    run = seedsched.Scheduler(config(3, "uniform"))
    run.reconfigure({"strategy": strategy})
    assert run.probabilities()[level] == 1


def test_a_scripts_own_class_reaches_its_daemon_and_the_drop_in():
    pytest.importorskip("gymnasium")
    script = """
import numpy as np, seedsched
from seedsched.compat import ProcgenEnv
class Last(seedsched.Strategy):
    def weights(self):
        return np.arange(3) == 2
config = ProcgenEnv(1, "maze", num_levels=3, strategy=Last).run.config
with seedsched.serve() as daemon, seedsched.Client(daemon.address) as client:
    print(client.open_run("mine", {"levels": config.levels, "strategy": Last}).probabilities())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[0. 0. 1.]\n"
