"""`seedsched.evaluate` on a policy that is a function."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from support import cartpole

import seedsched

CONFIG = cartpole()
STOCK = {"config": CONFIG, "env_config": {}}


def by_hand(level, act):
    """Return the level's return. `act` takes an observation, and the steps taken so far."""
    env = gym.make("CartPole-v1")
    total = 0  # CartPole pays 1 for each step
    done = False
    observation, _ = env.reset(seed=level.start_level)
    while not done:
        observation, reward, terminated, truncated, _ = env.step(act(observation, total))
        total += reward
        done = terminated or truncated
    return total


@pytest.mark.parametrize("num_envs", [1, 5])
def test_the_returns_are_those_of_playing_the_held_out_levels_by_hand(num_envs):
    result = seedsched.evaluate(
        lambda batch: torch.as_tensor(batch[:, 2] > 0).long(), 20, **STOCK, num_envs=num_envs
    )
    assert list(result.levels) == CONFIG.held_out(20)
    expected = [by_hand(level, lambda state, _: int(state[2] > 0)) for level in result.levels]
    assert list(result.returns) == expected
    assert result.gap == result.train_mean - result.mean


def test_a_recurrent_policy_is_told_where_episodes_begin():
    def counting(observations, steps, starts):
        steps = np.where(starts, 0, 0 if steps is None else steps + 1)
        return steps // 3 % 2, steps

    result = seedsched.evaluate(counting, 40, **STOCK, recurrent=True)
    expected = [by_hand(level, lambda _, steps: int(steps) // 3 % 2) for level in result.levels]
    assert list(result.returns) == expected


def evaluate_at_random(seed):
    return seedsched.evaluate(lambda _: torch.randint(2, (16,)), 8, **STOCK, seed=seed)


def test_a_policy_that_samples_repeats_with_the_same_seed():
    assert evaluate_at_random(0) == evaluate_at_random(0) != evaluate_at_random(1)


def test_a_policy_that_samples_leaves_the_global_generator_as_it_was():
    before = torch.get_rng_state()
    evaluate_at_random(0)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("policy", "options", "message"),
    [
        (lambda batch: 0, {}, r"shape \(16,\)"),
        (lambda batch: batch[:, 0], {}, "whole numbers"),
        (lambda batch: (np.zeros(16, int), None), {}, "recurrent=True"),
        (lambda *_: np.zeros(16, int), {"recurrent": True}, r"\(actions, state\)"),
        (lambda batch: np.zeros(16, int), {"config": None}, r"config=run\.config"),
    ],
)
def test_mistakes_are_named(policy, options, message):
    with pytest.raises(seedsched.InvalidArgumentError, match=message):
        seedsched.evaluate(policy, 2, **STOCK | options)
