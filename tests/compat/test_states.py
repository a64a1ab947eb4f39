"""`get_state` and `set_state`, across the ends of episodes and with more than one level."""

import numpy as np
import pytest

import seedsched
from seedsched.compat import ProcgenGym3Env
from seedsched.envs.engines.libenv import ACTIONS

STEPS_TO_END_EPISODES = 400


def build(num=3, env_name="starpilot", **options):
    return ProcgenGym3Env(num, env_name, distribution_mode="easy", **options)


def play(env, steps=STEPS_TO_END_EPISODES):
    """Give every lane the same actions. Return a fingerprint of what each lane saw before each."""
    seen = []
    for action in np.random.default_rng(0).integers(ACTIONS, size=steps):
        rewards, observations, firsts = env.observe()
        seen.append([*zip(rewards, observations["rgb"], firsts, env.get_info(), strict=True)])
        env.act(np.full(env.num, action))
    lanes = list(zip(*seen, strict=True))
    if steps >= STEPS_TO_END_EPISODES:
        assert all(sum(first for _, _, first, _ in lane) > 1 for lane in lanes), "episodes must end"
    return list(map(seedsched.fingerprint, lanes))


@pytest.mark.parametrize("levels", [0, 50])
def test_the_levels_that_follow_a_state_repeat_too(levels):
    env, other = (build(num_levels=levels, rand_seed=seed) for seed in (1, 2))
    play(env, 77)
    states = env.get_state()
    expected = play(env)
    for restored in (env, other):
        restored.set_state(states)
        assert play(restored) == expected


def test_with_unlimited_levels_any_state_fits_any_lane():
    env, single = build(), build(num=1)
    play(env, 77)
    states = env.get_state()
    expected = play(env)
    env.set_state([states[2], states[2], states[0]])
    single.set_state(states[1:2])
    assert play(env) + play(single) == [expected[lane] for lane in (2, 2, 0, 1)]


def test_a_search_can_branch_from_a_curriculum_and_leaves_it_alone():
    env, search = build(num_levels=50, strategy="frontier", rand_seed=1), build()
    play(env, 5)
    before = env.run.snapshot()
    search.set_state(env.get_state())
    ahead = play(search, 10)
    assert env.run.snapshot() == before
    assert play(env, 10) == ahead


def test_a_curriculum_resumes_from_states():
    env, resumed = (build(num_levels=50, strategy="frontier") for _ in range(2))
    play(env)
    states = env.get_state()
    resumed.set_state(states)
    assert play(resumed) == play(env)
    assert resumed.run.snapshot() == env.run.snapshot()


def test_a_curriculum_does_not_go_back_to_earlier_states():
    env = build(num_levels=50, strategy="frontier")
    play(env, 5)
    states = env.get_state()
    play(env, 5)
    with pytest.raises(seedsched.InvalidArgumentError, match="second environment"):
        env.set_state(states)


@pytest.mark.parametrize(
    ("levels", "states", "message"),
    [
        (5, lambda env: env.get_state()[::-1], "num_levels=0"),
        (5, lambda env: [env.get_state()[0]] * 3, "num_levels=0"),
        (5, lambda env: build().get_state(), "num_levels=0"),
        (5, lambda env: build(num_levels=6).get_state(), "another config"),
        (0, lambda env: env.get_state()[1:], "expected 3"),
        (0, lambda env: build(env_name="maze").get_state(), "does not play maze"),
        (0, lambda env: build(use_backgrounds=False).get_state(), "use_backgrounds"),
        (0, lambda env: [bytes(100)] * 3, "Procgen's own states"),
        (0, lambda env: [state[:-50] for state in env.get_state()], "damaged"),
    ],
)
def test_states_that_do_not_fit_change_nothing(levels, states, message):
    env, twin = (build(num_levels=levels, rand_seed=1) for _ in range(2))
    with pytest.raises(seedsched.SeedschedError, match=message):
        env.set_state(states(env))
    assert play(env, 100) == play(twin, 100)
