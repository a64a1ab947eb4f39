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
    env, total, done = gym.make("CartPole-v1"), 0, False
    observation, _ = env.reset(seed=level.start_level)
    while not done:
        observation, reward, terminated, truncated, _ = env.step(act(observation, total))
        total, done = total + reward, terminated or truncated
    return total


@pytest.mark.parametrize("num_envs", [1, 5])
def test_the_returns_are_those_of_playing_the_held_out_levels_by_hand(num_envs):
    result = seedsched.evaluate(
        lambda batch: torch.as_tensor(batch[:, 2] > 0).long(), 20, **STOCK, num_envs=num_envs
    )
    assert list(result.levels) == CONFIG.held_out(20)
    assert list(result.returns) == [by_hand(x, lambda o, _: int(o[2] > 0)) for x in result.levels]
    assert result.gap == result.train_mean - result.mean


def test_a_recurrent_policy_is_told_where_episodes_begin():
    def counting(observations, steps, starts):
        steps = np.where(starts, 0, 0 if steps is None else steps + 1)
        return steps // 3 % 2, steps

    result = seedsched.evaluate(counting, 40, **STOCK, recurrent=True)
    assert list(result.returns) == [by_hand(x, lambda _, t: int(t) // 3 % 2) for x in result.levels]


def test_a_policy_that_samples_repeats_and_leaves_training_as_it_was():
    def returns(seed):
        return seedsched.evaluate(lambda _: torch.randint(2, (16,)), 8, **STOCK, seed=seed)

    before = torch.get_rng_state()
    assert returns(0) == returns(0) != returns(1)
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
