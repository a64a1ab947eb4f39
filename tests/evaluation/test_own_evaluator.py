"""A test environment's `evaluation()`: what any evaluator played, measured beneath its wrappers."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cartpole, config, play_episodes

import seedsched
from seedsched import compat
from seedsched.envs import LevelEnv, LevelVectorEnv, ProcgenEnv, ProcgenVectorEnv
from seedsched.envs.legacy import GymProcgenEnv


class Lasts(gym.Env):
    """An episode lasts as many steps as its seed says, and each pays the action."""

    observation_space = gym.spaces.Discrete(1)
    action_space = gym.spaces.Discrete(9)

    def reset(self, *, seed=None, options=None):
        self.left = seed
        return 0, {}

    def step(self, action):
        self.left -= 1
        return 0, float(action), not self.left, False, {}


LASTS = {"make_env": lambda level: Lasts(), "env_name": "Lasts-v0"}
FIRE = 9  # an action of starpilot


def lean(observations):
    return (observations[..., 2] > 0).astype(int)


def trained(**options):
    run = seedsched.Scheduler(cartpole(5, "uniform"))
    return run, LevelEnv(run.worker(0), **options)


def figures(result):
    return result.levels, result.returns, result.lengths, result.interval, result.pools


@pytest.mark.parametrize("mode", ["next_step", "same_step"])
def test_the_result_equals_that_of_evaluate_beneath_any_wrappers(mode):
    run, _ = trained(max_episode_steps=45)
    test = LevelVectorEnv(levels=run.config.held_out(10), num_envs=4, autoreset_mode=mode)
    wrapped = gym.wrappers.vector.TransformReward(test, lambda rewards: -rewards)
    observations, _ = wrapped.reset()
    for _ in range(140):
        observations, *_ = wrapped.step(lean(observations))
    result = test.evaluation()
    expected = seedsched.evaluate(lean, 10, config=run.config)
    assert figures(result) == figures(expected) == figures(test.evaluation())
    assert max(result.lengths) == 45


def test_a_logged_result_reaches_the_study(tmp_path):
    run, _ = trained(max_episode_steps=45)
    test = LevelVectorEnv(levels=run.config.held_out(4), num_envs=4)
    observations, _ = test.reset()
    for _ in range(45):
        observations, *_ = test.step(lean(observations))
    result = test.evaluation()
    with seedsched.RunLog(tmp_path, run) as log:
        log.advance(10)
        log.evaluation(result)
    assert seedsched.load_study(tmp_path).runs["mean"].tolist() == [result.mean]


@given(st.lists(st.integers(1, 12), min_size=1, unique=True), st.integers(1, 5), st.integers(0, 30))
def test_short_episodes_are_never_favoured(levels, lanes, more_steps):
    test = LevelVectorEnv(levels=levels, num_envs=lanes, autoreset_mode="same_step", **LASTS)
    test.reset()
    for _ in range(sum(levels) + more_steps):
        test.step(np.ones(lanes, int))
    assert test.evaluation().mean == pytest.approx(np.mean(levels))


def test_before_the_list_is_through_each_lane_counts_alike():
    test = LevelVectorEnv(levels=[1, 6, 2, 20, 3, 30], num_envs=2, **LASTS)
    test.reset()
    for _ in range(5):
        test.step([1, 1])
    with pytest.raises(seedsched.InvalidArgumentError, match="1 of the 2 lane"):
        test.evaluation()
    for _ in range(5):
        test.step([1, 1])
    assert test.evaluation().returns == [1, 6]


def test_an_evaluation_has_no_episodes_of_the_previous_evaluation():
    single = LevelEnv(levels=[2, 3], **LASTS)
    vector = LevelVectorEnv(levels=[2, 3, 4], num_envs=2, autoreset_mode="same_step", **LASTS)
    for action in (1, 2, 3):
        play_episodes(single, 2, lambda _, action=action: action)
        vector.reset()
        for _ in range(9):
            vector.step([action] * 2)
        if action == 1:  # as an evaluator that is called again does
            single.reset()
            continue
        assert (single.evaluation().mean, vector.evaluation().mean) == (2.5 * action, 3 * action)


def test_episodes_that_a_loop_cuts_count():
    test = LevelEnv(levels=[3, 9, 2, 8], **LASTS)
    play_episodes(test, 2, lambda _: 1, horizon=5)
    with pytest.raises(seedsched.InvalidArgumentError, match=r"still running.*reset\(\)"):
        test.evaluation()
    play_episodes(test, 2, lambda _: 1, horizon=5)
    assert test.evaluation().returns == [3, 5, 2, 5]


def resets_twice(test):
    for _ in range(4):
        play_episodes(test, 1, lambda _: 1)
        test.reset()


def seeds_alike(test):
    for _ in range(4):
        test.reset(seed=0)
        while not test.step(1)[2]:
            pass


def is_interrupted(test):
    play_episodes(test, 1, lambda _: 1, horizon=2)
    play_episodes(test, 3, lambda _: 1)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (resets_twice, "only 1 level"),
        (seeds_alike, "1 of the 4"),
        (is_interrupted, "only 3 level"),
    ],
)
def test_resets_that_leave_it_unclear_what_counts_are_refused(script, message):
    test = LevelEnv(levels=[3, 9, 2, 8], **LASTS)
    script(test)
    with pytest.raises(seedsched.InvalidArgumentError, match=message):
        test.evaluation()


def test_a_step_that_only_tries_the_environment_does_not_count():
    test = LevelEnv(levels=[3, 9, 2, 8], **LASTS)
    play_episodes(test, 1, lambda _: 1, horizon=1)
    play_episodes(test, 4, lambda _: 1)
    assert test.evaluation().returns == [9, 2, 8, 3]


def test_a_time_limit_that_training_lacked_is_not_logged(tmp_path):
    run, _ = trained()
    test = LevelEnv(levels=run.config.held_out(3))
    play_episodes(test, 3, lean, horizon=5)
    with (
        seedsched.RunLog(tmp_path, run) as log,
        pytest.raises(seedsched.InvalidArgumentError, match="cuts episodes at 5"),
    ):
        log.evaluation(test.evaluation())


def test_a_drop_in_may_be_reset_for_each_episode():
    test = compat.ProcgenEnv(1, "starpilot", rand_seed=0)
    for _ in range(3):
        test.reset()
        while not test.step([0])[2][0]:
            pass
    assert len(test.evaluation().returns) == 3


def test_a_time_limit_that_training_had_is_asked_for():
    run, env = trained()
    play_episodes(env, 3, lean, horizon=15)
    test = LevelEnv(levels=run.config.held_out(2))
    play_episodes(test, 2, lean)
    with pytest.raises(seedsched.InvalidArgumentError, match="max_episode_steps=15"):
        test.evaluation()
    test = LevelEnv(levels=run.config.held_out(1))
    play_episodes(gym.wrappers.TimeLimit(test, 15), 1, lean)
    assert test.evaluation().returns == [15]


def test_held_out_levels_are_played_as_the_runs_environment_was_built(backend):
    run = backend.open(config(5, "uniform", "starpilot"))
    early = ProcgenEnv(levels=run.config.held_out(4))
    ProcgenEnv(run.worker(0), use_backgrounds=False)
    levels = run.config.held_out(4)

    def is_black(levels, **options):
        return (ProcgenVectorEnv(levels=levels, **options).reset()[0] == 0).mean() > 0.9

    assert is_black(levels) and is_black(levels[1::2])
    assert is_black(pickle.loads(pickle.dumps(levels)))
    assert not is_black(levels, use_backgrounds=True)
    with pytest.raises(seedsched.InvalidArgumentError, match="after the training environment"):
        early.reset()


def test_a_training_environment_has_no_evaluation():
    _, env = trained()
    with pytest.raises(seedsched.InvalidArgumentError, match="no evaluation"):
        env.evaluation()


def test_a_mean_is_never_logged_for_another_environment_or_for_training_levels(tmp_path):
    run, _ = trained(max_episode_steps=9)
    mistakes = [
        ({"levels": list(run.config.held_out(2))}, "has no options"),
        ({"env_name": "CartPole-v1", "levels": [3, 70], "max_episode_steps": 9}, "training levels"),
        ({"env_name": "CartPole-v0", "max_episode_steps": 9}, "does not train on"),
    ]
    with seedsched.RunLog(tmp_path, run) as log:
        for options, message in mistakes:
            test = LevelEnv(**options)
            play_episodes(test, 2, lean)
            with pytest.raises(seedsched.InvalidArgumentError, match=message):
                log.evaluation(test.evaluation())


@pytest.mark.parametrize("levels", [{}, {"num_levels": 50, "start_level": 1000}])
def test_the_drop_in_has_each_lanes_first_episodes(levels, tmp_path):
    venv = compat.ProcgenEnv(1, "starpilot", num_levels=5, out=tmp_path)
    test = compat.ProcgenEnv(2, "starpilot", rand_seed=1, **levels)
    totals = 0  # becomes an array at the first step
    finished = ([], [])  # for each lane, the seed and the return of each episode
    while min(map(len, finished)) < 2:
        _, rewards, dones, infos = test.step([FIRE, FIRE])
        totals += rewards
        for lane in np.flatnonzero(dones):
            finished[lane].append((infos[lane]["prev_level_seed"], totals[lane]))
            totals[lane] = 0
    result = test.evaluation()
    played = [
        (level.start_level, total)
        for level, total in zip(result.levels, result.returns, strict=True)
    ]
    assert played == [finished[lane][turn] for turn in (0, 1) for lane in (0, 1)]
    venv.log.evaluation(result)
    with pytest.raises(seedsched.InvalidArgumentError, match="no evaluation"):
        venv.evaluation()
    venv.close()


@pytest.mark.parametrize(
    "make",
    [lambda: compat.make("procgen-starpilot-v0"), lambda: GymProcgenEnv(env_name="starpilot")],
)
def test_the_old_gym_api_has_an_evaluation_too(make):
    env = make()
    returns = []
    for _ in range(2):
        env.reset()
        total = 0
        done = False
        while not done:
            _, reward, done, _ = env.step(FIRE)
            total += reward
        returns.append(total)
    assert env.evaluation().returns == returns
