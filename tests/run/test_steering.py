"""`pin`, `set_weights`, `report_probe` and metrics, in process and through a daemon."""

import uuid
from collections import Counter

import numpy as np
import pytest
from support import Served, cli, config, play, probabilities

import seedsched
from seedsched.v1 import scheduler_pb2 as pb


def seeds(run, worker, each=8):
    return [a.level.start_level for a in play(run, [worker], each=each)]


def pin_worker_2(run):
    """Pin worker 2 to levels 3 and 17, but its lane 1 to level 5."""
    run.pin(worker=2, levels=[17, 3])
    run.pin(worker=2, lane=1, levels=[seedsched.Level("coinrun", "easy", 5)])


def test_a_pin_holds_from_the_next_draw(backend):
    run = backend.open(config())
    worker = run.worker(2, 2)
    worker.report(worker.next_level(), 1.0, 5, 0.5)  # it has now fetched ahead
    pin_worker_2(run)

    played = play(run, [worker], each=9)

    assert Counter(a.level.start_level for a in played if a.lane == 1) == {5: 9}
    on_lane_0 = Counter(a.level.start_level for a in played if a.lane == 0)
    assert on_lane_0 in ({3: 4, 17: 5}, {3: 5, 17: 4})


def test_a_pin_leaves_other_workers_free(backend):
    run = backend.open(config())
    pin_worker_2(run)
    assert len(set(seeds(run, run.worker(0, 2)))) > 3


def test_the_status_describes_the_pins(backend):
    run = backend.open(config())
    pin_worker_2(run)
    assert run.status().steering() == [
        "worker 2 is pinned to coinrun easy 3, coinrun easy 17",
        "worker 2 lane 1 is pinned to coinrun easy 5",
    ]


def test_lifting_a_workers_pin_frees_its_lanes_too(backend):
    run = backend.open(config())
    worker = run.worker(2, 2)
    pin_worker_2(run)
    play(run, [worker])
    run.pin(worker=2, levels=None)
    assert len(set(seeds(run, worker))) > 3
    assert run.status().pins == []


@pytest.mark.parametrize("updates", ["rounds", "live"])
def test_weights_rule_until_they_are_handed_back(backend, updates):
    run, plain = (backend.open(config(strategy="uniform", updates=updates)) for _ in range(2))
    worker = run.worker(0, 4)
    run.set_weights({17: 3.0, 4: 1.0})
    assert Counter(seeds(run, worker)) == {17: 24, 4: 8}
    assert probabilities(run)[[4, 17]].tolist() == [0.25, 0.75]
    assert run.status().weighted_levels == 2
    run.set_weights(np.arange(20) == 9)
    assert set(seeds(run, worker)) == {9}
    run.set_weights(None)
    plain.advance()
    plain.advance()
    assert seeds(run, worker) == seeds(plain, plain.worker(0, 4))


def test_under_robust_plr_what_the_user_chose_is_trained_on():
    run = seedsched.Scheduler(config(strategy="robust_plr"))
    run.pin(0, [1])
    assert all(a.replay for a in play(run, [run.worker(0, 2)], rounds=2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: run.pin(0, [20]), "outside the run's pools"),
        (lambda run: run.pin(0, [seedsched.Level("coinrun", "hard", 1)]), "outside"),
        (lambda run: run.pin(0, [1]), "ambiguous"),
        (lambda run: run.pin(0, []), "empty"),
        (lambda run: run.pin(0, {10: 9, 11: 1}), "set_weights"),
        (lambda run: run.pin(0, ["moon"]), "no task"),
        (lambda run: run.pin(-1, [10]), "worker"),
        (lambda run: run.set_weights({10: 1, 99: 1}), "outside"),
        (lambda run: run.set_weights({10: -1}), "negative"),
        (lambda run: run.set_weights({10: float("nan")}), "finite"),
        (lambda run: run.set_weights({}), "above 0"),
        (lambda run: run.set_weights(np.ones(3)), "25 finite"),
        (lambda run: run.report_probe(99, 1.0, 5), "outside"),
        (lambda run: run.report_probe(10, float("inf"), 5), "finite"),
        (lambda run: run.report_probe(10, 1.0, 5, metrics={"coin": 1}), "not declared"),
    ],
)
def test_a_mistake_is_refused_and_changes_nothing(backend, call, message):
    pools = [*config().levels, {"env_name": "maze", "num_levels": 5}]
    run = backend.open({"levels": pools})
    before = run.snapshot()
    with pytest.raises(seedsched.InvalidArgumentError, match=message):
        call(run)
    assert run.snapshot() == before


def test_steering_in_an_open_rollout_warns():
    run = seedsched.Scheduler(config())
    with (
        run.worker(0).rollout(),
        pytest.warns(seedsched.SeedschedWarning, match="rollout was open"),
    ):
        run.pin(0, [1])


def probes_of_every_level():
    """Six probes of each of 20 levels. Only level 7 is sometimes won and sometimes lost."""
    wins = {seed: [seed < 5] * 6 for seed in range(20)} | {7: [True, False] * 3}
    return [(seed, won, 10 if won else 50, None, won) for seed in wins for won in wins[seed]]


@pytest.mark.parametrize("strategy", ["learnability", "frontier"])
class TestProbes:
    def test_their_order_changes_nothing(self, backend, strategy):
        together, backwards = (backend.open(config(strategy=strategy)) for _ in range(2))
        together.report_probes(probes_of_every_level())
        for probe in reversed(probes_of_every_level()):
            backwards.report_probe(*probe)
        assert together.snapshot() == backwards.snapshot()

    def test_they_inform_the_strategy_when_the_round_ends(self, backend, strategy):
        run = backend.open(config(strategy=strategy))
        run.report_probes(probes_of_every_level())
        assert np.ptp(probabilities(run)) == 0
        run.advance()
        assert probabilities(run).argmax() == 7

    def test_they_do_not_count_as_training(self, backend, strategy):
        run = backend.open(config(strategy=strategy))
        probes = probes_of_every_level()
        run.report_probes(probes)
        assert run.advance(episodes=True).episodes == []
        status = run.status()
        assert (status.episodes, status.levels_seen, status.probes) == (0, 0, len(probes))
        row = run.levels()[7]
        assert (row.episodes, row.mean_return, row.probes) == (0, None, 6)
        run.reconfigure(config(5, strategy, budget=5))  # probed levels spent no budget


@seedsched.register_strategy("most_coins")
class MostCoins(seedsched.Strategy):
    def setup(self):
        self.coins = np.full(self.context.size, 0.01)

    def update(self, batch):
        self.coins[batch.played] += batch.total(np.nan_to_num(batch.metrics["coins"]))

    def weights(self):
        return self.coins


@pytest.fixture(scope="module")
def knowing_client():
    """A daemon that started after `most_coins` was registered."""
    with seedsched.serve() as daemon, seedsched.Client(daemon.address) as client:
        yield client


@pytest.mark.parametrize("updates", ["rounds", "live"])
@pytest.mark.parametrize("where", ["in_process", "remote"])
def test_metrics_reach_the_strategy_the_rows_and_the_episodes(request, where, updates):
    settings = config(3, "most_coins", metrics=["coins", "keys"], updates=updates)
    if where == "in_process":
        run = seedsched.Scheduler(settings)
    else:
        run = request.getfixturevalue("knowing_client").open_run(uuid.uuid4().hex, settings)
    worker = run.worker(0)
    run.pin(0, [1])
    with worker.rollout():
        for metrics in ({"coins": 3}, None, {"coins": np.float32(5), "keys": True}):
            worker.report(worker.next_level(), 1.0, 20, metrics=metrics)
    if where == "in_process":  # the waiting metrics survive a snapshot too
        run = seedsched.Scheduler.restore(run.snapshot())

    episodes = run.advance(episodes=True).episodes

    assert [episode.metrics["coins"] for episode in episodes] == [3, None, 5]
    assert [row.metrics for row in run.levels()[:2]] == [
        {"coins": None, "keys": None},
        {"coins": 4, "keys": 1},
    ]
    assert probabilities(run)[1] > 0.99


def test_a_misspelt_metric_is_refused_with_a_suggestion(backend):
    run = backend.open(config(metrics=["coins", "keys"]))
    worker = run.worker(0)
    with pytest.raises(seedsched.InvalidArgumentError, match="did you mean 'coins'"):
        worker.report(worker.next_level(), 1.0, 20, metrics={"coin": 1})
    assert run.status().pending == 0


def test_a_metric_that_never_arrives_is_named():
    run = seedsched.Scheduler(config(metrics=["coins"]))
    with pytest.warns(seedsched.SeedschedWarning, match="no episode has reported coins"):
        play(run, [run.worker(0)], rounds=2)


def steer(run):
    """Every kind of change, with a probe and metrics that still wait for the round's end."""
    worker = run.worker(0, 2)
    play(run, [worker], rounds=2)
    pools = [{"env_name": "coinrun", "distribution_mode": "easy", "seeds": [30, *range(5, 20)]}]
    run.reconfigure({"levels": pools, "strategy": "frontier", "metrics": ["coins"]})
    run.pin(0, [30, 6], lane=1)
    run.set_weights({7: 1, 8: 2})
    run.report_probe(9, 1.0, 5, metrics={"coins": 2})
    worker.report(worker.next_level(), 1.0, 5, metrics={"coins": 1})


def test_all_steering_survives_a_snapshot_and_a_crash(tmp_path):
    local = seedsched.Scheduler(config(budget=21))
    steer(local)
    with Served("--state-dir", tmp_path) as daemon:
        client = seedsched.Client(daemon.address)
        steer(client.open_run("steered", config(budget=21)))
        daemon.kill()
        daemon.start()
        remote = client.open_run("steered", config(budget=21))  # the config that it began with
        assert remote.snapshot() == local.snapshot()
        shown = cli("status", "--address", daemon.address).stdout
        runs = [local, remote, seedsched.Scheduler.restore(local.snapshot())]
        assert len({repr(play(run, [run.worker(0, 2)], rounds=3)) for run in runs}) == 1
        assert len({repr(run.levels(retired=True)) for run in runs}) == 1
    for words in ("lane 1 is pinned to coinrun easy 30", "set_weights", "reconfigured to frontier"):
        assert words in shown


def test_a_retried_call_applies_once(client):
    run = client.open_run("retried", config())
    outcomes = pb.Outcomes(levels=[3], returns=[1], lengths=[5])
    probe = pb.ReportProbesRequest(run="retried", request_id="a", outcomes=outcomes)
    pin = pb.PinLevelsRequest(run="retried", request_id="b", levels=[3])
    for _ in range(2):
        run.pin(0, None)
        client._connection.call(lambda stub: stub.ReportProbes, probe)
        client._connection.call(lambda stub: stub.PinLevels, pin)
    assert (run.status().probes, run.status().pins) == (1, [])
    client.delete_run("retried")


def test_the_daemon_refuses_a_pin_of_an_unknown_level_id(client):
    client.open_run("unknown id", config(levels=20))
    pin = pb.PinLevelsRequest(run="unknown id", levels=[20])
    with pytest.raises(seedsched.InvalidArgumentError, match="not in this run"):
        client._connection.call(lambda stub: stub.PinLevels, pin)
    client.delete_run("unknown id")
