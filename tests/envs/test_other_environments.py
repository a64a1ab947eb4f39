"""Environments with the habits of MetaDrive, Meta-World and others."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv
from support import cartpole, config, unrepeatable

import seedsched
from seedsched import sb3
from seedsched.envs import LevelEnv, ProcgenEnv


class Scripted(gym.Env):
    """Each step gives the next of these infos. Its `reset` takes no options."""

    observation_space, action_space = gym.spaces.Discrete(9), gym.spaces.Discrete(2)

    def __init__(self, infos=({},)):
        self.infos = infos
        self.difficulty = 0

    def reset(self, seed=None):
        self.clock = 0
        return 0, {}

    def step(self, action):
        self.clock += 1
        info = dict(self.infos[self.clock - 1])
        return self.clock, 1.0, False, self.clock == len(self.infos), info

    def harder(self):
        self.difficulty += 1

    def swap_difficulty(self, new):
        old, self.difficulty = self.difficulty, new
        return old

    def difficulty_plus(self, more):
        return self.difficulty + more


def new_run():
    return seedsched.Scheduler(config(3, "uniform", "Scripted-v0", None))


def still(observations):
    return np.zeros(len(observations), int)


def test_a_simulator_that_allows_one_instance_in_a_process_trains_and_evaluates():
    live = set()

    class Lonely(Scripted):
        def __init__(self):
            super().__init__()
            assert not live
            live.add(self)

        def close(self):
            live.discard(self)

    run = new_run()
    env = LevelEnv(run.worker(0), lambda level: Lonely())
    for _ in range(3):
        env.reset()
        env.step(0)
    env.close()
    assert seedsched.evaluate(still, 3, config=run.config, num_envs=1).returns == [1, 1, 1]


@pytest.mark.parametrize(
    ("infos", "expected"),
    [
        ([{"success": 0.0}, {"success": 1.0}, {"success": 0.0}], True),
        ([{"success": True}, {}], True),
        ([{"success": False}, {"success": False}], False),
        ([{"is_success": True}, {"is_success": False}], False),
        ([{"is_success": False}, {"is_success": True}], True),
        ([{"is_success": True}, {}], None),
    ],
)
def test_success_counts_on_any_step_and_is_success_on_the_last(infos, expected):
    run = new_run()
    env = LevelEnv(run.worker(0), lambda level: Scripted(infos))
    env.reset()
    for _ in infos:
        env.load_state_dict(env.state_dict())
        env.step(0)
    assert run.advance(episodes=True).episodes[0].success is expected
    assert seedsched.evaluate(still, 1, config=run.config).successes == [expected]


def test_a_level_that_starts_in_two_ways_is_warned_of_once():
    env = LevelEnv(seedsched.Scheduler(cartpole(2, "uniform")).worker(0), wrap=unrepeatable)
    with pytest.warns(seedsched.SeedschedWarning, match="two different ways") as caught:
        for _ in range(10):
            env.reset()
    assert len(caught) == 1


def test_our_environment_is_told_its_level_through_wrappers_that_pass_nothing_on():
    class Deaf(gym.Wrapper):
        def reset(self, **ignored):
            return self.env.reset()

    worker = seedsched.Scheduler(config(5, "uniform")).worker(0, 2)
    frame, info = LevelEnv(worker, lambda level: Deaf(ProcgenEnv()), lane=0).reset()
    level = {"distribution_mode": "easy", "start_level": info["start_level"]}
    assert np.array_equal(frame, ProcgenEnv(**level).reset()[0])


def test_our_environment_is_refused_inside_an_environment_that_hides_it():
    class Hiding(Scripted):
        def reset(self, seed=None):
            return 0, ProcgenEnv().reset(seed=seed)[1]

    worker = seedsched.Scheduler(config(5, "uniform")).worker(0, 2)
    with pytest.raises(seedsched.ConfigError, match="not told so"):
        LevelEnv(worker, lambda level: Hiding(), lane=1).reset()


def vector(batched, **options):
    def make_env(level):
        return Scripted()

    worker = new_run().worker(0, 2)
    if batched:
        return sb3.LevelVecEnv(worker, make_env, **options)
    return DummyVecEnv([functools.partial(LevelEnv, worker, make_env, **options)] * 2)


SETTERS = [("harder",), ("swap_difficulty", 1), ("set_wrapper_attr", "difficulty", 1)]


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize("call", SETTERS, ids=lambda call: call[0])
def test_a_setter_that_would_not_last_is_refused_with_no_effect(batched, call):
    envs = vector(batched)
    with pytest.raises(seedsched.InvalidArgumentError, match="reuse_env"):
        envs.env_method(*call)
    assert envs.env_method("difficulty_plus", 5) == [5, 5]


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize("call", SETTERS, ids=lambda call: call[0])
def test_a_setter_lasts_with_reuse_env(batched, call):
    envs = vector(batched, reuse_env=True)
    envs.env_method(*call)
    envs.reset()
    envs.step(np.zeros(2, int))
    assert envs.get_attr("difficulty") == [1, 1]


def test_set_attr_is_refused_if_it_would_not_last():
    for envs in (vector(batched=True), sb3.ProcgenVecEnv(num_envs=2)):
        with pytest.raises(seedsched.InvalidArgumentError, match="reuse_env"):
            envs.set_attr("gravity", 1.0)


def test_set_attr_lasts_with_reuse_env():
    envs = sb3.LevelVecEnv(env_name="CartPole-v1", num_envs=2, reuse_env=True)
    envs.set_attr("gravity", 1.0, indices=1)
    envs.reset()
    envs.reset()
    assert [envs.lanes.engine.env(lane).unwrapped.gravity for lane in (0, 1)] == [9.8, 1.0]
