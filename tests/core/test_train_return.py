"""`train_return` weighs every level equally, however the curriculum draws them."""

import numpy as np
import pytest
from support import config, play

import seedsched


def errors(levels, strategy, skill, rounds=60, seed=0):
    """For each late round, how far `train_return` and the played episodes are from the truth."""
    run, rng = seedsched.Scheduler(config(levels, strategy, "maze")), np.random.default_rng(seed)
    worker, difficulty, found = run.worker(0, 64), rng.normal(0, 2, levels), []

    def result(assignment):
        chance = chances[assignment.level_index]
        won = rng.random() < chance
        returns.append(10.0 * won)
        return {
            "episode_return": returns[-1],
            "length": 30 if won else 200,
            "score": abs(won - chance),
        }

    for round in range(rounds):
        chances, returns = 1 / (1 + np.exp(difficulty - skill(round / rounds))), []
        play(run, [worker], result=result)
        found.append(np.array([run.status(0).train_return, np.mean(returns)]) - 10 * chances.mean())
    return np.mean(found[rounds // 2 :], axis=0)


@pytest.mark.parametrize(("levels", "rounds"), [(20, 60), (200, 100), (2000, 200)])
def test_it_stays_true_while_the_curriculum_moves_to_hard_levels(levels, rounds):
    ours, played = errors(levels, "frontier", lambda time: 0.5, rounds)
    assert abs(ours) < 0.3
    assert played < -0.8


@pytest.mark.filterwarnings("ignore:.*most levels are still unplayed")
@pytest.mark.parametrize("levels", [200, 2000, 50_000])
@pytest.mark.parametrize("strategy", ["uniform", "frontier", "plr"])
def test_it_keeps_up_with_an_agent_that_goes_from_2_to_8(levels, strategy):
    found = [errors(levels, strategy, lambda time: 4 * time - 2, 100, seed)[0] for seed in (0, 1)]
    assert abs(np.mean(found)) < 0.6


def test_a_level_counts_once_and_a_probe_or_a_retired_level_not_at_all(backend):
    run = backend.open(config(3, "uniform"))
    worker = run.worker(0)
    assert run.status().train_return is None
    for level, episodes in enumerate([50, 1, 2]):
        run.pin(0, level)
        for _ in range(episodes):
            worker.report(worker.next_level(), [0.0, 9.0, 3.0][level], 5)
    run.report_probe(0, 100.0, 5)
    run.advance()
    assert run.status().train_return == 4
    assert backend.restore(run.snapshot()).status().train_return == 4
    run.pin(0, None)
    run.reconfigure({"levels": config(2).levels})
    assert run.status().train_return == 4.5


def test_raw_returns_of_different_games_are_not_averaged(backend):
    pools = [
        {"env_name": name, "distribution_mode": "easy", "num_levels": 1}
        for name in ("maze", "starpilot")
    ]
    run = backend.open({"levels": pools, "strategy": "uniform"})
    returns = {"maze": 5.0, "starpilot": 64.0}  # the lowest of one, and the highest of the other
    play(
        run,
        [run.worker(0)],
        result=lambda a: {"episode_return": returns[a.level.env_name], "length": 9},
    )
    assert (run.status().train_return, run.status().normalized) == (0.5, True)


def mean_train_return(pool_sizes, chance, rounds):
    """Over the last three quarters of a run, in which a coin with `chance` decides each episode."""
    names = ("CartPole-v0", "CartPole-v1")
    pools = [{"env_name": x, "num_levels": n} for x, n in zip(names, pool_sizes, strict=False)]
    pools = [pool | {"return_range": (0, 1)} for pool in pools]
    run, rng, found = seedsched.Scheduler({"levels": pools}), np.random.default_rng(0), []
    worker = run.worker(0, 128)
    for round in range(rounds):
        wins = rng.random(128) < chance(worker.next_levels().level_indices)
        worker.report_lanes(np.ones(128, bool), wins * 1.0, rng.integers(20, 200, 128))
        run.advance()
        if round > rounds // 4 and round % 4 == 0:
            found.append(run.status(0).train_return)
    return np.mean(found)


@pytest.mark.parametrize(("levels", "rounds"), [(20_000, 200), (20_000, 700), (100_000, 600)])
def test_new_winners_count_once_though_they_are_replayed(levels, rounds):
    found = mean_train_return([levels], lambda level: (level % 3 == 0) / 2, rounds)
    assert found == pytest.approx(1 / 6, rel=0.05)


@pytest.mark.parametrize("few", [400, 5000])
def test_a_favoured_pool_counts_by_its_size(few):
    found = mean_train_return([few, 100_000 - few], lambda level: (level < few) / 2, 300)
    assert found == pytest.approx(few / 100_000 / 2, rel=0.1, abs=0.001)
