"""`evaluate_player`, and the figures of an `Evaluation`."""

import contextlib

import pytest
from support import config

import seedsched
from seedsched.core.levels import LevelSet, Pool
from seedsched.envs import ProcgenEnv
from seedsched.envs.factory import EnvFactory
from seedsched.evaluation.loop import evaluate_player
from seedsched.evaluation.results import Evaluation, Played
from seedsched.evaluation.setup import EvaluationSetup


class Still:
    """Always takes the first action."""

    playing = contextlib.nullcontext

    def begin(self, slot, timestep):
        pass

    observe = begin

    def act(self, slots):
        return [0] * len(slots)


def evaluation_setup(curriculum, evaluation=None):
    return EvaluationSetup(EnvFactory(), curriculum.level_set(), curriculum.level_set(), evaluation)


@pytest.mark.parametrize("levels", ["held_out", "train", range(50, 62)])
def test_success_return_decides_success(levels):
    pool = {"env_name": "CartPole-v1", "num_levels": 12, "success_return": 10}
    result = evaluate_player(
        Still(), evaluation_setup(seedsched.Config(levels=[pool])), 12, levels=levels
    )
    assert result.successes == [value >= 10 for value in result.returns]
    assert set(result.successes) == {True, False}


def test_an_evaluation_pools_own_success_return_comes_first():
    training = {"env_name": "CartPole-v1", "num_levels": 5, "success_return": 500}
    held_out = LevelSet([Pool(env_name="CartPole-v1", seeds=[8, 9], success_return=1)])
    result = evaluate_player(
        Still(), evaluation_setup(seedsched.Config(levels=[training]), held_out), 2
    )
    assert result.successes == [True, True]


def test_held_out_mazes_that_equal_a_training_maze_are_counted():
    curriculum = config(200, game="maze")
    env = ProcgenEnv(env_name="maze")

    def first_frame(level):
        return env.reset(options={"level": level})[0].tobytes()

    training = set(map(first_frame, curriculum.level_set()))
    held_out = curriculum.held_out(400)
    expected = sum(first_frame(level) in training for level in held_out)
    assert EnvFactory().look_alikes(held_out, curriculum.level_set()) == expected > 0


def test_levels_that_start_differently_are_not_look_alikes():
    result = evaluate_player(Still(), evaluation_setup(config(5, game="starpilot")), 3)
    assert result.look_alikes == 0


def summed_up(returns, *pools):
    """`returns` has a game, a seed and a return for each episode."""
    played = [
        Played(number, seedsched.Level(game, "hard", seed), value, 1, None)
        for number, (game, seed, value) in enumerate(returns)
    ]
    return Evaluation.of(played, LevelSet([Pool(**pool) for pool in pools]))


MAZES = {"env_name": "maze", "num_levels": 10}


@pytest.mark.parametrize(("levels", "expected"), [(1, 0), (10, 0), (11, 0.5), (30, 1)])
def test_the_worst_tenth_is_rounded_up_to_whole_levels(levels, expected):
    returns = [("maze", 100 + n, n) for n in reversed(range(levels))]
    assert summed_up(returns, MAZES).worst_tenth == expected


def test_a_level_played_twice_counts_once_in_the_worst_tenth():
    returns = [("maze", 100, 0), ("maze", 100, 10), ("maze", 101, 4), ("maze", 101, 4)]
    assert summed_up(returns, MAZES).worst_tenth == 4


def test_each_pool_gets_its_own_figures():
    heists = {"env_name": "heist", "num_levels": 5, "name": "locks", "success_return": 5}
    returns = [("maze", 100, 1), ("heist", 100, 0), ("maze", 101, 3), ("heist", 101, 10)]
    assert summed_up(returns, MAZES, heists).to_dict()["pools"] == {
        "maze hard": {"episodes": 2, "mean": 2, "worst_tenth": 1, "success_rate": None},
        "locks": {"episodes": 2, "mean": 5, "worst_tenth": 0, "success_rate": 0.5},
    }


def test_pools_of_one_game_are_told_apart_by_their_own_levels_alone():
    later = {**MAZES, "start_level": 50}
    returns = [("maze", 3, 1), ("maze", 55, 2), ("maze", 999, 3)]
    unnamed = summed_up(returns, MAZES, later).pools
    assert list(unnamed) == ["maze hard from 0", "maze hard from 50", "maze hard"]
    named = summed_up(returns, {**MAZES, "name": "a"}, {**later, "name": "b"}).pools
    assert {name: pool.mean for name, pool in named.items()} == {"a": 1, "b": 2, "a + b": 3}
