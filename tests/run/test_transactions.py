"""A change applies whole or not at all, in process and on a daemon that keeps nothing on disk."""

import contextlib
import itertools
import sys
import uuid

import numpy as np
import pytest
from faulty import Switch
from hypothesis import given
from hypothesis import strategies as st
from support import config, play, result_of

import seedsched
from seedsched.core import transactions

FAULTS = {
    "update raises": "a bug in update",
    "weights raise": "a bug in weights",
    "inf": r"Faulty.weights\(\) .* gave inf for coinrun easy 3",
    "nan": "gave nan",
    "negative": "gave -1.0",
    "too few": r"shape \(19,\)",
    "unsavable": "cannot hold set values",
}


@pytest.fixture(scope="module")
def knowing_client():
    """A daemon that started after `faulty` was registered."""
    with seedsched.serve() as daemon, seedsched.Client(daemon.address) as client:
        yield client


@pytest.fixture(params=["in_process", "remote"])
def open_run(request):
    if request.param == "in_process":
        yield seedsched.Scheduler
        return
    client = request.getfixturevalue("knowing_client")
    name = uuid.uuid4().hex
    yield lambda config: client.open_run(name, config)
    client.delete_run(name)


def report_five(*workers):
    for worker in workers:
        for _ in range(5):
            assignment = worker.next_level()
            worker.report(assignment, **result_of(assignment))


@pytest.mark.parametrize("staged", [False, True], ids=["alone", "in stages"])
def test_a_failed_advance_changes_nothing_and_names_the_fault(open_run, staged, tmp_path):
    switch = Switch(tmp_path)
    run, unharmed = open_run(switch.config(staged)), seedsched.Scheduler(switch.config(staged))
    worker, twin = run.worker(0), unharmed.worker(0)
    report_five(worker, twin)
    before = run.snapshot()
    for fault, message in FAULTS.items():
        switch.set(fault)
        with pytest.raises((RuntimeError, seedsched.SeedschedError), match=message):
            run.advance()
        assert run.snapshot() == before
        assert seedsched.Scheduler.restore(before).status().pending == run.status().pending == 5

    switch.set("")
    assert run.advance(episodes=True).episodes == unharmed.advance(episodes=True).episodes
    assert play(run, [worker], 3) == play(unharmed, [twin], 3)
    assert run.snapshot() == unharmed.snapshot()


def test_a_live_report_that_the_strategy_fails_on_is_kept_for_the_next_flush(open_run, tmp_path):
    switch = Switch(tmp_path)
    run = open_run(switch.config(updates="live"))
    worker = run.worker(0)
    assignment = worker.next_level()
    before = run.snapshot()
    switch.set("nan")
    with pytest.raises(seedsched.ConfigError, match="gave nan"):
        worker.report(assignment, 1.0, 3)
    assert run.snapshot() == before
    switch.set("")
    worker.flush()
    assert run.status().episodes == 1


def test_ctrl_c_in_a_strategy_loses_no_report(tmp_path):
    switch = Switch(tmp_path)
    run = seedsched.Scheduler(switch.config())
    report_five(run.worker(0))
    switch.set("interrupt")
    with pytest.raises(KeyboardInterrupt):
        run.advance()
    switch.set("")
    assert len(run.advance(episodes=True).episodes) == 5


def test_a_snapshot_that_its_strategy_fails_on_is_not_called_damaged(tmp_path):
    switch = Switch(tmp_path)
    run = seedsched.Scheduler(switch.config())
    play(run, [run.worker(0)])
    blob = run.snapshot()
    switch.set("inf")
    with pytest.raises(seedsched.SnapshotError, match=r"whole, but strategy 'faulty' .* gave inf"):
        seedsched.Scheduler.restore(blob)


@contextlib.contextmanager
def interrupt_at(call):
    """Press Ctrl-C as the `call`th function of seedsched's core is entered."""
    counter = itertools.count()

    def trace(frame, event, argument):
        if "seedsched/core" in frame.f_code.co_filename and next(counter) == call:
            raise KeyboardInterrupt

    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        sys.settrace(None)


@given(
    strategy=st.sampled_from(["plr", "learnability", "teacher_student", "round_robin"]),
    calls=st.lists(st.integers(0, 120), min_size=3, max_size=6),
    savepoint_work=st.sampled_from([1, 100, 1 << 16]),
)
@pytest.mark.filterwarnings("ignore::seedsched.SeedschedWarning")
def test_ctrl_c_at_any_moment_leaves_the_round_ended_or_untouched(strategy, calls, savepoint_work):
    run, unharmed = (seedsched.Scheduler(config(8, strategy)) for _ in range(2))
    worker, twin = run.worker(0), unharmed.worker(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transactions, "_MOST_WORK", savepoint_work)
        for round, call in enumerate(calls):
            report_five(worker, twin)
            with interrupt_at(call):
                run.advance()
            if run.round == round:
                assert run.snapshot() == unharmed.snapshot()
                run.advance()
            unharmed.advance()
            assert run.snapshot() == unharmed.snapshot()


@seedsched.register_strategy("idiomatic")
class Idiomatic(seedsched.Strategy):
    """Keeps a view and a NumPy scalar, and edits its batch, as NumPy code often does."""

    def setup(self):
        self.table = np.zeros((2, self.context.size), np.float32)
        self.plays = self.table[0]
        self.mean = np.float64(0)

    def update(self, batch):
        self.plays[batch.played] += batch.counts
        self.mean = batch.returns.mean()
        batch.returns[:] -= self.mean

    def weights(self):
        return np.exp(-self.table[0] * self.mean.clip(1, 9))


def test_usual_numpy_habits_survive_a_restore(open_run):
    unbroken = open_run(config(strategy="idiomatic"))
    worker = unbroken.worker(0)
    play(unbroken, [worker], 2)
    restored = seedsched.Scheduler.restore(unbroken.snapshot())
    twin = restored.worker(0)
    assert play(restored, [twin], 9) == play(unbroken, [worker], 9)
    assert restored.snapshot() == unbroken.snapshot()


def test_a_strategy_that_edits_its_batch_does_not_change_the_episodes(open_run):
    run = open_run(config(strategy="idiomatic"))
    worker = run.worker(0)
    worker.report(worker.next_level(), 4.5, 1)
    assert run.advance(episodes=True).episodes[0].episode_return == 4.5
