"""The suite's view from the player's place."""

import contextlib
import itertools
import math

import numpy as np
import pytest

from seedsched.envs import ProcgenVectorEnv
from seedsched.suite import centred, tasks
from seedsched.suite.training import TaskTraining

PLAYER, FISH = (127, 255, 127), (127, 127, 255)


class Slides:
    """Shows bigfish's player, 3 pixels wide, and a fish of one pixel, at the places it is given."""

    num_envs = 1

    def __init__(self, *places):
        self.places, self.close = iter(places), None

    def step(self, actions):
        frames, (player, fish) = np.zeros((1, 64, 64, 3), np.uint8), next(self.places)
        if player:
            frames[0, player[0] - 1 : player[0] + 2, player[1] - 1 : player[1] + 2] = PLAYER
        frames[0, fish[0], fish[1]] = FISH
        return frames, None, None, None, {}


def views(*places):
    envs = centred.Centred(Slides(*places), centred.SIGHTS["bigfish"])
    return [envs.step([0])[0][0] for _ in places]


@pytest.mark.parametrize("player", [(1, 1), (30, 40), (62, 5)])
@pytest.mark.parametrize(
    ("offset", "cell", "area"), [((2, -2), (6, 4), 6), ((-31, 32), (0, 11), 100)]
)
def test_a_thing_is_in_the_same_cell_wherever_the_player_is(player, offset, cell, area):
    [view] = views((player, np.add(player, offset) % 64))
    expected = np.zeros((12, 12))
    expected[cell] = area**-0.75
    np.testing.assert_allclose(view[144:288].reshape(12, 12), expected, rtol=1e-6)


def test_it_gives_the_players_speed_and_keeps_its_place_while_it_is_covered():
    _, moved, covered = views(((20, 20), (9, 9)), ((21, 18), (9, 9)), (None, (9, 9)))
    assert (moved[-2:].tolist(), covered[-2:].tolist()) == ([0.5, -1], [0, 0])
    np.testing.assert_array_equal(moved[144:-2], covered[144:-2])


@pytest.mark.parametrize(("game", "mode"), [*itertools.product(centred.SIGHTS, ("easy", "hard"))])
def test_in_the_real_games_it_finds_the_player_and_tells_things_apart(game, mode):
    task, sight = tasks.find(f"{game}_{mode}"), centred.SIGHTS[game]
    with TaskTraining(task, {"name": "uniform"}, 0, None) as training:
        levels = training.run.config.held_out(16)
    plain = ProcgenVectorEnv(levels=levels, num_envs=16, **tasks._PLAIN_SHAPES)
    with contextlib.closing(centred.Centred(plain, sight)) as envs:
        envs.reset(seed=0)
        moves = np.random.default_rng(0).integers(len(sight.actions), size=(150, 16))
        seen = np.concatenate([envs.step(actions)[0] for actions in moves])
    pixels = seen[:, :-18].reshape(len(seen), -1, 12, 12) / centred._SCALE
    player = pixels[:, 0].sum((1, 2))
    near = pixels[:, 0, :, 3:9] if sight.ahead else pixels[:, 0, 3:9, 3:9]
    assert (player > 0).mean() > 0.98
    assert math.isclose(near.sum(), player.sum(), rel_tol=1e-4)
    # A random agent does not open dodgeball's door.
    assert pixels.any((0, 2, 3)).sum() == len(sight.planes) - (game == "dodgeball")


@pytest.mark.training
def test_dodgeball_is_learned_in_half_a_million_steps():
    with TaskTraining(tasks.find("dodgeball_easy"), {"name": "uniform"}, 0, None) as training:
        before = training.evaluate(final=False).mean
        for _ in range(120):
            training.iterate()
        assert before < 1.8 < 2.6 < training.evaluate(final=False).mean
