"""The suite's view that is centred on the player."""

import contextlib
import itertools
import math

import numpy as np
import pytest

from seedsched.envs import ProcgenVectorEnv
from seedsched.suite import centred, tasks
from seedsched.suite.training import TaskTraining

PLAYER_COLOUR = (127, 255, 127)
FISH_COLOUR = (127, 127, 255)
# A view has 12 x 12 cells for each plane, then the player's position, and then its velocity.
CELLS = 12 * 12
POSITION = 16
VELOCITY = 2


class Slides:
    """Shows bigfish's player, 3 pixels wide, and a fish of one pixel, at the given positions."""

    num_envs = 1

    def __init__(self, *positions):
        self.positions = iter(positions)

    def step(self, actions):
        player, fish = next(self.positions)
        frames = np.zeros((1, 64, 64, 3), np.uint8)
        if player:
            row, column = player
            frames[0, row - 1 : row + 2, column - 1 : column + 2] = PLAYER_COLOUR
        frames[0, fish[0], fish[1]] = FISH_COLOUR
        return frames, None, None, None, {}


def views(*positions):
    envs = centred.Centred(Slides(*positions), centred.SIGHTS["bigfish"])
    return [envs.step([0])[0][0] for _ in positions]


@pytest.mark.parametrize("player", [(1, 1), (30, 40), (62, 5)])
@pytest.mark.parametrize(
    ("offset", "cell", "area"), [((2, -2), (6, 4), 6), ((-31, 32), (0, 11), 100)]
)
def test_a_thing_is_in_the_same_cell_wherever_the_player_is(player, offset, cell, area):
    [view] = views((player, np.add(player, offset) % 64))
    expected = np.zeros((12, 12))
    expected[cell] = area**-0.75
    fish_plane = view[CELLS : 2 * CELLS].reshape(12, 12)
    np.testing.assert_allclose(fish_plane, expected, rtol=1e-6)


def test_the_view_has_the_players_velocity():
    fish = (9, 9)
    _, moved = views(((20, 20), fish), ((21, 18), fish))
    assert moved[-VELOCITY:].tolist() == [0.5, -1]


def test_a_hidden_player_stays_where_it_was_last_seen():
    fish = (9, 9)
    _, visible, hidden = views(((20, 20), fish), ((21, 18), fish), (None, fish))
    assert hidden[-VELOCITY:].tolist() == [0, 0]
    np.testing.assert_array_equal(visible[CELLS:-VELOCITY], hidden[CELLS:-VELOCITY])


@pytest.mark.parametrize(("game", "mode"), [*itertools.product(centred.SIGHTS, ("easy", "hard"))])
def test_the_planes_fit_the_real_games(game, mode):
    sight = centred.SIGHTS[game]
    with TaskTraining(tasks.find(f"{game}_{mode}"), {"name": "uniform"}, 0, None) as training:
        levels = training.run.config.held_out(16)
    plain = ProcgenVectorEnv(levels=levels, num_envs=16, **tasks._PLAIN_SHAPES)
    with contextlib.closing(centred.Centred(plain, sight)) as envs:
        envs.reset(seed=0)
        moves = np.random.default_rng(0).integers(len(sight.actions), size=(150, 16))
        observations = np.concatenate([envs.step(actions)[0] for actions in moves])
    cells = observations[:, : -(POSITION + VELOCITY)].reshape(len(observations), -1, 12, 12)
    pixels = cells / centred._CELL_SCALES  # step, plane, row, column

    player_area = pixels[:, 0].sum((1, 2))
    assert (player_area > 0).mean() > 0.98, "the player is found"
    middle = pixels[:, 0, :, 3:9] if sight.ahead else pixels[:, 0, 3:9, 3:9]
    assert math.isclose(middle.sum(), player_area.sum(), rel_tol=1e-4), "and is in the middle"

    expected_planes = len(sight.planes)
    if game == "dodgeball":  # a random agent does not open the door
        expected_planes -= 1
    assert pixels.any((0, 2, 3)).sum() == expected_planes, "each plane shows something"


@pytest.mark.training
def test_dodgeball_is_learned_in_half_a_million_steps():
    with TaskTraining(tasks.find("dodgeball_easy"), {"name": "uniform"}, 0, None) as training:
        before = training.evaluate(final=False).mean
        for _ in range(120):
            training.iterate()
        assert before < 1.8 < 2.6 < training.evaluate(final=False).mean
