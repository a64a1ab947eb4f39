"""The suite that every strategy passes."""

import random
from collections import Counter

import numpy as np
import pytest
from support import config, play, probabilities, result_of

import seedsched
from seedsched.core import registry, snapshot


class LowestReturn(seedsched.Strategy):
    """A user's own strategy."""

    class Options(seedsched.StrategyOptions):
        sharpness: float = 1.0

    def setup(self):
        self._returns = np.zeros(self.context.size)

    def update(self, batch):
        self._returns[batch.played] = batch.total(batch.returns) / batch.counts

    def weights(self):
        return np.exp(-self.options.sharpness * self._returns)


POOLS = [
    {"env_name": "maze", "distribution_mode": "easy", "num_levels": 10, "name": "solved"},
    {
        "env_name": "maze",
        "distribution_mode": "easy",
        "seeds": list(range(100, 104)),
        "name": "edge",
    },
    {"env_name": "maze", "distribution_mode": "hard", "num_levels": 26, "name": "hopeless"},
]
STAGES = [
    {"pools": ["solved"], "strategy": "round_robin", "until": {"round": 2}},
    {"pools": ["solved", "edge"], "strategy": "learnability", "until": {"steps": 3000}},
    {"pools": [0, 1, 2], "strategy": "plr"},
]
# Each strategy, with the pool that it should play more than its share.
CASES = {
    "uniform": ("uniform", None),
    "round_robin": ("round_robin", None),
    "frontier": ("frontier", "edge"),
    "plr": ("plr", "edge"),
    "plr_capped": ({"name": "plr", "preset": "paper", "max_probability": 0.1}, "edge"),
    "plr_rank": ({"name": "plr", "preset": "paper"}, "edge"),
    "plr_softmax": ({"name": "plr", "transform": "softmax", "smoothing": 0.5}, "edge"),
    "robust_plr": ("robust_plr", "edge"),
    "learnability": ("learnability", "edge"),
    "learning_progress": ("learning_progress", "edge"),
    "teacher_student": ("teacher_student", "edge"),
    "fixed_weights": ({"name": "fixed_weights", "weights": [1, 8, 0]}, "edge"),
    "stages": ({"name": "stages", "stages": STAGES}, "edge"),
    "lowest_return": ("lowest_return", "hopeless"),
}
each_strategy = pytest.mark.parametrize("case", CASES)


@pytest.fixture(autouse=True)
def _own_strategy(monkeypatch):
    """Registered for these tests alone: a daemon's process could not import this module."""
    monkeypatch.setattr(registry, "_registered", registry.strategies())
    seedsched.register_strategy("lowest_return")(LowestReturn)


def scheduler(case, **settings):
    return seedsched.Scheduler({"levels": POOLS, "strategy": CASES[case][0], **settings})


def pool_of(level):
    if level.distribution_mode == "hard":
        return "hopeless"
    return "edge" if level.start_level >= 100 else "solved"


def test_the_suite_covers_every_strategy():
    assert set(registry.strategies()) - set(registry.custom_strategies()) <= set(CASES)


@each_strategy
@pytest.mark.parametrize("updates", ["rounds", "live"])
def test_draws_stay_in_the_budget(case, updates):
    run = scheduler(case, updates=updates)
    played = play(run, [run.worker(0, 7)], rounds=12)
    assert {a.level for a in played} <= {row.level for row in run.levels()}
    assert probabilities(run).sum() == pytest.approx(1)


@each_strategy
def test_the_order_of_workers_and_reports_does_not_matter(case):
    orderly = scheduler(case)
    shuffled = scheduler(case)
    rng = random.Random(0)
    play(orderly, [orderly.worker(w, 3) for w in range(3)], rounds=10)
    workers = [shuffled.worker(w, 3) for w in (2, 0, 1)]
    for _ in range(10):
        drawn = [(w, w.next_level(lane)) for w in workers for lane in (2, 1, 0, 0, 1, 2)]
        for worker, assignment in rng.sample(drawn, len(drawn)):
            worker.report(assignment, **result_of(assignment))
        shuffled.advance()
    assert shuffled.snapshot() == orderly.snapshot()


@each_strategy
@pytest.mark.parametrize("updates", ["rounds", "live"])
def test_a_restore_at_every_round_changes_nothing(case, updates):
    unbroken = scheduler(case, updates=updates)
    expected = play(unbroken, [unbroken.worker(0, 9)], rounds=12)
    restored = scheduler(case, updates=updates)
    played = []
    for _ in range(12):
        restored = seedsched.Scheduler.restore(restored.snapshot())
        played += play(restored, [restored.worker(0, 9)])
    assert played == expected
    assert restored.levels() == unbroken.levels()
    assert restored.snapshot() == unbroken.snapshot()


@each_strategy
@pytest.mark.filterwarnings("ignore:.*stages acts like uniform")  # one stage is always solved
def test_a_simulated_learner_gets_the_levels_it_should(case):
    """The learner always solves one pool, never another, and slowly improves on the third."""
    run = scheduler(case)
    rng = np.random.default_rng(0)
    practice = Counter()

    def result(assignment):
        practice[assignment.level] += 1
        edge = min(0.7, 0.2 + practice[assignment.level] / 600)
        chance = {"solved": 1.0, "edge": edge, "hopeless": 0.0}[pool_of(assignment.level)]
        won = bool(rng.random() < chance)
        return {
            "episode_return": 10.0 if won else 0.0,
            "length": 5 if won else 9,
            "score": abs(won - chance),
            "success": won,
        }

    played = play(run, [run.worker(0, 32)], rounds=60, result=result)
    played = played[len(played) // 3 :]  # after the strategy has settled
    counts = Counter(pool_of(a.level) for a in played)
    uniform_shares = {"edge": 4 / 40, "hopeless": 26 / 40}
    _, favoured = CASES[case]
    if favoured is None:
        assert counts["edge"] / len(played) == pytest.approx(uniform_shares["edge"], abs=0.01)
    else:
        assert counts[favoured] / len(played) > 1.4 * uniform_shares[favoured]


@pytest.mark.parametrize(
    "case", ["plr", "plr_rank", "robust_plr", "learnability", "teacher_student"]
)
@pytest.mark.parametrize("size", [5_000, 1_000_000])
def test_a_strategy_acts_long_before_it_has_played_every_level(case, size):
    pools = [{"env_name": "Game-v0", "num_levels": size}]
    run = seedsched.Scheduler({"levels": pools, "strategy": CASES[case][0]})
    lanes = 100
    rounds = 50
    worker = run.worker(0, lanes)
    rng = np.random.default_rng(0)
    played = []
    for _ in range(rounds):
        seeds = worker.next_levels().start_levels
        # A tenth are won half of the time. Odd seeds are always won, and the rest never.
        chances = np.where(seeds % 10 == 0, 0.5, seeds % 2)
        won = rng.random(lanes) < chances
        scores = abs(won - chances) + 0.01
        worker.report_lanes(None, won.astype(float), np.full(lanes, 9), won, scores=scores)
        run.advance()
        played.append(seeds)
    second_half = np.array(played[rounds // 2 :])
    assert np.mean(second_half % 10 == 0) > 0.17
    assert len(np.unique(played)) > 0.35 * rounds * lanes, "it goes on to unseen levels too"


@pytest.mark.parametrize("case", ["plr", "learning_progress"])
@pytest.mark.parametrize(("size", "share"), [(500, 1.0), (1000, 1.0), (1001, 0.4), (100_000, 0.4)])
def test_the_share_of_unseen_levels(case, size, share):
    run = seedsched.Scheduler(config(size, case))
    seen = [assignment.level_index for assignment in play(run, [run.worker(0, 10)])]
    assert 1 - run.probabilities()[np.unique(seen)].sum() == pytest.approx(share)


def test_round_robin_plays_in_order():
    run = seedsched.Scheduler(config(7, "round_robin"))
    played = play(run, [run.worker(0)], rounds=7, each=3)
    assert [a.level.start_level for a in played] == list(range(7)) * 3


def test_robust_plr_marks_half_the_draws_as_replays_of_seen_levels():
    run = seedsched.Scheduler(config(500, "robust_plr"))
    worker = run.worker(0, 32)
    first = play(run, [worker])
    second = play(run, [worker])
    assert not any(a.replay for a in first)
    assert sum(a.replay for a in second) == len(second) / 2
    assert all(a.replay == (a.level in {b.level for b in first}) for a in second)


def test_stages_unlock_by_success_rate():
    stages = [
        {"pools": ["solved"], "until": {"success_rate": 0.9, "episodes": 16}},
        {"pools": ["hopeless"]},
    ]
    run = seedsched.Scheduler({"levels": POOLS, "strategy": {"name": "stages", "stages": stages}})
    worker = run.worker(0, 8)

    def pools_played(success):
        outcome = {"episode_return": 0.0, "length": 1, "success": success}
        return {pool_of(a.level) for a in play(run, [worker], result=lambda _: outcome)}

    assert pools_played(success=False) == {"solved"}
    assert pools_played(success=False) == {"solved"}
    assert pools_played(success=True) == {"solved"}  # this round's 16 successes end the stage
    assert pools_played(success=True) == {"hopeless"}
    assert run.status().stage == 1


def test_success_may_come_from_a_return_threshold():
    pool = {"env_name": "CartPole-v1", "num_levels": 1, "success_return": 100}
    run = seedsched.Scheduler({"levels": [pool], "strategy": "learnability"})
    worker = run.worker(0)
    for episode_return in (99, 100, 500, 20):
        worker.report(worker.next_level(), episode_return, 5)
    run.advance()
    assert run.levels()[0].success_rate == 0.5


def test_an_outcome_strategy_without_successes_says_so():
    run = seedsched.Scheduler(config(strategy="learnability"))
    with pytest.warns(seedsched.SeedschedWarning, match="success_return"):
        play(run, [run.worker(0)], result=lambda _: {"episode_return": 1.0, "length": 1})


def test_a_registered_class_reaches_a_daemon_started_here():
    @seedsched.register_strategy("only_the_last")
    class OnlyTheLast(seedsched.Strategy):
        def weights(self):
            return np.arange(self.context.size) == self.context.size - 1

    del registry._registered["lowest_return"]
    with seedsched.serve() as daemon, seedsched.Client(daemon.address) as client:
        run = client.open_run("own", config(9, "only_the_last"))
        assert run.worker(0).next_level().level.start_level == 8


def test_an_entry_point_provides_a_strategy(tmp_path, monkeypatch):
    (tmp_path / "plugged.py").write_text(
        "import seedsched\n"
        "class First(seedsched.Strategy):\n"
        "    def weights(self): return [1] + [0] * (self.context.size - 1)\n"
    )
    info = tmp_path / "plugged-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: plugged\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[seedsched.strategies]\nfirst = plugged:First\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert seedsched.Scheduler(config(9, "first")).worker(0).next_level().level.start_level == 0


def stages_until(*ends):
    stages = [{"pools": [0], "until": until} for until in ends]
    return {"name": "stages", "stages": [*stages, {"pools": [0]}]}


@pytest.mark.parametrize(
    "ends",
    [
        [{"steps": 500}, {"steps": 500}],
        [{"round": 9}, {"success_rate": 0.8}, {"round": 5, "success_rate": 0.8}],
        [{"round": 9, "steps": 500}, {"round": 9, "steps": 400}],
    ],
)
def test_a_stage_that_can_never_play_is_refused(backend, ends):
    with pytest.raises(seedsched.ConfigError, match=rf"stages\[{len(ends) - 1}\] would never"):
        backend.open(config(4, stages_until(*ends)))
    with pytest.raises(seedsched.ConfigError, match="would never"):
        backend.open(config(4)).reconfigure({"strategy": stages_until(*ends)})


@pytest.mark.parametrize(
    "ends",
    [
        [{"steps": 500}, {"steps": 501}],
        [{"steps": 500, "success_rate": 0.8}, {"steps": 500}],
        [{"round": 9, "steps": 500}, {"steps": 400}],
    ],
)
def test_a_stage_that_may_play_is_accepted(ends):
    assert seedsched.Scheduler(config(4, stages_until(*ends))).status().stage == 0


def test_a_stored_run_with_a_stage_that_never_played_still_opens():
    playable = seedsched.Scheduler(config(4, stages_until({"round": 1}, {"round": 2})))
    tree = snapshot.decode(playable.snapshot())
    tree["config"]["strategy"]["stages"][1]["until"]["round"] = 1
    run = seedsched.Scheduler.restore(snapshot.encode(tree))
    run.advance()
    assert run.status().stage == 2
