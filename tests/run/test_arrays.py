"""The array calls give the run that single calls give."""

import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import cartpole, config, probabilities, result_of

import seedsched
from seedsched.core import distributions, tickets
from seedsched.core.limits import (
    MAX_DRAWS_PER_HIGH_LANE,
    MAX_DRAWS_PER_LANE,
    MAX_LANES,
    MAX_PENDING,
    MAX_WORKERS,
)

LANES = 6
STRATEGIES = ["frontier", "plr", "robust_plr", "round_robin", "learning_progress", "uniform"]
MIXED = [
    {"env_name": "CartPole-v1", "seeds": [912, 3, 17]},
    {"env_name": "CartPole-v1", "tasks": ["a", "b"]},
]
LOW_LANES = 1 << tickets.LANE_BITS  # the higher lanes have fewer tickets in a round
# For each step of a round, the lanes whose episodes end.
steps = st.lists(st.lists(st.integers(0, LANES - 1), unique=True), max_size=5)


def facts(assignments):
    return [(a.level.start_level, a.level_index, a.ticket, a.replay) for a in assignments]


def listed(drawn):
    columns = drawn.start_levels, drawn.level_indices, drawn.tickets, drawn.replays
    return [*zip(*(column.tolist() for column in columns), strict=True)]


def report_as_arrays(worker, lanes, assignments):
    results = [result_of(assignment) for assignment in assignments]
    keys = ("episode_return", "length", "success", "score")
    worker.report_lanes(lanes, *([result[key] for result in results] for key in keys))


@settings(max_examples=25)
@given(
    st.sampled_from(STRATEGIES), st.sampled_from(["rounds", "live"]), st.lists(steps, max_size=4)
)
def test_array_calls_give_the_same_run_as_single_calls(backend, strategy, updates, rounds):
    curriculum = {"levels": MIXED, "strategy": strategy, "updates": updates}
    singly, run = seedsched.Scheduler(curriculum), backend.open(curriculum)
    single, worker = singly.worker(0, LANES), run.worker(0, LANES)
    running = [single.next_level(lane) for lane in range(LANES)]
    assert listed(worker.next_levels()) == facts(running)
    for round in rounds:
        for lanes in round:
            with single.rollout():  # a live run learns from one call's reports together
                for lane in lanes:
                    single.report(running[lane], **result_of(running[lane]))
            report_as_arrays(worker, lanes, [running[lane] for lane in lanes])
            for lane in lanes:
                running[lane] = single.next_level(lane)
            assert listed(worker.next_levels(lanes)) == facts(running[lane] for lane in lanes)
        assert run.advance(episodes=True).episodes == singly.advance(episodes=True).episodes
    worker.flush()
    assert run.snapshot() == singly.snapshot()


def test_thousands_of_lanes_draw_what_each_draws_alone(backend):
    lane_count = 5000  # more than LOW_LANES
    singly = seedsched.Scheduler(config(900, "frontier"))
    run = backend.open(config(900, "frontier"))
    single = singly.worker(0, lane_count)
    worker = run.worker(0, lane_count)
    rng = np.random.default_rng(0)
    for _ in range(4):
        with worker.rollout():
            for lanes in rng.random((2, lane_count)) < 0.3:
                drawn = worker.next_levels(lanes)
                returns = rng.integers(3, size=lane_count)
                alone = [single.next_level(lane) for lane in lanes.nonzero()[0].tolist()]
                assert listed(drawn) == facts(alone)
                worker.report_lanes(lanes, returns, returns + 1)
                with single.rollout():
                    for assignment in alone:
                        episode_return = returns[assignment.lane]
                        single.report(assignment, episode_return, episode_return + 1)
        assert run.advance(episodes=True).episodes == singly.advance(episodes=True).episodes
    assert run.snapshot() == singly.snapshot()


@given(
    st.lists(st.floats(0, 1e9) | st.just(0.0), min_size=1, max_size=600).filter(any), st.booleans()
)
def test_a_tree_gives_many_draws_the_bits_that_it_gives_few(weights, logarithms):
    tree = distributions.SumTree(np.array(weights))
    if logarithms:
        tree = distributions.LogSumTree(np.array(weights))
    quantiles = np.r_[
        np.linspace(0, distributions.BELOW_ONE, 300), np.random.default_rng(0).random(300)
    ]
    few_at_a_time = [tree.find(part) for part in np.split(quantiles, 6)]
    assert tree.find(quantiles).tolist() == np.concatenate(few_at_a_time).tolist()


@given(
    st.integers(0, 2**17), st.integers(0, MAX_WORKERS - 1), st.integers(0, MAX_LANES - 1), st.data()
)
def test_a_ticket_names_its_draw(round, worker, lane, data):
    ordinal = data.draw(st.integers(0, int(tickets.most_draws(np.array(lane))) - 1))
    ticket = tickets.pack(round, worker, lane, ordinal)
    assert 0 <= ticket < 2**63
    for form in (ticket, np.array([ticket])):
        assert tickets.age(form, round) == 0
        assert tickets.worker(form) == worker
        assert tickets.lane(form) == lane
        assert tickets.ordinal(form) == ordinal
        assert tickets.lane_id(form) == tickets.id_of_lane(worker, lane)
    if lane < 4096:  # literal numbers, since every release has stored tickets in this layout
        assert ticket == round % 2**16 << 47 | worker << 34 | lane << 22 | ordinal


def test_a_low_lane_has_more_tickets_than_a_round_can_hold_reports():
    assert MAX_DRAWS_PER_LANE > MAX_PENDING


def test_workers_may_have_65536_lanes(backend):
    run = backend.open(config(64, "uniform"))
    workers = [run.worker(number, 65_536) for number in range(2)]
    for round in range(2):
        for worker in workers:
            ahead, drawn = worker.upcoming(3), worker.next_levels()
            assert np.array_equal(ahead[:, 0], drawn.start_levels)
            assert set(np.bincount(drawn.level_indices)) == {1024}
            worker.report_lanes(None, np.arange(65_536), np.ones(65_536))
        if round:
            assert run.worker(1, 65_536).next_level(65_535).ticket == drawn.tickets[-1] + 1
        else:
            run.advance()
    episodes = run.advance(episodes=True).episodes
    assert len({(episode.worker, episode.lane) for episode in episodes}) == 2 * 65_536
    assert all(episode.lane == episode.episode_return for episode in episodes)


def test_a_worker_may_not_have_more_than_65536_lanes(backend):
    run = backend.open(config(64, "uniform"))
    with pytest.raises(seedsched.LimitError, match="65536"):
        run.worker(0, 65_537)


def test_a_high_lane_that_runs_out_of_tickets_says_so():
    high_lane = LOW_LANES
    worker = seedsched.Scheduler(config(4, "uniform")).worker(0, high_lane + 1)
    drawn = {worker.next_level(high_lane).ticket for _ in range(MAX_DRAWS_PER_HIGH_LANE)}
    assert len(drawn) == MAX_DRAWS_PER_HIGH_LANE
    worker.abandon_lanes()
    with pytest.raises(seedsched.LimitError, match=r"lane 4096 .* 8,192 .* run.advance"):
        worker.next_levels([0, high_lane])


@pytest.mark.parametrize("count", [1, 5, 2000])
def test_upcoming_shows_the_next_draws_and_changes_nothing(backend, count):
    run = backend.open(config(500, "frontier"))
    worker = run.worker(0, 3)
    worker.next_levels([1])
    worker.abandon_lanes()
    before = run.snapshot()
    ahead = worker.upcoming(count)
    assert run.snapshot() == before
    with worker.rollout():
        drawn = []
        for _ in range(count):
            drawn.append(worker.next_levels().start_levels)
            worker.abandon_lanes()
    assert np.array_equal(ahead, np.transpose(drawn))


def test_what_upcoming_showed_in_a_rollout_outlasts_steering(backend):
    run = backend.open(config(500, "uniform"))
    worker = run.worker(0, 3)
    worker.upcoming(2)
    with worker.rollout(), pytest.warns(match="steered"):
        ahead = worker.upcoming(2)
        run.pin(0, [7])
        assert np.array_equal(worker.next_levels().start_levels, ahead[:, 0])


def test_upcoming_needs_a_choice_where_a_seed_is_ambiguous():
    worker = seedsched.Scheduler({"levels": MIXED}).worker(0, 8)
    with pytest.raises(seedsched.InvalidArgumentError, match="indices=True"):
        worker.upcoming(1)
    level_indices = worker.upcoming(1, indices=True)[:, 0]
    seeds = worker.upcoming(1, indices=False)[:, 0]
    drawn = worker.next_levels()
    assert level_indices.tolist() == drawn.level_indices.tolist()
    assert seeds.tolist() == drawn.start_levels.tolist()


def test_upcoming_shows_no_more_levels_than_a_round_can_hold():
    worker = seedsched.Scheduler({"levels": MIXED}).worker(0, 8)
    with pytest.raises(seedsched.LimitError, match="500,000 levels ahead"):
        worker.upcoming(MAX_PENDING // 8 + 1)


def test_upcoming_is_refused_in_a_live_run():
    with pytest.raises(seedsched.InvalidArgumentError, match="updates: rounds"):
        seedsched.Scheduler(config(updates="live")).worker(0).upcoming(1)


def test_levels_in_flight_count_toward_the_budget(backend):
    run = backend.open(cartpole(4, "uniform", budget=4))
    worker = run.worker(0, 4)
    with worker.rollout():
        worker.next_levels()
    with pytest.raises(seedsched.ConfigError, match="over the budget"):
        run.reconfigure({"levels": [{"env_name": "CartPole-v1", "seeds": [8]}]})


def test_indices_and_probabilities_follow_a_reconfigured_run(backend):
    run = backend.open(cartpole(4, "frontier", budget=9))
    worker = run.worker(0, 4)
    before = worker.next_levels()
    run.reconfigure({"levels": [{"env_name": "CartPole-v1", "seeds": [8, 3, 1]}]})
    run.set_weights({8: 3, 1: 1})
    worker.report_lanes(None, before.start_levels, [5] * 4)
    drawn = worker.next_levels()
    assert sorted(listed(drawn))[0][:2] == (1, 2)
    assert [run.levels()[i].level.start_level for i in drawn.level_indices] == [*drawn.start_levels]
    assert run.probabilities().tolist() == probabilities(run).tolist() == [0.75, 0, 0.25]
    assert all(e.episode_return == e.level.start_level for e in run.advance(episodes=True).episodes)


def test_what_the_calls_return_is_the_users_own(backend):
    run = backend.open(config(4, "uniform"))
    worker = run.worker(0, 4)
    drawn = worker.next_levels()
    seeds = drawn.start_levels.copy()
    for array in (*vars(drawn).values(), run.probabilities()):
        array[:] = 0
    worker.report_lanes(None, seeds, [1] * 4)
    assert [row.episodes for row in run.levels()] == [0] * 4
    assert all(e.episode_return == e.level.start_level for e in run.advance(episodes=True).episodes)
    assert run.probabilities().tolist() == [0.25] * 4


def test_single_and_array_calls_mix(backend):
    run = backend.open(config(20, "uniform", metrics=["coins", "keys"]))
    worker = run.worker(0, 4)
    first = worker.next_level(0)
    worker.next_levels([1, 2, 3])
    with worker.rollout():
        worker.report(worker.running(1), 1.0, 1)
        worker.report_lanes([3, 0], [3, 0], [1, 1], [np.nan, 1], metrics={"keys": [7, np.nan]})
        worker.abandon(worker.running(2))
    episodes = run.advance(episodes=True).episodes
    assert episodes[0].ticket == first.ticket
    assert [(e.episode_return, e.success, dict(e.metrics).get("keys")) for e in episodes] == [
        (0, True, None),
        (1, None, None),
        (3, None, 7),
    ]


def test_a_report_for_a_lane_that_never_drew_is_refused_whole(backend):
    run = backend.open(config(20, "uniform"))
    worker = run.worker(0, 2)
    worker.next_levels([0])
    with pytest.raises(seedsched.InvalidArgumentError, match="lane 1 has no running episode"):
        worker.report_lanes([0, 1], [0, 0], [0, 0])
    worker.report_lanes([0], [1], [5])
    assert [episode.episode_return for episode in run.advance(episodes=True).episodes] == [1]


def test_a_repeated_report_counts_once_unless_it_differs(backend):
    run = backend.open(config(20, "uniform"))
    worker = run.worker(0, 2)
    worker.next_levels([0])
    for _ in range(2):
        worker.report_lanes([0], [1], [5])
    with pytest.raises(seedsched.InvalidArgumentError, match="next_levels"):
        worker.report_lanes([0], [2], [5])
    assert [episode.episode_return for episode in run.advance(episodes=True).episodes] == [1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lanes": [0, 4]}, "lanes are 0 to 3"),
        ({"lanes": [-1, 0]}, "lanes are 0 to 3"),
        ({"lanes": [0, 1, 0, 1]}, "mask"),
        ({"lanes": [0.0, 1.0]}, "whole numbers"),
        ({"lanes": [True, False]}, r"shape \(4,\)"),
        ({"lanes": 1}, "list"),
        ({"returns": [1, np.nan]}, "lane 2 has nan"),
        ({"returns": [1, 2, 3, 4]}, r"shape \(2,\)"),
        ({"returns": ["1", "2"]}, "should be numbers"),
        ({"returns": [1, None]}, "lane 2 has nan"),
        ({"lengths": [1, -1]}, "lane 2 has -1"),
        ({"lengths": [1, 2.5]}, "whole numbers"),
        ({"lengths": [1, 2**31]}, "whole numbers"),
        ({"successes": [0.5, 1]}, "true, false or NaN"),
        ({"scores": [np.inf, 1]}, "lane 0 has inf"),
        ({"metrics": {"coin": [1, 2]}}, "coins"),
    ],
)
def test_a_bad_array_is_refused_whole(change, message):
    run = seedsched.Scheduler(config(20, "uniform", metrics=["coins"]))
    worker = run.worker(0, 4)
    worker.next_levels()
    valid = {"lanes": [0, 2], "returns": [1, 2], "lengths": [3, 4]}
    with pytest.raises(seedsched.InvalidArgumentError, match=message):
        worker.report_lanes(**valid | change)
    assert run.status().pending == 0
    worker.report_lanes(**valid)
    assert run.status().pending == 2


def test_beside_a_mask_the_other_lanes_entries_are_ignored():
    torch = pytest.importorskip("torch")
    run = seedsched.Scheduler(config(20, "uniform"))
    worker = run.worker(0, 3)
    done = torch.tensor([True, False, True])
    worker.next_levels(torch.arange(3))
    returns = torch.tensor([[1.5], [np.nan], [2.5]], dtype=torch.bfloat16, requires_grad=True)
    worker.report_lanes(done, returns, torch.tensor([4, 6]), done)
    reported = [(e.lane, e.episode_return, e.length) for e in run.advance(episodes=True).episodes]
    assert reported == [(0, 1.5, 4), (2, 2.5, 6)]


def test_running_episodes_survive_a_resume(backend):
    def go_on(run, worker):
        worker.report_lanes(None, np.arange(4), np.arange(4) + 1)
        return listed(worker.next_levels()), run.advance(episodes=True).episodes

    run = backend.open(config(20, "uniform"))
    worker = run.worker(0, 4)
    worker.next_levels()
    run.advance()
    worker.abandon_lanes([2])
    worker.next_levels([2])
    saved_worker = json.dumps(worker.state_dict())
    saved_run = run.state_dict()
    expected = go_on(run, worker)
    new_run = backend.open(config(20, "uniform"))
    for resumed_run, resumed_worker in ((run, worker), (new_run, new_run.worker(0, 4))):
        resumed_run.load_state_dict(saved_run)
        resumed_worker.load_state_dict(json.loads(saved_worker))
        assert go_on(resumed_run, resumed_worker) == expected


def test_a_pickled_worker_keeps_its_running_episodes(client):
    run = client.open_run("copied", config(20, "uniform"))
    worker = run.worker(0, 2)
    drawn = worker.next_levels()
    pickle.loads(pickle.dumps(worker)).report_lanes([1], [1], [1])
    assert [e.ticket for e in run.advance(episodes=True).episodes] == [drawn.tickets[1]]
    client.delete_run("copied")


def test_an_array_draw_over_a_running_episode_is_refused_and_changes_nothing(backend):
    run = backend.open(config(20, "uniform"))
    worker = run.worker(0, 3)
    seeds = worker.next_levels().start_levels
    worker.report_lanes([0], seeds[:1], [1])
    with pytest.raises(seedsched.InvalidArgumentError, match="lane 1 is still playing"):
        worker.next_levels([0, 1])
    worker.abandon_lanes([0, 2])
    worker.report_lanes([1], seeds[1:2], [1])
    assert len(worker.next_levels()) == 3
    episodes = run.advance(episodes=True).episodes
    assert [(e.lane, e.level.start_level, e.episode_return) for e in episodes] == [
        (lane, seeds[lane], seeds[lane]) for lane in (0, 1)
    ]


def test_a_report_by_lane_is_refused_while_it_could_mean_two_episodes():
    worker = seedsched.Scheduler(config(20, "uniform")).worker(0)
    first = worker.next_level()
    worker.next_level()
    with pytest.raises(seedsched.InvalidArgumentError, match="could mean either"):
        worker.report_lanes(None, [1], [1])
    worker.report(first, 1.0, 1)
    worker.report_lanes(None, [1], [1])


def test_the_seeds_that_were_played_can_be_checked():
    worker = seedsched.Scheduler(config(100, "uniform")).worker(0, 2)
    seeds = worker.next_levels().start_levels
    with pytest.raises(seedsched.InvalidArgumentError, match="last draws, but lane 1 has"):
        worker.report_lanes(None, [1, 1], [1, 1], start_levels=[seeds[0], seeds[1] + 1])
    worker.report_lanes([False, True], [1, 1], [1, 1], start_levels=seeds)


def replay_rollout(worker, coming, seeds, episodes):
    """Report each level's seed as its return, as if a jitted rollout had played `coming`."""
    for turn in range(episodes):
        worker.report_lanes(None, seeds, np.ones(worker.lanes))
        worker.next_levels()
        seeds = coming[:, min(turn, coming.shape[1] - 1)]


@pytest.mark.parametrize(
    ("between", "episodes", "cause"),
    [
        (lambda run: None, 3, "more episodes than the 2"),
        (lambda run: run.advance(), 2, "no longer the next"),
        (lambda run: run.pin(0, [7]), 2, "no longer the next"),
    ],
    ids=["overrun", "stale", "steered"],
)
def test_a_draw_that_upcoming_did_not_show_is_refused(backend, between, episodes, cause):
    run = backend.open(config(100, "uniform"))
    worker = run.worker(0, 8)
    seeds = worker.next_levels().start_levels
    coming = worker.upcoming(2)
    between(run)
    with pytest.raises(seedsched.InvalidArgumentError, match=cause):
        replay_rollout(worker, coming, seeds, episodes)
    with pytest.raises(seedsched.InvalidArgumentError, match=cause):
        worker.next_level()
    assert np.array_equal(worker.upcoming(1)[:, 0], worker.next_levels().start_levels)
    counted = run.advance(episodes=True).episodes
    assert counted and all(e.episode_return == e.level.start_level for e in counted)


def test_a_forgotten_draw_gets_a_warning_if_the_outcomes_repeat():
    worker = seedsched.Scheduler(config(20, "uniform")).worker(0, 3)
    worker.next_levels()
    for _ in range(2):
        worker.report_lanes(None, [0] * 3, [9] * 3)
    with pytest.warns(seedsched.SeedschedWarning, match="Call next_levels"):
        worker.report_lanes(None, [0] * 3, [9] * 3)


def test_a_run_that_is_saved_within_a_rollout_has_its_reports(backend):
    run = backend.open(config(20, "uniform"))
    worker = run.worker(0, 3)
    done = np.array([True, False, True])
    with worker.rollout():
        worker.next_levels(np.where(done))
        worker.report_lanes(np.argwhere(done), [1, 2], [1, 2])
        assert seedsched.Scheduler.restore(run.snapshot()).status().pending == 2
