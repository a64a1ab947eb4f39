"""`train_return` weighs every level equally, however the curriculum draws them."""

from typing import NamedTuple

import numpy as np
import pytest
from support import config, play

import seedsched


class Errors(NamedTuple):
    """How far two estimates are from the true mean return of all levels."""

    train_return: float
    played_return: float  # the plain mean of the episodes that were played


def mean_errors(levels, strategy, skill, rounds=60, seed=0):
    """Return the mean errors in the second half of a run. `skill` takes a time from 0 to 1."""
    run = seedsched.Scheduler(config(levels, strategy, "maze"))
    worker = run.worker(0, 64)
    rng = np.random.default_rng(seed)
    difficulty = rng.normal(0, 2, levels)

    def result(assignment):
        chance = chances[assignment.level_index]
        won = rng.random() < chance
        returns.append(10.0 * won)
        return {
            "episode_return": returns[-1],
            "length": 30 if won else 200,
            "score": abs(won - chance),
        }

    errors = []
    for round in range(rounds):
        chances = 1 / (1 + np.exp(difficulty - skill(round / rounds)))
        returns = []
        play(run, [worker], result=result)
        if round >= rounds // 2:
            true_return = 10 * chances.mean()
            errors.append(np.array([run.status(0).train_return, np.mean(returns)]) - true_return)
    return Errors(*np.mean(errors, axis=0))


@pytest.mark.parametrize(("levels", "rounds"), [(20, 60), (200, 100), (2000, 200)])
def test_it_stays_true_while_the_curriculum_moves_to_hard_levels(levels, rounds):
    errors = mean_errors(levels, "frontier", lambda time: 0.5, rounds)
    assert abs(errors.train_return) < 0.3
    assert errors.played_return < -0.8


@pytest.mark.filterwarnings("ignore:.*most levels are still unplayed")
@pytest.mark.parametrize("levels", [200, 2000, 50_000])
@pytest.mark.parametrize("strategy", ["uniform", "frontier", "plr"])
def test_it_keeps_up_with_an_agent_that_goes_from_2_to_8(levels, strategy):
    runs = [mean_errors(levels, strategy, lambda time: 4 * time - 2, 100, seed) for seed in (0, 1)]
    assert abs(np.mean([errors.train_return for errors in runs])) < 0.6


RETURNS = [0.0, 9.0, 3.0]  # by level


def unevenly_played_run(backend):
    run = backend.open(config(3, "uniform"))
    worker = run.worker(0)
    for level, episodes in enumerate([50, 1, 2]):
        run.pin(0, level)
        for _ in range(episodes):
            worker.report(worker.next_level(), RETURNS[level], 5)
    run.pin(0, None)
    run.advance()
    return run


def test_it_is_none_before_any_episode(backend):
    assert backend.open(config(3, "uniform")).status().train_return is None


def test_a_level_counts_once_however_often_it_is_played(backend):
    run = unevenly_played_run(backend)
    assert run.status().train_return == np.mean(RETURNS)
    assert backend.restore(run.snapshot()).status().train_return == np.mean(RETURNS)


def test_a_probe_does_not_count(backend):
    run = unevenly_played_run(backend)
    run.report_probe(0, 100.0, 5)
    run.advance()
    assert run.status().train_return == np.mean(RETURNS)


def test_a_retired_level_does_not_count(backend):
    run = unevenly_played_run(backend)
    run.reconfigure({"levels": config(2).levels})
    assert run.status().train_return == np.mean(RETURNS[:2])


def test_raw_returns_of_different_games_are_not_averaged(backend):
    pools = [
        {"env_name": name, "distribution_mode": "easy", "num_levels": 1}
        for name in ("maze", "starpilot")
    ]
    run = backend.open({"levels": pools, "strategy": "uniform"})
    returns = {"maze": 5.0, "starpilot": 64.0}  # maze's lowest, and starpilot's highest
    play(
        run,
        [run.worker(0)],
        result=lambda a: {"episode_return": returns[a.level.env_name], "length": 9},
    )
    assert (run.status().train_return, run.status().normalized) == (0.5, True)


def mean_train_return(pool_sizes, chance, rounds):
    """Return the mean over the last three quarters of a run. `chance` gives levels' win rates."""
    names = ("CartPole-v0", "CartPole-v1")
    pools = [
        {"env_name": name, "num_levels": size, "return_range": (0, 1)}
        for name, size in zip(names, pool_sizes, strict=False)
    ]
    run = seedsched.Scheduler({"levels": pools})
    rng = np.random.default_rng(0)
    train_returns = []
    worker = run.worker(0, 128)
    for round in range(rounds):
        wins = rng.random(128) < chance(worker.next_levels().level_indices)
        worker.report_lanes(np.ones(128, bool), wins * 1.0, rng.integers(20, 200, 128))
        run.advance()
        if round > rounds // 4 and round % 4 == 0:
            train_returns.append(run.status(0).train_return)
    return np.mean(train_returns)


@pytest.mark.parametrize(("levels", "rounds"), [(20_000, 200), (20_000, 700), (100_000, 600)])
def test_new_winners_count_once_though_they_are_replayed(levels, rounds):
    train_return = mean_train_return(
        [levels], lambda level: np.where(level % 3 == 0, 0.5, 0), rounds
    )
    assert train_return == pytest.approx(1 / 6, rel=0.05)


@pytest.mark.parametrize("few", [400, 5000])
def test_a_favoured_pool_counts_by_its_size(few):
    train_return = mean_train_return(
        [few, 100_000 - few], lambda level: np.where(level < few, 0.5, 0), 300
    )
    assert train_return == pytest.approx(few / 100_000 / 2, rel=0.1, abs=0.001)


@pytest.mark.filterwarnings("ignore:.*most levels are still unplayed")
@pytest.mark.parametrize("levels", [200, 2000])
@pytest.mark.parametrize("strategy", ["uniform", "frontier"])
def test_it_keeps_up_in_a_run_with_few_episodes_for_each_level(levels, strategy):
    """As on CartPole: episodes lengthen, so most levels were last played by an untrained agent."""
    run = seedsched.Scheduler(config(levels, strategy))
    worker = run.worker(0)
    rng = np.random.default_rng(0)
    for true_return in (22, 45, 90, 160, 250, 350, 400, 400, 400, 400):
        for _ in range(4000 // true_return):
            length = round(true_return * rng.uniform(0.8, 1.2))
            worker.report(worker.next_level(), length, length)
        run.advance()
    assert run.status().train_return == pytest.approx(400, rel=0.15)


def test_round_robin_over_levels_sorted_by_difficulty_gives_their_mean():
    run = seedsched.Scheduler(config(200, "round_robin"))
    worker = run.worker(0)
    for _ in range(30):
        for _ in range(10):
            assignment = worker.next_level()
            worker.report(assignment, assignment.level_index, 5)
        run.advance()
    assert run.status().train_return == pytest.approx(99.5)
