import contextlib

import pytest
from support import config

import seedsched
from seedsched.core.levels import LevelSet, Pool
from seedsched.envs import ProcgenEnv
from seedsched.envs.recipe import Recipe
from seedsched.experiments.arena import Arena
from seedsched.experiments.evaluation import evaluate_player


class Still:
    """Always takes the first action."""

    playing = contextlib.nullcontext

    def begin(self, seat, sight):
        pass

    observe = begin

    def act(self, seats):
        return [0] * len(seats)


def arena(curriculum, evaluation=None):
    return Arena(recipe=Recipe(), training=curriculum.level_set(), evaluation=evaluation)


@pytest.mark.parametrize("levels", ["held_out", "train", range(50, 62)])
def test_success_return_decides_success(levels):
    pool = {"env_name": "CartPole-v1", "num_levels": 12, "success_return": 10}
    result = evaluate_player(Still(), arena(seedsched.Config(levels=[pool])), 12, levels=levels)
    assert result.successes == [value >= 10 for value in result.returns]
    assert set(result.successes) == {True, False}


def test_an_evaluation_pools_own_success_return_comes_first():
    training = {"env_name": "CartPole-v1", "num_levels": 5, "success_return": 500}
    held_out = LevelSet([Pool(env_name="CartPole-v1", seeds=[8, 9], success_return=1)])
    result = evaluate_player(Still(), arena(seedsched.Config(levels=[training]), held_out), 2)
    assert result.successes == [True, True]


def test_held_out_mazes_that_equal_a_training_maze_are_counted():
    curriculum, env = config(200, game="maze"), ProcgenEnv(env_name="maze")

    def first_frame(level):
        return env.reset(options={"level": level})[0].tobytes()

    training = set(map(first_frame, curriculum.level_set()))
    held_out = curriculum.held_out(400)
    expected = sum(first_frame(level) in training for level in held_out)
    assert arena(curriculum).look_alikes(held_out) == expected > 0
    assert evaluate_player(Still(), arena(config(5, game="starpilot")), 3).look_alikes == 0
