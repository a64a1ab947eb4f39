"""`reconfigure`: what a run keeps when its strategy or its levels change."""

import contextlib
import uuid
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import config, play, probabilities, result_of

import seedsched
from seedsched.core import snapshot

STAGES = {
    "name": "stages",
    "stages": [{"pools": [0], "until": {"round": 1}}, {"pools": [0], "strategy": "plr"}],
}
LEARNING = ["plr", "frontier", "learnability", "learning_progress", "teacher_student", STAGES]
ALL = [*LEARNING, "robust_plr", "uniform", "round_robin"]
pytestmark = pytest.mark.filterwarnings("ignore:.*acts like uniform")


def pools(*seeds, game="coinrun"):
    return [{"env_name": game, "distribution_mode": "easy", "seeds": list(seeds)}]


def facts(run):
    rows = run.levels(retired=True)
    return {row.level.start_level: (row.episodes, row.mean_return, row.score) for row in rows}


def chances(run):
    return {row.level.start_level: row.probability for row in run.levels()}


@pytest.mark.parametrize("strategy", LEARNING, ids=lambda strategy: str(strategy)[:16])
def test_what_a_strategy_learned_follows_its_levels(strategy):
    run = seedsched.Scheduler(config(9, strategy))
    play(run, [run.worker(0, 4)], rounds=12)
    facts_before = facts(run)
    chances_before = chances(run)
    run.reconfigure({"levels": pools(*reversed(range(9)))})
    assert facts(run) == facts_before
    assert chances(run) == pytest.approx(chances_before)
    assert np.ptp(probabilities(run)) > 0.001


def test_another_strategy_starts_from_the_statistics(backend):
    def high_score_on_level_2(assignment):
        score = 10.0 if assignment.level.start_level == 2 else 1.0
        return result_of(assignment) | {"score": score}

    run = backend.open(config(4, "uniform"))
    play(run, [run.worker(0, 4)], result=high_score_on_level_2)
    run.reconfigure({"strategy": "plr"})
    assert probabilities(run).argmax() == 2
    assert run.config == config(4, "plr")


@pytest.mark.parametrize("updates", ["rounds", "live"])
def test_an_episode_in_flight_counts_for_its_own_level(backend, updates):
    run = backend.open(config(4, budget=5, updates=updates))
    worker = run.worker(0, 4)
    for lane in range(4):
        run.pin(0, [lane], lane)
    with worker.rollout():
        flying = [worker.next_level(lane) for lane in range(4)]
    run.pin(0, None)
    run.reconfigure({"levels": pools(9, 3, 2)})

    for assignment in flying:
        worker.report(assignment, assignment.level.start_level, 5)
        run.report_score(assignment, 5.0 * assignment.level.start_level, 5)
    episodes = run.advance(episodes=True).episodes

    assert [episode.level for episode in episodes] == [assignment.level for assignment in flying]
    rows = run.levels(retired=True)
    assert [(r.level.start_level, r.mean_return, r.retired) for r in rows] == [
        (9, None, False),
        (3, 3, False),
        (2, 2, False),
        (0, 0, True),
        (1, 1, True),
    ]
    later = play(run, [worker], rounds=2)
    assert {a.level.start_level for a in later} == {9, 3, 2}
    assert all(rows[a.level_index].level == a.level for a in later)


@pytest.mark.parametrize(
    "ending", ["reported", "pending", "abandoned", "in flight", "in a rollout"]
)
def test_swapping_cannot_skirt_the_budget(backend, ending):
    run = backend.open(config(4, "uniform"))
    worker = run.worker(0, 3)
    with worker.rollout() if ending == "in a rollout" else contextlib.nullcontext():
        drawn = [worker.next_level(lane) for lane in (0, 2)]
    for assignment in drawn:
        if ending == "abandoned":
            worker.abandon(assignment)
        elif ending in ("reported", "pending"):
            worker.report(assignment, 1.0, 5)
    if ending != "pending":
        run.advance()

    with pytest.raises(seedsched.ConfigError, match="over the budget of 4"):
        run.reconfigure({"levels": pools(10, 11, 12)})
    run.reconfigure({"levels": pools(10, 11)})  # the two that were never drawn cost nothing
    again = backend.restore(run.snapshot())
    with pytest.raises(seedsched.ConfigError, match="over the budget of 4"):
        again.reconfigure({"levels": pools(10, 11, 12)})
    again.reconfigure({"levels": pools(10, 11, drawn[0].level.start_level)})
    again.reconfigure({"levels": pools(10, 11, 12), "budget": 5})
    assert (again.status().retired, len(again.levels(retired=True))) == (2, 5)


def test_a_snapshot_knows_the_episodes_in_flight(backend):
    run = backend.open(config(4, "uniform"))
    worker = run.worker(0, 2)
    for lane in range(2):
        worker.next_level(lane)
    worker.flush()
    with pytest.raises(seedsched.ConfigError, match="over the budget of 4"):
        backend.restore(run.snapshot()).reconfigure({"levels": pools(10, 11, 12)})


def test_what_robust_plr_is_steered_to_train_on_counts(backend):
    run = backend.open(config(4, "robust_plr"))
    worker = run.worker(0, 2)
    run.set_weights({0: 1, 1: 1})
    run.advance()
    drawn = [worker.next_level(lane) for lane in range(2)]
    for assignment in drawn:
        worker.abandon(assignment)
    run.set_weights(None)
    run.advance()
    assert all(assignment.replay for assignment in drawn)
    with pytest.raises(seedsched.ConfigError, match="over the budget of 4"):
        run.reconfigure({"levels": pools(10, 11, 12, 13)})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "seed cannot change"),
        ({"updates": "live"}, "updates cannot change"),
        ({"metrics": []}, "not removed"),
        ({"strategy": "frontir"}, "did you mean"),
        ({"stratgy": "plr"}, "unknown key"),
        ({"levels": pools(*range(21))}, "budget of 20"),
        ({"levels": pools(2)}, "pinned"),
        ({"levels": pools(1)}, r"set_weights\(None\)"),
    ],
    ids=str,
)
def test_a_refusal_leaves_the_run_as_it_was(backend, changes, message):
    run = backend.open(config(metrics=["coins"]))
    run.pin(0, [1])
    run.set_weights({2: 1})
    before = run.snapshot()
    with pytest.raises(seedsched.ConfigError, match=message):
        run.reconfigure(changes)
    assert run.snapshot() == before
    assert run.status().warnings == []


def test_other_handles_follow(client):
    run, other = (client.open_run("followed", config(4, budget=6)) for _ in range(2))
    worker = other.worker(0, 2)
    run.reconfigure({"levels": pools(7, 8, game="maze")})
    assert {str(a.level) for a in play(other, [worker])} == {"maze easy 7", "maze easy 8"}
    assert other.config == run.config
    client.delete_run("followed")


def test_environments_follow_to_another_game_and_resume_there():
    pytest.importorskip("gymnasium")
    from seedsched.envs import ProcgenVectorEnv

    def start():
        run = seedsched.Scheduler(config(4, "frontier", "starpilot", budget=8))
        return run, ProcgenVectorEnv(run.worker(0, 4))

    def steps(envs, count):
        actions = np.random.default_rng(0).integers(15, size=(count, 4))
        return [envs.step(action) for action in actions]

    run, envs = start()
    twin, twins_envs = start()
    envs.reset()
    steps(envs, 20)
    run.reconfigure({"levels": pools(1, 2, game="bossfight")})
    games = []
    while "bossfight" not in games:
        [(*_, info)] = steps(envs, 1)
        games = info["env_name"]
    assert "starpilot" in games
    saved = envs.state_dict()
    twin.load_state_dict(run.state_dict())
    twins_envs.load_state_dict(saved)
    np.testing.assert_equal(steps(twins_envs, 100), steps(envs, 100))
    assert twin.advance(episodes=True) == run.advance(episodes=True)


@seedsched.register_strategy("tally")
class Tally(seedsched.Strategy):
    class Options(seedsched.StrategyOptions):
        floor: float = 1.0

    def setup(self):
        self.floor = self.options.floor
        self.rounds = 0
        self.plays = np.zeros(self.context.size)
        self.best = [0.0] * self.context.size

    def update(self, batch):
        self.rounds += 1
        self.plays[batch.played] += batch.counts
        for level, value in zip(batch.levels, batch.returns.tolist(), strict=True):
            self.best[level] = max(self.best[level], value)

    def weights(self):
        return self.floor + self.plays + self.best + self.rounds


@seedsched.register_strategy("breaks_on_takeover")
class Breaks(Tally):
    def inherit(self, past):
        raise ZeroDivisionError


@pytest.fixture(scope="module")
def knowing_client():
    """A daemon that started after this module's strategies were registered."""
    with seedsched.serve() as daemon, seedsched.Client(daemon.address) as client:
        yield client


@pytest.fixture(params=["in_process", "remote"])
def tallied_run(request):
    """A run under `Tally` whose one round had two episodes on level 2, each with a return of 5."""
    first = config(3, "uniform", budget=4)
    if request.param == "in_process":
        run = seedsched.Scheduler(first)
    else:
        run = request.getfixturevalue("knowing_client").open_run(uuid.uuid4().hex, first)
    run.reconfigure({"strategy": "tally"})
    run.pin(0, [2])
    play(run, [run.worker(0)], result=lambda _: {"episode_return": 5.0, "length": 1})
    return run


def test_a_users_strategy_keeps_what_it_learned_under_new_options(tallied_run):
    tallied_run.reconfigure({"strategy": {"name": "tally", "floor": 2}, "levels": pools(2, 7)})
    # The floor of 2 and 1 round; and for level 2, also 2 plays and a best return of 5.
    assert probabilities(tallied_run).tolist() == pytest.approx([10 / 13, 3 / 13])


def test_a_strategy_that_fails_to_take_over_changes_nothing(tallied_run):
    before = tallied_run.snapshot()
    with pytest.raises((ZeroDivisionError, seedsched.DaemonError)):
        tallied_run.reconfigure({"strategy": "breaks_on_takeover", "levels": pools(2)})
    assert tallied_run.snapshot() == before
    tallied_run.reconfigure({"strategy": {"name": "tally", "floor": 2}, "levels": pools(2, 7)})
    assert probabilities(tallied_run).tolist() == pytest.approx([10 / 13, 3 / 13])


@seedsched.register_strategy("look_alikes")
class LookAlikes(seedsched.Strategy):
    def setup(self):
        self.bins = np.zeros(3)  # as long as the levels only by chance
        self.late = None

    def update(self, batch):
        self.bins = np.array([1.0, 2, 3])
        self.late = np.array([10.0, 20, 30])

    def weights(self):
        return np.ones(self.context.size)


def test_only_what_is_by_level_moves_with_the_levels():
    run = seedsched.Scheduler(config(3, "look_alikes"))
    run.advance()
    run.reconfigure({"levels": pools(1, 2, 3)})
    state = snapshot.decode(run.snapshot())["strategy"]
    assert (state["bins"].tolist(), state["late"].tolist()) == ([1, 2, 3], [20, 30, 0])


changes = st.tuples(st.sampled_from(ALL), st.lists(st.integers(0, 11), min_size=1, unique=True))


@given(st.lists(changes, min_size=1, max_size=5), st.sampled_from(["rounds", "live"]))
def test_any_series_of_changes_keeps_the_promises(series, updates):
    budget = 8
    run = seedsched.Scheduler(config(3, budget=budget, updates=updates))
    worker = run.worker(0, 2)
    played = []
    for strategy, seeds in series:
        flying = worker.next_level(1)
        fits = len({a.level.start_level for a in (*played, flying)} | set(seeds)) <= budget
        try:
            run.reconfigure({"strategy": strategy, "levels": pools(*seeds)})
        except seedsched.ConfigError:
            assert not fits
        else:
            assert fits
        worker.report(flying, **result_of(flying))
        twin = seedsched.Scheduler.restore(run.snapshot())
        new = play(run, [worker], rounds=2)
        assert play(twin, [twin.worker(0, 2)], rounds=2) == new
        assert twin.snapshot() == run.snapshot()
        assert {a.level for a in new} <= {row.level for row in run.levels()}
        played += [flying, *new]
    counts = {row.level: row.episodes for row in run.levels(retired=True) if row.episodes}
    assert counts == dict(Counter(assignment.level for assignment in played))
